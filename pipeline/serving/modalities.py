"""What a release takes: arrays, images, lines of print, texts or recordings, behind one interface.

`predict` prepares inputs through it, and `accept` and `bench` get the inputs on which they try an engine.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.engine import Shape
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.parallel import overlapped
from pipeline.core.samples import Arrays, Sample, Source
from pipeline.core.wording import counted
from pipeline.data.audio import AudioInput
from pipeline.data.file_source import with_preprocessing
from pipeline.data.generated import (
    HeldFeed,
    generated_array,
    generated_line,
    generated_picture,
    generated_sound,
    generated_text,
)
from pipeline.data.items import BatchAxis, ItemSource
from pipeline.data.preprocess import Preprocessing
from pipeline.data.sources import open_source
from pipeline.data.text.tables import TEXT_SUFFIXES, read_text_rows
from pipeline.data.text.tokenizing import Tokenizing
from pipeline.release.deployment import Deployment, Interface
from pipeline.serving.inputs import AudioClip, decoded, pictures, recordings, texts
from pipeline.serving.preparing import PreparedInput, host_pixels, prepared_picture
from pipeline.serving.route import Route
from pipeline.tasks.images import sides_of

GENERATED_SAMPLES = 32  # chosen: enough to tell a drift of a detector's scores from rounding
MOST_SAMPLES = 100  # chosen: each is simulated twice on the device's CPU
MOST_TIMED = 32  # chosen: they are all held in memory, so that reading is no part of a frame's time
TIMED_SIZE = (1920, 1080)


@dataclass
class Modality:
    """The inputs of the model or of the served graph. This base is for a model that takes only arrays."""

    interface: Interface

    def is_single(self, inputs: Any) -> bool:
        """Returns whether this is one input that needs no reading, and so no other thread."""
        return False

    def prepared(self, route: Route, inputs: Any) -> Iterator[PreparedInput]:
        """Returns each of the caller's inputs as a feed of one row."""
        raise InputError(
            f"{route.folder} was not verified on images, so their preprocessing is unknown. "
            "Use infer() with arrays, or run `verify` on images."
        )

    def inputs_to_time(self, given: Any) -> tuple[Sequence[Any], str]:
        """Returns inputs for `predict` that are already decoded, and what they are. None gives generated ones."""
        if given is not None:
            raise InputError("This model takes only arrays, so it cannot be timed on INPUT. Leave that out.")
        return [], "generated arrays"

    def generated_feed(self, seed: int) -> Arrays:
        """Returns a feed of one row, or at the first profile's opt shapes where only arrays are taken."""
        feed = {}
        for number, each in enumerate(self.interface.inputs):
            shape = self._opt_shape(each.name)
            feed[each.name] = generated_array((seed, number), each.name, np.dtype(each.dtype), shape)
        return feed

    def generated_data(self) -> Source:
        """Returns the data on which `accept` compares an engine, where there is no --val."""
        feeds = [HeldFeed(f"generated {seed}", self.generated_feed(seed)) for seed in range(GENERATED_SAMPLES)]
        return ItemSource(feeds, None, stacked=False)

    def given_data(self, path: Path, model: Model, options: DataOptions) -> Source:
        """Opens --val without its labels, and returns at most --max-samples of it."""
        return self._open(path, model, options).spread(options.max_samples or MOST_SAMPLES)

    def _open(self, path: Path, model: Model, options: DataOptions) -> Source:
        return open_source(path, model, options, "val", labels=False)

    def _opt_shape(self, name: str) -> Shape:
        return self.interface.whole_profiles()[0][name].opt


@dataclass
class Images(Modality):
    """Photos and the frames of videos."""

    preprocessing: Preprocessing

    def is_single(self, inputs: Any) -> bool:
        return isinstance(inputs, np.ndarray) and inputs.ndim != 4

    def prepared(self, route: Route, inputs: Any) -> Iterator[PreparedInput]:
        """Files are read on other threads. Pixels are resized at once, since their owner may use them again."""
        return overlapped(
            partial(prepared_picture, route), pictures(inputs), is_urgent=lambda each: each.pixels is not None
        )

    def inputs_to_time(self, given: Any) -> tuple[Sequence[Any], str]:
        if given is None:
            return self._generated_to_time()
        frames = [host_pixels(picture) for picture in islice(pictures(given), MOST_TIMED)]
        if not frames:
            raise InputError("INPUT holds no images or videos. Check the path.")
        height, width, _ = frames[0].shape
        size = f"{width}x{height}"
        if any(frame.shape != frames[0].shape for frame in frames):
            size = "several sizes"
        return frames, f"{counted(len(frames), 'decoded image')} of {size}"

    def generated_feed(self, seed: int) -> Arrays:
        return self.preprocessing.feed(generated_picture(seed, *self._opt_size()))[0]

    def _generated_to_time(self) -> tuple[Sequence[Any], str]:
        width, height = TIMED_SIZE
        return [generated_picture(seed, width, height) for seed in range(2)], f"generated {width}x{height} frames"

    def _open(self, path: Path, model: Model, options: DataOptions) -> Source:
        # These options only let the images be opened: the stored preprocessing replaces them.
        mean = "0" if np.dtype(self.preprocessing.dtype).kind == "f" else None
        options = replace(options, resize=self.preprocessing.resize, size=self._size_option(), mean=mean)
        source = super()._open(path, model, options)
        if getattr(source, "preprocessing", None):
            return with_preprocessing(source, self.preprocessing)
        return source

    def _size_option(self) -> str | None:
        height, width = self.preprocessing.height, self.preprocessing.width
        return f"{height}x{width}" if height and width else None

    def _opt_size(self) -> tuple[int, int]:
        return sides_of(self._opt_shape(self.preprocessing.input_name))


