import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.recipe import Recipe
from pipeline.data.model.yolo import is_yolo, values_per_class_row
from pipeline.data.preprocess import Preprocessing, preprocessing_for
from pipeline.data.resizing import letterbox
from tests.datasets import classifier, detector, passthrough, picture
from tests.graphs import Net

ORANGE = np.full((20, 40, 3), (255, 102, 0), np.uint8)
OPEN = ("batch", 3, "height", "width")


def prepared(model, image=ORANGE, **options):
    return preprocessing_for(model, Recipe(**options)).apply(image)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preprocess": "yolo"}, (1, 0.4, 0)),
        ({"preprocess": "unit"}, (1, 0.4, 0)),
        ({"preprocess": "raw"}, (255, 102, 0)),
        ({"preprocess": "symmetric"}, (1, -0.2, -1)),
        ({"preprocess": "imagenet"}, (0.515 / 0.229, -0.056 / 0.224, -0.406 / 0.225)),
        ({"preprocess": "imagenet", "channel_order": "bgr"}, (-0.406 / 0.225, -0.056 / 0.224, 0.515 / 0.229)),
        ({"mean": "0.5, 0.2, 0.1", "std": "0.1"}, (5, 2, -1)),
        ({"preprocess": "raw", "mean": "[123,117,104]", "channel_order": "bgr"}, (-104, -15, 132)),
    ],
)
def test_values(options, expected):
    planar, _ = prepared(passthrough(), **options)
    interleaved, _ = prepared(passthrough((1, 32, 32, 3)), **options)
    assert planar.dtype == np.float32 and planar.flags.c_contiguous
    np.testing.assert_allclose(planar[0, :, 16, 16], expected, atol=1e-5)
    np.testing.assert_array_equal(interleaved.transpose(0, 3, 1, 2), planar)


def test_letterbox_centres_the_image_between_gray_bars():
    array, geometry = prepared(detector())
    assert (geometry.original_size, geometry.gain, geometry.offset) == ((40, 20), (0.8, 0.8), (0, 8))
    np.testing.assert_array_equal(array[0, 0, :, 0] * 255, [114] * 8 + [255] * 16 + [114] * 8)


def test_imagenet_is_a_resize_to_256_and_a_crop_of_224():
    image = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    expected = np.array(Image.fromarray(image).resize((341, 256), Image.Resampling.BILINEAR))[16:240, 58:282]
    array, _ = prepared(passthrough((1, 224, 224, 3), np.uint8), image, preprocess="imagenet")
    assert np.abs(array[0].astype(int) - expected).max() <= 1


@pytest.mark.parametrize("resize", ["letterbox", "crop", "stretch"])
@given(width=st.integers(1, 300), height=st.integers(1, 300))
def test_any_image_size_fills_the_input(resize, width, height):
    array, geometry = prepared(detector(shape=(1, 3, 24, 32)), picture(size=(width, height)), resize=resize)
    assert array.shape == (1, 3, 24, 32) and geometry.input_size == (32, 24)
    middle = np.multiply((width / 2, height / 2), geometry.gain) + geometry.offset
    np.testing.assert_allclose(middle, (16, 12), atol=0.51)


@pytest.mark.parametrize("resize", ["letterbox", "crop", "stretch"])
def test_geometry_says_where_a_point_lands(resize):
    image = np.zeros((100, 150, 3), np.uint8)
    image[30:40, 80:90] = 255
    array, geometry = prepared(detector(shape=(1, 3, 64, 80)), image, resize=resize)
    ys, xs = np.nonzero(array[0, 0] > 0.5)
    expected = np.multiply((85, 35), geometry.gain) + geometry.offset
    np.testing.assert_allclose((xs.mean() + 0.5, ys.mean() + 0.5), expected, atol=0.6)


def test_input_types_and_one_channel():
    assert prepared(passthrough(dtype=np.float16), preprocess="unit")[0].dtype == np.float16
    pixels, _ = prepared(passthrough((1, 8, 8, 3), np.uint8))
    assert pixels.dtype == np.uint8 and pixels[0, 0, 0].tolist() == [255, 102, 0]
    gray, _ = prepared(passthrough((1, 1, 8, 8)), preprocess="raw")
    assert gray.shape == (1, 1, 8, 8) and gray[0, 0, 0, 0] == round(0.299 * 255 + 0.587 * 102)


