"""`load`: a release, opened for `infer` and `predict`."""

from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.options import DataOptions, EngineOptions
from pipeline.core.output_folder import DEPLOY
from pipeline.core.recipe import Recipe
from pipeline.data.forms import PREPROCESSING_OPTIONS
from pipeline.data.model.classes import renamed_classes
from pipeline.serving.opening import open_release, refuse_changes
from pipeline.serving.predictor import Predictor

READING_OPTIONS = ("task", "layout", "decoder", "classes", "conf", "charset", "sample_rate", "waveform")


def load_command(place: Path, recipe: Recipe, check: bool, served: bool = True) -> Predictor:
    """Opens a release for inference."""
    if recipe.require == "built":
        raise InputError("--require built says nothing of what runs. Give `executed` to insist on the engine.")
    names = recipe.given_options & {*PREPROCESSING_OPTIONS, *READING_OPTIONS}
    given = {name: getattr(recipe, name) for name in names}
    release = open_release(place, given, check)
    if (place / DEPLOY).is_file():
        refuse_changes(release, recipe.view(DataOptions))
    if recipe.classes:
        release.deployment.classes = renamed_classes(release.deployment.classes, recipe.classes)
    return Predictor(release, recipe.view(EngineOptions), recipe.require, given.get("conf"), served)
