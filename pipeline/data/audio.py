"""The one definition of how a recording becomes a model's input, for calibration, verification and deployment."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError, one_line
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.options import DataOptions
from pipeline.core.recipe import WaveformScale
from pipeline.core.samples import Arrays
from pipeline.data import import_extra
from pipeline.data.limits import MAX_AUDIO_SECONDS
from pipeline.data.model.inputs import described_inputs, fixed_size

USUAL_RATE = 16_000  # of nearly every speech model
HUGGING_FACE_INPUT = "input_values"  # its feature extractor standardizes each recording by default
VARIANCE_FLOOR = 1e-7  # that extractor's
SHORTEST_SECONDS = 0.25  # chosen: a shorter recording is padded, since convolutions need some length


@dataclass(frozen=True)
class AudioInput:
    """The conversion of a recording to a model's inputs: one channel at `rate`, scaled, and padded with zeros."""

    input_name: str
    rate: int
    scale: WaveformScale
    dtype: str = "float32"
    has_channel_axis: bool = False  # [N, 1, samples]
    fixed_length: int | None = None
    masks: tuple[tuple[str, str], ...] = ()  # the name and the type of each input that marks the real samples
    lengths: tuple[tuple[str, str], ...] = ()  # and of each that counts them

    @property
    def shortest(self) -> int:
        """The fewest samples in an input."""
        return self.fixed_length or round(SHORTEST_SECONDS * self.rate)

    def feed(self, samples: np.ndarray, rate: int, subject: object) -> Arrays:
        """Returns the inputs, with one row, for float samples [frames, channels] in -1..1."""
        _check_length(len(samples), rate, subject)
        if not np.isfinite(samples).all():
            raise InputError(f"{subject} holds NaN or infinite samples. Replace it.")
        wave = samples.mean(axis=1, dtype=np.float32)
        if rate != self.rate:
            wave = import_extra("soxr", "audio").resample(wave, rate, self.rate)
        if self.fixed_length and len(wave) > self.fixed_length:
            raise InputError(
                f"{subject} lasts {len(wave) / self.rate:.2f} s, and the model takes "
                f"{self.fixed_length / self.rate:.2f} s. Cut it, or export the model with an open length."
            )
        if self.scale == "standard" and len(wave):
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + VARIANCE_FLOOR)
        padded = np.zeros((1, max(len(wave), self.shortest)), self.dtype)
        padded[0, : len(wave)] = wave
        # An open length is padded only up to the shortest input, and that silence counts as real.
        real = len(wave) if self.fixed_length else padded.size
        feed = {self.input_name: padded[:, None] if self.has_channel_axis else padded}
        for name, dtype in self.masks:
            feed[name] = (np.arange(padded.size) < real).astype(dtype)[None]
        for name, dtype in self.lengths:
            feed[name] = np.array([real], dtype)
        return feed


def takes_a_waveform(model: Model) -> bool:
    """Returns whether exactly one input could take a recording's samples."""
    return len(list(filter(_is_waveform, model.inputs))) == 1


def audio_input_for(model: Model, options: DataOptions) -> AudioInput:
    """Resolves the user's options and the model's inputs into one conversion."""
    waves, masks, lengths = [], [], []
    for spec in model.inputs:
        name, rank = spec.name.lower(), len(spec.shape or ())
        if _is_waveform(spec):
            waves.append(spec)
        elif "mask" in name and rank == 2:
            masks.append((spec.name, str(spec.dtype)))
        elif "len" in name and rank == 1:
            lengths.append((spec.name, str(spec.dtype)))
    if len(waves) != 1 or len(model.inputs) != 1 + len(masks) + len(lengths):
        raise InputError(
            f"Recordings can feed a model with one float input [N, samples], beside its mask or length. {model.label} "
            f"takes {described_inputs(model)}. For features such as a spectrogram, give .npz files or a data-loader "
            "script."
        )
    (wave,) = waves
    shape = wave.shape or ()
    return AudioInput(
        input_name=wave.name,
        rate=options.sample_rate or USUAL_RATE,
        scale=options.waveform or ("standard" if wave.name == HUGGING_FACE_INPUT else "unit"),
        dtype=str(wave.dtype),
        has_channel_axis=len(shape) == 3,
        fixed_length=fixed_size(shape[-1]),
        masks=tuple(masks),
        lengths=tuple(lengths),
    )


def read_audio(path: Path, remedy: str = "Replace it, or pass --skip-corrupt") -> tuple[np.ndarray, int]:
    """Returns a file's samples as float32 [frames, channels] in -1..1, and their rate."""
    soundfile = import_extra("soundfile", "audio")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            _check_length(file.frames, file.samplerate, path)
            return file.read(dtype="float32", always_2d=True), file.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or one_line(error)
        raise InputError(f"Cannot read the recording {path}: {cause.rstrip('.')}. {remedy}.") from error


def _check_length(frames: int, rate: int, subject: object) -> None:
    if not frames:
        raise InputError(f"{subject} holds no sound. Replace or remove it.")
    if frames > MAX_AUDIO_SECONDS * rate:
        raise InputError(f"{subject} lasts over {MAX_AUDIO_SECONDS} s. Cut it into sentences.")


def _is_waveform(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    has_one_channel = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)
    return spec.is_float and has_one_channel and "mask" not in spec.name.lower()
