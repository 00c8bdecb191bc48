"""Inputs count by content: a move reuses every result under today's names, and an edit reuses none that it touches."""

import shutil

import onnx
import pytest

from pipeline import run
from pipeline.core.locations import private_options
from pipeline.demo.dataset import write_demo
from tests.releases import LENIENT

pytestmark = pytest.mark.usefixtures("few_resamples")
FILES = ("stats.npz", "plan.json", "model.int8.onnx", "report.json", "deploy.json", "manifest.json")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.verify.report.html.html_report", lambda *_: "")
    monkeypatch.chdir(tmp_path)
    model, _ = write_demo(tmp_path / "first", calib=4, val=4)
    model.rename(tmp_path / "old.onnx")
    release("old.onnx", "first")
    return tmp_path


def release(model, folder, out="out"):
    data = f"{folder}/data.yaml"
    return run(model, calib=data, val=data, effort="fast", backend="simulate", out=out, **LENIENT)


def files(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def test_moved_data_and_a_renamed_model_are_reused_and_named_as_they_are_now(home):
    (home / "first").rename(home / "second")
    (home / "old.onnx").rename(home / "new.onnx")
    again = release("new.onnx", "second")
    assert {"quantize", "verify", "inspect", "served"} <= set(again.times.reused_stages)
    assert private_options(home / "out/stats.npz") == {"calib": str(home / "second/data.yaml")}
    reused = files(home / "out")
    shutil.rmtree(home / "out")
    fresh = release("new.onnx", "second")
    assert reused == files(home / "out")
    assert again.evaluation.worst == fresh.evaluation.worst and "second" in again.evaluation.worst[0].image


def test_changed_content_under_the_same_names_is_measured_again(home):
    def first_in(folder):
        return min((home / "first" / folder).iterdir())

    def reused():
        return {"quantize", "verify"}.intersection(release("old.onnx", "first").times.reused_stages)

    first_in("labels/val").write_text("0 0.5 0.5 0.2 0.2\n")
    assert reused() == {"quantize"}
    for folder, untouched in (("images/val", {"quantize"}), ("images/calib", set())):
        other = max((home / "first" / folder).iterdir()).read_bytes()
        first_in(folder).write_bytes(other + b"\0")
        assert reused() == untouched
    proto = onnx.load(home / "old.onnx")
    weight = max(proto.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = bytes(len(weight.raw_data))
    onnx.save(proto, home / "old.onnx")
    assert reused() == set()
