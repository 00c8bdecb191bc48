"""A model whose outputs lack the batch axis is judged and served as the same model with it."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from pipeline import load, run
from pipeline.core.samples import Batch, Sample
from pipeline.tasks.task import Task
from pipeline.verify.measure import bootstrap
from tests.datasets import picture
from tests.graphs import Net

SIZE = (24, 16)


def nhwc(net, x):
    return net.op("Transpose", x, perm=[0, 2, 3, 1])


def scores(net, x):
    return net.op("Softmax", net.op("Mul", x, net.const(30)), axis=1)


MODELS = {
    "restore, HWC": ("restore", lambda net, x: nhwc(net, net.op("Sqrt", x))),
    "restore, CHW": ("restore", lambda net, x: net.op("Sqrt", x)),
    "semantic, CHW": ("semantic", scores),
    "semantic, HWC": ("semantic", lambda net, x: nhwc(net, scores(net, x))),
    "class map": ("semantic", lambda net, x: net.op("ArgMax", x, axis=1, keepdims=0)),
    "classify": ("classify", lambda net, x: scores(net, net.op("Flatten", net.op("GlobalAveragePool", x)))),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_verdict_and_the_predictions_are_the_same(name, tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 20)
    task, write = MODELS[name]
    for number in range(6):
        image = picture(number, SIZE)
        folder = tmp_path / "images" / (str(image.mean(axis=(0, 1)).argmax()) if task == "classify" else "")
        target = np.uint8(image.argmax(axis=2) if task == "semantic" else 255 * (image / 255) ** 0.45)
        for home, pixels in ((folder, image), (tmp_path / "targets", target)):
            home.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(home / f"{number}.png")
    seen = []
    for is_squeezed in (False, True):
        net, out = Net(), tmp_path / f"out{is_squeezed}"
        y = write(net, net.conv(net.input(shape=(1, 3, *SIZE[::-1])), 3, 3, 1, np.eye(3)[..., None, None], [0] * 3))
        y = net.op("Squeeze", y, net.ints([0])) if is_squeezed else y
        model = net.output(y, dtype=np.int64 if name == "class map" else np.float32).save(tmp_path / "m.onnx")
        data = {"calib": tmp_path / "images", "val": tmp_path / "images", "preprocess": "unit"}
        found = run(model, **data, precision="fp16", backend="simulate", effort="fast", out=out).evaluation
        assert (found.task, found.basis) == (task, "labels")
        with load(out) as predictor:
            assert predictor.deployment.served is not None
            seen.append((found.metric.reference, dataclasses.asdict(predictor.predict(picture(9, SIZE))[0])))
    np.testing.assert_equal(*seen)


def test_a_batch_that_is_folded_into_the_rows_is_split_by_image():
    batch = Batch({"x": np.zeros((2, 3, 8, 8))}, (Sample("a"), Sample("b")))
    first, second = Task(squeezed=("y",)).split({"y": np.arange(6).reshape(6, 1)}, batch)
    assert (first["y"].ravel().tolist(), second["y"].ravel().tolist()) == ([0, 1, 2], [3, 4, 5])
