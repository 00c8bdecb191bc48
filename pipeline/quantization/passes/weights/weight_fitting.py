"""The passes that fit each quantized layer's weights and bias, and measure the noise that is left."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import numpy as np

from pipeline.core.graph.layer import Layer
from pipeline.core.graph.model import hash_arrays
from pipeline.core.memory import release_mapped_pages, release_memory
from pipeline.core.plan import Sensitivity
from pipeline.core.runtime.memo import CacheEntry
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
from pipeline.quantization.float_pass import FloatPass, Im2colSamples, split_batches
from pipeline.quantization.passes.weights.layer_fit import fit_layer, refit_layer
from pipeline.quantization.state import Pass, QuantizationState

IM2COL_RANGE = 8  # times the threshold, by judgement: an outlier beyond it must not decide a layer's fit
FOLDS = 2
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
    fold: int | None = None  # the batches of this fold are left out

    def key(self) -> list[object]:
        key: list[object] = [self.layer.name, self.limit, self.techniques, self.fold]
        for grid in (self.data_grid, self.weight_grid):
            key += [grid.scheme, hash_arrays({"scale": np.asarray(grid.scale), "zero": np.asarray(grid.zero)})]
        return key

    def run(self, samples: Im2colSamples) -> CacheEntry:
        """Returns the layer's fitted arrays and, except for a fold, its noise."""
        noise, fitted = None, Fitted()
        if self.fold is None:
            fit, sensitivity = fit_layer(samples, self.data_grid, self.weight_grid, self.techniques)
            noise = sensitivity.model_dump()
        else:
            training, _ = split_batches(samples.batch_count)
            others = [index for index in training if index % FOLDS != self.fold]
            fit = refit_layer(samples, self.data_grid, self.weight_grid, self.techniques, others)
        if fit.weight is not None:
            fitted.set_weight(self.layer.name, self.weight_grid, fit.weight)
        if fit.bias_shift is not None:
            fitted.set_bias_shift(self.layer.name, fit.bias_shift)
        release_mapped_pages()
        return CacheEntry(noise, fitted.arrays)


@dataclass(frozen=True)
class WeightFitting(Pass):
    """Fits rounding and bias, which share one set of im2col samples, and records each layer's own noise."""

    needs = ("scales",)
    gives = ("weights",)
    standard_only = True
    part_switches = ("rounding", "bias")

    without: tuple[str, ...]

    def run(self, state: QuantizationState) -> None:
        fit_weights(state, self.without)


def fit_weights(state: QuantizationState, without: Container[str]) -> None:
    """Fits every quantized layer to the plan's scales, in place of any earlier fit."""
    techniques = [name for name in WeightFitting.part_switches if name not in without]
    state.fitted = state.fitted.with_weights_of(Fitted())
    sensitivities = state.plan.sensitivity
    for name, result in _results(state, _jobs(state, techniques)).items():
        earlier = {}
        if name in sensitivities:
            earlier = sensitivities[name].model_dump(include={"accumulated", "confirmed"})
        sensitivities[name] = Sensitivity.model_validate(result.value | earlier)
        state.fitted.arrays.update(result.arrays)
    if state.fold_fits:
        fit_folds(state)


def fit_folds(state: QuantizationState) -> None:
    """Fits twice more, without the even and without the odd batches, so that every sample is new to one fit."""
    jobs = []
    for job in _jobs(state, []):
        techniques = []
        if state.fitted.has_weight(job.layer.name):
            techniques.append("rounding")
        if state.fitted.bias_shift(job.layer.name) is not None:
            techniques.append("bias")
        if techniques:
            jobs.append(replace(job, techniques=techniques))
    state.fold_fits = []
    for fold in range(FOLDS if jobs else 0):
        fitted = Fitted()
        for result in _results(state, [replace(job, fold=fold) for job in jobs]).values():
            fitted.arrays.update(result.arrays)
        state.fold_fits.append(fitted)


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
            yield _FitJob(layer, data_grid, grid, limit, [] if is_fixed else list(techniques))


def _results(state: QuantizationState, wanted: Iterable[_FitJob]) -> dict[str, CacheEntry]:
    """Returns each layer's fit, in the jobs' order."""
    evaluator, float_pass = state.evaluator, state.observed.float_pass
    assert float_pass is not None
    evaluator.free_memory()
    jobs = {job.layer.name: job for job in wanted}
    inputs = [evaluator.key, state.observed.model.digest, len(float_pass.sampler.source)]

    def fit(names: list[str]) -> Iterable[tuple[str, CacheEntry]]:
        missing = {name: jobs[name] for name in names}
        return track(_fits(float_pass, state.observed.divisors, missing), "Fitting weights", len(names))

    results = evaluator.memo.many(LAYER_FIT, {name: [inputs, job.key()] for name, job in jobs.items()}, fit)
    release_memory()
    return results


def _fits(float_pass: FloatPass, divisors: Arrays, jobs: dict[str, _FitJob]) -> Iterator[tuple[str, CacheEntry]]:
    sampler = float_pass.sampler

    def fit(samples: Im2colSamples) -> tuple[str, CacheEntry]:
        return samples.layer.name, jobs[samples.layer.name].run(samples)

    for names, cache in sampler.gather(list(jobs), float_pass.runner):
        # Results come in order, so a thread would idle behind a much larger neighbour.
        by_size = sorted(map(jobs.__getitem__, names), key=lambda job: -job.layer.depth)
        samples = (
            Im2colSamples(job.layer, cache, sampler.source.batch_count, divisors.get(job.layer.data), job.limit)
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
