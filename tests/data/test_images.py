import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data.images import read_image
from tests.datasets import opened, picture, rows_of, save_image, save_text

RGB = picture()
ORIENTATION = 0x0112


def distance(first, second):
    assert first.shape == second.shape and first.dtype == np.uint8
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.png", "RGB", {}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.ppm", "RGB", {}, 0),
        ("alpha.png", "RGBA", {}, 0),
        ("a.jpg", "RGB", {"quality": 98}, 3),
        ("progressive.jpg", "RGB", {"quality": 98, "progressive": True}, 3),
        ("cmyk.jpg", "CMYK", {"quality": 98}, 3),
        ("cmyk.tif", "CMYK", {}, 0),
        ("really_png.jpg", "RGB", {"format": "PNG"}, 0),
    ],
)
def test_every_colour_form_gives_the_same_pixels(tmp_path, name, mode, options, tolerance):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name, **options)
    assert distance(read_image(tmp_path / name), RGB) <= tolerance


@pytest.mark.parametrize(("name", "mode"), [("a.png", "L"), ("a.png", "LA"), ("a.jpg", "L")])
def test_gray_fills_three_channels(tmp_path, name, mode):
    Image.fromarray(RGB[..., 0]).convert(mode).save(tmp_path / name, quality=100)
    assert distance(read_image(tmp_path / name), RGB[..., [0, 0, 0]]) < 0.5


@pytest.mark.filterwarnings("error")
def test_palette_with_transparency(tmp_path):
    image = Image.fromarray(RGB).quantize(64)
    image.save(tmp_path / "a.png", transparency=bytes(range(64)))
    assert distance(read_image(tmp_path / "a.png"), np.array(image.convert("RGB"))) == 0


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("gray", [False, True])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix, gray):
    deep = RGB.astype(np.uint16) * 257
    cv2.imwrite(str(tmp_path / f"a{suffix}"), deep[..., 0] if gray else deep[..., ::-1])
    assert distance(read_image(tmp_path / f"a{suffix}"), RGB[..., [0, 0, 0]] if gray else RGB) == 0


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("gray", [True, False])
def test_twelve_bits_in_sixteen_are_refused_and_a_dark_image_is_not(tmp_path, suffix, gray):
    def saved(pixels):
        cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels[..., 0] if gray else pixels[..., ::-1])
        return tmp_path / f"a{suffix}"

    with pytest.raises(InputError, match=r"12-bit.*Scale them"):
        read_image(saved(RGB.astype(np.uint16) * 16))
    dark = (RGB[..., [0, 0, 0]] if gray else RGB) // 16
    for pixels in (dark, dark.astype(np.uint16) * 257, dark.astype(np.uint16) * 256):
        assert distance(read_image(saved(pixels)), dark) == 0


def test_a_sixteen_bit_mask_among_the_images_is_still_a_mask(tmp_path):
    save_image(tmp_path / "a.jpg")
    cv2.imwrite(str(tmp_path / "a_mask.png"), (RGB[..., 0] > 128).astype(np.uint16))
    assert opened(tmp_path, labels=False).sample_names() == ["a.jpg"]


def test_float_pixels_are_refused(tmp_path):
    Image.fromarray(RGB[..., 0].astype(np.float32)).save(tmp_path / "depth.tif")
    with pytest.raises(InputError, match=r"depth\.tif.*floats"):
        read_image(tmp_path / "depth.tif")


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.png", "RGB"), ("a.tif", "RGB")])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, name, mode, orientation, turns):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    quality = {"quality": 98} if name == "a.jpg" else {}
    Image.fromarray(np.rot90(RGB, turns)).convert(mode).save(tmp_path / name, exif=exif, **quality)
    assert distance(read_image(tmp_path / name), RGB) <= 3


def test_an_ordinary_jpeg_decodes_as_opencv_does_also_with_a_trailer(tmp_path):
    path = save_image(tmp_path / "a.jpg")
    expected = cv2.imread(str(path))[..., ::-1]
    assert distance(read_image(path), expected) == 0
    assert distance(read_image(save_text(tmp_path / "b.jpg", path.read_bytes() + b"phone data")), expected) < 0.5


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp"])
@given(share=st.floats(0, 0.9))
def test_a_truncated_image_is_named(tmp_path, suffix, share):
    whole = save_image(tmp_path / f"whole{suffix}").read_bytes()
    cut = save_text(tmp_path / f"cut{suffix}", whole[: int(len(whole) * share)])
    with pytest.raises(InputError, match=rf"cut\{suffix}.*--skip-corrupt"):
        read_image(cut)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [13_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    raw = save_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + raw[24:29]
    save_text(tmp_path / "a.png", raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:])
    with pytest.raises(InputError, match="175,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_an_untidy_folder_gives_the_same_samples_as_a_clean_one(tmp_path):
    clean = [save_image(tmp_path / "clean" / f"{index}.png", index) for index in range(5)]
    messy = tmp_path / "messy"
    save_image(messy / "a UPPER.PNG", 0)
    save_image(messy / "b" / "deep" / "größe 猫.png", 1)
    (messy / "c.png").symlink_to(clean[2])
    save_image(tmp_path / "elsewhere" / "x.bmp", 3)
    (messy / "d").symlink_to(tmp_path / "elsewhere")
    (messy / "b" / "loop").symlink_to(messy)
    save_image(messy / os.fsdecode(b"e\xe9.png"), 4)
    for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg", ".checkpoints/a.jpg", "c.npy"):
        save_text(messy / stray, "stray")
    np.testing.assert_array_equal(rows_of(opened(messy)), rows_of(opened(tmp_path / "clean")))
    assert len(opened(messy).fingerprint()) == 64


@pytest.mark.parametrize("bad", ["empty.jpg", "link.jpg", "photo.heic"])
def test_a_corrupt_image_is_named_or_skipped_and_counted(tmp_path, bad):
    save_image(tmp_path / "good.jpg")
    (tmp_path / bad).symlink_to("nowhere") if bad == "link.jpg" else save_text(tmp_path / bad, "")
    with pytest.raises(InputError, match=bad):
        list(opened(tmp_path))
    source = opened(tmp_path, skip_corrupt=True)
    assert (source.sample_names(), source.skipped, source.subset([0]).skipped) == (["good.jpg"], (bad,), (bad,))


def test_skipping_every_image_is_an_error(tmp_path):
    save_text(tmp_path / "a.jpg", "no image")
    with pytest.raises(InputError, match="None of the 1 images"):
        opened(tmp_path, skip_corrupt=True)
