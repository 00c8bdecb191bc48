"""The views and the typed keywords repeat the recipe's fields for the type checker. These tests keep them in step."""

import inspect
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Union, get_args, get_origin

import pytest

import pipeline.stages.export
import pipeline.stages.run  # with export, it imports every view
from pipeline.core.keywords import Keywords
from pipeline.core.options import WITHOUT_EFFECT_ON_RESULTS, Options
from pipeline.core.recipe import PUBLIC_NAMES, Override, Recipe, choices_of
from pipeline.core.recipe_file import FIELDS

RECIPE = {each.name: each for each in fields(Recipe)}
SPECIAL_VALUES = {"target": "onnxruntime", "overrides": (Override(node="a"),), "given_options": frozenset({"conf"})}


def descendants(kind):
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


VIEWS = [kind for kind in descendants(Options) if kind.__module__.startswith("pipeline.") and fields(kind)]
VIEWS = [kind for kind in dict.fromkeys(VIEWS) if not inspect.isabstract(kind)]


def options_in(view):
    for each in fields(view):
        if isinstance(each.type, type) and issubclass(each.type, Options):
            yield from options_in(each.type)
        else:
            yield each


def another_value(option):
    if option.name in SPECIAL_VALUES:
        return SPECIAL_VALUES[option.name]
    if choices_of(option):
        return next(word for word in choices_of(option) if word != option.default)
    if option.type is bool:
        return not option.default
    return ("other",) if option.default == () else 7


def alternatives(kind):
    """The types of a union, or the type itself."""
    if get_origin(kind) in (Union, UnionType):
        return set(get_args(kind)) - {type(None)}
    return {kind}


def test_every_option_that_a_view_holds_changes_its_key():
    assert len(VIEWS) > 20
    for view in VIEWS:
        usual = Recipe().view(view).digest()
        for option in options_in(view):
            changed = Recipe(**{option.name: another_value(RECIPE[option.name])}).view(view).digest()
            assert (changed == usual) == (option.name in WITHOUT_EFFECT_ON_RESULTS), (view, option.name)


def test_a_view_gives_each_option_the_recipes_type():
    differing = []
    for view in VIEWS:
        differing += [(view, each.name) for each in options_in(view) if each.type != RECIPE[each.name].type]
    assert differing == []


def test_every_option_is_a_documented_keyword():
    assert Keywords.__annotations__.keys() == {PUBLIC_NAMES.get(name, name) for name in FIELDS} - {"out"} | {"config"}
    assert "min_retention: The share of the float metric to keep." in pipeline.run.__doc__


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - {"out", "overrides", "trt_version"}))
def test_a_keyword_takes_the_recipes_type(name):
    """Overrides are given as mappings, and a version in full, such as 10.16."""
    (held,) = alternatives(FIELDS[name].type)
    taken = alternatives(Keywords.__annotations__[PUBLIC_NAMES.get(name, name)])
    if get_origin(held) is tuple:
        item = get_args(held)[0]
        assert item in taken
        assert {Sequence[item], Sequence[str | Path]} & taken
    elif held in (str, Path):
        assert {held, str} <= taken
    else:
        assert taken == {held}