@pytest.mark.parametrize(
    ("model", "options", "size"),
    [
        (detector(shape=OPEN), {}, (640, 640)),
        (detector(shape=OPEN, imgsz=[96, 128]), {}, (96, 128)),
        (detector(shape=OPEN, imgsz=[96, 128]), {"size": "64"}, (64, 64)),
        (passthrough(OPEN), {"preprocess": "imagenet"}, (224, 224)),
        (passthrough((None, 3, 48, None)), {"preprocess": "symmetric", "size": "48X320"}, (48, 320)),
    ],
)
def test_open_sizes(model, options, size):
    assert prepared(model, **options)[0].shape == (1, 3, *size)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (classifier(), {}, "yolo.*imagenet.*symmetric.*unit.*raw"),
        (passthrough(OPEN), {"preprocess": "unit"}, "Pass --size"),
        (detector(), {"size": "64"}, "takes 32x32"),
        (detector(shape=OPEN), {"size": "big"}, "--size is 'big'"),
        (detector(shape=OPEN), {"size": "999999"}, "up to 16384"),
        (detector(), {"mean": "0,485 0,456 0,406"}, "three as R,G,B"),
        (detector(), {"mean": "nan"}, "--mean"),
        (detector(), {"std": "0"}, "above 0"),
        (detector(), {"mean": "123,117,104"}, "--preprocess raw"),
        (passthrough(dtype=np.uint8), {"mean": "0.5"}, "Drop --mean"),
        (passthrough((1, 16, 8, 8)), {"preprocess": "unit"}, "1 or 3 channels"),
        (passthrough((1, 16)), {"preprocess": "unit"}, "npz"),
    ],
)
def test_what_cannot_be_known_is_asked_for(model, options, message):
    with pytest.raises(InputError, match=message):
        preprocessing_for(model, Recipe(**options))


def test_a_yolo_classifier_is_cropped():
    assert preprocessing_for(detector(task="classify"), Recipe()).resize == "crop"


def test_it_survives_json():
    original = preprocessing_for(classifier(), Recipe(preprocess="imagenet"))
    assert Preprocessing.from_json(json.loads(json.dumps(original.to_json()))) == original


def bare_pyramid(values, anchors=1, anchors_first=False, shape=(1, 3, 64, 64), select=False):
    """A head on three strides, with no metadata."""
    net = Net()
    x = net.conv(net.input(shape=shape), 3, 4, k=1)
    x = net.op("Mul", x, net.op("Sigmoid", x))
    levels = [net.conv(x, 4, values * anchors, k=1, strides=[stride] * 2) for stride in (8, 16, 32)]
    y = net.op("Concat", *(net.op("Reshape", level, net.ints([0, values, -1])) for level in levels), axis=2)
    y = net.op("Transpose", y, perm=[0, 2, 1]) if anchors_first else y
    return net.output(net.op("TopK", y, net.ints([10]), outputs=2)[0] if select else y).model()


@pytest.mark.parametrize("shape", [(1, 3, 64, 96), OPEN])
def test_yolo_is_recognized_without_metadata(shape):
    eighth, fifth = bare_pyramid(4 + 7, shape=shape), bare_pyramid(5 + 7, 3, True, shape)
    assert values_per_class_row(eighth) == values_per_class_row(fifth) == 7
    assert preprocessing_for(fifth, Recipe()).preset == "yolo"
    assert is_yolo(bare_pyramid(4, shape=shape, select=True))


def test_the_layout_of_yolox_is_not_taken_for_yolo():
    assert not is_yolo(bare_pyramid(5 + 7, anchors_first=True))


@pytest.mark.parametrize("size", [(1920, 1080), (1280, 720), (3200, 1800), (1080, 1920), (1921, 1080), (640, 1)])
def test_a_letterbox_is_opencvs_bilinear_resize(size):
    image = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    canvas, geometry = letterbox(image, (640, 640), 114)
    width, height = (round(side * 640 / max(size)) for side in size)
    left, top = geometry.offset
    expected = np.full((640, 640, 3), 114, np.uint8)
    expected[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    np.testing.assert_array_equal(canvas, expected)