class Lines(Images):
    """Images of one line of print, for OCR."""

    def generated_feed(self, seed: int) -> Arrays:
        return self.preprocessing.feed(generated_line(seed, *self._opt_size()))[0]

    def _generated_to_time(self) -> tuple[Sequence[Any], str]:
        width, height = self._opt_size()
        return [generated_line(seed, width, height) for seed in range(2)], f"generated {width}x{height} lines"

    def _size_option(self) -> str:
        return super()._size_option() or str(self.preprocessing.height)


@dataclass
class Texts(Modality):
    """Texts, or pairs of them."""

    tokenizing: Tokenizing

    def is_single(self, inputs: Any) -> bool:
        return isinstance(inputs, str)

    def prepared(self, route: Route, inputs: Any) -> Iterator[PreparedInput]:
        for parts in texts(inputs):
            yield PreparedInput(self._feed(parts), Sample("text", text=parts[0]))

    def inputs_to_time(self, given: Any) -> tuple[Sequence[Any], str]:
        if given is None:
            return [generated_text(seed) for seed in range(MOST_TIMED)], "generated sentences"
        inputs: list[Any] = []
        for parts in islice(texts(given), MOST_TIMED):
            inputs.append(parts[0] if len(parts) == 1 else [parts])  # a bare pair would be read as two texts
        return inputs, "the texts"

    def generated_feed(self, seed: int) -> Arrays:
        return self._feed((generated_text(seed),))

    def given_data(self, path: Path, model: Model, options: DataOptions) -> Source:
        if path.suffix.lower() not in TEXT_SUFFIXES or not path.is_file():
            return super().given_data(path, model, options)
        rows = read_text_rows(path, options)[: options.max_samples or MOST_SAMPLES]
        feeds = [HeldFeed(f"text {number}", self._feed(row.texts)) for number, row in enumerate(rows, 1)]
        return ItemSource(feeds, BatchAxis.of(model))

    def _feed(self, parts: tuple[str, ...]) -> Arrays:
        return self.tokenizing.feed([parts])[0]


@dataclass
class Recordings(Modality):
    """Sound, from files or as samples."""

    audio: AudioInput

    def prepared(self, route: Route, inputs: Any) -> Iterator[PreparedInput]:
        given = recordings(inputs, self.audio.rate)
        return overlapped(self._prepare, given, is_urgent=lambda each: isinstance(each, AudioClip))

    def inputs_to_time(self, given: Any) -> tuple[Sequence[Any], str]:
        if given is None:
            sounds = [self._generated(seed) for seed in range(2)]
            return sounds, f"generated recordings of {len(sounds[0].samples) / self.audio.rate:.1f} s"
        sounds = [decoded(each) for each in islice(recordings(given, self.audio.rate), MOST_TIMED)]
        return sounds, counted(len(sounds), "decoded recording")

    def generated_feed(self, seed: int) -> Arrays:
        return self._prepare(self._generated(seed)).feed

    def _generated(self, seed: int) -> AudioClip:
        length = self._opt_shape(self.audio.input_name)[-1]
        return AudioClip(generated_sound(seed, length), self.audio.rate)

    def _prepare(self, recording: Path | AudioClip) -> PreparedInput:
        source = str(recording) if isinstance(recording, Path) else None
        feed = self.audio.feed(*decoded(recording), source or "A recording")
        return PreparedInput(feed, Sample(source or "recording"), source)

    def _open(self, path: Path, model: Model, options: DataOptions) -> Source:
        return super()._open(path, model, replace(options, sample_rate=self.audio.rate, waveform=self.audio.scale))


def modality_of(deployment: Deployment, interface: Interface) -> Modality:
    """Returns what the model or the served graph of this deployment takes."""
    if deployment.tokenizing:
        return Texts(interface, deployment.tokenizing)
    if deployment.audio:
        return Recordings(interface, deployment.audio)
    if interface.preprocessing is None:
        return Modality(interface)
    if interface.preprocessing.resize == "line":
        return Lines(interface, interface.preprocessing)
    return Images(interface, interface.preprocessing)
