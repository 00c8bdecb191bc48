"""What a caller gives to a speech model's `predict`: paths, folders, or samples."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import given_path
from pipeline.core.samples import Sample
from pipeline.data.arrays.feeds import to_numpy
from pipeline.data.audio import AudioInput, read_audio
from pipeline.data.listing import AUDIO_SUFFIXES, files_under, with_suffix
from pipeline.serving.preparing import Prepared

MOST_CHANNELS = 64  # a chosen bound: beyond it, the axes are the other way round


class Recording(NamedTuple):
    """Float samples [frames, channels], and their rate."""

    samples: np.ndarray
    rate: int


def recordings_at(place: str | os.PathLike[str]) -> list[Path]:
    """Returns the files that a path stands for."""
    path = given_path(os.fspath(place), "An input's path")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give recordings, or folders of them.")
    files = with_suffix(files_under(path), AUDIO_SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no recordings. Leave it out, or check the path.")
    return files


def recordings(inputs: Any, model_rate: int) -> Iterator[Path | Recording]:
    """Yields each input, in order. Samples without a rate have the model's."""
    if isinstance(inputs, str | os.PathLike):
        yield from recordings_at(inputs)
    elif hasattr(inputs, "shape"):
        yield _held(inputs, model_rate)
    elif isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], Integral):
        yield _held(inputs[0], int(inputs[1]))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | Mapping):
        for each in inputs:
            yield from recordings(each, model_rate)
    else:
        raise InputError(f"A recording is a {type(inputs).__name__}. Give a path, or an array of samples and its rate.")


def decoded(recording: Path | Recording) -> Recording:
    """Returns the samples, which are read if they are a file's."""
    if isinstance(recording, Path):
        return Recording(*read_audio(recording, "Replace it, or leave it out"))
    return recording


def prepared_recording(audio: AudioInput, recording: Path | Recording) -> Prepared:
    """Reads, resamples and scales a recording."""
    source = str(recording) if isinstance(recording, Path) else None
    feed = audio.feed(*decoded(recording), source or "A recording")
    return Prepared(feed, Sample(source or "recording"), source)


def _held(given: Any, rate: int) -> Recording:
    samples = to_numpy(given)
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS or samples.dtype.kind != "f" or rate < 1:
        raise InputError(
            f"A recording is {samples.dtype} {list(np.shape(given))} at {rate} Hz. Give floats in -1..1, as [frames] "
            "or [frames, channels], and several recordings as a list."
        )
    return Recording(samples, rate)
