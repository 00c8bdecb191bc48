"""The calibration stage: statistics of the requested tensors, running the data only for those not yet seen."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pipeline.calibrators.observe import (
    Listener,
    Observation,
    calibration_parts,
    channel_axes_of,
    float_tensors,
    observer,
)
from pipeline.core.errors import InputError
from pipeline.core.files import hash_values
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.locations import in_every_string, path_remover
from pipeline.core.options import Compute, DataOptions
from pipeline.core.output_folder import FLOAT_MODEL, STATS
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import full_data_paths, named_paths, recipe_values
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.core.stats import Stats, StatsFile, TensorStats, load_stats_file, save_stats_file
from pipeline.data.sources import open_calibration
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.release.versions import library_versions
from pipeline.release.workspace import Workspace
from pipeline.stages.given import check_data_options
from pipeline.stages.pairing import check_source


@dataclass(frozen=True)
class Calibrated:
    """The result of `calibrate`."""

    path: Path
    samples: int
    tensors: int
    passed: bool = True

    def summary(self) -> str:
        return (
            f"Observed {self.tensors} tensors on {self.samples} samples: {self.path}\n"
            "`quantize` into the same folder uses these statistics, with any --method."
        )


def calibrate_command(model_path: Path, out: Path, recipe: Recipe) -> Calibrated:
    """Saves the statistics of every float tensor."""
    check_data_options(recipe)
    source = load_model(model_path)
    check_source(source, out)
    data = open_calibration(recipe.calib, source, recipe.view(DataOptions))
    model = prepare(source).model
    with Workspace(out, inputs=[model_path]) as ws:
        store = StatsStore(ws, source, recipe)
        tensors = float_tensors(model)
        store.collect(model, [Observation(part, tensors) for part in calibration_parts(data)])
        store.save({})
        save_model(source, ws.path(FLOAT_MODEL))
        ws.publish()
    return Calibrated(out / STATS, len(data), len(tensors))


class StatsStore:
    """The workspace's stats.npz."""

    def __init__(self, ws: Workspace, source: Model, recipe: Recipe) -> None:
        self._ws, self._source, self._compute = ws, source, recipe.view(Compute)
        self._parts: list[Stats] = []
        # The options that open the calibration data again.
        self.origin = in_every_string(path_remover(named_paths(recipe)), recipe_values(recipe, "calib", "data"))
        ws.private.options[STATS] = full_data_paths(recipe, "calib")

    def collect(self, model: Model, observations: list[Observation], listener: Listener | None = None) -> list[Stats]:
        """Returns each part's statistics of the requested tensors only, whatever else earlier runs left in the file."""
        wanted = [(self._key(each.data), each) for each in observations if len(each.data)]

        @lru_cache(maxsize=1)
        def observer_of(tensors: tuple[str, ...]) -> Callable[[Source], Stats]:
            axes = channel_axes_of(model)
            return observer(model, {name: axes.get(name) for name in tensors}, self._compute, listener)

        def completed(known: Stats, part: Observation) -> Stats:
            missing = tuple(name for name in part.tensors if name not in known.tensors)
            if known.samples and not missing:
                return known
            seen = observer_of(missing)(part.data)
            return replace(seen, key=known.key, tensors={**known.tensors, **seen.tensors})

        def observe_missing() -> None:
            earlier: dict[str, Stats] = {}
            for folder in (self._ws.out, *self._ws.siblings):
                earlier |= _earlier_parts(folder / STATS)
            known = [earlier.get(key, Stats(key)) for key, _ in wanted]
            pairs = [(stats, part) for stats, (_, part) in zip(known, wanted, strict=True)]
            samples = sum(len(part.data) for _, part in wanted)
            if all(stats.samples and stats.tensors.keys() >= set(part.tensors) for stats, part in pairs):
                log.info("Reusing the statistics of %d samples", samples)
                self._ws.reused.append("calibrate")
            else:
                log.info("Calibrating on %d samples", samples)
            save_stats_file(StatsFile([completed(*pair) for pair in pairs]), self._ws.path(STATS))

        with self._ws.times.of("calibrate", within="quantize"):
            self._ws.cached("calibrate", [[key, part.tensors] for key, part in wanted], observe_missing)
        observer_of.cache_clear()
        self._parts = load_stats_file(self._ws.path(STATS)).parts
        return [
            replace(stats, tensors={name: stats.tensors[name] for name in part.tensors})
            for stats, (_, part) in zip(self._parts, wanted, strict=True)
        ]

    def save(self, changed: dict[str, TensorStats]) -> None:
        """Stages the file, with the statistics that equalization and offsets changed beside the float model's."""
        save_stats_file(StatsFile(self._parts, Stats(tensors=changed), self.origin), self._ws.path(STATS))

    def _key(self, data: Source) -> str:
        return hash_values(self._source.digest, data.fingerprint(), self._compute.digest(), library_versions())


def _earlier_parts(path: Path) -> dict[str, Stats]:
    with suppress(InputError):  # a damaged file is simply made again
        return {part.key: part for part in load_stats_file(path).parts}
    return {}
