"""feeds.py MODEL FOLDER OPTIONS: writes what the peers and the floor read.

That is the calibration data, preprocessed by trt-pipeline, as one .npz a batch; a copy of the model; and index.json.
Where the options name validation data, FOLDER/val gets what the floor needs of it.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

from pipeline.core.errors import PipelineError
from pipeline.core.graph.model_file import load_model
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import make_recipe
from pipeline.data.sources import Split, open_source


def copy_model(path: Path, folder: Path) -> None:
    """As it came, with its external data: the peers get no help from our loader."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    for source, name in [(path, "model.onnx"), *((path.parent / location, location) for location in locations)]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def write_feeds(model_path: Path, data: Path, folder: Path, recipe: Recipe, split: Split) -> None:
    model = load_model(model_path)
    whole = open_source(data, model, recipe, split, labels=False)
    source = whole.spread(recipe.max_samples) if recipe.max_samples and split == "calib" else whole
    images = []
    folder.mkdir(parents=True, exist_ok=True)
    for index, batch in enumerate(source):
        if split == "calib" or not whole.preprocessing:
            np.savez(folder / f"{index:07}.npz", *batch.feed.values())
        images.append([str(sample.image) for sample in (batch.samples * (1 + batch.padding))][: whole.rows])
    preprocessing = whole.preprocessing and whole.preprocessing.to_json()
    inputs = [spec.name for spec in model.inputs]
    index_values = {"samples": len(source), "inputs": inputs, "preprocessing": preprocessing, "images": images}
    (folder / "index.json").write_text(json.dumps(index_values), "utf-8")


def main(model: Path, folder: Path, options: dict[str, str]) -> None:
    recipe = make_recipe(**options)
    if recipe.calib is None:
        sys.exit("The recipe names no calibration data. Give it a key `calib`.")
    write_feeds(model, recipe.calib, folder, recipe, "calib")
    copy_model(model, folder / "model")
    if recipe.val is not None:
        write_feeds(model, recipe.val, folder / "val", recipe, "val")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
    except PipelineError as error:
        sys.exit(str(error))
