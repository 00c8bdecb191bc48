import html
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

import pipeline
import trt_pipeline
from pipeline import InputError, quantize, run, verify_model
from tests.graphs import Net

QUICK = {"backend": "simulate", "min_retention": 0.5}


class Tensor:
    """What a torch tensor shows of itself."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.values


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("files"), Net()
    net.output(net.op("Softmax", net.linear(net.op("Relu", net.linear(net.input(shape=("batch", 32)))), 32, 4)))
    x = net.rng.standard_normal((24, 32)).astype(np.float32)
    (y,) = pipeline.load(net.save(folder / "model.onnx"), check=False).infer(x).values()
    np.savez(folder / "data.npz", x=x, label=y.argmax(axis=1))
    report = run(folder / "model.onnx", calib=folder / "data.npz", val=folder / "data.npz", out=folder / "out", **QUICK)
    return net.proto(), x, y.argmax(axis=1), report


FORMS = {
    "dict": lambda x, y: {"x": x, "label": y},
    "pair": lambda x, y: (x, y),
    "data loader": lambda x, y: [[Tensor(x[at : at + 5]), Tensor(y[at : at + 5])] for at in range(0, len(x), 5)],
    "generator": lambda x, y: ({"x": row, "labels": label} for row, label in zip(x, y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_from_memory_gives_the_same_bytes_and_changes_nothing(form, job, tmp_path):
    proto, x, y, from_files = job
    before, data = (proto.SerializeToString(), x.tobytes(), y.tobytes()), FORMS[form](x, y)
    report = run(proto, calib=data, val=data, out=tmp_path, **QUICK)
    for name in ("model.int8.onnx", "model.float.onnx", "plan.json", "plan.npz", "deploy.json"):
        assert (tmp_path / name).read_bytes() == (from_files.folder / name).read_bytes(), name
    assert report.evaluation.metric == from_files.evaluation.metric and report.evaluation.basis == "labels"
    assert before == (proto.SerializeToString(), x.tobytes(), y.tobytes())


def test_verify_takes_protos_and_an_array(job, tmp_path):
    proto, x, *_ = job
    assert verify_model(proto, proto, val=x, calib=x[:9], out=tmp_path).calibration.samples == 9


def test_what_cannot_be_read_is_refused_and_leaves_nothing(job, tmp_path):
    proto, x, *_ = job

    def failing():
        yield x
        raise OSError("disk")

    for model, data, words in (
        (proto, iter(()), "already used"),
        (proto, 7, "is a int"),
        (proto, failing(), "disk"),
        (x, x, "ModelProto"),
    ):
        with pytest.raises(InputError, match=words):
            quantize(model, calib=data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_report_renders_in_a_notebook(job):
    report = job[3]
    assert html.escape((report.folder / "report.html").read_text(encoding="utf-8")) in report._repr_html_()


def test_both_names_give_the_same_and_import_nothing_heavy():
    assert {name: getattr(pipeline, name) for name in pipeline.__all__}.items() <= vars(trt_pipeline).items()
    assert trt_pipeline.__version__ == version("trt-pipeline")
    code = "import sys, trt_pipeline; sys.exit(bool({'numpy', 'onnx', 'torch', 'pipeline.stages'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
