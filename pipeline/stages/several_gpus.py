"""--gpu given several times: a release for each, in a folder of its name. Each reuses the earlier ones' work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from pipeline.core.errors import InputError
from pipeline.core.output_folder import MANIFEST, MODEL
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.progress import log
from pipeline.core.wording import printable
from pipeline.quantization.result import Quantized
from pipeline.stages.goals import goal_for
from pipeline.verify.report.schema import Report

Result = TypeVar("Result", Report, Quantized)


@dataclass(frozen=True)
class Releases(Generic[Result]):
    """The result for each GPU, under the name of its folder."""

    releases: dict[str, Result]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.releases.values())

    def summary(self) -> str:
        """Returns a line for all releases, and then each one's summary. A shared warning stands in the first."""
        failed = [name for name, result in self.releases.items() if not result.passed]
        first = f"FAIL for {', '.join(failed)}" if failed else f"PASS for {', '.join(self.releases)}"
        parts, shown = [printable(first)], set[str]()
        for name, result in self.releases.items():
            if isinstance(result, Report):
                text = result.summary(shown)
                shown.update(result.notes, (check.message for check in result.warnings))
            else:
                text = result.summary()
            parts.append(f"== {printable(name)} ==\n{text}")
        return "\n\n".join(parts)


def recipes_by_folder(out: Path, recipe: Recipe) -> dict[Path, Recipe]:
    """Returns the recipe for each output folder: `out` itself, unless there are several GPUs."""
    if len(recipe.gpu) < 2:
        return {out: _with_own_baseline(recipe)}
    if recipe.tune or recipe.plan:
        flag = "--tune times plans on this machine's GPU" if recipe.tune else "--plan replays one plan"
        raise InputError(f"{flag}, and --gpu is given {len(recipe.gpu)} times. Give it once.")
    if any((out / name).exists() for name in (MODEL, MANIFEST)):
        raise InputError(
            f"{out} holds a release of its own, which would stay beside the new ones. Choose another --out."
        )
    recipes: dict[Path, Recipe] = {}
    for gpu in recipe.gpu:
        own = replace(recipe, gpu=(gpu,))
        goal_for(own)
        name = _folder_name(gpu)
        if any(folder.name.lower() == name.lower() for folder in recipes):
            raise InputError(f"Two of --gpu would share the folder {out / name}. Drop one, or rename its file.")
        recipes[out / name] = _with_own_baseline(own)
    return recipes


def _folder_name(gpu: str) -> str:
    return Path(gpu).stem if Path(gpu).suffix == ".toml" else Path(gpu).name


def _with_own_baseline(recipe: Recipe) -> Recipe:
    """Returns the recipe with its GPU's release as the baseline, where that was made for several GPUs."""
    if recipe.baseline and recipe.gpu and (folder := recipe.baseline / _folder_name(recipe.gpu[0])).is_dir():
        return replace(recipe, baseline=folder)
    return recipe


def for_each_gpu(
    recipes: dict[Path, Recipe], command: Callable[[Path, Recipe, Sequence[Path]], Result]
) -> Result | Releases[Result]:
    """Runs a command for each folder, with the folders that came before it."""
    if len(recipes) == 1:
        [(folder, recipe)] = recipes.items()
        return command(folder, recipe, ())
    results: dict[Path, Result] = {}
    for folder, recipe in recipes.items():
        log.info("Planning for %s", folder.name)
        results[folder] = command(folder, recipe, list(results))
    return Releases({folder.name: result for folder, result in results.items()})
