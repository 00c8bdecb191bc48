"""The commands. Each imports its stage only when it runs, so that `--help` answers at once."""

from pathlib import Path
from typing import Any, Protocol

import typer

from pipeline import api
from pipeline.cli.flags import with_options
from pipeline.core.files import given_path
from pipeline.core.recipe import COMMAND_OPTIONS, Recipe
from pipeline.core.wording import printable_lines

app = typer.Typer(
    name="trt-pipeline",
    help="From a float ONNX model to a verified INT8 TensorRT engine.",
    epilog="Exit status: 0 passed, 1 a gate or lint failed, 2 bad input, 3 the environment or the builder failed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# Paths arrive as text, since Path("") cannot be told from the working folder.
MODEL = typer.Argument(metavar="MODEL", help="An ONNX file.")
FOLDER = typer.Argument(metavar="DIR", help="An output folder.")


class Outcome(Protocol):
    """A command's result: `passed` sets the exit status, and `summary` is printed."""

    @property
    def passed(self) -> bool: ...

    def summary(self) -> str: ...


def _finish(outcome: Outcome) -> None:
    typer.echo(printable_lines(outcome.summary()))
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


@app.command()
@with_options(*COMMAND_OPTIONS["run"])
def run(model: str = MODEL, **options: Any) -> None:
    """Calibrate, quantize, build, verify, and give the verdict."""
    _finish(api.run(model, **_given(options)))


@app.command()
@with_options("out", "calib", "data", "machine")
def calibrate(model: str = MODEL, **options: Any) -> None:
    """Save statistics of every tensor."""
    from pipeline.core.recipe_file import output_folder
    from pipeline.stages.calibrate import calibrate_command

    recipe = _recipe(options)
    _finish(calibrate_command(given_path(model, "MODEL"), output_folder(recipe), recipe))


@app.command()
@with_options(*COMMAND_OPTIONS["quantize"])
def quantize(model: str = MODEL, **options: Any) -> None:
    """Write model.int8.onnx and plan.json."""
    _finish(api.quantize(model, **_given(options)))


@app.command()
@with_options(*COMMAND_OPTIONS["build"])
def build(model: str = MODEL, **options: Any) -> None:
    """Build and audit an engine from any ONNX file."""
    _finish(api.build_engine(model, **_given(options)))


@app.command()
@with_options(*COMMAND_OPTIONS["verify"])
def verify(
    float_model: str = typer.Argument(metavar="FLOAT", help="The float ONNX model."),
    candidate: str = typer.Argument(metavar="CANDIDATE", help="An ONNX file or an engine, from any tool."),
    **options: Any,
) -> None:
    """Gate a candidate against the float model."""
    _finish(api.verify_model(float_model, candidate, **_given(options)))


@app.command()
@with_options("conf", "require", "runner", "plugin", "decoder")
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
    check: bool = typer.Option(True, help="Refuse a release that failed or was altered."),
    served: bool = typer.Option(True, help="Run the served graph, where the release has one."),
    **options: Any,
) -> None:
    """Run a release on images, videos or recordings, as its gate did."""
    given = _given(options | {"iou": iou, "classes": classes, "max_det": max_det})
    _finish(api.predict(folder, inputs, save=save, check=check, served=served, **given))


@app.command()
@with_options(*COMMAND_OPTIONS["bench"])
def bench(
    folder: str = FOLDER,
    inputs: list[str] | None = typer.Argument(
        None, metavar="[INPUT...]", help="Images, videos, recordings and folders, or texts. [default: generated ones]"
    ),
    check: bool = typer.Option(True, help="Refuse a release that failed or was altered."),
    served: bool = typer.Option(True, help="Run the served graph, where the release has one."),
    **options: Any,
) -> None:
    """Time a frame by stage, and the engine by batch, beside FP16."""
    _finish(api.bench(folder, inputs or None, check=check, served=served, **_given(options)))


@app.command()
@with_options(
    *COMMAND_OPTIONS["accept"],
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


@app.command()
@with_options(*COMMAND_OPTIONS["lint"])
def lint(
    model: str = MODEL,
    fix: bool = typer.Option(False, "--fix", help="Write a repaired copy."),
    out: str | None = typer.Option(None, metavar="FILE", help="For --fix. [default: NAME.fixed.onnx]"),
    **options: Any,
) -> None:
    """Check Q/DQ against TensorRT's rules, without TensorRT."""
    _finish(api.lint(model, fix=fix, out=out, **_given(options)))


@app.command()
def explain(
    folder: str = FOLDER, node: str | None = typer.Argument(None, metavar="[NODE]", help="A name or pattern.")
) -> None:
    """Print the plan, or one node's quantizers."""
    _finish(api.explain(folder, node))


@app.command()
def diff(first: str = FOLDER, second: str = typer.Argument(metavar="DIR", help="Another.")) -> None:
    """Compare two runs: precisions, scales, metrics."""
    _finish(api.diff(first, second))


@app.command()
@with_options(*COMMAND_OPTIONS["check"])
def check(folder: str = FOLDER, **options: Any) -> None:
    """Check a release folder against its manifest."""
    _finish(api.check(folder, **_given(options)))


@app.command()
@with_options(*COMMAND_OPTIONS["export"])
def export(
    folder: str = FOLDER,
    kind: str = typer.Option(
        ...,
        "--format",
        metavar="NAME",
        help="trt-cache, thresholds, thresholds-onnx, ultralytics, triton, triton-served, triton-python or deepstream.",
    ),
    out: str | None = typer.Option(
        None, metavar="PATH", help="[default: a file in DIR, or DIR-triton or DIR-deepstream]"
    ),
    name: str | None = typer.Option(
        None, "--name", metavar="NAME", help="The model's name in Triton. [default: its file's]"
    ),
    **options: Any,
) -> None:
    """Write the release for a server, or thresholds for other tools."""
    _finish(api.export(folder, kind, out=out, name=name, **_given(options)))


@app.command()
@with_options("plugin")
def doctor(**options: Any) -> None:
    """Say what is installed and what can be proven here."""
    from pipeline.cli.doctor import doctor_command

    _finish(doctor_command(_recipe(options)))


@app.command()
@with_options("out", "calibrate", "quantize", "speed", "budget", "build", "gate")
def demo(**options: Any) -> None:
    """Run the whole job offline on a small detector."""
    from pipeline.stages.demo import demo_command

    recipe = _recipe(options)
    _finish(demo_command(recipe.out or Path("out/demo"), recipe))
