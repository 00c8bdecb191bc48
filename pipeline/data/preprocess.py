"""The one definition of how an image becomes a model's input, for calibration, verification and deployment."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.options import PreprocessOptions
from pipeline.core.recipe import Recipe, Resize
from pipeline.core.samples import Arrays, Geometry
from pipeline.data.limits import MAX_INPUT_SIDE
from pipeline.data.model.charset import is_ctc, lists_its_characters
from pipeline.data.model.inputs import SideInput, can_fill, described_inputs, fixed_size, side_inputs
from pipeline.data.model.yolo import has_yolo_metadata, is_yolo

Layout = Literal["NCHW", "NHWC"]
NVINFER_PAD = 0  # DeepStream pads with black
LINE_PAD = 128  # PaddleOCR pads with 0 in -1..1


@dataclass(frozen=True)
class Preset:
    """The defaults of one --preprocess choice. `side` applies where the model's input size is dynamic."""

    meaning: str
    resize: Resize = "stretch"
    divisor: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    side: int | None = None
    crop_fraction: float = 1.0
    channel_order: Literal["rgb", "bgr"] = "rgb"


# 640 is Ultralytics' default size. ImageNet's mean, std, 224 and 0.875 (224 / 256) are torchvision's.
# PaddleOCR's recognizers are 48 high since PP-OCRv3.
PRESETS = {
    "yolo": Preset("letterbox, 0..1", "letterbox", side=640),
    "yolox": Preset("padded at the bottom and right, BGR, 0..255", "top-left", 1.0, side=640, channel_order="bgr"),
    "imagenet": Preset(
        "centre crop, ImageNet mean and std", "crop", 255.0, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224, 0.875
    ),
    "paddleocr": Preset("a line of text, BGR, -1..1", "line", mean=(0.5,), std=(0.5,), side=48, channel_order="bgr"),
    "symmetric": Preset("-1..1", mean=(0.5,), std=(0.5,)),
    "unit": Preset("0..1"),
    "raw": Preset("0..255", divisor=1.0),
}
YOLO_CLASSIFIER = Preset("centre crop, 0..1", "crop", side=224)  # Ultralytics' default for classifiers


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of an image to an input: (resized pixel / divisor - mean) / std.

    `mean` and `std` are in the order of the input's channels. A height or width of 0 is the image's own.
    """

    preset: str
    input_name: str
    height: int
    width: int
    resize: Resize
    divisor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channel_order: Literal["rgb", "bgr", "gray"] = "rgb"
    layout: Layout = "NCHW"
    dtype: str = "float32"
    crop_fraction: float = 1.0
    pad: int = 114  # Ultralytics' letterbox grey
    side_inputs: tuple[SideInput, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's shape for one image."""
        channels = len(self.mean)
        if self.layout == "NCHW":
            return 1, channels, self.height, self.width
        return 1, self.height, self.width, channels

    @property
    def takes_rgb_bytes(self) -> bool:
        """Whether the input is the resized image as it is."""
        return (self.dtype, self.layout, self.channel_order) == ("uint8", "NHWC", "rgb")

    def feed(self, rgb_image: np.ndarray) -> tuple[Arrays, Geometry]:
        """Returns all of the model's inputs for one image, and the geometry of the resize."""
        array, geometry = self.apply(rgb_image)
        beside = {each.name: each.values(*geometry.input_size) for each in self.side_inputs}
        return {self.input_name: array, **beside}, geometry

    def feed_from(self, served: "Preprocessing", feed: Arrays) -> Arrays:
        """Returns the model's inputs, from those of its served graph."""
        if served == self:
            return feed
        pixels = feed[served.input_name]
        if served.channel_order != self.channel_order:
            pixels = pixels[..., ::-1]
        beside = {each.name: feed[each.name] for each in self.side_inputs}
        return {self.input_name: np.concatenate([self._as_input(image) for image in pixels]), **beside}

    def value_range(self) -> tuple[tuple[float, float], ...]:
        """Returns the values of black and of white in each channel."""
        pairs = zip(self.mean, self.std, strict=True)
        return tuple(((0 - mean) / std, (255 / self.divisor - mean) / std) for mean, std in pairs)

    def apply(self, rgb_image: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """Returns a batch of one from a height x width x 3 uint8 image, and the geometry of the resize."""
        pixels, geometry = self._fit(rgb_image)
        return self._as_input(pixels), geometry

    def write_into(self, canvas: np.ndarray, rgb_image: np.ndarray) -> Geometry:
        """Writes one image's input into an array of its shape, without a batch axis, such as pinned memory."""
        pixels, geometry = self._fit(rgb_image, canvas if self.takes_rgb_bytes else None)
        if pixels is not canvas:
            canvas[...] = self._as_input(pixels)[0]
        return geometry

    def _as_input(self, pixels: np.ndarray) -> np.ndarray:
        from pipeline.data.resizing import channels_first

        planar = self.layout == "NCHW"
        if planar:
            pixels = channels_first(pixels)
        pixels = np.ascontiguousarray(pixels)[None]
        if np.dtype(self.dtype).kind != "f":
            return pixels.astype(self.dtype)
        values = np.divide(pixels, np.float32(self.divisor), dtype=np.float32)
        per_channel = (-1, 1, 1) if planar else (-1,)
        if any(self.mean) or set(self.std) != {1}:
            values -= np.array(self.mean, np.float32).reshape(per_channel)
            values /= np.array(self.std, np.float32).reshape(per_channel)
        return values.astype(self.dtype, copy=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as JSON values."""
        values = {**dataclasses.asdict(self), "mean": list(self.mean), "std": list(self.std)}
        if not self.side_inputs:  # a data set keeps the fingerprint that earlier reports have for it
            del values["side_inputs"]
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Preprocessing":
        """Returns the preprocessing that `to_json` described."""
        return TypeAdapter(cls).validate_python(values)

    def _fit(self, image: np.ndarray, canvas: np.ndarray | None = None) -> tuple[np.ndarray, Geometry]:
        from pipeline.data import resizing  # OpenCV is slow to import

        size = self.width, self.height
        if self.resize in ("letterbox", "top-left"):
            pixels, geometry = resizing.letterbox(image, size, self.pad, self.resize == "letterbox", canvas)
        elif self.resize == "native":
            pixels, geometry = resizing.without_resizing(image, size)
        elif self.resize == "line":
            pixels, geometry = resizing.text_line(image, size, self.pad)
        elif self.resize == "crop":
            pixels, geometry = resizing.centre_crop(image, size, self.crop_fraction)
        else:
            pixels, geometry = resizing.stretch(image, size)
        if self.channel_order == "gray":
            return resizing.to_gray(pixels), geometry
        if self.channel_order == "bgr":
            pixels = pixels[..., ::-1]
        return pixels, geometry


def preprocessing_for(model: Model, recipe: Recipe | PreprocessOptions) -> Preprocessing:
    """Resolves the user's options and the model's input into one preprocessing."""
    options = recipe.view(PreprocessOptions) if isinstance(recipe, Recipe) else recipe
    spec = _image_input(model)
    layout, channels, fixed = _layout(spec, model)
    name, preset = _preset(model, options, spec)
    resize = options.resize or _usual_resize(model, options, preset)
    pad = NVINFER_PAD if options.serve == "deepstream" else Preprocessing.pad
    if resize == "native" and options.size is None:
        height, width = fixed[0] or 0, fixed[1] or 0
    elif resize == "line":
        (height, width), pad = _line_size(fixed, model, options, preset), LINE_PAD
    else:
        height, width = _size(fixed, model, options, preset)
    order: Literal["rgb", "bgr", "gray"] = "gray" if channels == 1 else options.channel_order or preset.channel_order
    if not spec.is_float:
        if options.mean or options.std:
            raise InputError(f"{model.label} takes {spec.dtype} pixels and normalizes them. Drop --mean and --std.")
        preset = dataclasses.replace(preset, divisor=1.0, mean=(0.0,), std=(1.0,))
    mean = _per_channel("--mean", options.mean, preset.mean, order)
    std = _per_channel("--std", options.std, preset.std, order)
    _check_normalization(mean, std, preset.divisor)
    preprocessing = Preprocessing(
        preset=name,
        input_name=spec.name,
        height=height,
        width=width,
        resize=resize,
        divisor=preset.divisor,
        mean=mean,
        std=std,
        channel_order=order,
        layout=layout,
        dtype=str(spec.dtype),
        crop_fraction=preset.crop_fraction,
        pad=pad,
    )
    if len(model.inputs) == 1:
        return preprocessing
    return dataclasses.replace(
        preprocessing, side_inputs=side_inputs(model, spec, preprocessing.shape, (width, height))
    )


def changed_options(settled: Preprocessing, options: PreprocessOptions) -> list[str]:
    """Returns the names of the options that ask for another preprocessing than this one."""
    order, size = settled.channel_order, _parse_size(options.size or "")
    if size and settled.resize == "line" and _is_one_side(options.size):
        size = size[0], settled.width
    agrees = {
        "preprocess": options.preprocess in (None, settled.preset),
        "size": options.size is None or size == (settled.height, settled.width),
        "resize": options.resize in (None, settled.resize),
        "mean": options.mean is None or _per_channel("--mean", options.mean, (), order) == settled.mean,
        "std": options.std is None or _per_channel("--std", options.std, (), order) == settled.std,
        "channel_order": options.channel_order in (None, order) or order == "gray",
    }
    return [name for name, is_same in agrees.items() if not is_same]


def refuse_unprepared(feed: Arrays, where: Path, options: PreprocessOptions) -> None:
    """Raises if arrays lie outside the range of --preprocess, as they do where the user counts on it to scale them."""
    if options.preprocess is None or options.mean or options.std:
        return
    preset = PRESETS[options.preprocess]
    mean, std = np.array(preset.mean), np.array(preset.std)
    black, white = ((0 - mean) / std).min(), ((255 / preset.divisor - mean) / std).max()
    slack = (white - black) / 10  # chosen: cubic resizing overshoots a little
    for name, array in feed.items():
        is_image = array.ndim == 4 and array.dtype.kind == "f" and array.size
        if is_image and not black - slack <= array.min() <= array.max() <= white + slack:
            raise InputError(
                f"{where}: {name!r} spans {array.min():.3g} to {array.max():.3g}, and --preprocess "
                f"{options.preprocess} gives {black:.3g} to {white:.3g}. Arrays go in as they are: prepare them "
                "yourself, or give the images."
            )


def _image_input(model: Model) -> TensorSpec:
    others = [spec for spec in model.inputs if not can_fill(spec)]
    if len(others) == 1:
        (spec,) = others
        if len(spec.shape or ()) == 4 and (spec.is_float or spec.dtype in (np.uint8, np.int32)):
            return spec
    raise InputError(
        "Images can feed a model with one 4-dimensional float or uint8 input, beside its size or a mask. "
        f"{model.label} takes {described_inputs(model)}. Give the data as .npz files or a data-loader script."
    )


def _layout(spec: TensorSpec, model: Model) -> tuple[Layout, int, list[int | None]]:
    """Returns the layout, the channel count, and the height and width where they are fixed."""
    _, first, middle, last = map(fixed_size, spec.shape or ())
    if first in (1, 3) or (first is None and last not in (1, 3)):
        return "NCHW", first or 3, [middle, last]
    if last in (1, 3):
        return "NHWC", last or 3, [first, middle]
    raise InputError(
        f"Input {spec.name!r} of {model.label} has shape {list(spec.shape or ())}, with no axis of 1 or 3 channels "
        "for an image. Give the data as .npz or .npy files."
    )


def _preset(model: Model, options: PreprocessOptions, spec: TensorSpec) -> tuple[str, Preset]:
    name = options.preprocess
    if name in (None, "yolo") and has_yolo_metadata(model) and model.metadata.get("task") == "classify":
        return "yolo", YOLO_CLASSIFIER
    if name is None and is_yolo(model):
        name = "yolo"
    elif name is None and not spec.is_float:
        name = "raw"
    elif name is None and (options.mean or options.std):
        name = "unit"
    elif name is None and lists_its_characters(model):
        name = "paddleocr"
    if name is None:
        choices = ", ".join(f"{key} ({preset.meaning})" for key, preset in PRESETS.items())
        raise InputError(
            f"{model.label} does not say how images are prepared for it. "
            f"Pass --preprocess with one of {choices}; or give --mean and --std."
        )
    return name, PRESETS[name]


def _usual_resize(model: Model, options: PreprocessOptions, preset: Preset) -> Resize:
    if options.task == "restore":
        return "native"
    return "line" if is_ctc(model, options) else preset.resize


def _line_size(fixed: list[int | None], model: Model, options: PreprocessOptions, preset: Preset) -> tuple[int, int]:
    """Returns the height and the width of a line of text. One number in --size is the height."""
    if options.size is not None and not _is_one_side(options.size):
        return _size(fixed, model, options, preset)
    if options.size is None and fixed[0] is None and preset.resize != "line":
        raise InputError(f"{model.label} leaves the height of its lines open. Pass it as --size, such as 32.")
    height, _ = _size([fixed[0], None], model, options, dataclasses.replace(preset, side=fixed[0] or preset.side))
    batch = (_image_input(model).shape or (1,))[0]
    if fixed[1] is None and isinstance(batch, int) and batch > 1:
        raise InputError(
            f"{model.label} has a fixed batch of {batch}, which lines of different widths cannot share. "
            f"Pass one width for all, such as --size {height}x320."
        )
    return height, fixed[1] or 0


def _is_one_side(size: str | None) -> bool:
    return size is not None and size.strip("[]() ").isdecimal()


def _size(fixed: list[int | None], model: Model, options: PreprocessOptions, preset: Preset) -> tuple[int, int]:
    if options.size is not None:
        wanted = _parse_size(options.size)
        if wanted is None:
            raise InputError(f"--size is {options.size!r}. Write 640 or 480x640 (HxW), up to {MAX_INPUT_SIDE} a side.")
        if any(side not in (None, asked) for side, asked in zip(fixed, wanted, strict=True)):
            shown = "x".join(str(side or "any") for side in fixed)
            raise InputError(f"--size is {options.size}, but {model.label} takes {shown}. Drop or correct --size.")
        return wanted
    default = _parse_size(model.metadata.get("imgsz", "")) or (preset.side, preset.side)
    height, width = fixed[0] or default[0], fixed[1] or default[1]
    if height is None or width is None:
        raise InputError(f"{model.label} leaves its input size open. Pass --size, such as 640 or 480x640 (HxW).")
    return height, width


def _parse_size(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX×*, ]\s*(\d{1,9}))?", text.strip("[]() "))
    if match is None:
        return None
    size = int(match[1]), int(match[2] or match[1])
    return size if min(size) > 0 and max(size) <= MAX_INPUT_SIDE else None


def _per_channel(option: str, text: str | None, default: tuple[float, ...], order: str) -> tuple[float, ...]:
    """Returns a value for each channel, in the model's order. Options and presets are always written R,G,B."""
    channels = 1 if order == "gray" else 3
    try:
        values = default if text is None else tuple(map(float, re.split(r"[,;\s]+", text.strip("[]() "))))
    except ValueError:
        values = ()
    if text is None and channels == 1:
        values = (sum(values) / len(values),)
    if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
        wanted = "one number" if channels == 1 else "one number, or three as R,G,B"
        raise InputError(f"{option} is {text!r}. Give {wanted}.")
    values *= channels // len(values)
    return values[::-1] if order == "bgr" else values


def _check_normalization(mean: tuple[float, ...], std: tuple[float, ...], divisor: float) -> None:
    if min(std) < 1e-6:
        raise InputError(f"--std holds {min(std):g}. Give numbers above 0.")
    if divisor != 1 and max(mean) > 1:
        raise InputError(
            f"--mean holds {max(mean):g}, but pixels are scaled to 0..1 first. "
            "Add --preprocess raw for a mean and std in 0..255."
        )
