"""Builds a release's model and its served graph with TensorRT-RTX, and estimates the time of each real plan.

    python scripts/benchmark_served.py RELEASE... --gpu rtx4090

No GPU is needed: kernels and bytes are counted in the builder's layer list, and the time is the roofline's estimate.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.build.job import BuildJob
from pipeline.core.engine import ShapeRange
from pipeline.core.graph.model import Model
from pipeline.core.options import BuilderOptions
from pipeline.core.plan import Plan
from pipeline.core.recipe import Recipe
from pipeline.core.samples import Arrays
from pipeline.core.speed_records import GpuSpec
from pipeline.served.graph import served_graph, served_plan
from pipeline.serving.opening import open_release, stored_task
from pipeline.speed.gpu import load_gpu
from pipeline.speed.roofline import estimate_layers
from pipeline.tasks.task import Task

IMAGE = np.zeros((64, 64, 3), np.uint8)


def cell(model: Model, plan: Plan, feed: Arrays, gpu: GpuSpec) -> str:
    """Builds for this feed's shapes alone, and returns the kernels, MB and estimated ms."""
    dynamic = {spec.name: feed[spec.name].shape for spec in model.inputs if spec.static_shape is None}
    profile = {name: ShapeRange(min=shape, opt=shape, max=shape) for name, shape in dynamic.items()}
    options = replace(Recipe().view(BuilderOptions), compute_capability=(gpu.compute_capability,))
    job = BuildJob(model, served_plan(plan, model), "tensorrt-rtx", options)
    with tempfile.TemporaryDirectory() as folder:
        layers = job.build([profile] if profile else [], Path(folder, "engine")).result.layers
    estimate = estimate_layers(layers or [], gpu)
    return f"{estimate.kernels}, {estimate.activation_bytes / 1e6:.1f}, {estimate.ms:.3f}" if estimate else "unknown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", type=Path, nargs="+")
    parser.add_argument("--gpu", default="rtx4090")
    parser.add_argument("--preprocess", help="for a folder that has no deploy.json")
    options = parser.parse_args()
    gpu = load_gpu(options.gpu)
    print("| Release | The model | Served, with every anchor decoded | Served |\n|---|---|---|---|")
    for folder in options.releases:
        release = open_release(folder, {"preprocess": options.preprocess}, check=False)
        model, plan, own = release.model, release.plan, release.deployment.preprocessing
        if model is None or plan is None or own is None:
            parser.error(f"{folder} is no release of an image model.")
        feed = own.feed(IMAGE)[0]
        cells = [cell(model, plan, feed, gpu)]
        for late in (False, True):
            served = served_graph(model, own, stored_task(release) or Task(), feed, late)
            assert served is not None and served.preprocessing is not None
            cells.append(cell(served.model, plan, served.preprocessing.feed(IMAGE)[0], gpu))
        print(f"| {folder.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
