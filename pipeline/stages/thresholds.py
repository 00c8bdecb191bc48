"""A threshold for every float tensor of the user's own model, for the formats that want them all."""

from dataclasses import replace
from pathlib import Path

from pipeline.calibrators.choice import chosen_threshold
from pipeline.calibrators.observe import observe
from pipeline.core.errors import InputError
from pipeline.core.model_file import load_model
from pipeline.core.plan import Plan, Quantizer
from pipeline.core.plan_file import load_plan
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import make_recipe
from pipeline.core.stats import StatsFile, load_stats_file
from pipeline.core.target import Scheme
from pipeline.qdq.grid import Grid
from pipeline.qdq.read import strip_qdq
from pipeline.release.layout import FLOAT_MODEL, PLAN, STATS
from pipeline.stages.calibrate import float_tensors, open_calibration


def every_threshold(folder: Path, recipe: Recipe) -> dict[str, float]:
    """The plan's where it has one and the recipe names no rule; the data runs again for tensors not yet observed."""
    source = load_model(folder / FLOAT_MODEL)
    model = strip_qdq(source)[0]
    stored = load_stats_file(folder / STATS) if (folder / STATS).is_file() else StatsFile([])
    stats, wanted = {} if recipe.calib else stored.merged().tensors, float_tensors(model)  # never two data sets mixed
    planned = (
        _planned(load_plan(folder / PLAN))
        if (folder / PLAN).is_file() and not (recipe.method or recipe.calibrator)
        else {}
    )
    if missing := [name for name in wanted if name not in stats and name not in planned]:
        data = recipe if recipe.calib else replace(make_recipe(**stored.origin), device=recipe.device)
        if data.calib is None or not data.calib.exists():
            raise InputError(
                f"{len(missing)} tensors in {folder} were never observed, and their data isn't here. Give --calib DATA."
            )
        stats |= observe(model, dict.fromkeys(missing), open_calibration(source, data), data).tensors
    blanks = {name: Quantizer(kind="activation", tensors=[name], scheme=Scheme()) for name in wanted}
    return {
        name: planned.get(name) or chosen_threshold(blank, stats[name], None, recipe)[0]
        for name, blank in blanks.items()
    }


def _planned(plan: Plan) -> dict[str, float]:
    """With a rescaling or an offset, a threshold describes other values than the float model's."""
    rescaled = {name for rescaling in plan.rescalings for name in rescaling.tensors}
    in_use = (each for each in plan.active_quantizers().values() if each.kind == "activation" and not each.offsets)
    return {
        name: Grid.of(quantizer).threshold for quantizer in in_use for name in quantizer.tensors if name not in rescaled
    }
