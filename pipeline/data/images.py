"""Decoding image files, however they were saved: into upright 8-bit RGB, or as a mask."""

import io
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline.core.errors import InputError, one_line
from pipeline.data.limits import MAX_IMAGE_PIXELS

# Pillow reads more, some of it by starting other programs.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
IN_A_DATA_SET = "Replace it, or pass --skip-corrupt"
JPEG_END = b"\xff\xd9"
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_IMAGE_PIXELS is the limit
MOST_MASK_VALUES = 16  # chosen: a grey file with no more values than this is a mask, and not a photograph
MOST_MASK_COLOURS = 64  # chosen likewise, for telling a mask from the photograph beside it


def read_image(path: Path, remedy: str = IN_A_DATA_SET) -> np.ndarray:
    """Reads an image as height x width x 3 uint8 RGB.

    EXIF rotation is applied and alpha is dropped, as `cv2.imread` does.
    """
    try:
        return _decode(Path(path).read_bytes())
    except Exception as error:  # decoders raise many exception types on damaged files
        raise unreadable(path, error, remedy) from error


def decode_image(raw: bytes, subject: str) -> np.ndarray:
    """Reads an image file's bytes in the same way."""
    try:
        return _decode(raw)
    except Exception as error:
        raise InputError(f"{subject} cannot be read: {_cause(error)}. Give the bytes of an image file.") from error


def unreadable(path: Path, error: Exception, remedy: str = IN_A_DATA_SET) -> InputError:
    """Returns the error for an image that cannot be read, with its cause."""
    return InputError(f"Cannot read the image {path}: {_cause(error)}. {remedy}.")


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has over {MAX_IMAGE_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or in a format other than JPEG, PNG, BMP, WebP, TIFF, GIF, PPM and JPEG 2000"
    return getattr(error, "strerror", None) or one_line(error)


def _decode(raw: bytes) -> np.ndarray:
    with open_image(raw) as image:
        # OpenCV is quicker, but some versions fill a truncated JPEG with grey and report nothing.
        if image.format == "JPEG" and image.mode in ("RGB", "L") and raw.endswith(JPEG_END):
            bgr = cv2.imdecode(np.frombuffer(raw, np.uint8), cv2.IMREAD_COLOR)
            if bgr is not None:
                return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, bgr)
        image.load()
        return upright_rgb(image)


def open_image(raw: bytes) -> Image.Image:
    """Opens an image without decoding it, if its format and size are allowed."""
    if raw.startswith(b"\xff\xd8"):  # avoids loading every other decoder
        formats = ["JPEG"]
    else:
        Image.init()
        formats = [name for name in FORMATS if name in Image.OPEN]
    image = Image.open(io.BytesIO(raw), formats=formats)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


def upright_rgb(image: Image.Image) -> np.ndarray:
    """Returns a PIL image as height x width x 3 uint8 RGB, with its EXIF rotation applied."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        gray = np.asarray(image)
        if image.mode == "F" or gray.min() < 0 or gray.max() > 0xFFFF:
            raise ValueError("its pixels are floats or 32-bit numbers, whose range is unknown")
        return np.repeat((gray >> 8).astype(np.uint8)[..., None], 3, axis=2)
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, Pillow warns of a transparent palette
    return np.array(image.convert("RGB"))


def read_mask(path: Path) -> np.ndarray:
    """Reads a mask as height x width class indices: grey values, or a palette's indices."""
    try:
        with open_image(path.read_bytes()) as image:
            if image.format == "JPEG":
                raise InputError(f"The mask {path} is a JPEG, whose values are not exact. Save it as PNG.")
            values = np.array(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except Exception as error:  # decoders raise many exception types on damaged files
        raise unreadable(path, error) from error
    if values.ndim == 3 and values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
        raise InputError(
            f"The mask {path} is in colour, so its classes are unknown. Save it as grey or with a palette."
        )
    return (values[..., 0] if values.ndim == 3 else values).astype(np.int32)


def looks_like_a_mask(target: Path | np.ndarray) -> bool:
    """Returns whether a target holds a few whole numbers, as opposed to an image's many shades."""
    try:
        values = read_mask(target) if isinstance(target, Path) else target
    except InputError:
        return False
    distinct = np.unique(values).astype(np.float64)
    return len(distinct) <= MOST_MASK_VALUES and bool((distinct == np.rint(distinct)).all())


def has_few_colours(path: Path) -> bool:
    """Returns whether a file is flat areas of colour, as a mask is."""
    pixels = _pixels_if_readable(path)
    return pixels is not None and Image.fromarray(pixels).getcolors(MOST_MASK_COLOURS) is not None


def is_grey(path: Path) -> bool:
    """Returns whether a file has no colour."""
    pixels = _pixels_if_readable(path)
    return pixels is not None and not np.ptp(pixels, axis=2).any()


def _pixels_if_readable(path: Path) -> np.ndarray | None:
    try:
        return read_image(path)
    except InputError:  # it is named when it is read as a sample or a mask
        return None
