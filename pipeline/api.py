"""The Python interface. Options are the command line's, with `_` for `-`; `config` names a TOML recipe.

A model is a path or an onnx.ModelProto. Data is a path, an array, a dict of arrays or any iterable of batches.
Each result has `passed` and `summary()`. Bad input raises InputError, and a failing machine MachineError.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.core.errors import InputError
from pipeline.core.files import given_path
from pipeline.core.keywords import Keywords, described_options
from pipeline.core.runtime.progress import warning_once

if TYPE_CHECKING:
    from onnx import ModelProto
    from typing_extensions import Unpack

    from pipeline.quantization.result import Quantized
    from pipeline.release.exporters import ExportOutcome
    from pipeline.release.manifest import ReleaseCheck
    from pipeline.serving.media import SavedPredictions
    from pipeline.serving.predictor import Predictor
    from pipeline.stages.accept import AcceptOutcome
    from pipeline.stages.bench import BenchOutcome
    from pipeline.stages.build import BuildOutcome
    from pipeline.stages.diff import Difference
    from pipeline.stages.explain import Explanation
    from pipeline.stages.lint import LintOutcome
    from pipeline.verify.report.schema import Report

Function = TypeVar("Function", bound=Callable[..., Any])


def _command(name: str) -> Callable[[Function], Function]:
    """Adds the command's options to a function's docstring, and has it give each warning once."""

    def decorate(function: Function) -> Function:
        function.__doc__ = f"{function.__doc__}\n\nOptions:\n{described_options(name)}"
        return warning_once(function)

    return decorate


@_command("run")
def run(model: str | Path | ModelProto, *, out: str | Path | None = None, **options: Unpack[Keywords]) -> Report | Any:
    """Calibrates, quantizes, builds and verifies. For several GPUs, the result has a report for each in `releases`."""
    from pipeline.stages.given import as_file, recipe_with_data
    from pipeline.stages.run import run_command

    with as_file(model, "MODEL", "model.onnx") as path:
        folder, recipe = recipe_with_data(out, options, "run")
        return run_command(path, folder, replace(recipe, model_in_memory=not _is_path(model)))


@_command("quantize")
def quantize(
    model: str | Path | ModelProto, *, out: str | Path | None = None, **options: Unpack[Keywords]
) -> Quantized | Any:
    """Writes model.int8.onnx and plan.json. For a list of GPUs, the result has one for each in `releases`."""
    from pipeline.stages.given import as_file, recipe_with_data
    from pipeline.stages.quantize import quantize_command

    with as_file(model, "MODEL", "model.onnx") as path:
        return quantize_command(path, *recipe_with_data(out, options, "quantize"))


@_command("build")
def build_engine(
    model: str | Path | ModelProto, *, out: str | Path | None = None, **options: Unpack[Keywords]
) -> BuildOutcome:
    """Builds an engine from any ONNX model, and audits it."""
    from pipeline.stages.build import build_command
    from pipeline.stages.given import as_file, recipe_with_data

    with as_file(model, "MODEL", "model.onnx") as path:
        return build_command(path, *recipe_with_data(out, options, "build"))


@_command("verify")
def verify_model(
    float_model: str | Path | ModelProto,
    candidate: str | Path | ModelProto,
    *,
    out: str | Path | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Gates a candidate, ONNX or engine, against the float model."""
    from pipeline.stages.given import as_file, recipe_with_data
    from pipeline.stages.verify import verify_command

    with (
        as_file(float_model, "FLOAT", "model.onnx") as first,
        as_file(candidate, "CANDIDATE", "candidate.onnx") as second,
    ):
        folder, recipe = recipe_with_data(out, options, "verify")
        in_memory = not (_is_path(float_model) and _is_path(candidate))
        return verify_command(first, second, folder, replace(recipe, model_in_memory=in_memory))


@_command("accept")
def accept(
    release: str | Path, *, engine: str | Path | None = None, served: bool = True, **options: Unpack[Keywords]
) -> AcceptOutcome:
    """Builds and checks the engine on the machine that will serve it, or checks the `engine` that another tool built.

    `require` is "executed" unless it is given. An engine is put where it is served only if it passes.
    """
    from pipeline.stages.accept import accept_command
    from pipeline.stages.given import recipe_for

    given = None if engine is None else given_path(engine, "--engine")
    return accept_command(given_path(release, "DIR"), given, recipe_for("accept", options), served)


