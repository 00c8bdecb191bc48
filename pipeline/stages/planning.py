"""Making a plan from data: place, observe, scale, fit, and search."""

from dataclasses import replace

import numpy as np

from pipeline.calibrators.peaks import observe_peaks
from pipeline.calibrators.threshold_file import read_thresholds
from pipeline.core.cost import specs_for
from pipeline.core.errors import InputError
from pipeline.core.memory import release_memory
from pipeline.core.model import Model
from pipeline.core.plan import Plan
from pipeline.core.progress import log
from pipeline.core.recipe import Recipe
from pipeline.core.runner import before_plugins
from pipeline.core.samples import Source
from pipeline.core.stats import Stats, StatsFile, save_stats_file
from pipeline.core.target import load_target
from pipeline.data.sources import hold_back
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.half import keep_out_of_half
from pipeline.qdq.place import move_to_float, place
from pipeline.qdq.prepare import opset_for, prepare
from pipeline.qdq.scales import (
    activation_quantizers,
    fix_chosen_weights,
    keep_trained,
    loosen_ties,
    overrides_by_quantizer,
    set_threshold,
)
from pipeline.release.layout import STATS
from pipeline.release.workspace import Workspace
from pipeline.search.downstream import probe_samples
from pipeline.search.fallback import meet_budget
from pipeline.search.half import widen_imprecise
from pipeline.search.offsets import offset_pieces
from pipeline.search.trials import simulation
from pipeline.search.tuning import Tuning
from pipeline.stages.calibrate import Part, statistics
from pipeline.verify.judge import Judge

ENOUGH_FOR_IDLE = 16  # samples
RANKING_SAMPLES = 16


def make_plan(ws: Workspace, source: Model, calib: Source, recipe: Recipe) -> tuple[Model, Plan, Fitted]:
    """Returns the prepared model too, and stages the statistics."""
    prepared = prepare(source, recipe.decompose_rnn, opset_for(recipe.float_type, recipe.precision))
    model, standard = prepared.model, recipe.effort == "standard"
    specs = specs_for(model, calib.spread(1).batch(0).feed)
    plan = place(prepared, specs, load_target(recipe.target), recipe)
    plan.model_digest, plan.decompose_rnn = source.digest, recipe.decompose_rnn
    if prepared.trained:
        keep_trained(model, plan, prepared.trained)
    overrides_by_quantizer(model, plan, recipe)  # a pattern that matches nothing fails before the long work
    if recipe.thresholds:
        _import_thresholds(plan, recipe)
    rest, held = hold_back(calib)
    stored = statistics(ws, source, model, parts := _to_observe(model, plan, rest, held, standard), recipe)
    stats = _of_parts(stored, parts)
    plan.input_shapes = _shape_ranges(stats)
    _avoid_non_finite(plan, stats)
    loosen_ties(model, plan, stats.tensors)
    overrides = overrides_by_quantizer(model, plan, recipe)
    fix_chosen_weights(model, plan, overrides)

    def judge_on(samples: Source) -> Judge:
        return Judge(before_plugins(source), simulation(source, recipe), samples, recipe)

    tuning = Tuning(model, specs, plan, stats.tensors, overrides, recipe)
    tunes = standard and plan.int8_share > 0
    if tunes:
        tuning.with_data(rest, judge_on)
    else:
        tuning.thresholds_only()
    if plan.float_type == "fp16":
        runnable = before_plugins(tuning.rescaled_model())
        keep_out_of_half(runnable, plan, observe_peaks(runnable, calib, recipe))
    if tunes and len(held):
        release_memory()
        judge, for_ranking = judge_on(held), rest.spread(min(probe_samples(plan), RANKING_SAMPLES))
        if plan.float_type == "fp16" and "search" not in recipe.without:
            widen_imprecise(model, plan, tuning.fitted, judge, recipe)
        meet_budget(model, plan, tuning.fitted, judge, lambda: judge_on(for_ranking), recipe)
    elif tunes:
        log.warning("With %d samples none can be held back, so the accuracy budget is not checked", len(calib))
    if not plan.int8_share:
        log.warning("Nothing in %s is quantized; `explain` gives the reason for each node", source.label)
    changed = {name: seen for name, seen in tuning.stats.items() if seen is not stats.tensors[name]}
    save_stats_file(replace(stored, rescaled=Stats(tensors=changed)), ws.path(STATS))
    return model, plan, tuning.fitted


def _to_observe(model: Model, plan: Plan, rest: Source, held: Source, standard: bool) -> list[Part]:
    tensors = [name for quantizer in activation_quantizers(plan).values() for name in quantizer.tensors]
    if standard:
        return [(rest, tensors + offset_pieces(model, plan))]
    if len(held) < ENOUGH_FOR_IDLE:
        return [(rest, tensors), (held, tensors)]
    # A float layer has scales only in case the plan is edited, so the main pass need not run as far as its input.
    in_use = {name for quantizer in plan.active_quantizers().values() for name in quantizer.tensors}
    return [(rest, [name for name in tensors if name in in_use]), (held, tensors)]


def _of_parts(stored: StatsFile, parts: list[Part]) -> Stats:
    """Without what else the file holds from earlier runs, so that those change nothing."""
    asked = (
        replace(seen, tensors={name: seen.tensors[name] for name in tensors})
        for seen, (_, tensors) in zip(stored.parts, parts, strict=False)
    )
    return StatsFile(list(asked)).merged()


def _import_thresholds(plan: Plan, recipe: Recipe) -> None:
    assert recipe.thresholds is not None
    known, taken = read_thresholds(recipe.thresholds), 0
    quantizers = activation_quantizers(plan).values()
    for quantizer in quantizers:
        if threshold := max(known.get(name, 0.0) for name in quantizer.tensors):
            set_threshold(plan, quantizer, threshold, None, "imported")
            taken += 1
    if quantizers and not taken:
        raise InputError(f"{recipe.thresholds} names none of the model's quantized tensors. Give this model's cache.")
    log.info("%d of %d thresholds come from %s", taken, len(quantizers), recipe.thresholds)


def _shape_ranges(stats: Stats) -> dict[str, list[list[int]]]:
    return {
        name: [np.min(shapes, 0).tolist(), shapes[len(shapes) // 2], np.max(shapes, 0).tolist()]
        for name, shapes in stats.input_shapes.items()
        if len(set(map(len, shapes))) == 1
    }


def _avoid_non_finite(plan: Plan, stats: Stats) -> None:
    """Q would turn an infinity into an ordinary number, and hide a NaN."""
    users = plan.quantizer_users()
    for name, quantizer in activation_quantizers(plan).items():
        for tensor in quantizer.tensors:
            if stats.tensors[tensor].has_nan:
                raise InputError(
                    f"The float model computes NaN in {tensor!r} on this data. Check its range and preprocessing."
                )
            if stats.tensors[tensor].non_finite:
                move_to_float(plan, dict.fromkeys(users[name], ("infinite", f"{tensor} holds infinities")))
