"""Whole commands on one folder: reuse, in-place steps, `diff`, and the documented CI jobs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import pipeline
import trt_pipeline
from pipeline.cli import execute
from pipeline.core.errors import InputError
from pipeline.demo.dataset import write_demo
from pipeline.execution import machine
from pipeline.verify.report.schema import load_report
from tests.graphs import small_cnn

pytest_plugins = ["tests.standins.machine"]
CI_PAGE = (Path(__file__).parents[2] / "docs" / "release.md").read_text(encoding="utf-8")
ENGINE = "model.rtx.engine"
REAL_FIND_GPU = machine.find_gpu


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("pipeline.stages.verify._stage_page", lambda *_: None)


@pytest.fixture
def run(tmp_path):
    net = small_cnn()
    model, feeds = net.save(tmp_path / "model.onnx"), net.save_feeds(tmp_path / "feeds", 16)
    return lambda out="out", **options: pipeline.run(model, calib=feeds, out=tmp_path / out, effort="fast", **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_rerun_runs_no_model_and_new_weights_under_the_old_name_do(run, rtx, tmp_path, monkeypatch):
    report = run()
    assert (report.passed, report.evidence, report.validation.held_back) == (True, "built", True)
    assert "held back" in report.summary()
    first = contents(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.core.runtime.runner.OnnxRunner.infer", pytest.fail)
        patch.setattr("pipeline.build.builder.run_worker", pytest.fail)
        run()
    assert contents(tmp_path / "out") == first
    small_cnn(1).save(tmp_path / "model.onnx")
    run()
    second = contents(tmp_path / "out")
    assert all(second[name] != first[name] for name in ("stats.npz", "plan.json", "model.int8.onnx", ENGINE))
    assert trt_pipeline.check(tmp_path / "out", require="built").passed


def test_a_failed_gate_then_a_pass_in_place(run, rtx, tmp_path):
    out = tmp_path / "out"
    run()
    assert "last-good" in run(min_sqnr=90).summary()
    assert not (out / ENGINE).exists()
    assert (trt_pipeline.check(out).passed, trt_pipeline.check(out / "last-good").passed) == (False, True)
    report = pipeline.verify_model(out / "model.float.onnx", out / "model.int8.onnx", val=tmp_path / "feeds", out=out)
    assert (report.passed, report.evidence) == (True, "built")
    assert {path.name for path in out.glob("*engine*")} == {ENGINE}
    assert trt_pipeline.check(out).passed
    assert not (out / "last-good").exists()


def test_a_plan_that_was_edited_but_not_replayed_is_not_believed(run, tmp_path):
    out = tmp_path / "out"
    share = run(backend="simulate", fp32=["conv1"]).quantization.share
    (out / "plan.json").write_text(
        (out / "plan.json").read_text().replace('"precision": "fp32"', '"precision": "int8"')
    )
    report = pipeline.verify_model(
        out / "model.float.onnx", out / "model.int8.onnx", val=tmp_path / "feeds", out=tmp_path / "v"
    )
    assert report.quantization.share == share < 1


def test_diff_explains_precisions_scales_metrics_and_policies(run, tmp_path):
    options = {"a": {}, "b": {"fp32": ["conv1"], "method": "percentile", "percentile": 99}, "c": {"target": "ppl-cuda"}}
    for name, chosen in options.items():
        run(name, backend="simulate", **chosen)
    assert not any(trt_pipeline.diff(tmp_path / "a", tmp_path / "a").sections.values())

    found = {
        title: "\n".join(lines) for title, lines in trt_pipeline.diff(tmp_path / "a", tmp_path / "b").sections.items()
    }
    assert re.search(r"1 Conv, int8 -> fp32 \(.*\): conv1", found["Precisions"])
    assert re.search(r"x: [\d.]+ -> [\d.]+ \(-", found["Activation scales"])
    assert f"{load_report(tmp_path / 'b' / 'report.json').evaluation.retention:.2%}" in found["Result"]
    assert ("method: none -> percentile" in found["Options"], found["Policy"]) == (True, "")

    other = trt_pipeline.diff(tmp_path / "a", tmp_path / "c").summary()
    for words in ("target: tensorrt -> ppl-cuda", "each layer's output too: no -> yes", "QuantizeLinear nodes: "):
        assert words in other
    with pytest.raises(InputError, match="holds no plan"):
        trt_pipeline.diff(tmp_path / "a", tmp_path / "feeds")


def documented_jobs():
    github, gitlab = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", CI_PAGE, re.DOTALL))
    jobs = {}
    for job in ("cpu", "gpu"):
        both = [step.get("run", "") for step in github["jobs"][job]["steps"]], gitlab[job]["script"]
        first, second = ([shlex.split(line)[1:] for line in lines if line.startswith("trt-pipeline")] for lines in both)
        assert first == second != []
        jobs[job] = first
    return jobs


def test_the_documented_ci_jobs_make_a_release(rtx, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_demo(tmp_path / "data", calib=16, val=8)[0], tmp_path)
    recipe = re.search(r"```toml\n(.*?)```", CI_PAGE, re.DOTALL)[1]
    # So few scenes cannot hold 99%, and a stand-in GPU has no speed.
    Path("release.toml").write_text(recipe.replace("0.99", "0.9") + 'effort = "fast"\n')
    monkeypatch.setattr("pipeline.verify.engine.engine_checks.EngineChecks.speedup", 2.0)
    jobs = documented_jobs()
    assert [execute(command) for command in jobs["cpu"]] == [0]
    shutil.rmtree("out/.trt-pipeline")
    monkeypatch.setattr("pipeline.execution.machine.find_gpu", REAL_FIND_GPU)
    request.getfixturevalue("classic")()
    assert [execute(command) for command in jobs["gpu"]] == [0, 0, 0]
    assert execute(["check", "release", "--require", "executed"]) == 0
