import subprocess
import sys
from pathlib import Path

import pytest

from tests.graphs import small_cnn

SCRIPT = Path(__file__).parents[2] / "scripts/benchmark_commands.py"


def test_a_command_and_its_function_are_timed_against_their_floor(tmp_path):
    net, case = small_cnn(), tmp_path / "small"
    net.save_feeds(case / "calib")
    net.save_feeds(case / "val")
    net.save(case / "model.onnx")
    (case / "recipe.toml").write_text('calib = "calib"\nval = "val"\neffort = "fast"\nbackend = "simulate"\n')
    command = [sys.executable, SCRIPT, case, "--work", tmp_path / "work", "--rows", "run", "predict", "check"]
    printed = subprocess.check_output(command, text=True)
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| small")]
    assert [row[1:3] for row in rows] == [["run", "cli"], ["run", "python"], ["check", "cli"], ["check", "python"]]
    assert rows[0][-1] == rows[1][-1] and rows[0][-1].startswith("pass, keeps 99.")
    for floor, seconds, ratio in (map(float, row[3:6]) for row in rows):
        assert ratio * floor == pytest.approx(seconds, abs=0.06 * (1 + ratio))
    assert "Verdict: PASS" in (tmp_path / "work/cases/small/run-python.log").read_text()
