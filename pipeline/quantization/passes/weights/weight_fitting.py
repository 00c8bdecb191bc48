"""The passes that fit each quantized layer's weights and bias, and measure the noise that is left."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import hash_arrays
from pipeline.core.memory import release_mapped_pages, release_memory
from pipeline.core.plan import Sensitivity
from pipeline.core.runtime.memo import Measurement
from pipeline.core.runtime.parallel import in_order, single_threaded_blas
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays
from pipeline.core.sqnr import ErrorSums
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.grid import Grid
from pipeline.qdq.offsets import OffsetRoutes
from pipeline.qdq.placement.quantizers import layers_of
from pipeline.qdq.write.qdq_writer import write_qdq
from pipeline.quantization.float_pass import FloatPass, Im2colSamples
from pipeline.quantization.passes.weights.layer_fit import FOLDS, fit_layer
from pipeline.quantization.state import Pass, QuantizationState

IM2COL_RANGE = 8  # times the threshold, by judgement: an outlier beyond it must not decide a layer's fit
LAYER_FIT = "layer fit"
COMPARED_SAMPLES = 2  # the figure is only shown, and each sample gives thousands of values a layer


@dataclass(frozen=True)
class _FitJob:
    """All that one layer's fit reads, besides the model and the data."""

    layer: Layer
    data_grid: Grid
    weight_grid: Grid
    limit: float
    techniques: list[str]

    def key(self) -> list[object]:
        grids = [
            [grid.scheme, hash_arrays({"scale": np.asarray(grid.scale), "zero": np.asarray(grid.zero)})]
            for grid in (self.data_grid, self.weight_grid)
        ]
        return [self.layer.name, grids, self.limit, self.techniques]

    def run(self, samples: Im2colSamples) -> Measurement:
        """Returns the layer's noise, and the arrays of each fit under its number."""
        fits, sensitivity = fit_layer(samples, self.data_grid, self.weight_grid, self.techniques)
        arrays: Arrays = {}
        for number, fit in enumerate(fits):
            fitted = Fitted()
            if fit.weight is not None:
                fitted.set_weight(self.layer.name, self.weight_grid, fit.weight)
            if fit.bias_shift is not None:
                fitted.set_bias_shift(self.layer.name, fit.bias_shift)
            arrays.update((f"{number}:{name}", array) for name, array in fitted.arrays.items())
        release_mapped_pages()
        return Measurement(sensitivity.model_dump(), arrays)


@dataclass(frozen=True)
class WeightFitting(Pass):
    """Fits rounding and bias, which share one set of im2col samples, and records each layer's own noise.

    It fits twice more, on the odd and on the even batches, so that the budget is judged on samples new to the weights.
    """

    needs = ("scales",)
    gives = ("weights",)
    standard_only = True
    part_switches = ("rounding", "bias")

    without: tuple[str, ...]

    def run(self, state: QuantizationState) -> None:
        fit_weights(state, self.without)


def fit_weights(state: QuantizationState, without: Container[str]) -> None:
    """Fits every quantized layer to the plan's scales, in place of any earlier fit."""
    plan, evaluator, float_pass = state.plan, state.evaluator, state.observed.float_pass
    assert float_pass is not None
    evaluator.free_memory()
    techniques = [name for name in WeightFitting.part_switches if name not in without]
    jobs = {job.layer.name: job for job in _jobs(state, techniques)}
    inputs = [evaluator.key, state.observed.model.digest, len(float_pass.sampler.source)]
    keys = {name: [inputs, job.key()] for name, job in jobs.items()}
    results = {name: known for name in jobs if (known := evaluator.memo.load(LAYER_FIT, keys[name]))}
    missing = {name: job for name, job in jobs.items() if name not in results}
    for name, result in track(_fits(float_pass, state.observed.divisors, missing), "Fitting weights", len(missing)):
        evaluator.memo.store(LAYER_FIT, keys[name], result)
        results[name] = result
    state.fitted = state.fitted.with_weights_of(Fitted())
    fits = [state.fitted, *(Fitted() for _ in range(FOLDS))]
    for name in jobs:
        earlier = (
            plan.sensitivity[name].model_dump(include={"accumulated", "confirmed"}) if name in plan.sensitivity else {}
        )
        plan.sensitivity[name] = Sensitivity.model_validate(results[name].value | earlier)
        for key, array in results[name].arrays.items():
            number, _, part = key.partition(":")
            fits[int(number)].arrays[part] = array
    if techniques and evaluator.data.batch_count > 1:
        state.fold_fits = fits[1:]
    release_memory()


