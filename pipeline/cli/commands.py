"""The commands. Each imports its stage only when it runs, so that `--help` answers at once."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import typer

from pipeline import api
from pipeline.cli.flags import Command, CommandsUnderHeadings, OptionsUnderHeadings, add_flags
from pipeline.core.files import given_path
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import warning_once
from pipeline.core.wording import PROGRAM, printable_lines

app = typer.Typer(
    name=PROGRAM,
    cls=CommandsUnderHeadings,
    help="From a float ONNX model to a verified INT8 TensorRT engine.",
    epilog=(
        "`trt-pipeline COMMAND --help` lists a command's options.\n\n"
        "Exit status: 0 passed, 1 a gate or lint failed, 2 bad input, 3 the environment or the builder failed."
    ),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
START, STEPS, SERVE, INSPECT = "Start here", "One stage at a time", "Serve a release", "Inspect"
# Paths arrive as text, since Path("") cannot be told from the working folder.
MODEL = typer.Argument(metavar="MODEL", help="An ONNX file.")
FOLDER = typer.Argument(metavar="DIR", help="The --out folder of an earlier command.")
CHECK = typer.Option(True, help="Refuse a release that failed or was altered.")
SERVED = typer.Option(True, help="Run the served graph, where the release has one.")


class Outcome(Protocol):
    """A command's result: `passed` sets the exit status, and `summary` is printed."""

    @property
    def passed(self) -> bool: ...

    def summary(self) -> str: ...


def _command(heading: str, example: str, first: str = "", **own_help: str) -> Callable[[Command], Command]:
    """Makes a function a command, listed under `heading`. `first` names the options that its help opens with."""

    def register(function: Command) -> Command:
        add_flags(function, first.split(), own_help)
        text = f"{function.__doc__}\n\n\b\nExample: {PROGRAM} {function.__name__} {example}"  # \b stops wrapping
        return app.command(cls=OptionsUnderHeadings, help=text, rich_help_panel=heading)(function)

    return register


def as_typed(text: str) -> str:
    """Returns the text with its commands spelt as this program was started, where it is not on the PATH."""
    started = Path(sys.argv[0])
    if shutil.which(PROGRAM):
        return text
    if started.name == PROGRAM:
        program = shlex.quote(sys.argv[0])
    elif started.match("pipeline/__main__.py"):
        program = shlex.join([sys.executable, "-m", "pipeline"])
    else:
        return text
    names = "|".join(command.callback.__name__ for command in app.registered_commands if command.callback)
    return re.sub(rf"(?<![^\s`]){PROGRAM}(?= (?:{names})\b)", lambda _: program, text)


def _finish(outcome: Outcome) -> None:
    typer.echo(printable_lines(as_typed(outcome.summary())))
    raise typer.Exit(0 if outcome.passed else 1)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != []}


def _recipe(options: dict[str, Any]) -> Recipe:
    from pipeline.core.recipe_file import make_recipe

    return make_recipe(**_given(options))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"trt-pipeline {version('trt-pipeline')}")
        raise typer.Exit


