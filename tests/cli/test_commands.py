import json
import re
import subprocess
import sys

import numpy as np
import pytest
import typer

from pipeline.cli import execute
from pipeline.cli.commands import app
from pipeline.stages import quantize
from tests.graphs import small_cnn
from tests.quantizing import Job

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(small_cnn(), tmp_path)


def command(line):
    return execute(line.split())


def test_help_imports_nothing_heavy():
    code = "import sys, pipeline.cli; pipeline.cli.execute(['run', '--help']); print(*sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert any("--min-retention" in line for line in lines)
    assert not {"numpy", "onnx", "onnxruntime", "pipeline.stages", "pydantic", "rich"} & set(lines[-1].split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_a_few_options_and_an_example_and_lists_every_flag_once(name, capsys):
    assert execute([name, "--help"]) == 0
    text = capsys.readouterr().out
    main = text.partition("Main options:")[2].partition("\n\n")[0]
    assert main.count("\n  --") <= 12
    flags = [each.opts[0] for each in COMMANDS[name].params if each.opts[0].startswith("--")]
    assert sorted(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) == sorted(flags)
    COMMANDS[name].make_context(name, re.search(rf"Example: trt-pipeline {name} (.*)", text)[1].split())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run model.onnx --int8", "Give --precision int8."),
        ("run model.onnx --data=data.yaml", "Give --calib DATA and --val DATA."),
        ("quantize model.onnx --data data.yaml", "Give --calib DATA."),
        ("run model.onnx --out out --min-retention 99", "--min-retention is 99. Give a value between 0 and 1"),
        ("run model.onnx --out out --float half", "--float is 'half'. Give 'fp32' or 'fp16'."),
        ("run model.onnx --out out --max-samples 0", "--max-samples is 0. It must be greater than or equal to 1."),
    ],
)
def test_a_usual_mistake_is_told_what_to_type(line, words, capsys):
    assert command(line) == 2
    assert words in capsys.readouterr().err


def test_run_without_val_holds_data_back_and_says_so(job, capsys):
    assert command("run model.onnx --calib calib --out out --backend simulate") == 0
    report = json.loads((job.folder / "out/report.json").read_text())
    assert (report["verdict"], report["evidence"]) == ("pass", "simulated")
    assert "held back" in capsys.readouterr().out
    assert not list(job.folder.glob("out/*.engine"))


def test_a_recipe_can_hold_every_option_and_flags_win(job):
    (job.folder / "r.toml").write_text(
        'calib = "calib"\nout = "out"\neffort = "fast"\nfp32 = ["conv0"]\nmin_int8 = 0.9'
    )
    assert command("quantize model.onnx --config r.toml") == 1
    assert command("quantize model.onnx --config r.toml --min-int8 0.5") == 0


@pytest.mark.parametrize(
    ("line", "damage", "words"),
    [
        ("model.onnx --calib calib", lambda job: job.model.write_bytes(job.model.read_bytes()[:999]), "model.onnx"),
        ("model.onnx --calib calib", lambda job: [path.unlink() for path in job.calib.iterdir()], "calib"),
        (
            "model.onnx --calib calib",
            lambda job: np.savez(job.calib / "odd.npz", x=np.full((1, 16, 8, 8), np.nan)),
            "odd.npz",
        ),
        ("model.onnx --calib calib", lambda job: np.savez(job.calib / "odd.npz", x=np.ones((1, 16, 8, 7))), "odd.npz"),
        (
            "model.onnx --calib calib",
            lambda job: np.savez(job.calib / "odd.npz", y=np.ones(3), z=np.ones(3)),
            "odd.npz",
        ),
        ("missing.onnx --calib calib", None, "missing.onnx"),
        ("model.onnx", None, "--calib"),
        ("model.onnx --calib calib --effort slow", None, "'fast' or 'standard'"),
        ("model.onnx --calib calib --target gpu", None, "tensorrt-dla"),
    ],
)
def test_bad_input_exits_2_with_its_name_and_writes_nothing(job, capsys, line, damage, words):
    if damage:
        damage(job)
    assert command(f"quantize {line} --out out") == 2
    assert words in capsys.readouterr().err
    assert not (job.folder / "out").exists()


def test_a_fault_of_ours_is_never_mistaken_for_a_failed_gate(job, capsys, monkeypatch):
    monkeypatch.setattr(quantize, "Planner", None)
    assert command("quantize model.onnx --calib calib --out out") == 3
    assert "Please report it" in capsys.readouterr().err


def test_explain_shows_the_plan_and_one_nodes_quantizers(job, capsys):
    job.quantize(fp32="conv3")
    assert command("explain out") == 0
    assert "kept in FP32 on request" in capsys.readouterr().out
    assert command("explain out conv1") == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "activation:relu0_out" in lines["input"] and "activation:relu1_out" in lines["output"]
    assert "16 scales on axis 0" in lines["weight"]
    assert command("explain out conv9") == 2
