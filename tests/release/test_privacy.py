"""A release and its exports hold no sample and no absolute path, and the folder's private part holds both."""

import json
import shutil
import zipfile
from pathlib import Path

import onnx
import pytest

from pipeline import build_engine, load, quantize, run, verify_model
from pipeline.cli import execute
from pipeline.core.graph.model import public_model
from pipeline.core.graph.model_file import load_model
from pipeline.core.locations import path_remover, recorded_path
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.demo.dataset import write_demo
from pipeline.release.manifest import check_release
from pipeline.speed.gpu import BUILT_IN_GPUS
from tests.graphs import small_cnn
from tests.releases import LENIENT

pytest_plugins = ["tests.standins.machine"]
SECRET = "ann's secret"
MARKS = (b"secret", b"data:image/jpeg", b"data:image/png", b"iVBORw0KGgo", b"pytest-of")
pytestmark = pytest.mark.usefixtures("few_resamples")


def leaks(*folders):
    """Returns what the files give away."""
    found = []
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        if ".trt-pipeline" not in path.parts:
            content = zipfile.ZipFile(path).read("header.json") if path.suffix == ".npz" else path.read_bytes()
            found += [(path.name, mark) for mark in MARKS if mark in content]
    return found


def test_a_release_and_its_exports_hold_no_photo_and_no_path(tmp_path, monkeypatch, no_gpu):
    model, data = write_demo(tmp_path / SECRET, calib=8, val=6)
    proto = onnx.load(model)
    proto.metadata_props.add(key="description", value=f"trained on {tmp_path}/my secret/data.yaml")
    proto.graph.node[0].doc_string = f'File "{tmp_path}/secret/net.py", line 3'
    proto.metadata_props.add(key="args", value=str({"data": f"{tmp_path}/secret/data.yaml", "batch": 1}))
    proto.graph.metadata_props.add(key="source", value=f"{tmp_path}/secret/net.py")
    proto.graph.input[0].doc_string = f"See {tmp_path}/secret"
    onnx.save(proto, model)
    (rule := model.with_name("rule.py")).write_text("class Max:\n def threshold(self, _, stats): return stats.amax")
    out = tmp_path / "out"
    report = run(model, calib=data, val=data, calibrator=f"{rule}:Max", effort="fast", out=out, **LENIENT)
    assert report.passed and report.evidence == "built", report.summary()

    monkeypatch.chdir(out)  # the data is found again from anywhere
    for kind in ("thresholds", "thresholds-onnx", "trt-cache", "triton", "deepstream"):
        assert execute(["export", str(out), "--format", kind]) == 0
    assert (tmp_path / "out-deepstream/report.json").is_file()
    assert leaks(*tmp_path.glob("out*")) == []
    assert json.loads((out / "manifest.json").read_text())["recipe"]["calibrator"] == ".../rule.py:Max"

    assert "data:image/jpeg" in (out / SAMPLES_PAGE).read_text(encoding="utf-8")
    assert str(out / SAMPLES_PAGE) in report.summary()
    assert all(SAMPLES_PAGE in (out / name).read_text(encoding="utf-8") for name in ("summary.md", "report.html"))
    cached = [path.read_bytes() for path in (out / ".trt-pipeline/cache/entries").iterdir()]
    assert not any(b"reference_boxes" in entry for entry in cached)  # CI keeps this part between runs

    assert execute(["quantize", str(model), "--calib", str(data), "--effort", "fast", "--out", str(out)]) == 0
    assert not (out / SAMPLES_PAGE).exists()  # it went with its verdict


def test_the_build_log_of_another_tools_model_holds_no_path(tmp_path, rtx):
    proto = small_cnn().proto()
    proto.doc_string = "From /home/secret/net.py"
    assert build_engine(proto, out=tmp_path / "out").engine
    assert leaks(tmp_path / "out") == []


