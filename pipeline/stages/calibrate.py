"""The calibration stage: statistics of the requested tensors, running the data only for those not yet seen."""

from collections.abc import Callable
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
from pipeline.core.files import hash_values
from pipeline.core.graph.model import Model, public_model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.locations import in_every_string, path_remover
from pipeline.core.options import Compute, DataOptions
from pipeline.core.output_folder import FLOAT_MODEL, STATS
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import full_data_paths, named_paths, recipe_values
from pipeline.core.runtime.memo import CacheEntry
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.core.stats import Stats, StatsFile, TensorStats, load_stats_file, packed, save_stats_file, unpacked
from pipeline.data.sources import open_calibration
from pipeline.qdq.prepare.rewrites import prepare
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
        collector = StatsCollector(ws, source, recipe)
        tensors = float_tensors(model)
        collector.collect(model, [Observation(part, tensors) for part in calibration_parts(data)])
        collector.save({})
        save_model(public_model(source), ws.path(FLOAT_MODEL))
        ws.publish()
    return Calibrated(out / STATS, len(data), len(tensors))


class StatsCollector:
    """Observes a model's tensors, unless the workspace's store has them, and stages stats.npz."""

    def __init__(self, ws: Workspace, source: Model, recipe: Recipe) -> None:
        self._ws, self._source, self._compute = ws, source, recipe.view(Compute)
        self._parts: list[Stats] = []
        # The options that open the calibration data again.
        self._origin = in_every_string(path_remover(named_paths(recipe)), recipe_values(recipe, "calib", "data"))
        ws.private.options[STATS] = full_data_paths(recipe, "calib")

    def collect(self, model: Model, observations: list[Observation], listener: Listener | None = None) -> list[Stats]:
        """Returns each part's statistics of the requested tensors only, whatever else earlier runs have seen."""
        parts = [part for part in observations if len(part.data)]
        with self._ws.times.of("calibrate", within="quantize"):
            self._parts = self._completed(model, parts, listener)
        requested = []
        for stats, part in zip(self._parts, parts, strict=True):
            requested.append(replace(stats, tensors={name: stats.tensors[name] for name in part.tensors}))
        return requested

    def save(self, changed: dict[str, TensorStats]) -> None:
        """Stages the file, with the statistics that equalization and offsets changed beside the float model's."""
        save_stats_file(StatsFile(self._parts, Stats(tensors=changed), self._origin), self._ws.path(STATS))

    def update_origin(self) -> None:
        """Makes a stats.npz that came from the cache name the data as it is named today."""
        stored = load_stats_file(self._ws.path(STATS))
        if stored.origin != self._origin:
            save_stats_file(replace(stored, origin=self._origin), self._ws.path(STATS))

    def _completed(self, model: Model, parts: list[Observation], listener: Listener | None) -> list[Stats]:
        """Returns all that is known of each part, after running it for the tensors that were not."""
        found = [self._earlier(part.data) for part in parts]
        missing = {}
        for index, (known, part) in enumerate(zip(found, parts, strict=True)):
            tensors = tuple(name for name in part.tensors if name not in known.tensors)
            if tensors or not known.samples:
                missing[index] = tensors
        samples = sum(len(part.data) for part in parts)
        if not missing:
            log.info("Reusing the statistics of %d samples", samples)
            self._ws.reused.append("calibrate")
            return found
        log.info("Calibrating on %d samples", samples)
        axes = channel_axes_of(model)

        @lru_cache(maxsize=1)
        def observer_of(tensors: tuple[str, ...]) -> Callable[[Source], Stats]:
            return observer(model, {name: axes.get(name) for name in tensors}, self._compute, listener)

        for index, tensors in missing.items():
            known, seen = found[index], observer_of(tensors)(parts[index].data)
            found[index] = replace(seen, key=known.key, tensors=known.tensors | seen.tensors)
            self._ws.memo.store("calibrate", known.key, CacheEntry(*packed(StatsFile([found[index]]))))
        return found

    def _earlier(self, data: Source) -> Stats:
        key = hash_values(self._source.digest, data.fingerprint(), self._compute.digest())
        stored = self._ws.memo.restore("calibrate", key)
        if stored is None:
            return Stats(key)
        return unpacked(*stored).parts[0]