def _jobs(state: QuantizationState, techniques: list[str]) -> Iterator[_FitJob]:
    model, plan = state.observed.model, state.plan
    routes, users = OffsetRoutes(model, plan), plan.quantizer_users()
    for layer in layers_of(model, plan):
        if layer.is_matrix and plan.nodes[layer.name].quantized:
            name = plan.nodes[layer.name].inputs[layer.weight_port]
            quantizer, data_grid = plan.quantizers[name], routes.data_grid(layer)
            # Trained weights already fit their scales, and shared ones serve other inputs too.
            is_fixed = quantizer.method == "trained" or len(users[name]) > 1
            grid, limit = Grid.of(quantizer, layer.weight.ndim), IM2COL_RANGE * data_grid.threshold
            yield _FitJob(layer, data_grid, grid, limit, [] if is_fixed else techniques)


def _fits(float_pass: FloatPass, divisors: Arrays, jobs: dict[str, _FitJob]) -> Iterator[tuple[str, Measurement]]:
    sampler = float_pass.sampler

    def fit(samples: Im2colSamples) -> tuple[str, Measurement]:
        return samples.layer.name, jobs[samples.layer.name].run(samples)

    for names, recording in sampler.gather(list(jobs), float_pass.runner):
        # Results come in order, so a thread would idle behind a much larger neighbour.
        by_size = sorted(map(jobs.__getitem__, names), key=lambda job: -job.layer.depth)
        samples = (
            Im2colSamples(job.layer, recording, sampler.source.batch_count, divisors.get(job.layer.data), job.limit)
            for job in by_size
        )
        release_memory()
        with single_threaded_blas():
            yield from in_order(fit, samples)


@dataclass(frozen=True)
class AccumulatedError(Pass):
    """Adds the accumulated noise to each layer's sensitivity."""

    needs = ("weights",)
    standard_only = True

    def run(self, state: QuantizationState) -> None:
        plan = state.plan
        if plan.sensitivity:
            shares = state.evaluator.trial("accumulated error", plan, [state.fitted], partial(_noise_shares, state))
            for name, share in shares.items():
                plan.sensitivity[name].accumulated = share
            release_memory()


def _noise_shares(state: QuantizationState) -> dict[str, float]:
    plan, model, source = state.plan, state.observed.model, state.evaluator.data.spread(COMPARED_SAMPLES)
    quantized = write_qdq(model, plan, state.fitted)
    float_outputs = {name: model.node[name].output[0] for name in plan.sensitivity}
    quantized_outputs = {name: quantized.node[name].output[0] for name in plan.sensitivity}
    reference = OnnxRunner(model.extract(float_outputs.values()), device=state.evaluator.compute.device)
    candidate = state.evaluator.simulator.runner(quantized.extract(quantized_outputs.values()))
    totals = dict.fromkeys(plan.sensitivity, ErrorSums())
    for batch in source:
        expected, found = in_order(methodcaller("infer", batch.feed), (reference, candidate))
        for name in totals:
            signal, other = expected.pop(float_outputs[name]), found.pop(quantized_outputs[name])
            if signal.shape == other.shape:
                totals[name] += ErrorSums.of(signal, other)
    usable = {name: sums for name, sums in totals.items() if sums.signal > 0 and not sums.non_finite}
    return {name: float(f"{sums.noise / sums.signal:.4g}") for name, sums in usable.items()}
