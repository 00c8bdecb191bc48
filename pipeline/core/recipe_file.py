"""Validating options from flags, keyword arguments and TOML recipes into a Recipe."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from pipeline.core.errors import InputError
from pipeline.core.files import given_path
from pipeline.core.formats import check_version, describe_invalid, read_toml
from pipeline.core.recipe import PUBLIC_NAMES, Override, Recipe, trt_generation

RECIPE_VERSION = 1
FIELDS = {field.name: field for field in dataclasses.fields(Recipe) if field.metadata["section"]}
FIELD_NAMES = {public: name for name, public in PUBLIC_NAMES.items()}
# Written as lists or numbers in TOML and Python, and as text in flags.
SEPARATORS = {"size": "x", "mean": ",", "std": ","}
# Each names a file or an address, though it is no Path.
REFERENCES = ("metric", "decoder", "calibrator", "target", "gpu", "scheduler")


def make_recipe(config: Path | str | None = None, **options: Any) -> Recipe:
    """Returns the validated recipe. Keyword options override the recipe file, and None means not given."""
    values = {} if config is None else _read_recipe(given_path(config, "--config"))
    given = _normalized({key: value for key, value in options.items() if value is not None})
    _refuse_empty_paths(given, "--{}")
    values.update(given)
    if internal := values.keys() & {"given_options", "held_data"}:
        raise InputError(f"Options: unknown key {min(internal)!r}. Remove it.")
    try:
        recipe = TypeAdapter(Recipe).validate_python(values)
    except ValidationError as error:
        known = [*FIELDS, *(field.name for field in dataclasses.fields(Override))]
        subject = f"Options and {config}" if config else "Options"
        raise InputError(f"{subject}: {describe_invalid(error, known)}") from error
    recipe = dataclasses.replace(recipe, given_options=frozenset(values))
    if "percentile" in recipe.given_options and not recipe.method:
        recipe = dataclasses.replace(recipe, method="percentile")
    for override in recipe.overrides:
        if (override.node is None) == (override.tensor is None):
            raise InputError("Each of `overrides` needs either `node` or `tensor`, to say what it applies to.")
    return recipe


def output_folder(recipe: Recipe) -> Path:
    """Returns the recipe's output folder, which must be set."""
    if recipe.out is None:
        raise InputError("There is no output folder. Give --out DIR.")
    return recipe.out


def recipe_values(recipe: Recipe, *sections: str) -> dict[str, Any]:
    """Returns the options of the given sections (or all but `out`) as JSON values, under their public names."""
    return {
        PUBLIC_NAMES.get(name, name): as_json(getattr(recipe, name))
        for name, field in FIELDS.items()
        if field.metadata["section"] in sections or not (sections or name == "out")
    }


def given_values(recipe: Recipe, *wanted: str) -> dict[str, Any]:
    """Returns the options that the user gave, as `recipe_values` does. `wanted` limits them by section or name."""
    return {
        PUBLIC_NAMES.get(name, name): as_json(getattr(recipe, name))
        for name, field in FIELDS.items()
        if name in recipe.given_options and (not wanted or name in wanted or field.metadata["section"] in wanted)
    }


def named_paths(recipe: Recipe) -> list[Path]:
    """Returns every file and folder that the options name."""
    paths = []
    for table in (vars(recipe), *map(vars, recipe.overrides)):
        for name, value in table.items():
            if name in REFERENCES or _is_path(name):
                items = value if isinstance(value, tuple) else [value]
                paths += [Path(item) for item in items if isinstance(item, str | Path)]
    return paths


def full_data_paths(recipe: Recipe, data: str) -> dict[str, str]:
    """Returns the absolute paths that open the data of the option `data` again, from any working folder."""
    paths = {name: getattr(recipe, name) for name in (data, "classes", "images", "targets", "tokenizer", "charset")}
    return {name: str(path.absolute()) for name, path in paths.items() if path and str(path) not in recipe.held_data}


def as_json(value: Any) -> Any:
    """Returns an option's value as JSON values. A function, class or object becomes `module:name`."""
    if isinstance(value, Override):
        return {key: as_json(inner) for key, inner in vars(value).items() if inner is not None}
    if isinstance(value, tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return value.as_posix()
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _normalized(options: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in options.items():
        name = FIELD_NAMES.get(key, key.replace("-", "_"))
        if name in SEPARATORS:
            value = SEPARATORS[name].join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        elif name in FIELDS and get_origin(FIELDS[name].type) is tuple and not isinstance(value, list | tuple):
            value = [value]
        if name in ("compute_capability", "gpu"):
            value = [str(item) for item in value]
        elif name == "trt_version":
            value = trt_generation(str(value))
        values[name] = str(value) if name == "target" else value
    return values


def _read_recipe(path: Path) -> dict[str, Any]:
    """Returns the options in a recipe file, with relative paths resolved against its folder."""
    values = _normalized(read_toml(path))
    check_version(values, RECIPE_VERSION, path, "recipe")
    values.pop("version", None)
    _refuse_empty_paths(values, "`{}`", f" of {path}")

    def resolved(value: Any) -> Any:
        if isinstance(value, list):
            return [resolved(item) for item in value]
        return str(path.parent / Path(value.replace("\\", "/")).expanduser()) if isinstance(value, str) else value

    for table in _tables(values):
        for name, value in table.items():
            if name == "gpu" and isinstance(value, list):
                table[name] = [resolved(item) if item.endswith(".toml") else item for item in value]
            elif _is_path(name) or (name in REFERENCES and re.search(r"\.py:|\.toml$", str(value))):
                table[name] = resolved(value)
    return values


def _refuse_empty_paths(values: dict[str, Any], spelling: str, place: str = "") -> None:
    for table in _tables(values):
        for name, value in table.items():
            if not (_is_path(name) or name in REFERENCES):
                continue
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str):
                    given_path(item, spelling.format(name.replace("_", "-")) + place)


def _tables(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [values, *(table for table in values.get("overrides", ()) if isinstance(table, dict))]


def _is_path(name: str) -> bool:
    return name in FIELDS and Path in get_args(FIELDS[name].type)