@_command("bench")
def bench(
    release: str | Path, inputs: Any = None, *, check: bool = True, served: bool = True, **options: Unpack[Keywords]
) -> BenchOutcome:
    """Times `predict` by stage on these inputs or on generated ones, and the engine by batch, beside FP16."""
    from pipeline.stages.bench import bench_command
    from pipeline.stages.given import recipe_for

    return bench_command(given_path(release, "DIR"), inputs, recipe_for("bench", options), check, served)


@_command("export")
def export(
    release: str | Path,
    format: str,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> ExportOutcome:
    """Writes a release for a server, or its thresholds for other tools. `name` is the model's in Triton."""
    from pipeline.stages.export import export_command
    from pipeline.stages.given import given_keywords, recipe_for

    recipe = recipe_for("export", options)
    return export_command(given_path(release, "DIR"), format, _out_file(out), recipe, given_keywords(options), name)


@_command("check")
def check(release: str | Path, **options: Unpack[Keywords]) -> ReleaseCheck:
    """Checks a folder against its manifest, and its evidence against `require`. It writes nothing."""
    from pipeline.release.manifest import check_release
    from pipeline.stages.given import recipe_for

    return check_release(given_path(release, "DIR"), recipe_for("check", options).require)


def diff(first: str | Path, second: str | Path) -> Difference:
    """Compares two output folders: results, options, precisions and scales."""
    from pipeline.stages.diff import diff_command

    return diff_command(given_path(first, "DIR"), given_path(second, "DIR"))


@_command("lint")
def lint(
    model: str | Path | ModelProto, *, fix: bool = False, out: str | Path | None = None, **options: Unpack[Keywords]
) -> LintOutcome:
    """Checks Q/DQ against the rules of `target`. With `fix`, it writes a repaired copy to `out` or beside the model."""
    from pipeline.stages.given import as_file, recipe_for
    from pipeline.stages.lint import lint_command

    if fix and out is None and not _is_path(model):
        raise InputError("A model in memory has no folder for its repaired copy. Give `out`.")
    with as_file(model, "MODEL", "model.onnx") as path:
        return lint_command(path, fix, _out_file(out), recipe_for("lint", options).target)


def explain(release: str | Path, node: str | None = None) -> Explanation:
    """Describes an output folder's plan, or the nodes that match a name or a pattern."""
    from pipeline.stages.explain import explain_command

    return explain_command(given_path(release, "DIR"), node)


def _is_path(model: object) -> bool:
    return isinstance(model, str | PathLike)


def _out_file(out: str | Path | None) -> Path | None:
    return None if out is None else given_path(out, "--out")


def load(release: str | Path, *, check: bool = True, served: bool = True, **options: Unpack[Keywords]) -> Predictor:
    """Opens a release for `infer` and `predict`: its engine where that can run, and otherwise its simulation.

    `require="executed"` insists on the engine. `check=False` also opens a release that failed or was altered, a folder
    without a verdict, or an ONNX file. `runner`, `plugin` and `decoder` are as for `verify`. Options of preprocessing
    apply where there is no deploy.json, and must agree with it where there is one. With `served=False`, `predict` runs
    the model itself in place of the served graph.
    """
    from pipeline.core.recipe_file import make_recipe
    from pipeline.stages.load import load_command

    return load_command(given_path(release, "DIR"), make_recipe(**options), check, served)


@_command("predict")
def predict(
    release: str | Path,
    inputs: str | Path | int | Sequence[str | Path | int],
    *,
    save: str | Path,
    check: bool = True,
    served: bool = True,
    iou: float | None = None,
    max_det: int | None = None,
    **options: Unpack[Keywords],
) -> SavedPredictions:
    """Runs a release on images, recordings, folders, videos, a camera or a stream, and writes drawn results and JSON.

    `classes` lists the classes to keep, or is a file that renames them all. The other options are those of `load`.
    """
    from pipeline.serving.media import predict_files

    classes: Any = options.get("classes")
    renames = isinstance(classes, PathLike) or (isinstance(classes, str) and os.path.isfile(classes))  # noqa: PTH113
    kept = None if renames else options.pop("classes", None)
    places = [inputs] if isinstance(inputs, str | PathLike | int) else list(inputs)
    with load(release, check=check, served=served, **options) as predictor:
        return predict_files(predictor, places, given_path(save, "--save"), iou=iou, classes=kept, max_det=max_det)
