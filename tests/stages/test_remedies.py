"""Pasting the command that a failed run prints."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.cli import execute
from pipeline.core.options import GateLimits
from pipeline.core.recipe import Recipe
from pipeline.demo.dataset import write_demo
from pipeline.verify.engine.audit import Audit, NodeAudit
from pipeline.verify.findings import checked
from pipeline.verify.gate.invocation import Invocation
from pipeline.verify.gate.remedies import next_step
from pipeline.verify.gate.verdict import apply_gate
from tests.graphs import Net, small_cnn
from tests.quantization.test_search import planted
from tests.quantizing import Job
from tests.reports import findings

pytest_plugins = ["tests.standins.machine"]
pytestmark = pytest.mark.usefixtures("few_resamples")
VAL, OUT = "Ann's val $data", 'the "out" folder'
DATA = f"--val {shlex.quote(VAL)} --out {shlex.quote(OUT)}"
RUN = f"run model.onnx --calib calib {DATA} --backend simulate"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(net, draw=None, draw_val=None):
    job = Job(net, Path(), draw, 32)
    net.save_feeds(Path(VAL), 16, draw_val or draw)
    return job


def paste(command):
    """A real shell splits the words."""
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    program, *words = printed.splitlines()
    assert program == "trt-pipeline"
    return execute(words)


def stored(folder=OUT):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.fixture
def failing(capsys):
    """Runs a command in which a check must fail, and returns the remedy and the command that it prints."""

    def run(line, check):
        capsys.readouterr()
        assert execute(shlex.split(line)) == 1
        printed = capsys.readouterr().out
        assert check in stored()["next_step"]["checks"]
        return [re.search(rf"^  {label} +(.*)", printed, re.MULTILINE)[1] for label in ("Remedy", "Next")]

    return run


@pytest.mark.parametrize(
    ("options", "check", "words"),
    [
        ("--effort fast", "metric", "without --effort"),
        ("--min-int8 0.95", "search", "--min-int8 keeps the search"),
    ],
)
def test_a_harmful_layer_is_mended(failing, options, check, words):
    save(planted("offset", 1, 3))
    remedy, command = failing(f"{RUN} {options}", check)
    assert words in remedy and "may not be enough" in remedy and paste(command) == 0


@pytest.mark.parametrize(
    ("options", "check", "words"),
    [
        ("--min-retention 0.99999", "metric", "No option is likely"),
        ("--min-sqnr 45", "output-error", "or ship FP16"),
        ("--effort fast --fp32 conv1 --min-int8 0.9", "int8-share", "accept it with --min-int8"),
        ("--effort fast --min-speedup 1.2", "speedup", "without --min-speedup"),
        ("--effort fast --max-class-drop 1", "worst-class", "without --max-class-drop"),
    ],
)
def test_a_limit_that_is_missed(failing, options, check, words):
    save(small_cnn())
    remedy, command = failing(f"{RUN} {options}", check)
    assert words in remedy and paste(command) == 0


@pytest.mark.parametrize(
    ("recipe", "keeps_file"),
    [
        ('effort = "fast"\n[[overrides]]\nnode = "conv0"\nprecision = "fp32"', True),
        ('effort = "fast"\nmethod = "max"', False),  # no flag undoes a method
    ],
)
def test_a_recipe_file_keeps_its_effect(failing, recipe, keeps_file):
    save(planted("offset", 1, 3))
    Path("my recipes").mkdir()
    Path("my recipes/r.toml").write_text(f'calib = "../calib"\nbackend = "simulate"\n{recipe}')
    _, command = failing(f"run model.onnx --config 'my recipes/r.toml' {DATA}", "metric")
    before = stored()["recipe"]
    assert ("--config" in command, "--calib" in command) == (keeps_file, not keeps_file)
    assert paste(command) == 0
    assert stored()["recipe"] == before | {"effort": "standard", "method": None}


def test_each_of_several_gpus_has_its_own_command_and_a_shared_warning_shows_once(capsys):
    job = save(small_cnn())
    Path("r.toml").write_text(
        'gpu = ["l4", "t4"]\nout = "out"\nmin_speedup = 1.2\n[[overrides]]\nnode = "conv0"\nmethod = "max"'
    )
    line = f"run model.onnx --calib calib --val {job.calib} --backend simulate --effort fast --precision int8"
    assert execute([*line.split(), "--config", "r.toml"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("validation samples are in the calibration data") == 1
    assert printed.count("First remove min_speedup from r.toml.") == 2
    Path("r.toml").write_text(Path("r.toml").read_text().replace("min_speedup = 1.2", ""))
    assert paste(re.findall(r"^  Next +(.*)", printed, re.MULTILINE)[1]) == 0
    assert (stored("out/l4")["verdict"], stored("out/t4")["verdict"]) == ("fail", "pass")


def closeness(outputs, reference, sample):
    return 100 / (1 + sum(np.mean((outputs[name] - reference[name]) ** 2) for name in reference))


@pytest.mark.parametrize("in_memory", ["model", "calib", "metric"])
def test_a_call_with_objects_is_told_the_keywords_to_change(in_memory):
    job = save(small_cnn())
    given = {"model": job.model, "calib": job.calib, "val": VAL, "out": OUT, "backend": "simulate", "effort": "fast"}
    objects = {"model": onnx.load(job.model), "calib": job.unseen, "metric": closeness}
    given |= {in_memory: objects[in_memory], "min_speedup": 1.2}
    report = pipeline.run(**given)
    changes = re.search(r"Call `run` with the same options, but (.*)\.", report.summary())[1]
    assert not report.command and pipeline.run(**given | eval(f"dict({changes})")).passed


def test_the_layer_at_fault_joins_those_that_are_kept_in_float(failing):
    net = Net()
    weight = net.kernel(k=1)
    shifted = net.op("Abs", net.op("Add", net.block(net.block(net.input())), net.const(150)))
    harmful = net.conv(shifted, k=1, weight=weight, bias=-150 * weight.sum((1, 2, 3)), name="harmful")
    save(net.output(net.conv(harmful, k=1)))
    remedy, command = failing(f"{RUN} --search-retention 0.5 --min-sqnr -99 --fp32 conv0", "metric")
    assert remedy.startswith("Keep harmful in float.") and "--fp32 conv0 --fp32 harmful" in command
    assert paste(command) == 0


def test_a_detector_that_fails_every_accuracy_check_is_mended(failing):
    write_demo(Path(), calib=32, val=48)
    data = f"--calib data.yaml --val data.yaml --out {shlex.quote(OUT)} --min-retention 0.95"
    remedy, command = failing(f"run model.onnx {data} --backend simulate --percentile 90 --effort fast", "metric")
    checks = {"worst-class", "precision", "recall", "score-drift", "output-error", "worst-case"}
    assert checks < set(stored()["next_step"]["checks"]) and "without --effort, --percentile" in remedy
    assert paste(command) == 0


def test_a_regression_is_shown_by_diff(failing, capsys):
    save(small_cnn())
    assert execute(shlex.split(f"{RUN} --effort fast --fp32 conv1 --fp32 conv2")) == 0
    _, command = failing(f"{RUN} --effort fast --baseline {shlex.quote(OUT)} --max-regression 0", "baseline")
    assert paste(command) == 0 and "conv1" in capsys.readouterr().out


def test_a_model_without_an_engine_is_built_and_then_passes(failing, rtx):
    save(small_cnn()).quantize(OUT, effort="fast")
    line = f"verify model.onnx {shlex.quote(f'{OUT}/model.int8.onnx')} {DATA} --require built"
    assert paste(failing(line, "evidence")[1]) == 0
    assert execute(shlex.split(line)) == 0


def test_longer_text_than_the_engine_takes_fails_until_it_is_built_for(failing, rtx):
    net = Net()
    net.output(net.linear(net.input(shape=(1, "tokens", 32))))

    def text(low, high):
        return lambda: {"x": net.rng.standard_normal((1, net.rng.integers(low, high), 32), np.float32)}

    save(net, text(8, 19), text(10, 40))
    _, command = failing(f"run model.onnx --calib calib {DATA} --max-shapes x:1x20x32", "profile")
    assert paste(command) == 0 and "Profile" in Path(OUT, "summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("check", ["audit", "lint"])
def test_a_graph_that_tensorrt_misreads_is_sent_to_lint(check, capsys):
    save(small_cnn()).quantize(OUT, effort="fast")
    mismatch = NodeAudit(planned="int8", built="fp32", status="mismatch", note="runs in fp32")
    audit = Audit(status="fail", kernels=3, nodes={"conv1": mismatch}) if check == "audit" else None
    report = apply_gate(findings(audit=audit), Recipe().view(GateLimits), [checked("lint", False, "A fault.", "")])
    step = next_step(report, None, Invocation(Path("model.onnx"), None, {"out": OUT}))
    assert step.checks == [check] and paste(step.command) == 0 and "model.int8.onnx" in capsys.readouterr().out


def test_another_tools_model_is_quantized_anew(failing):
    foreign, net = Net(), Net()
    weight = net.kernel()
    net.output(net.conv(net.input(), weight=weight, bias=np.zeros(16)))
    coarse = foreign.qdq(foreign.input(), 1.0)
    foreign.output(foreign.conv(coarse, weight=foreign.qdq(foreign.const(weight), 0.005), bias=np.zeros(16)))
    foreign.save(Path("theirs.onnx"))
    save(net)
    remedy, command = failing(f"verify model.onnx theirs.onnx --calib calib {DATA} --backend simulate", "metric")
    assert "--fp32" not in remedy and paste(command) == 0


def test_verify_knows_what_its_candidate_was_calibrated_on_and_keeps_that_out_of_the_files(failing, tmp_path):
    save(planted("offset", 1, 3)).quantize(OUT, effort="fast")
    _, command = failing(
        f"verify model.onnx {shlex.quote(f'{OUT}/model.int8.onnx')} {DATA} --backend simulate", "metric"
    )
    assert str(tmp_path) in command and str(tmp_path) not in Path(OUT, "report.json").read_text()
    assert paste(command) == 0


def test_a_plan_from_elsewhere_keeps_its_options_and_asks_for_data():
    job = save(small_cnn())
    plan = job.quantize("first", effort="fast", target="onnxruntime").folder / "plan.json"
    shutil.rmtree("first/.trt-pipeline")
    step = pipeline.run(job.model, plan=plan, val=job.calib, out=OUT, min_retention=0.99999).next_step
    assert "--target onnxruntime" in step.command and "--plan" not in step.command
    assert "--calib CALIBRATION_DATA" in step.command and "CALIBRATION_DATA" in step.text


def test_a_program_that_is_not_on_the_path_is_named_as_it_was_started(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "argv", ["my venv/bin/trt-pipeline"])
    save(small_cnn())
    assert execute(shlex.split(f"{RUN} --effort fast --min-speedup 1.2")) == 1
    assert " 'my venv/bin/trt-pipeline' run model.onnx " in capsys.readouterr().out


@pytest.mark.parametrize(("flag", "wrong"), [("--gpu", "4090"), ("--gpu", "NVIDIA A100"), ("--fp32", "CONV")])
def test_what_an_error_suggests_can_be_pasted(flag, wrong, capsys):
    save(small_cnn())
    command = shlex.split("quantize model.onnx --calib calib --out out --effort fast")
    assert execute([*command, flag, wrong]) == 2
    suggested = shlex.split(re.search(r"Did you mean (.*)\?", capsys.readouterr().err)[1])
    assert execute([*command, flag, suggested[-1]]) == 0


def test_data_in_the_models_place_is_not_called_a_truncated_model(capsys):
    Path("data.yaml").write_text("train: images")
    assert execute(shlex.split("run data.yaml --calib model.onnx --out out")) == 2
    assert "data.yaml is not an ONNX model" in capsys.readouterr().err


def test_the_command_that_the_demo_names_has_its_options(monkeypatch, capsys):
    monkeypatch.setattr("pipeline.stages.demo.write_demo", lambda folder: write_demo(folder, calib=8, val=8))
    status = execute(shlex.split("demo --effort fast --backend simulate"))
    command = shlex.split(re.search("drawn shapes: .*? (run .*)", capsys.readouterr().err)[1])
    assert execute(command) == status
    assert "quantize: inputs unchanged" in capsys.readouterr().err