def test_the_float_models_copy_stands_for_the_model_that_it_was_made_from(tmp_path):
    net = small_cnn()
    model, feeds, out = net.save(tmp_path / "m.onnx"), net.save_feeds(tmp_path / "feeds", 4), tmp_path / "out"
    proto = onnx.load(model)
    proto.graph.node[0].doc_string = 'File "/home/secret/net.py", line 3'
    onnx.save(proto, model)
    assert not run(model, calib=feeds, val=feeds, effort="fast", min_sqnr=90, backend="simulate", out=out).passed
    assert verify_model(model, out / "model.int8.onnx", val=feeds, min_sqnr=10, out=out).passed
    older = json.loads((out / "plan.json").read_text()) | {"model_digest": load_model(model).exact_digest()}
    (out / "older.json").write_text(json.dumps(older))
    for source, plan in ((model, "plan.json"), (out / "model.float.onnx", "plan.json"), (model, "older.json")):
        quantize(source, plan=out / plan, out=tmp_path / "again")
        assert (tmp_path / "again/model.int8.onnx").read_bytes() == (out / "model.int8.onnx").read_bytes()


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("{'data': '/data/ann/coco.yaml', 'half': False}", "{'data': '.../coco.yaml', 'half': False}"),
        (str({"data": r"C:\Users\ann\sets\cats"}), "{'data': '.../cats'}"),
        ("{0: '/m/01g317', 1: 'cat/dog', 2: '/c/en/dog'}", None),
        (str(list("./\\'a")), None),
        ('{"/model.0/conv/Conv_output_0": 3.5}', None),
        ("https://example.com/home/docs/a.json", None),
    ],
)
def test_metadata_loses_its_folders_and_nothing_else(given, public):
    model = small_cnn().model()
    model.proto.metadata_props.add(key="notes", value=given)
    assert public_model(model).metadata["notes"] == (public or given)


def test_a_failed_verdict_gives_the_whole_command_only_to_its_caller(tmp_path):
    net = small_cnn()
    (home := tmp_path / SECRET).mkdir()
    model, feeds = net.save(home / "m.onnx"), net.save_feeds(home / "feeds", 4)
    report = run(model, calib=feeds, val=feeds, effort="fast", min_sqnr=90, backend="simulate", out=home / "out")
    assert not report.passed and "secret" in report.next_step.command
    assert leaks(home / "out") == []
    assert "run .../m.onnx --out .../out --calib .../feeds" in (home / "out/summary.md").read_text(encoding="utf-8")


def test_a_candidate_elsewhere_is_named_without_its_path_and_still_checked(tmp_path):
    net = small_cnn()
    (home := tmp_path / SECRET).mkdir()
    model, out = net.save(home / "m.onnx"), tmp_path / "out"
    assert verify_model(model, model, val=net.save_feeds(home / "feeds", 4), out=out).passed
    assert leaks(out) == [] and load(out).evidence == "simulated"
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    model.write_bytes(model.read_bytes() + b" ")
    assert "m.onnx has changed" in check_release(out).summary()
    assert check_release(copy).passed and "m.onnx, which is not here" in check_release(copy).summary()


def test_a_recorded_path_shows_only_folders_that_were_typed(tmp_path, monkeypatch):
    (tmp_path / "work/libs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    (library := Path("libs/a.so")).write_bytes(b"")
    assert recorded_path(Path("out"), library) == "../libs/a.so"
    assert recorded_path(Path(), library.absolute()) == "libs/a.so"
    assert recorded_path(Path("out"), library.absolute()) == ".../e3b0c442/a.so"
    assert recorded_path(tmp_path / "out", library) == ".../e3b0c442/a.so"


def test_a_nodes_name_is_not_taken_for_a_path():
    shorten = path_remover([Path("/model/model.onnx"), Path("/data"), Path("/srv/ann/set")])
    assert shorten("/model/conv/Conv, /data/Relu, /data_bn/Add") == "/model/conv/Conv, /data/Relu, /data_bn/Add"
    assert shorten("/model/model.onnx on /data, /srv/ann/b.png") == ".../model.onnx on .../data, .../b.png"


def test_a_release_for_each_gpu_and_its_withheld_engine_leave_no_path(tmp_path, no_gpu):
    net = small_cnn()
    (home := tmp_path / SECRET).mkdir()
    model, feeds = net.save(home / "m.onnx"), net.save_feeds(home / "feeds", 4)
    sheet = shutil.copy(BUILT_IN_GPUS / "agx-orin.toml", home / "mine.toml")
    result = run(model, calib=feeds, val=feeds, gpu=[sheet, "l4"], precision="int8", effort="fast", out=home / "out")
    assert result.passed and "not shipped" in (home / "out/mine/build.json").read_text()
    assert leaks(home / "out") == []