@app.callback()
def _root(
    _: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Holds the options that come before a command."""


@_command(START, "--out out/demo", "out gpu precision effort", out="The output folder. [default: out/demo]")
def demo(**options: Any) -> None:
    """Try the whole job on a small detector. It needs no files and no GPU."""
    from pipeline.stages.demo import demo_command

    recipe = _recipe(options)
    _finish(warning_once(demo_command)(recipe.out or Path("out/demo"), recipe))


@_command(
    START,
    "model.onnx --calib data.yaml --val data.yaml --out out",
    "calib val out max_samples preprocess gpu min_retention effort config",
    val="Validation data, with labels or without. [default: a part of --calib, held back]",
)
def run(model: str = MODEL, **options: Any) -> None:
    """Quantize a model, build its engine, and say whether to ship it."""
    _finish(api.run(model, **_given(options)))


@_command(START, "--require built", require="Fail unless this machine can reach this evidence. [default: simulated]")
def doctor(**options: Any) -> None:
    """Say what is installed and what can be proven here."""
    from pipeline.cli.doctor import doctor_command

    _finish(doctor_command(_recipe(options)))


@_command(STEPS, "model.onnx --calib images/ --out out", "calib out max_samples preprocess config")
def calibrate(model: str = MODEL, **options: Any) -> None:
    """Run the float model on data, and save the range of every tensor."""
    from pipeline.core.recipe_file import output_folder
    from pipeline.stages.calibrate import calibrate_command

    recipe = _recipe(options)
    _finish(warning_once(calibrate_command)(given_path(model, "MODEL"), output_folder(recipe), recipe))


@_command(
    STEPS, "model.onnx --calib images/ --out out", "calib out max_samples preprocess gpu min_retention effort config"
)
def quantize(model: str = MODEL, **options: Any) -> None:
    """Insert Q/DQ, and write model.int8.onnx and plan.json."""
    _finish(api.quantize(model, **_given(options)))


@_command(STEPS, "out/model.int8.onnx --out out", "out backend max_batch size config")
def build(model: str = MODEL, **options: Any) -> None:
    """Build and audit an engine from any ONNX file."""
    _finish(api.build_engine(model, **_given(options)))


@_command(
    STEPS,
    "model.onnx out/model.int8.onnx --val data.yaml --out out",
    "val out preprocess min_retention require config",
    val="Validation data, with labels or without. [required]",
    calib="The calibration data, to check it against --val.",
)
def verify(
    float_model: str = typer.Argument(metavar="FLOAT", help="The float ONNX model."),
    candidate: str = typer.Argument(metavar="CANDIDATE", help="An ONNX file or an engine, from any tool."),
    **options: Any,
) -> None:
    """Compare a quantized model or an engine with the float model."""
    _finish(api.verify_model(float_model, candidate, **_given(options)))


@_command(SERVE, "out photos/ --save seen", "conf")
def predict(
    folder: str = FOLDER,
    inputs: list[str] = typer.Argument(
        metavar="INPUT...", help="Images, videos, recordings, folders, a camera or a URL."
    ),
    save: str = typer.Option(..., metavar="DIR", help="The folder for the drawn results and their JSON."),
    iou: float | None = typer.Option(None, metavar="N", help="The threshold of NMS. [default: 0.7]"),
    classes: str | None = typer.Option(
        None, metavar="NAME,...|FILE", help="Keep only these classes, by name or index. A file renames them all."
    ),
    max_det: int | None = typer.Option(None, metavar="N", help="The most detections in an image. [default: 300]"),
    check: bool = CHECK,
    served: bool = SERVED,
    **options: Any,
) -> None:
    """Run a release on images, videos or recordings."""
    given = _given(options | {"iou": iou, "classes": classes, "max_det": max_det})
    _finish(api.predict(folder, inputs, save=save, check=check, served=served, **given))


@_command(SERVE, "out photos/")
def bench(
    folder: str = FOLDER,
    inputs: list[str] | None = typer.Argument(
        None, metavar="[INPUT...]", help="Images, videos, recordings and folders, or texts. [default: generated ones]"
    ),
    check: bool = CHECK,
    served: bool = SERVED,
    **options: Any,
) -> None:
    """Time a frame by stage, and the engine by batch, beside FP16."""
    _finish(api.bench(folder, inputs or None, check=check, served=served, **_given(options)))


@_command(
    SERVE,
    "out --val images/",
    "val require min_speedup config",
    require="The least evidence that may pass. [default: executed]",
    val="Data to compare the engine with its simulation on. [default: generated inputs]",
    max_samples="Compare on at most this many samples. [default: 100]",
)
def accept(
    folder: str = typer.Argument(metavar="DIR", help="A release, or an export for a server."),
    engine: str | None = typer.Option(None, metavar="FILE", help="Check this engine, which another tool built."),
    served: bool = typer.Option(True, help="Build the served graph's engine too."),
    **options: Any,
) -> None:
    """Build and check the engine on the machine that will serve it."""
    _finish(api.accept(folder, engine=engine, served=served, **_given(options)))


@_command(
    SERVE,
    "out --format triton",
    "config",
    calib="Data to take thresholds from. [default: the release's statistics]",
    val="Data to gate the server's model on. [default: the release's]",
)
def export(
    folder: str = FOLDER,
    kind: str = typer.Option(
        ...,
        "--format",
        metavar="NAME",
        help="trt-cache, thresholds, thresholds-onnx, ultralytics, triton, triton-served, triton-python or deepstream.",
    ),
    out: str | None = typer.Option(
        None, metavar="PATH", help="Where to write it. [default: a file in DIR, or DIR-triton or DIR-deepstream]"
    ),
    name: str | None = typer.Option(
        None, "--name", metavar="NAME", help="The model's name in Triton. [default: its file's]"
    ),
    **options: Any,
) -> None:
    """Write the release for a server, or thresholds for other tools."""
    _finish(api.export(folder, kind, out=out, name=name, **_given(options)))


@_command(INSPECT, "out")
def explain(
    folder: str = FOLDER, node: str | None = typer.Argument(None, metavar="[NODE]", help="A name or pattern.")
) -> None:
    """Show each layer's precision and its reason, or one node's scales."""
    _finish(api.explain(folder, node))


@_command(INSPECT, "old new")
def diff(first: str = FOLDER, second: str = typer.Argument(metavar="DIR", help="Another such folder.")) -> None:
    """Compare two runs: precisions, scales, metrics."""
    _finish(api.diff(first, second))


@_command(INSPECT, "out --require built")
def check(folder: str = FOLDER, **options: Any) -> None:
    """Check a release folder against its manifest."""
    _finish(api.check(folder, **_given(options)))


@_command(INSPECT, "model.int8.onnx --fix")
def lint(
    model: str = MODEL,
    fix: bool = typer.Option(False, "--fix", help="Write a repaired copy."),
    out: str | None = typer.Option(None, metavar="FILE", help="Where --fix writes. [default: NAME.fixed.onnx]"),
    **options: Any,
) -> None:
    """Check Q/DQ against TensorRT's rules, without TensorRT."""
    _finish(api.lint(model, fix=fix, out=out, **_given(options)))
