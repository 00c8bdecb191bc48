"""Quantizing a small graph in a folder, and reading what came of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pipeline
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import PlacementOptions
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.runtime.shapes import specs_for
from pipeline.qdq.placement.place import place
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.stages.goals import goal_for


def placed(net, **options):
    recipe = make_recipe(**options)
    prepared = prepare(net.model())
    specs = specs_for(prepared.model, net.feed())
    return place(prepared, specs, recipe.view(PlacementOptions), goal_for(recipe), recipe.precision or "int8")


def outputs(model, feeds):
    runner = OnnxRunner(model)
    return np.concatenate([array.ravel() for feed in feeds for array in runner.infer(feed).values()]).astype(float)


def sqnr(reference, candidate, feeds):
    wanted, got = outputs(reference, feeds), outputs(candidate, feeds)
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((wanted - got) ** 2), 1e-30))


@dataclass
class Job:
    net: object
    folder: Path
    draw: object = None
    count: int = 24

    def __post_init__(self):
        self.folder.mkdir(exist_ok=True)
        self.model = self.net.save(self.folder / "model.onnx")
        self.calib = self.net.save_feeds(self.folder / "calib", self.count, self.draw)
        self.unseen = [(self.draw or self.net.feed)() for _ in range(8)]

    def quantize(self, out="out", **options):
        return pipeline.quantize(self.model, calib=self.calib, out=self.folder / out, **options)

    def on_11(self, out="out", **options):
        """INT8 for a TensorRT that runs activations apart from their Conv, so that offsets and factors cost no time."""
        return self.quantize(out, trt_version="11", precision="int8", **options)

    def sqnr(self, result):
        return sqnr(load_model(self.model), load_model(result.model), self.unseen)
