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
JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
MOST_12_BIT = 0xFFF
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_IMAGE_PIXELS is the limit
MOST_MASK_VALUES = 16  # chosen: a grey file with no more values than this is a mask, and not a photograph
MOST_MASK_COLOURS = 64  # chosen likewise, for telling a mask from the photograph beside it


def read_image(path: Path, remedy: str = IN_A_DATA_SET) -> np.ndarray:
    """Reads an image as height x width x 3 uint8 RGB.

    EXIF rotation is applied and alpha is dropped, as `cv2.imread` does.
    """
    try:
        return _decode_photo(Path(path).read_bytes())
    except Exception as error:  # decoders raise many exception types on damaged files
        raise _unreadable(path, error, remedy) from error


def decode_image(raw: bytes, subject: str) -> np.ndarray:
    """Reads an image file's bytes in the same way."""
    try:
        return _decode_photo(raw)
    except Exception as error:
        raise InputError(f"{subject} cannot be read: {_cause(error)}. Give the bytes of an image file.") from error


def _unreadable(path: Path, error: Exception, remedy: str = IN_A_DATA_SET) -> InputError:
    """Returns the error for an image that cannot be read, with its cause."""
    return InputError(f"Cannot read the image {path}: {_cause(error)}. {remedy}.")


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has over {MAX_IMAGE_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or in a format other than JPEG, PNG, BMP, WebP, TIFF, GIF, PPM and JPEG 2000"
    return getattr(error, "strerror", None) or one_line(error)


def _decode_photo(raw: bytes) -> np.ndarray:
    pixels = _decode(raw)
    if not raw.startswith(JPEG_START) and pixels.max() <= MOST_12_BIT >> 8:
        with open_image(raw) as image:
            if image.mode.startswith("I"):
                _refuse_unscaled(np.asarray(image))
            elif image.format in ("PNG", "TIFF"):  # Pillow keeps only 8 bits of colour
                whole = cv2.imdecode(np.frombuffer(raw, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                if whole is not None and whole.dtype == np.uint16:
                    _refuse_unscaled(whole)
    return pixels


def _refuse_unscaled(values: np.ndarray) -> None:
    """Raises for 16-bit pixels that use 12 bits or fewer. One image cannot show which value is white."""
    was_widened = not (values % 257).any() or not (values % 256).any()  # from 8 bits, so it is really dark
    if values.max() <= MOST_12_BIT and not was_widened:
        raise ValueError(
            f"its 16-bit pixels reach only {values.max()}, as a 12-bit camera's do, and would be read as nearly "
            "black. Scale them to 0..65535, or to 8 bits, as they were for training"
        )


def _decode(raw: bytes) -> np.ndarray:
    with open_image(raw) as image:
        # OpenCV is quicker, but some versions fill a truncated JPEG with grey and report nothing.
        if image.format == "JPEG" and image.mode in ("RGB", "L") and raw.endswith(JPEG_END):
            bgr = cv2.imdecode(np.frombuffer(raw, np.uint8), cv2.IMREAD_COLOR)
            if bgr is not None:
                return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, bgr)
        image.load()
        return _upright_rgb(image)


def open_image(raw: bytes) -> Image.Image:
    """Opens an image without decoding it, if its format and size are allowed."""
    if raw.startswith(JPEG_START):  # avoids loading every other decoder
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
    try:
        if image.mode.startswith("I"):
            _refuse_unscaled(np.asarray(image))
        return _upright_rgb(image)
    except ValueError as error:
        raise InputError(f"The PIL image cannot be read: {error}.") from error


def _upright_rgb(image: Image.Image) -> np.ndarray:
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
        raise _unreadable(path, error) from error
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
        return _decode(path.read_bytes())  # a 16-bit mask has small values
    except Exception:  # it is named when it is read as a sample or a mask
        return None
