"""What a caller gives to `predict`: images, videos, cameras and streams, texts, or recordings."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import given_path
from pipeline.data.arrays.feeds import to_numpy
from pipeline.data.audio import read_audio
from pipeline.data.images import upright_rgb
from pipeline.data.listing import AUDIO_SUFFIXES, IMAGE_SUFFIXES, files_under, with_suffix
from pipeline.execution.dlpack import is_on_gpu
from pipeline.serving.video import STREAM_URL, VIDEO_SUFFIXES, Video

MOST_CHANNELS = 64  # a chosen bound: beyond it, the axes are the other way round


class Picture(NamedTuple):
    """One image or frame. `pixels` is RGB on the host or on the GPU, or None for a file that is not read yet."""

    pixels: Any
    source: str | None = None
    frame: int | None = None
    is_live: bool = False


def media_at(place: str | os.PathLike[str] | int) -> list[Path | Video]:
    """Returns the image files and videos that a path, a URL or a camera's index stands for."""
    if isinstance(place, int) or (isinstance(place, str) and STREAM_URL.match(place)):
        return [Video(place)]
    path = given_path(os.fspath(place), "An input's path")
    if isinstance(place, str) and place.isascii() and place.isdigit() and len(place) < 4 and not path.exists():
        return [Video(int(place))]
    if not path.exists():
        raise InputError(f"{path} does not exist. Give images, videos, folders of them, a camera's index or a URL.")
    files = [path]
    if path.is_dir():
        files = with_suffix(files_under(path), IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    return [Video(file) if file.suffix.lower() in VIDEO_SUFFIXES else file for file in files]


def pictures(inputs: Any) -> Iterator[Picture]:
    """Yields each image and each frame, in order."""
    if isinstance(inputs, np.ndarray) and inputs.ndim != 4:
        yield Picture(as_rgb(inputs))
    elif isinstance(inputs, Picture):
        yield inputs
    elif isinstance(inputs, str | os.PathLike) or type(inputs) is int:
        for each in media_at(inputs):
            yield from _frames(each) if isinstance(each, Video) else [Picture(None, str(each))]
    elif isinstance(inputs, Image.Image):
        yield Picture(upright_rgb(inputs))
    elif is_on_gpu(inputs) and len(inputs.shape) != 4:
        yield Picture(inputs)
    elif is_on_gpu(inputs):
        yield from (Picture(inputs[row]) for row in range(inputs.shape[0]))
    elif hasattr(inputs, "__dlpack__") and not isinstance(inputs, np.ndarray):
        yield from pictures(to_numpy(inputs))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | Mapping):
        for each in inputs:
            if type(each) is int:  # an image as nested lists must not open a camera for each pixel
                raise InputError("A list holds a number. Give an image as an array, and a camera's index alone.")
            yield from pictures(each)
    else:
        raise InputError(f"An image is a {type(inputs).__name__}. Give a path, an RGB array or a PIL image.")


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Returns a grey, RGB or RGBA image as height x width x 3."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise InputError(
            f"An image is {array.dtype} {list(array.shape)}. Give height x width x 3 uint8 RGB, "
            "or use infer() for inputs that are already prepared."
        )
    if pixels.shape[2] != 3:
        pixels = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    return np.ascontiguousarray(pixels)


def texts(inputs: Any) -> Iterator[tuple[str, ...]]:
    """Yields each text, alone or as a pair."""
    for each in [inputs] if isinstance(inputs, str) else inputs:
        parts = (each,) if isinstance(each, str) else each
        is_short_list = isinstance(parts, tuple | list) and 0 < len(parts) < 3
        if not is_short_list or not all(isinstance(part, str) for part in parts):
            raise InputError(
                f"This model takes text, and got {one_line(repr(each), 60)}. Give texts, or pairs of them."
            )
        yield tuple(parts)


def _frames(video: Video) -> Iterator[Picture]:
    name = video.name
    with closing(video.open()) as reader:
        for number, pixels in enumerate(reader.frames()):
            yield Picture(pixels, name, number, video.is_live)


class AudioClip(NamedTuple):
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


def recordings(inputs: Any, model_rate: int) -> Iterator[Path | AudioClip]:
    """Yields each input, in order. Samples without a rate have the model's."""
    if isinstance(inputs, str | os.PathLike):
        yield from recordings_at(inputs)
    elif hasattr(inputs, "shape"):
        yield _as_recording(inputs, model_rate)
    elif isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], Integral):
        yield _as_recording(inputs[0], int(inputs[1]))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | Mapping):
        for each in inputs:
            yield from recordings(each, model_rate)
    else:
        raise InputError(f"A recording is a {type(inputs).__name__}. Give a path, or an array of samples and its rate.")


def decoded(recording: Path | AudioClip) -> AudioClip:
    """Returns the samples, which are read if they are a file's."""
    if isinstance(recording, Path):
        return AudioClip(*read_audio(recording, "Replace it, or leave it out"))
    return recording


def _as_recording(given: Any, rate: int) -> AudioClip:
    samples = to_numpy(given)
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS or samples.dtype.kind != "f" or rate < 1:
        raise InputError(
            f"A recording is {samples.dtype} {list(np.shape(given))} at {rate} Hz. Give floats in -1..1, as [frames] "
            "or [frames, channels], and several recordings as a list."
        )
    return AudioClip(samples, rate)
