"""`demo`: the whole job on the detector and scenes that ship in the package."""

import shlex
from dataclasses import replace
from pathlib import Path

from pipeline.core.output_folder import DEMO_INPUTS
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import log
from pipeline.demo.dataset import write_demo
from pipeline.stages.run import check_options, run_command
from pipeline.stages.several_gpus import Releases
from pipeline.verify.report.schema import Report


def demo_command(out: Path, recipe: Recipe) -> Report | Releases[Report]:
    """Runs the whole job on the demo's detector. The inputs stay in `out`/inputs, to try other commands on."""
    check_options(out, recipe)  # bad input must leave nothing behind
    model, data = write_demo(out / DEMO_INPUTS)
    words = ["trt-pipeline", "run", model, "--calib", data, "--val", data, "--out", out]
    log.info("The demo is this command, on a detector of drawn shapes: %s", shlex.join(map(str, words)))
    return run_command(
        model, out, replace(recipe, calib=data, val=data, given_options=recipe.given_options | {"calib", "val"})
    )
