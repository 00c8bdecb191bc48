"""Validating options from flags, keyword arguments and TOML recipes into a Recipe."""

import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from pipeline.core.errors import InputError
from pipeline.core.files import given_path
from pipeline.core.formats import check_version, describe_invalid, read_toml
from pipeline.core.recipe import PUBLIC_NAMES, Override, Recipe, RecipeFile, choices_of, flag_of, trt_generation

RECIPE_VERSION = 1
FIELDS = {field.name: field for field in dataclasses.fields(Recipe) if field.metadata["section"]}
FIELD_NAMES = {public: name for name, public in PUBLIC_NAMES.items()}
# Written as lists or numbers in TOML and Python, and as text in flags.
SEPARATORS = {"size": "x", "mean": ",", "std": ","}
# Each names a file or an address, though it is no Path.
REFERENCES = ("metric", "decoder", "calibrator", "target", "gpu", "scheduler")


def make_recipe(config: Path | str | None = None, **options: Any) -> Recipe:
    """Returns the validated recipe. Keyword options override the recipe file, and None means not given."""
    given = _normalized({key: value for key, value in options.items() if value is not None})
    _refuse_empty_paths(given)
    file, values = None, {}
    if config is not None:
        path = given_path(config, "--config")
        values = _read_recipe(path)
        file = RecipeFile(path, {PUBLIC_NAMES.get(name, name): value for name, value in values.items()})
    values.update(given)
    for name in values:
        if name not in FIELDS:
            close = difflib.get_close_matches(name, [*FIELDS, *FIELD_NAMES], 1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(f"{'The call' if name in given else config} has the unknown key {name!r}. {remedy}")
    try:
        recipe = TypeAdapter(Recipe).validate_python(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise InputError(_describe(error, name, _subject(name, None if name in given else config))) from error
    recipe = dataclasses.replace(recipe, given_options=frozenset(values), file=file)
    if "percentile" in recipe.given_options and not recipe.method:
        recipe = dataclasses.replace(recipe, method="percentile")
    for override in recipe.overrides:
        if (override.node is None) == (override.tensor is None):
            raise InputError("One of `overrides` does not say what it applies to. Give it either `node` or `tensor`.")
    return recipe


def _subject(name: str, file: Path | str | None) -> str:
    """Returns an option as the user wrote it: as a flag, or as a key of the recipe file."""
    if file is not None:
        return f"`{PUBLIC_NAMES.get(name, name)}` of {file}"
    return flag_of(name) if name in FIELDS and name != "overrides" else f"`{name}`"


def _describe(error: ValidationError, name: str, subject: str) -> str:
    """Returns what is wrong with an option's value, and what to give."""
    if name == "overrides":
        return f"{subject}: {describe_invalid(error, vars(Override()))}"
    problem = error.errors()[0]
    value, limits = problem["input"], FIELDS[name].metadata
    is_share = 1 in (limits.get("le"), limits.get("lt"))
    shown = f"{value:g}" if isinstance(value, float) else repr(value)[:80]
    if problem["type"] == "literal_error":
        remedy = f"Give {problem['ctx']['expected']}."
    elif is_share and isinstance(value, int | float) and 1 < value < 100:
        remedy = f"Give a value between 0 and 1, such as {value / 100:g} for {value:g}%."
    else:
        remedy = problem["msg"].replace("Input should be", "It must be") + ". Correct it."
    return f"{subject} is {shown}. {remedy}"


def output_folder(recipe: Recipe) -> Path:
    """Returns the recipe's output folder, which must be set."""
    if recipe.out is None:
        raise InputError("There is no output folder. Give one, such as --out out.")
    return recipe.out


def recipe_values(recipe: Recipe, *sections: str) -> dict[str, Any]:
    """Returns the options of the given sections (or all but `out`) as JSON values, under their public names."""
    values = {}
    for name, field in FIELDS.items():
        if field.metadata["section"] in sections or (not sections and name != "out"):
            values[PUBLIC_NAMES.get(name, name)] = as_json(getattr(recipe, name))
    return values


def given_values(recipe: Recipe, *wanted: str) -> dict[str, Any]:
    """Returns the options that the user gave, as `recipe_values` does. `wanted` limits them by section or name."""
    values = {}
    for name, field in FIELDS.items():
        is_wanted = not wanted or name in wanted or field.metadata["section"] in wanted
        if is_wanted and name in recipe.given_options:
            values[PUBLIC_NAMES.get(name, name)] = as_json(getattr(recipe, name))
    return values


def named_paths(recipe: Recipe) -> list[Path]:
    """Returns the recipe file, and every file and folder that the options name."""
    paths = [recipe.file.path] if recipe.file else []
    for table in (vars(recipe), *map(vars, recipe.overrides)):
        paths += [Path(item) for _, item in _path_items(table)]
    return paths


def needs_python(recipe: Recipe) -> bool:
    """Returns whether the call had something that no command line can give."""
    if recipe.model_in_memory or recipe.held_data:
        return True
    if recipe.overrides and (recipe.file is None or "overrides" not in recipe.file.values):
        return True
    return not all(isinstance(code, str | None) for code in (recipe.calibrator, recipe.metric, recipe.decoder))


def full_data_paths(recipe: Recipe, data: str) -> dict[str, str]:
    """Returns the absolute paths that open the data of the option `data` again, from any working folder."""
    paths = {}
    for name in (data, "classes", "images", "targets", "tokenizer", "charset"):
        path = getattr(recipe, name)
        if path and str(path) not in recipe.held_data:
            paths[name] = str(path.absolute())
    return paths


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
        values[name] = _normalized_value(name, value) if name in FIELDS else value
    return values


def _normalized_value(name: str, value: Any) -> Any:
    """Returns a value in the one form that the recipe takes, whichever way it was written."""
    if name in SEPARATORS:
        return SEPARATORS[name].join(map(str, _as_list(value)))
    if name in ("compute_capability", "gpu"):
        return list(map(str, _as_list(value)))
    if name == "trt_version":
        return trt_generation(str(value))
    if name == "target":
        return str(value)
    if get_origin(FIELDS[name].type) is tuple:
        return _as_list(value)
    if isinstance(value, str) and value.lower() in choices_of(FIELDS[name]):
        return value.lower()  # INT8 and FP16 are usually written in capitals
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_recipe(path: Path) -> dict[str, Any]:
    """Returns the options in a recipe file, with relative paths resolved against its folder."""
    values = _normalized(read_toml(path))
    check_version(values, RECIPE_VERSION, path, "recipe")
    values.pop("version", None)
    _refuse_empty_paths(values, path)

    for table in _tables(values):
        for name, value in table.items():
            if isinstance(value, list):
                table[name] = [_resolved(name, item, path.parent) for item in value]
            else:
                table[name] = _resolved(name, value, path.parent)
    return values


def _resolved(name: str, value: Any, folder: Path) -> Any:
    """Returns a value that names a file as a path from the folder, and any other as it is."""
    if not isinstance(value, str):
        return value
    if _is_path(name) or (name in REFERENCES and re.search(r"\.py:|\.toml$", value)):
        return str(folder / Path(value.replace("\\", "/")).expanduser())
    return value


def _refuse_empty_paths(values: dict[str, Any], file: Path | None = None) -> None:
    for table in _tables(values):
        for name, item in _path_items(table):
            given_path(item, _subject(name, file))


def _path_items(table: Mapping[str, Any]) -> Iterator[tuple[str, str | Path]]:
    """Yields each value that may name a file, with its option's name."""
    for name, value in table.items():
        if name in REFERENCES or _is_path(name):
            for item in _as_list(value):
                if isinstance(item, str | Path):
                    yield name, item


def _tables(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [values, *(table for table in values.get("overrides", ()) if isinstance(table, dict))]


def _is_path(name: str) -> bool:
    return name in FIELDS and Path in get_args(FIELDS[name].type)
