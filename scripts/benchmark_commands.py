"""Times each command and its Python function on your own cases, as a ratio to its floor.

    python scripts/benchmark_commands.py cases/detector cases/text --work bench/

A case is a folder with model.onnx, its data, and a recipe.toml that names `calib` and `val` and how to read them.
A command's floor reads the same data as the command, and runs the float model once on it. Where a command needs no
data, the floor only opens the model. Each row is a new process. Compare only within one run, on an idle machine.
"""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarking.measure import HERE, TRT_PIPELINE, Command, Failed, describe_machine, run_logged

CALL = "import json, sys, trt_pipeline; name, args, options = json.loads(sys.argv[1]); "
CALL += "print(getattr(trt_pipeline, name)(*args, **options).summary())"
FUNCTIONS = {"build": "build_engine", "verify": "verify_model", "calibrate": None}
FLOORS = {"open": [], "calib": ["."], "val": ["val"], "all": [".", "val"]}  # the folders of feeds that each reads
HEAD = "| Case | Row | Through | Floor s | Wall s | Ratio | Peak MB | Result |\n|---|---|---|---:|---:|---:|---:|---|"


@dataclass(frozen=True)
class Step:
    """Its arguments and options may hold {case}, {moved}, {images}, {release} and {out}."""

    command: str
    floor: str
    arguments: tuple[str, ...]
    options: dict[str, str] = field(default_factory=dict)


MODEL, QUANTIZED = "{case}/model.onnx", "{release}/model.int8.onnx"
FRESH = {"config": "{case}/recipe.toml", "out": "{out}"}
RELEASE = FRESH | {"out": "{release}"}
STEPS = {
    "calibrate": Step("calibrate", "calib", (MODEL,), FRESH),
    "fast": Step("quantize", "calib", (MODEL,), FRESH | {"effort": "fast"}),
    "quantize": Step("quantize", "calib", (MODEL,), FRESH),
    "for-a-gpu": Step("quantize", "calib", (MODEL,), FRESH | {"gpu": "t4"}),
    "run": Step("run", "all", (MODEL,), RELEASE),
    "again": Step("run", "all", (MODEL,), RELEASE),
    "moved": Step("run", "all", ("{moved}/model.onnx",), RELEASE | {"config": "{moved}/recipe.toml"}),
    "build": Step("build", "open", (QUANTIZED,), {"out": "{out}"}),
    "verify": Step("verify", "val", (MODEL, QUANTIZED), FRESH),
    "predict": Step("predict", "val", ("{release}", "{images}"), {"save": "{out}"}),
    "bench": Step("bench", "open", ("{release}",)),
    "accept": Step("accept", "open", ("{release}",), {"require": "built"}),
    "export": Step("export", "open", ("{release}",), {"format": "triton", "out": "{out}"}),
    "check": Step("check", "open", ("{release}",)),
    "diff": Step("diff", "open", ("{release}", "{release}")),
    "lint": Step("lint", "open", (QUANTIZED,)),
    "explain": Step("explain", "open", ("{release}",)),
}


class Case:
    def __init__(self, folder: Path, work: Path) -> None:
        self.folder, self.work = folder, work
        self.places = {name: work / name for name in ("moved", "images", "release", "out")} | {"case": folder}
        self.floors: dict[str, float] = {}
        shutil.rmtree(work, ignore_errors=True)
        feeds: Command = [sys.executable, HERE / "feeds.py", folder / "model.onnx", work / "feeds"]
        run_logged([*feeds, json.dumps({"config": str(folder / "recipe.toml")})], work / "feeds.log")
        self.validation = json.loads((work / "feeds/val/index.json").read_text("utf-8"))

    def floor(self, name: str) -> float:
        if name not in self.floors:
            feeds = [self.work / "feeds" / part for part in FLOORS[name]]
            command: Command = [sys.executable, HERE / "floor.py", self.folder / "model.onnx", *feeds]
            self.floors[name] = run_logged(command, self.work / f"floor-{name}.log").seconds
        return self.floors[name]

    def prepare(self, name: str) -> None:
        """Does what is not to be timed, and removes what the step must not reuse."""
        shutil.rmtree(self.places["out"], ignore_errors=True)
        if name == "run":
            shutil.rmtree(self.places["release"], ignore_errors=True)
        if name == "moved":
            shutil.copytree(self.folder, self.places["moved"], dirs_exist_ok=True)
        if name == "predict":
            self.places["images"].mkdir(exist_ok=True)
            for index, batch in enumerate(self.validation["images"]):
                for row, image in enumerate(map(Path, batch)):
                    shutil.copyfile(image, self.places["images"] / f"{index}-{row}{image.suffix}")

    def command(self, step: Step, through: str) -> Command:
        arguments = [argument.format_map(self.places) for argument in step.arguments]
        options = {key: value.format_map(self.places) for key, value in step.options.items()}
        if through == "python":
            function = FUNCTIONS.get(step.command, step.command)
            return [sys.executable, "-c", CALL, json.dumps([function, arguments, options])]
        flags = [f"--{key}={value}" for key, value in options.items()]
        return [*TRT_PIPELINE, step.command, *arguments, *flags]

    def offers(self, name: str, through: str) -> bool:
        if name == "predict" and self.validation["preprocessing"] is None:
            return False
        return through == "cli" or FUNCTIONS.get(name, name) is not None

    def row(self, name: str, through: str) -> str:
        step = STEPS[name]
        floor = self.floor(step.floor)
        self.prepare(name)
        # A failed gate is a result like any other.
        run = run_logged(self.command(step, through), self.work / f"{name}-{through}.log", (0, 1))
        result = self.verdict() if name == "run" else ""
        figures = f"{floor:.1f} | {run.seconds:.1f} | {run.seconds / floor:.2f} | {run.peak_mb:,.0f}"
        return f"| {self.folder.name} | {name} | {through} | {figures} | {result} |"

    def verdict(self) -> str:
        """Says what the time bought, since a quicker run must not keep less or plan a slower engine."""
        report = json.loads((self.places["release"] / "report.json").read_text("utf-8"))
        metric = report["evaluation"]["metric"]
        kept = metric["combined"] or metric
        verdict = f"{report['verdict']}, keeps {kept['retention']:.2%}"
        for estimate in report["estimates"][:1]:
            verdict += f", estimated at {estimate['fp16_ms'] / estimate['ms']:.2f} times FP16's speed"
        return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="folder for the results and logs")
    parser.add_argument("--rows", nargs="+", choices=STEPS, default=list(STEPS), help="those after run need run")
    parser.add_argument("--through", nargs="+", choices=["cli", "python"], default=["cli", "python"])
    options = parser.parse_args()
    print(f"{describe_machine()}.\n\n{HEAD}", flush=True)
    try:
        for folder in options.cases:
            case = Case(folder.resolve(), options.work.resolve() / "cases" / folder.resolve().name)
            for name in STEPS:
                for through in options.through:
                    if name in options.rows and case.offers(name, through):
                        print(case.row(name, through), flush=True)
    except Failed as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
