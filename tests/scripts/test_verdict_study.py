import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.graphs import Net

SCRIPT = Path(__file__).parents[2] / "scripts" / "verdict_study.py"


def test_the_study_counts_the_passes_of_a_whole_and_of_a_noisy_model(tmp_path):
    rng = np.random.default_rng(0)
    weight, rows = rng.standard_normal((32, 10)), rng.standard_normal((120, 32), np.float32)
    np.savez(tmp_path / "val.npz", x=rows, labels=(rows @ weight).argmax(1))
    models = []
    for name, noise in (("float", 0), ("whole", 0.001), ("noisy", 0.5)):
        net = Net()
        logits = net.op("MatMul", net.input(shape=(1, 32)), net.const(weight + noise * rng.standard_normal((32, 10))))
        models.append(net.output(net.op("Softmax", logits)).save(tmp_path / f"{name}.onnx"))
    options = ["--val", tmp_path / "val.npz", "--work", tmp_path, "--sizes", "60", "--draws", "3", "--resamples", "20"]
    done = subprocess.run([sys.executable, SCRIPT, "models", *models, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split(" | ")[3:5] for line in done.stdout.splitlines()[-2:]] == [["3", "3"], ["0", "0"]]
