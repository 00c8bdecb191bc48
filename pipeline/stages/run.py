"""`run`: every stage, then the verdict."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pipeline.build.profiles import widened
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.memory import release_memory
from pipeline.core.options import Compute, DataOptions, TaskHints
from pipeline.core.output_folder import MODEL
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.parallel import ThreadPool
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.data.sources import open_calibration, open_source, split_holdout
from pipeline.release.workspace import Workspace
from pipeline.stages.build import build_into, check_machine
from pipeline.stages.pairing import check_source
from pipeline.stages.quantize import check_speed_options, quantize_into
from pipeline.stages.server_gate import check_servable
from pipeline.stages.several_gpus import Releases, for_each_gpu, recipes_by_folder
from pipeline.stages.verify import check_gate, verify_into
from pipeline.verify.gate.preflight import check_detector
from pipeline.verify.report.schema import Report


def run_command(model_path: Path, out: Path, recipe: Recipe) -> Report | Releases[Report]:
    """Quantizes, builds and verifies a model, into the folder `out`."""
    check_options(out, recipe)
    return for_each_gpu(recipes_by_folder(out, recipe), partial(_run, model_path))


def _run(model_path: Path, out: Path, recipe: Recipe, siblings: Sequence[Path]) -> Report:
    source = load_model(model_path)
    check_source(source, out)
    calib, val = _split(source, recipe)
    if recipe.metric is None:
        check_detector(source, val, recipe.view(TaskHints), recipe.view(Compute))
    check_servable(source, val, recipe)
    with Workspace(out, [model_path, recipe.plan, recipe.thresholds], siblings) as ws:
        plan = quantize_into(ws, source, recipe, calib).plan
        # Only the engine's default profile reads these shapes. The plan that was saved stays calibration's own.
        plan = plan.model_copy(update={"input_shapes": widened(source, plan.input_shapes, val)})
        del source
        release_memory()
        with ThreadPool(1) as pool:  # the builder is a process of its own, which the thread waits for
            building = pool.submit(build_into, ws, ws.path(MODEL), plan, recipe)
            held_back = recipe.val is None
            report = verify_into(ws, model_path, ws.path(MODEL), recipe, val, calib, held_back, plan, building)
        ws.publish(report.passed)
    return report


def check_options(out: Path, recipe: Recipe) -> None:
    """Checks the options that would otherwise stop a run after its long work."""
    for own in recipes_by_folder(out, recipe).values():
        check_speed_options(own)
        check_machine(own)
        check_gate(own)


def _split(model: Model, recipe: Recipe) -> tuple[Source | None, Source]:
    """Returns the data to calibrate on, and the data for the verdict, which no decision ever sees."""
    options = recipe.view(DataOptions)
    if recipe.val is not None:
        val = open_source(recipe.val, model, options, "val")
        return None if recipe.plan and not recipe.calib else open_calibration(recipe.calib, model, options), val
    calib, held = split_holdout(open_calibration(recipe.calib, model, options))
    if not len(held):
        raise InputError(
            f"{recipe.calib} has too few samples to hold any back for the verdict. Add samples, or give --val DATA."
        )
    log.info("No --val: %d calibration samples are held back for the verdict", len(held))
    return calib, held
