"""From a placed plan and its statistics to a plan with scales: the steps of each effort, in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import get_args

import numpy as np

from pipeline.calibrators.choice import chosen_threshold, is_chosen
from pipeline.calibrators.observe import observe
from pipeline.calibrators.offsets import least_error_with_offsets
from pipeline.calibrators.thresholds import least_error
from pipeline.core.cost import Specs
from pipeline.core.memory import release_memory
from pipeline.core.model import Model
from pipeline.core.parallel import in_order, single_threaded_blas
from pipeline.core.plan import Plan, Quantizer
from pipeline.core.progress import log, track
from pipeline.core.recipe import Override, Recipe, Technique
from pipeline.core.samples import Source
from pipeline.core.stats import TensorStats, pooled
from pipeline.qdq.fit import LayerFit, fit_layer
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.grid import Grid
from pipeline.qdq.layer import Layer
from pipeline.qdq.offsets import Routes
from pipeline.qdq.patches import Patches, gather_patches
from pipeline.qdq.rescale import LEAST_GAIN, choose_rescalings, rescaled
from pipeline.qdq.scales import activation_quantizers, layers_of, scale_weights, set_threshold
from pipeline.qdq.write import write_qdq
from pipeline.search.downstream import Tolerance, measure_tolerances, probe_samples
from pipeline.search.offsets import lowered_stats, pieces_of
from pipeline.search.sensitivity import record_accumulated
from pipeline.search.trials import simulation
from pipeline.verify.judge import Judge

MOST_IN_HALF = 128
PATCH_REACH = 8  # times the threshold: patches keep clipped values up to here


@dataclass
class Tuning:
    """Fills in `plan` and `fitted`. `stats` ends up describing the tensors as their quantizers see them."""

    model: Model
    specs: Specs
    plan: Plan
    stats: dict[str, TensorStats]
    overrides: Mapping[str, Override]
    recipe: Recipe
    fitted: Fitted = field(default_factory=Fitted)

    def thresholds_only(self) -> None:
        self._scale(self.model, self.plan, self.stats, self.recipe)

    def with_data(self, source: Source, judge_on: Callable[[Source], Judge]) -> None:
        techniques = set(get_args(Technique)) - set(self.recipe.without)
        judge = _Lazy(lambda: judge_on(source.spread(probe_samples(self.plan))))
        model = self._rescale(source, judge) if "equalization" in techniques else self.model
        routes = Routes(model, self.plan)
        if self.recipe.precision == "int8" and (open_ones := self._open_quantizers()):
            measures = "thresholds" in techniques
            found = measure_tolerances(model, self.plan, open_ones, judge.value, self.recipe) if measures else {}
            self._choose_thresholds(open_ones, found, routes, routes.possible() if "offsets" in techniques else {})
        del judge
        self._scale(model, self.plan, self.stats, self.recipe)
        self._fit(routes, source, techniques)
        self.stats = self.stats | lowered_stats(routes, self.stats)
        release_memory()
        record_accumulated(model, write_qdq(model, self.plan, self.fitted), self.plan, source, self.recipe)

    def rescaled_model(self) -> Model:
        return rescaled(self.model, self.plan, self.fitted)

    def _scale(self, model: Model, plan: Plan, stats: Mapping[str, TensorStats], recipe: Recipe) -> None:
        for name, quantizer in activation_quantizers(plan).items():
            if quantizer.scale is None and (seen := _seen(quantizer, stats)):
                threshold, method = chosen_threshold(quantizer, seen, self.overrides.get(name), recipe)
                set_threshold(plan, quantizer, threshold, seen, method)
        scale_weights(model, plan, self.recipe, self.overrides)

    def _choose_thresholds(
        self,
        open_ones: Mapping[str, TensorStats],
        tolerances: Mapping[str, Tolerance],
        routes: Routes,
        movable: Mapping[str, list[str]],
    ) -> None:
        for name, seen in open_ones.items():
            quantizer, tolerance = self.plan.quantizers[name], tolerances.get(name, Tolerance())
            threshold = tolerance.threshold or least_error(seen, quantizer.scheme, tolerance.clip_weight)
            if name in movable and not tolerance.threshold and (pieces := pieces_of(quantizer, routes, self.stats)):
                moved = least_error_with_offsets(pieces, movable[name], quantizer.scheme, tolerance.clip_weight)
                threshold, quantizer.offsets = moved or (threshold, {})
            set_threshold(self.plan, quantizer, threshold, seen, "downstream error" if tolerances else "weighted mse")

    def _open_quantizers(self) -> dict[str, TensorStats]:
        """Those in use whose thresholds nobody has chosen."""
        found = {
            name: _seen(quantizer, self.stats)
            for name, quantizer in self.plan.active_quantizers().items()
            if quantizer.kind == "activation"
            and quantizer.scale is None
            and not is_chosen(self.overrides.get(name), self.recipe)
        }
        return {name: seen for name, seen in found.items() if seen and seen.amax > 0}

    def _rescale(self, source: Source, judge: "_Lazy") -> Model:
        """Each factor is chosen on a prediction; together they stay only if the measured error falls."""
        fitted = Fitted()
        half = source.spread(min(-(-len(source) // 2), MOST_IN_HALF))
        rescalings = choose_rescalings(
            self.model, self.plan, self.stats, lambda axes: observe(self.model, axes, half, self.recipe).tensors, fitted
        )
        if not rescalings:
            return self.model
        plan = self.plan.model_copy(update={"rescalings": rescalings}, deep=True)
        model = rescaled(self.model, plan, fitted)
        changed = [tensor for rescaling in rescalings for tensor in rescaling.tensors if tensor in self.stats]
        stats = self.stats | observe(model, dict.fromkeys(changed), source, self.recipe).tensors
        before = self._error(self.model, self.plan.model_copy(deep=True), self.stats, judge.value)
        after = self._error(model, plan, stats, judge.value)
        log.info("Equalizing %d places leaves %.0f%% of the error", len(rescalings), 100 * after / max(before, 1e-30))
        if after >= LEAST_GAIN * before:
            return self.model
        self.plan.rescalings, self.fitted, self.stats = rescalings, fitted, stats
        return model

    def _error(self, model: Model, plan: Plan, stats: Mapping[str, TensorStats], judge: Judge) -> float:
        """With peaks for thresholds, since the harm of clipping is not yet known."""
        self._scale(
            model, plan, stats, self.recipe if is_chosen(None, self.recipe) else replace(self.recipe, method="max")
        )
        return judge.score(simulation(write_qdq(model, plan, Fitted()), self.recipe)).error

    def _fit(self, routes: Routes, source: Source, techniques: set[str]) -> None:
        model, users = routes.model, self.plan.quantizer_users()
        layers = [
            layer for layer in layers_of(model, self.plan) if layer.is_matrix and self.plan.nodes[layer.name].quantized
        ]

        def fit(patches: Patches) -> tuple[Layer, Grid, LayerFit]:
            layer = patches.layer
            name = self.plan.nodes[layer.name].inputs[layer.weight_port]
            quantizer = self.plan.quantizers[name]
            # Trained weights already fit their scales, and shared ones serve other inputs too.
            allowed = set() if quantizer.method == "trained" or len(users[name]) > 1 else techniques
            grid = Grid.of(quantizer, layer.weight.ndim)
            return layer, grid, fit_layer(patches, routes.data_grid(layer), grid, allowed)

        def fits() -> Iterator[tuple[Layer, Grid, LayerFit]]:
            reach = {layer.name: self._reach(layer, routes.data_grid(layer).threshold) for layer in layers}
            for load in gather_patches(model, layers, reach, self.specs, source, self.recipe):
                with single_threaded_blas():
                    yield from in_order(fit, load)

        for layer, grid, result in track(fits(), "Fitting weights", len(layers)):
            self.plan.sensitivity[layer.name] = result.sensitivity
            if result.weight is not None:
                self.fitted.set_weight(layer.name, grid, result.weight)
            if result.bias_shift is not None:
                self.fitted.set_bias_shift(layer.name, result.bias_shift)

    def _reach(self, layer: Layer, threshold: float) -> float:
        peak = self.stats[layer.data].amax if layer.data in self.stats else np.inf
        return min(max(peak, threshold), PATCH_REACH * threshold)


def _seen(quantizer: Quantizer, stats: Mapping[str, TensorStats]) -> TensorStats | None:
    parts = [stats[name] for name in quantizer.tensors if name in stats]
    return pooled(parts) if parts else None


class _Lazy:
    def __init__(self, make: Callable[[], Judge]) -> None:
        self._make = make

    @cached_property
    def value(self) -> Judge:
        return self._make()
