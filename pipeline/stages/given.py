"""Turning what a Python caller gives, on disk or in memory, into the paths and the recipe that the stages take."""

import copy
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from pipeline.core.errors import InputError
from pipeline.core.files import given_path, write_atomic
from pipeline.core.graph.model_file import EXTERNAL_DATA_BYTES, from_proto, save_model
from pipeline.core.options import DataOptions
from pipeline.core.recipe import COMMAND_OPTIONS, PUBLIC_NAMES, Recipe, flag_of
from pipeline.core.recipe_file import FIELD_NAMES, FIELDS, make_recipe, output_folder
from pipeline.core.runtime.progress import log
from pipeline.data.forms import exists_here, refuse_unread_options

DATA_OPTIONS = ("calib", "val")


def recipe_with_data(out: Any, options: Mapping[str, Any], command: str = "run") -> tuple[Path, Recipe]:
    """Returns the output folder and the recipe. Data in memory is read only once the options have proven valid."""
    recipe = make_recipe(out=out, **{**options, **_names_of_held(options)})
    folder = output_folder(recipe)
    recipe = _with_held_data(recipe, options)
    _check_keywords(options, recipe, command)
    if command != "build":  # which opens no data, and reads --size for its profile
        check_data_options(recipe)
    return folder, recipe


def recipe_for(command: str, options: Mapping[str, Any]) -> Recipe:
    """Returns the recipe of a command that has no output folder."""
    recipe = _with_held_data(make_recipe(**{**options, **_names_of_held(options)}), options)
    if command != "export":  # whose formats each refuse what they do not read
        _check_keywords(options, recipe, command)
    return recipe


def given_keywords(options: Mapping[str, Any]) -> list[str]:
    """Returns the recipe's fields for the options that were given to the call itself."""
    return [FIELD_NAMES.get(name, name) for name, value in options.items() if value is not None]


def _names_of_held(options: Mapping[str, Any]) -> dict[str, Path]:
    held = [name for name in DATA_OPTIONS if not isinstance(options.get(name), str | os.PathLike | None)]
    return {name: Path(f"<{name} in memory>") for name in held}


def _with_held_data(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    names = _names_of_held(options)
    if not names:
        return recipe
    from pipeline.data.in_memory import HeldData

    held = {}
    if options.get("calib") is options.get("val"):  # an iterator can be read only once
        held["calib"] = held["val"] = HeldData.of(options["val"], names["val"], None)
    else:
        for name, path in names.items():
            held[name] = HeldData.of(options[name], path, recipe.max_samples if name == "calib" else None)
    return replace(recipe, held_data={str(names[name]): data for name, data in held.items()})


def _check_keywords(options: Mapping[str, Any], recipe: Recipe, command: str) -> None:
    """Checks the options that were given to this call. Those of a recipe file may be meant for another command."""
    keywords, taken = given_keywords(options), COMMAND_OPTIONS[command]
    for name in keywords:
        if name in FIELDS and name not in taken and FIELDS[name].metadata["section"] not in taken:
            log.warning("`%s` is no option of %s, and has no effect there.", PUBLIC_NAMES.get(name, name), command)
    calib = recipe.calib if "calib" in keywords and str(recipe.calib) not in recipe.held_data else None
    if command == "verify" and calib and not exists_here(calib):
        raise InputError(f"{calib} does not exist, so it cannot be compared with --val. Correct --calib, or drop it.")
    for name in ("targets", "label_column"):
        if command == "run" and name in keywords and recipe.val is None:
            raise InputError(f"{flag_of(name)} names labels, which are read only for --val. Give that too.")


def check_data_options(recipe: Recipe) -> None:
    """Refuses an option that neither --calib nor --val would read."""
    refuse_unread_options(filter(None, (recipe.calib, recipe.val)), recipe.view(DataOptions))


@contextmanager
def as_file(model: Any, subject: str, name: str) -> Iterator[Path]:
    """Yields the model's path. A ModelProto is written to a temporary file of this name, and is left unchanged."""
    if isinstance(model, str | os.PathLike):
        yield given_path(os.fspath(model), subject)
        return
    if not isinstance(model, ModelProto):
        raise InputError(
            f"{subject} is a {type(model).__name__}. Give the path of an ONNX file, or an onnx.ModelProto."
        )
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise InputError(
            f"{subject} has weights that were not loaded. Load it with its external data, or give its path."
        )
    with tempfile.TemporaryDirectory(prefix="trt-pipeline-") as folder:
        if sum(tensor.ByteSize() for tensor in model.graph.initializer) < EXTERNAL_DATA_BYTES:
            write_atomic(Path(folder, name), model.SerializeToString())
        else:
            save_model(from_proto(copy.deepcopy(model), subject), Path(folder, name))
        yield Path(folder, name)
