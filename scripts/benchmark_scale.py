"""Times `quantize` on generated models that are very long or very large, and `--help`.

    python scripts/benchmark_scale.py --work scale/

The large model needs about 10 GB of disk. The data is random, which is fine for timing and for nothing else.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarking.measure import HERE, TRT_PIPELINE, Command, Failed, describe_machine, run_logged

CASES = {"1,000 nodes": ("long", 1_000), "10,000 nodes": ("long", 10_000), "over 2 GB": ("large", 36)}
RUNS: dict[str, dict[str, list[str]]] = {
    "fast": {"fast": [], "fast, from saved statistics": ["--method", "mse"]},
    "standard": {"standard": []},
}
HELP_RUNS = 9


def quantize_rows(title: str, folder: Path, efforts: list[str]) -> list[str]:
    size = sum(path.stat().st_size for path in folder.glob("model.*")) / 1e6
    rows = []
    command: Command = [*TRT_PIPELINE, "quantize", folder / "model.onnx", "--calib", folder / "calib.npy"]
    for effort in efforts:
        for label, more in RUNS[effort].items():
            arguments: Command = [*command, "--effort", effort, *more, "--out", folder / "out"]
            run = run_logged(arguments, folder / f"{effort}.log")
            rows.append(f"| {title} ({size:,.0f} MB) | {label} | {run.seconds:.1f} | {run.peak_mb:,.0f} |")
        shutil.rmtree(folder / "out")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="folder for the models and logs")
    parser.add_argument("--efforts", nargs="+", choices=["fast", "standard"], default=["fast", "standard"])
    parser.add_argument("--kinds", nargs="+", choices=["long", "large"], default=["long", "large"])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    helps = [run_logged([*TRT_PIPELINE, "--help"], options.work / "help.log").seconds for _ in range(HELP_RUNS)]
    print(f"{describe_machine()}. `--help` takes {statistics.median(helps):.2f} s.\n")
    print("| Model | Effort | Wall s | Peak MB |\n|---|---|---:|---:|", flush=True)
    for title, (kind, count) in CASES.items():
        if kind in options.kinds:
            folder = options.work / f"{kind}-{count}"
            # In a process of its own: a child starts with its parent's peak memory on its record.
            subprocess.run([sys.executable, HERE / "generated.py", kind, str(count), folder], check=True)
            try:
                print(*quantize_rows(title, folder, options.efforts), sep="\n", flush=True)
            except Failed as error:
                print(error, file=sys.stderr)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
