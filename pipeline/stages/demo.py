"""`demo`: the whole job on the detector and scenes that ship in the package."""

from dataclasses import replace
from pathlib import Path

from pipeline.core.output_folder import DEMO_INPUTS
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import given_values
from pipeline.core.runtime.progress import log
from pipeline.demo.dataset import write_demo
from pipeline.stages.run import check_options, run_command
from pipeline.stages.several_gpus import Releases
from pipeline.verify.gate.invocation import Invocation
from pipeline.verify.report.schema import Report


def demo_command(out: Path, recipe: Recipe) -> Report | Releases[Report]:
    """Runs the whole job on the demo's detector. The inputs stay in `out`/inputs, to try other commands on."""
    check_options(out, recipe)  # bad input must leave nothing behind
    model, data = write_demo(out / DEMO_INPUTS)
    given = recipe.given_options | {"out", "calib", "val"}
    recipe = replace(recipe, out=out, calib=data, val=data, given_options=given)
    command = Invocation(model, None, given_values(recipe), recipe.file).again("").command
    log.info("The demo is this command, on a detector of drawn shapes: %s", command)
    return run_command(model, out, recipe)
