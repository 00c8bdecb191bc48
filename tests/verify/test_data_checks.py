import numpy as np
import pytest
from PIL import Image

from pipeline.core.graph.model_file import load_model
from pipeline.core.options import TaskHints
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.demo.dataset import write_demo
from pipeline.tasks.recognition.decide import task_for
from pipeline.verify.gate.data_checks import data_checks
from tests.graphs import Net
from tests.views import CPU

PIXELS = np.random.default_rng(0).random((48, 3, 8, 8), np.float32)


def warnings(model, val, calib=None, **options):
    recipe = Recipe(**options)
    val, calib = (path and open_source(path, model, recipe, split) for path, split in ((val, "val"), (calib, "calib")))
    checks = data_checks(
        model, val, calib, task_for(model, OnnxRunner(model), val, recipe.view(TaskHints)), recipe.channel_order, CPU
    )
    return {check.name: check.message for check in checks if check.status != "pass"}


def image_model(divisor=None):
    net = Net()
    x = net.input(shape=(1, 3, 8, 8))
    return net.output(net.conv(net.op("Div", x, net.const(divisor)) if divisor else x, cin=3)).model()


@pytest.mark.parametrize(
    ("val", "calib", "divisor", "name", "words"),
    [
        (PIXELS[:16], PIXELS[16:], None, None, ""),
        (PIXELS[:16] * 255, PIXELS[16:] * 255, 255, None, ""),
        (PIXELS[:16], PIXELS[40:], None, "data-size", "8 calibration samples"),
        (PIXELS[[*range(16), 3, 3]], PIXELS[16:], None, "data-duplicates", "2 duplicates"),
        (PIXELS[:16], PIXELS[13:], None, "data-overlap", "3 of 16"),
        (PIXELS[:16], PIXELS[16:] * 255, None, "data-range", "in calibration but"),
        (PIXELS[:16] * 255, PIXELS[16:] * 255, None, "data-range", "expect values near 0 to 1"),
        (PIXELS[:16], PIXELS[16:], 255, "data-range", "expect 0 to 255"),
    ],
)
def test_each_flaw_gives_its_warning_alone(tmp_path, val, calib, divisor, name, words):
    np.save(tmp_path / "val.npy", val)
    np.save(tmp_path / "calib.npy", calib)
    found = warnings(image_model(divisor), tmp_path / "val.npy", tmp_path / "calib.npy")
    assert list(found) == ([name] if name else [])
    assert words in found.get(name, "")


def test_a_yolo_export_expects_rgb_in_0_to_1(tmp_path):
    path, data = write_demo(tmp_path, calib=1, val=16)
    model = load_model(path)
    assert warnings(model, data) == {}
    assert list(warnings(model, data, channel_order="bgr")) == ["data-channel-order"]
    assert list(warnings(model, data, preprocess="raw")) == ["data-range"]


def test_labels_show_the_wrong_channel_order_of_any_model(tmp_path):
    net = Net()
    means = net.op("Flatten", net.op("GlobalAveragePool", net.input(shape=(1, 3, 8, 8))))
    model = net.output(net.op("Softmax", means)).model()
    for channel in range(3):
        (tmp_path / str(channel)).mkdir()
        for shade in range(6):
            colour = tuple(200 + shade if index == channel else 20 for index in range(3))
            Image.new("RGB", (8, 8), colour).save(tmp_path / str(channel) / f"{shade}.png")
    assert warnings(model, tmp_path, preprocess="unit") == {}
    assert "to 100.00" in warnings(model, tmp_path, preprocess="unit", channel_order="bgr")["data-channel-order"]
