"""What can be benchmarked, and the command and environment of each row."""

import fnmatch
import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarking.measure import HERE, TRT_PIPELINE, Command, Failed, Measurement, last_line, run_logged
from pipeline.quantization.sequence import switches

REQUIREMENTS = {"modelopt": ("nvidia-modelopt[onnx]",), "onnxruntime": ("onnxruntime", "onnx", "sympy")}
DISTRIBUTIONS = {"ours": "trt-pipeline", "modelopt": "nvidia-modelopt"}


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    tool: Literal["floor", "ours", "modelopt", "onnxruntime"]
    arguments: tuple[str, ...] = ()
    whole_job: bool = False  # it reads the validation data too
    after: str | None = None  # the row whose output folder it runs into again


EXCLUDING = Row("modelopt-excluding", "ModelOpt, max, chosen nodes float", "modelopt", ("--method", "max"))
ALL_ROWS = (
    Row("floor", "Floor: decode and one float forward pass", "floor"),
    Row("fast", "trt-pipeline, fast", "ours", ("--effort", "fast")),
    Row("standard", "trt-pipeline, standard", "ours"),
    Row("standard-fp32", "trt-pipeline, standard, FP32 remainder", "ours", ("--float", "fp32")),
    Row("floor-run", "Floor of calibration and validation data", "floor", whole_job=True),
    Row("run", "trt-pipeline run", "ours", whole_job=True),
    Row("run-again", "run again, with another budget", "ours", ("--min-retention", "0.98"), True, "run"),
    # The search would make up for what is missing, so these rows leave it out too.
    *(
        Row(f"without-{name}", f"standard without {name}", "ours", ("--without", name, "--without", "search"))
        for name in switches()
    ),
    Row("modelopt-max", "ModelOpt, max", "modelopt", ("--method", "max")),
    Row("modelopt-entropy", "ModelOpt, entropy (its default)", "modelopt", ("--method", "entropy")),
    EXCLUDING,
    Row("onnxruntime", "ONNX Runtime, min-max, default operators", "onnxruntime"),
    Row("onnxruntime-weighted", "ONNX Runtime, min-max, Conv, Gemm and MatMul", "onnxruntime", ("--weighted-only",)),
)
USUAL_ROWS = ["floor", "fast", "standard", "modelopt-*", "onnxruntime*"]


def select_rows(patterns: Sequence[str], with_exclusions: bool) -> list[Row]:
    offered = {row.name: row for row in ALL_ROWS if with_exclusions or row is not EXCLUDING}
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(offered, pattern)]:
        raise Failed(
            f"No row is called {unknown[0]}. Choose from {', '.join(offered)}; with --exclude, {EXCLUDING.name}."
        )
    names = {name for pattern in patterns for name in fnmatch.filter(offered, pattern)}
    needed = {offered[name].after for name in names}
    return [row for name, row in offered.items() if name in names or name in needed]


@dataclass
class Bench:
    model: Path
    calib: Path
    val: Path | None
    work: Path
    data_options: dict[str, str]
    pythons: dict[str, Path | None]
    exclude: list[str]

    @property
    def feeds(self) -> Path:
        return self.work / "feeds"

    @property
    def data_flags(self) -> list[str]:
        return [word for key, value in self.data_options.items() for word in (f"--{key}", value)]

    def folder(self, row: Row) -> Path:
        return self.work / "rows" / row.name

    def candidate(self, row: Row) -> Path:
        return self.work / "rows" / (row.after or row.name) / "quantized" / "model.int8.onnx"

    def log(self, row: Row, step: str) -> Path:
        return self.folder(row) / f"{step}.log"

    def prepare(self) -> int:
        """Writes the preprocessed data for the peers, and returns the number of samples."""
        _empty(self.feeds)
        options = self.data_options | {"calib": str(self.calib)}
        if self.val:
            options["val"] = str(self.val)
        command: Command = [sys.executable, HERE / "feeds.py", self.model, self.feeds, json.dumps(options)]
        run_logged(command, self.work / "feeds.log")
        return int(json.loads((self.feeds / "index.json").read_text("utf-8"))["samples"])

    def measure(self, row: Row) -> Measurement:
        """With status 1 trt-pipeline missed its budget: a model that it wrote all the same still counts."""
        log = self.log(row, "quantize")
        measured = run_logged(self._fresh_command(row), log, (0, 1) if row.tool == "ours" else (0,))
        if row.tool != "floor" and not self.candidate(row).is_file():
            raise Failed(f"no model was written: {last_line(log)} ({log})")
        return measured

    def _fresh_command(self, row: Row) -> Command:
        """Empties the row's folder, so that nothing is reused, and makes ready all that is not to be timed."""
        _empty(self.folder(row))
        out = self.candidate(row)
        if row.whole_job and self.val is None:
            raise Failed("it needs --val")
        if row.tool == "floor":
            return [sys.executable, HERE / "floor.py", self.model, self.feeds, *[self.feeds / "val"] * row.whole_job]
        if row.tool == "ours":
            paths: Command = [self.model, "--calib", self.calib, "--out", out.parent]
            command = ["run", "--val", str(self.val)] if row.whole_job else ["quantize"]
            return [*TRT_PIPELINE, *command, *paths, *self.data_flags, *row.arguments]
        copy = shutil.copytree(self.feeds / "model", out.parent) / "model.onnx"  # ModelOpt can rewrite its input
        exclusions = ["--exclude", *self.exclude] if row is EXCLUDING else []
        return [self.python(row.tool), HERE / "peer.py", row.tool, copy, self.feeds, out, *row.arguments, *exclusions]

    def python(self, tool: str) -> Path:
        """The interpreter that was given, or that of an environment which is made on first use."""
        if given := self.pythons.get(tool):
            return given
        home = self.work / "environments" / tool
        python, ready, log = home / "bin" / "python", home / "ready", home.with_suffix(".log")
        if not ready.exists():
            print(f"Installing {' '.join(REQUIREMENTS[tool])} in {home}", file=sys.stderr)
            run_logged([sys.executable, "-m", "venv", "--clear", home], log)
            run_logged([python, "-m", "pip", "install", *REQUIREMENTS[tool]], log)
            ready.touch()
        return python

    def version(self, row: Row) -> str:
        name = DISTRIBUTIONS.get(row.tool)
        code = f"import importlib.metadata as m; print(m.version({name!r}))"
        code = code if name else "import onnxruntime; print(onnxruntime.__version__)"  # it has several distributions
        log = self.log(row, "version")
        found = run_logged([sys.executable if row.tool == "ours" else self.python(row.tool), "-c", code], log, (0, 1))
        return "unknown" if found.status else last_line(log)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
