"""The rules of docs/architecture.md, held against the source."""

import ast
import dataclasses
import importlib
import inspect

from pipeline.core.options import Options
from pipeline.core.recipe import Recipe
from tests.sources import MODULES

OWN = {name: tree for name, tree in MODULES.items() if not name.endswith("__")}
# The commands, the code that makes or describes a recipe, and two functions that were released with such a parameter.
MAY_TAKE_A_RECIPE = tuple(f"pipeline.{each}." for each in ("stages", "cli", "api", "core.recipe_file", "core.keywords"))
PUBLIC_WITH_A_RECIPE = {"pipeline.data.sources.open_source", "pipeline.data.preprocess.preprocessing_for"}


def test_only_the_commands_take_a_whole_recipe():
    def is_recipe(node):
        return isinstance(node, ast.Name) and node.id == "Recipe"

    users = {
        f"{module}.{node.name}"
        for module, tree in OWN.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and any(map(is_recipe, ast.walk(node)))
    }
    assert {name for name in users if not name.startswith(MAY_TAKE_A_RECIPE)} == PUBLIC_WITH_A_RECIPE


def test_every_view_of_a_recipe_has_a_stable_key():
    modules = (
        importlib.import_module(name)
        for name in OWN
        if not name.startswith(("pipeline.eager", "pipeline.triton_backend"))
    )
    classes = {held for module in modules for held in vars(module).values() if isinstance(held, type)}
    views = [kind for kind in classes if issubclass(kind, Options) and dataclasses.fields(kind)]
    views = [kind for kind in views if not inspect.isabstract(kind)]
    assert len(views) > 20
    for kind in views:
        assert Recipe().view(kind).digest() == Recipe().view(kind).digest(), kind
