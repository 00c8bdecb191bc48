import json
import subprocess
import sys

import numpy as np
import pytest

from pipeline.cli import execute
from pipeline.stages import quantize
from tests.graphs import small_cnn
from tests.quantizing import Job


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
    assert not {"numpy", "onnx", "onnxruntime", "pipeline.stages"} & set(lines[-1].split())


def test_our_own_start_up_needs_no_pydantic():
    """Typer imports it to parse arguments, so `--help` cannot show this."""
    code = "import sys, pipeline.cli; print(*sys.modules)"
    assert "pydantic" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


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
