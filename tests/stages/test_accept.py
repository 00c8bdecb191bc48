"""`accept`, from a moved release with neither its float model nor its data."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import trt_pipeline
from pipeline import InputError, MachineError, accept, build_engine, check, load, run, verify_model
from pipeline.cli import execute
from pipeline.execution import runner
from pipeline.release import acceptance
from pipeline.release.acceptance import load_acceptance
from pipeline.serving import modalities
from pipeline.serving.modalities import GENERATED_SAMPLES
from tests.graphs import Net, small_cnn
from tests.releases import passed_release
from tests.served.test_release import squares_release
from tests.standins import tensorrt
from tests.standins.models import refuse_with_the_capabilities
from tests.standins.tensorrt import RTX, V8, V10, V11

pytest_plugins = ["tests.standins.machine"]
ROOT = Path(trt_pipeline.__file__).parents[1]


def modules_that_a_device_lacks():
    dependencies = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    on_a_device = re.findall(r"^[\w-]+", (ROOT / "requirements-device.txt").read_text(), re.MULTILINE)
    lacking = set(re.findall(r'"([\w-]+)>', dependencies)) - set(on_a_device)
    return sorted(name.replace("-", "_") for name in lacking)


HEAVY = ["matplotlib", *modules_that_a_device_lacks()]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return passed_release(tmp_path_factory.mktemp("released"), tf32=True, workspace=300).folder


@pytest.fixture(autouse=True)
def few_inputs(monkeypatch):
    monkeypatch.setattr(modalities, "GENERATED_SAMPLES", 6)


@pytest.fixture
def moved(released, tmp_path):
    return shutil.copytree(released, tmp_path / "moved", ignore=shutil.ignore_patterns(".*", "model.float.onnx"))


@pytest.fixture
def images(released):
    return released.parent / "images/val"


@pytest.fixture
def light(monkeypatch):
    """Importing what a device does not have is an error."""
    for name in {*HEAVY, *(name for name in sys.modules if name.partition(".")[0] in HEAVY)}:
        monkeypatch.setitem(sys.modules, name, None)


def accepted(folder):
    return sorted(path.name for path in (folder / "accepted").iterdir() if not path.name.endswith(".json"))


def shifted_boxes(outputs):
    for name, array in outputs.items():
        (array[..., :4] if name == "candidates" else array[:, :2])[...] += 6


def lowered_scores(outputs):
    for name, array in outputs.items():
        (array[..., 4] if name == "candidates" else array[:, 4:])[...] /= 2


def test_rtx_builds_and_audits_without_a_gpu_only_when_told_so(moved, rtx, capsys):
    assert execute(["accept", str(moved)]) == 3
    assert "--require built" in capsys.readouterr().err and not (moved / "accepted").exists()
    assert execute(["accept", str(moved), "--require", "built"]) == 0
    assert "results are unproven" in capsys.readouterr().out
    assert accepted(moved) == ["model.rtx.engine", "model.served.rtx.engine"]
    record = load_acceptance(moved / "accepted/model.served.rtx.engine.accept.json")
    assert (record.verdict, record.evidence) == ("pass", "built") and record.audit.quantized_kernels > 10
    assert check(moved).problems == ["model.float.onnx is missing."] and not list(moved.glob(".*"))


@pytest.mark.parametrize("version", [V8, V10, V11])
def test_the_accepted_engine_has_the_releases_settings_and_is_what_load_runs(version, moved, images, classic, light):
    controls = classic(version)
    outcome = accept(moved, val=images)
    assert outcome.passed and outcome.evidence == "executed", outcome.summary()
    config = controls.builds[0].config
    assert "TF32" in config._flags and config._limits["WORKSPACE"] == 300 << 20
    checks = outcome.engines[moved / "accepted/model.served.engine"].engine_checks
    assert checks.fp16_latency and [shape.batches for shape in checks.shapes] == [5, 6]
    with load(moved, require="executed") as predictor:
        assert predictor.route.engine.path == moved / "accepted/model.served.engine"
        assert predictor.predict(images)[0].detections


@pytest.mark.parametrize("fault", [shifted_boxes, lowered_scores])
@pytest.mark.parametrize("only", ["output0", "candidates"])
@pytest.mark.parametrize("with_data", [False, True])
def test_a_wrong_engine_is_rejected(fault, only, with_data, moved, images, classic, capsys, monkeypatch):
    if fault is lowered_scores:
        monkeypatch.setattr(modalities, "GENERATED_SAMPLES", GENERATED_SAMPLES)
    classic().corrupt = lambda outputs: only in outputs and fault(outputs)
    assert execute(["accept", str(moved), *(["--val", str(images)] * with_data)]) == 1
    assert "diverges from its simulation" in capsys.readouterr().out
    assert accepted(moved) == ["model.engine.rejected", "model.served.engine.rejected"]
    with pytest.raises(MachineError, match="No engine can run"):
        load(moved, require="executed")


def test_a_layer_that_runs_in_float_is_rejected_and_the_earlier_engine_stays(moved, classic):
    controls = classic()
    assert accept(moved).passed
    before = (moved / "accepted/model.engine").read_bytes()
    plan = json.loads((moved / "plan.json").read_text())
    controls.runs_in_float = [name for name, node in plan["nodes"].items() if node["precision"] == "int8"]
    assert "mismatch" in accept(moved).summary()
    assert (moved / "accepted/model.engine").read_bytes() == before and load(moved).evidence == "executed"
    controls.runs_in_float = ()
    assert accept(moved).passed and accepted(moved) == ["model.engine", "model.served.engine"]


def test_another_tools_engine_is_checked_and_withdrawn_if_it_is_wrong(moved, tmp_path, classic):
    controls = classic()
    theirs = build_engine(moved / "model.served.onnx", out=tmp_path / "theirs").engine
    assert accept(moved, engine=theirs).passed and accepted(moved) == ["model.served.engine"]
    assert not accept(moved, engine=theirs, min_speedup=1000).passed and load(moved).evidence == "executed"
    controls.corrupt = shifted_boxes
    inside = Path(shutil.copy(theirs, moved / "theirs.plan"))
    assert not accept(moved, engine=theirs).passed and not accept(moved, engine=inside).passed
    assert accepted(moved) == ["model.served.engine.rejected"]
    assert theirs.is_file() and [path.name for path in moved.glob("theirs*")] == ["theirs.plan.rejected"]


def test_another_models_engine_fails_and_is_left_alone(moved, tmp_path, classic):
    classic()
    other = build_engine(small_cnn().save(tmp_path / "other.onnx"), out=tmp_path / "other").engine
    outcome = accept(moved, engine=other)
    assert not outcome.passed and "another model's engine" in outcome.summary() and other.is_file()


def array_release(folder, shape, **options):
    net = Net()
    net.output(net.conv(net.block(net.input(shape=shape))))
    feeds = net.save_feeds(folder / "feeds", 8)
    options = {"effort": "fast", "precision": "int8", "out": folder / "out", **options}
    assert run(net.save(folder / "m.onnx"), calib=feeds, val=feeds, **options).passed
    return folder / "out"


def test_an_engine_that_is_wrong_in_one_row_of_a_large_batch_is_never_loaded(tmp_path, classic, monkeypatch):
    controls = classic()
    out = array_release(tmp_path, ("batch", 16, 8, 8))
    controls.corrupt = lambda outputs: [np.negative(array[5:6], out=array[5:6]) for array in outputs.values()]
    dumps = json.dumps
    monkeypatch.setattr(tensorrt, "json", SimpleNamespace(loads=json.loads, dumps=lambda held: dumps(held) + " "))
    for _ in range(2):  # the new builds have other bytes than the release's
        assert "in row 6 of the batch" in accept(out).summary()
        assert (out / "model.engine").is_file() and load(out).evidence == "simulated"


def test_an_engine_for_fewer_shapes_is_rejected(tmp_path, classic):
    classic()
    out = array_release(tmp_path, ("batch", 16, 8, 8))
    theirs = build_engine(out / "model.int8.onnx", out=tmp_path / "theirs", max_batch=2).engine
    assert "does not take {'x': (8, 16, 8, 8)}" in accept(out, engine=theirs).summary()


@pytest.mark.parametrize("change", [{"fp32": "conv0"}, {"tf32": True}])
def test_a_new_model_or_setting_takes_the_accepted_engine_away(change, tmp_path, classic):
    classic()
    out = array_release(tmp_path, (1, 16, 8, 8))
    assert accept(out).passed
    array_release(tmp_path, (1, 16, 8, 8))
    assert accepted(out) == ["model.engine"]
    array_release(tmp_path, (1, 16, 8, 8), **change)
    assert not (out / "accepted").exists()


def test_an_accepted_engine_comes_before_another_machines_served_one(tmp_path, classic):
    classic(V10)
    out = squares_release(tmp_path).folder
    classic(V11)
    assert accept(out, served=False).passed
    assert len(load(out, require="executed").predict(tmp_path / "images/val/0.png")[0].detections) == 3


def test_a_release_for_8_6_needs_its_plan(tmp_path, classic):
    classic(V8)
    out = array_release(tmp_path, (1, 16, 8, 8), trt_version="8.6")
    (out / "plan.json").unlink()
    with pytest.raises(InputError, match=r"lacks its plan\.json"):
        accept(out)


def test_the_settings_of_an_engine_in_another_folder_are_recorded(tmp_path, classic):
    classic()
    out = array_release(tmp_path, (1, 16, 8, 8), tf32=True)
    verify_model(tmp_path / "m.onnx", out / "model.engine", val=tmp_path / "feeds", out=tmp_path / "reports")
    assert load(tmp_path / "reports").deployment.settings.tf32


def test_random_outputs_are_accepted_only_as_built(tmp_path, classic):
    classic()
    net = Net()
    clean = net.conv(net.block(net.input()))
    net.output(net.op("Add", clean, net.op("RandomNormalLike", clean, scale=0.1)))
    feeds = net.save_feeds(tmp_path / "feeds", 8)
    assert run(net.save(tmp_path / "m.onnx"), calib=feeds, val=feeds, effort="fast", out=tmp_path / "out").passed
    with pytest.raises(InputError, match=r"random numbers.*--require built"):
        accept(tmp_path / "out")
    outcome = accept(tmp_path / "out", require="built")
    assert outcome.passed and outcome.evidence == "built"


@pytest.mark.parametrize(
    ("options", "built_for"), [({}, ["7.5"]), ({"require": "built"}, []), ({"compute_capability": "8.6"}, ["8.6"])]
)
def test_rtx_builds_for_the_gpu_that_will_serve(options, built_for, moved, classic, monkeypatch):
    classic(RTX).gpu.capability = (7, 5)
    monkeypatch.setattr("pipeline.build.builder.build", refuse_with_the_capabilities)
    with pytest.raises(MachineError) as refusal:
        accept(moved, **options)
    assert str(refusal.value).endswith(str(built_for))


def test_an_engine_is_loaded_once_to_accept_it_and_hashed_once_to_load_it(moved, tmp_path, classic, monkeypatch):
    classic()
    theirs = build_engine(moved / "model.served.onnx", out=tmp_path / "theirs").engine
    opened, hashed = Mock(wraps=runner.read_engine), Mock(wraps=acceptance.hash_file)
    monkeypatch.setattr(runner, "read_engine", opened)
    assert accept(moved, engine=theirs).passed
    assert [call.args[0].name for call in opened.call_args_list] == [theirs.name, "timed.engine"]
    monkeypatch.setattr(acceptance, "hash_file", hashed)
    assert load(moved).evidence == "executed"
    assert [call.args[0].suffix for call in hashed.call_args_list].count(".engine") == 1


def test_a_slow_engine_fails_min_speedup(moved, classic):
    classic()
    assert "--min-speedup is 1000" in accept(moved, min_speedup=1000).summary()


def test_an_altered_release_and_a_missing_plugin_are_refused(moved, no_gpu):
    deploy = json.loads((moved / "deploy.json").read_text())
    deploy["settings"]["plugins"] = ["libmine.so"]
    (moved / "deploy.json").write_text(json.dumps(deploy))
    with pytest.raises(InputError, match="has changed since the verdict"):
        accept(moved, require="built")
    (moved / "manifest.json").unlink()
    (moved / "deploy.json").write_text(json.dumps(deploy | {"engine_target": "model.plan"}))
    with pytest.raises(InputError, match=r"libmine\.so.*--plugin"):
        accept(moved, require="built")


def test_version_1_of_the_record_opens():
    record = load_acceptance(Path(__file__).parents[1] / "formats/acceptance.json")
    assert (record.verdict, record.evidence, record.audit.status) == ("pass", "executed", "pass")


def test_a_device_imports_nothing_heavy(moved, images, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    program = f"""
import sys, trt_pipeline
assert trt_pipeline.accept({str(moved)!r}, require="built").passed
assert trt_pipeline.predict({str(moved)!r}, {str(images)!r}, save={str(tmp_path / "seen")!r}).results
assert trt_pipeline.bench({str(moved)!r}).times
print([name for name in {HEAVY} if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT).stdout == "[]\n"
