"""The checks of one evaluation against the recipe's accuracy limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from pipeline.core.options import GateLimits
from pipeline.core.recipe import HeadLayout
from pipeline.core.sqnr import decibels
from pipeline.core.wording import counted
from pipeline.data.model.kinds import DETECTOR_TASKS
from pipeline.tasks.detection.detect import BOX_METRIC
from pipeline.tasks.restore import IMPROVEMENT
from pipeline.verify.figures import change, figure
from pipeline.verify.findings import Check, Status, checked
from pipeline.verify.gate.class_checks import class_check
from pipeline.verify.measure.evaluation import MOST_GROWTH, Evaluation, OperatingPoint, Score, held_figure
from pipeline.verify.report.schema import RELATIVE_BASES

KEEP_MORE_FLOAT = "Quantize again, with the layers at fault in --fp32, or with --calib like the validation data."
NOTHING_FOUND = "Matching it proves nothing. Use data on which it responds, check --preprocess, or use --task raw."
# All of these are chosen bounds.
MIN_REFERENCE_METRIC = 1.0  # points; below this the float model gets nothing right, and any candidate would match it
MIN_SKILL = 0.2  # the float model must double chance, or close this share of the gap from chance to 100
DOUBT_ALLOWED = 2  # the interval may reach this many times the allowed loss: 98% kept, where 99% is required
ONE_SAMPLE_SPREAD = 10  # one sample gives no interval, so others are taken to lose up to this many times as much


def accuracy_checks(evaluation: Evaluation, limits: GateLimits, labelled: bool = False) -> Iterator[Check]:
    """Yields the accuracy checks that apply to this evaluation."""
    yield _valid_outputs(evaluation)
    yield from _reference_quality(evaluation, labelled and limits.task != "raw")
    metric = _held("metric", evaluation.metric, limits, evaluation.basis in RELATIVE_BASES)
    yield metric
    yield _enough_data(evaluation, limits, metric.status == "pass")
    by_share = replace(limits, min_retention=1 - _allowed_share(evaluation, limits), max_drop=None)
    for score in evaluation.secondary:
        if score.name == IMPROVEMENT:  # a drop in dB says nothing of this share
            yield _held("improvement", score, replace(limits, max_drop=None))
        elif score.name == BOX_METRIC:
            yield _held("boxes", score, by_share if evaluation.basis == "user" else limits)
    yield from class_check(evaluation, limits, 1 - by_share.min_retention)
    point = evaluation.operating_point
    if point:
        yield _precision_or_recall("precision", point.precision, point.conf, limits.max_precision_drop, limits)
        yield _precision_or_recall("recall", point.recall, point.conf, limits.max_recall_drop, limits)
        yield _score_drift(point, limits)
    if evaluation.outputs:
        yield _output_error(evaluation, limits)
    if evaluation.worst_cases:
        yield _worst_case(evaluation, limits)
    if evaluation.unlabelled:
        yield _held("unlabelled", evaluation.unlabelled, by_share, True, "The labels hold only boxes. ")
    if evaluation.other_outputs:
        worst = min(evaluation.other_outputs, key=lambda score: _judged_figure(score, by_share))
        yield _held("other-outputs", worst, by_share, True, f"{evaluation.metric.name} does not cover every output. ")


def _allowed_share(evaluation: Evaluation, limits: GateLimits) -> float:
    """Returns the share of the metric that may be lost. --max-drop in a user's own unit gives no share."""
    if limits.max_drop is None or evaluation.basis == "user":
        return 1 - limits.min_retention
    return limits.max_drop / evaluation.metric.reference


def layout_advice(layout: str) -> str:
    """Returns the layout that a detector's outputs were read in, and the options that change it."""
    choices = ", ".join(get_args(HeadLayout))
    return f"The outputs were read as {layout}. If that is wrong, give --layout ({choices}) or --decoder."


def _valid_outputs(evaluation: Evaluation) -> Check:
    faults = evaluation.faults
    message = " ".join(f"{fault.rstrip('.')}." for fault in faults) or "Outputs are finite and of the right shapes."
    remedy = "This is a defect in the candidate, not quantization noise: make it again."
    if faults and all(fault.startswith("Your metric") for fault in faults):
        remedy = "Correct --metric, or leave it out."
    return checked("outputs", not faults, message, remedy, len(faults), 0)


def _reference_quality(evaluation: Evaluation, labelled: bool) -> Iterator[Check]:
    """Checks that the float model itself works on this data, so that matching it means something."""
    metric, point = evaluation.metric, evaluation.operating_point
    layout = ""
    if evaluation.layout and evaluation.task in DETECTOR_TASKS:
        layout = f" {layout_advice(evaluation.layout)}"
    if evaluation.basis == "labels":
        message = f"The float model scores {figure(metric.reference)} {metric.name} on this data."
        remedy = "Matching it proves nothing. Check --preprocess, the labels and the order of the classes." + layout
        if evaluation.task == "ctc":
            remedy = "Matching it proves nothing. Check --charset, the transcripts, and --preprocess or --sample-rate."
        chance = evaluation.chance
        least = max(MIN_REFERENCE_METRIC, chance + min(chance, MIN_SKILL * (100 - chance)))
        if chance:
            message += f" Chance would score {figure(chance, metric.reference)}."
        yield checked("reference", metric.reference >= least, message, remedy, metric.reference, least)
    elif labelled and evaluation.basis != "user":
        message = f"The data has labels, but task {evaluation.task} cannot use them, or the float model scores 0."
        remedy = "Check --preprocess, --task, the labels and the order of the classes. --task raw ignores the labels."
        yield checked("reference", False, message, remedy + layout)
    elif evaluation.basis == "float" and point:
        found = point.reference_detections
        message = f"The float model finds {counted(found, 'object')} at confidence {point.conf:g}."
        yield checked("reference", found > 0, message, NOTHING_FOUND + layout, found, 1)
    elif evaluation.basis == "outputs" and evaluation.task != "raw":
        finds = "finds no object" if evaluation.task in DETECTOR_TASKS else "predicts next to nothing"
        yield checked("reference", False, f"The float model {finds} on this data.", NOTHING_FOUND + layout, 0, 1)


def _judged_figure(score: Score, limits: GateLimits) -> float:
    """Returns the retention, or the drop with --max-drop. With --gate-on-bound it is the interval's worse end."""
    value, interval = held_figure(score.kept, limits.max_drop)
    if interval is None or not limits.gate_on_bound:
        return value
    return interval.low if limits.max_drop is None else interval.high


def _held(name: str, score: Score, limits: GateLimits, relative: bool = False, opening: str = "") -> Check:
    """Holds a score against the limit. It is `relative` where the float model counts as 100."""
    value = _judged_figure(score, limits)
    moved = f"{score.name} {change(score)}"
    if score.combined and not relative:
        moved += " on these samples. With the comparison of the two models' outputs"
    if limits.max_drop is None:
        limit = limits.min_retention
        passed, wanted = value >= limit, f"at least {limit:.2%} is required"
        outcome = f"{moved}: {value:.2%} kept"
        if relative:
            outcome = f"Against the float model, {score.name} is {value:.2%}"
    else:
        limit = limits.max_drop
        passed, wanted = value <= limit, f"at most {limit:g} is allowed"
        outcome = f"{moved}: a drop of {figure(value, score.reference)}"
    if limits.gate_on_bound and score.kept.drop_interval:
        outcome += " at the worse end of the 95% interval"
    return checked(name, passed, f"{opening}{outcome}, and {wanted}.", KEEP_MORE_FLOAT, value, limit)


def _enough_data(evaluation: Evaluation, limits: GateLimits, metric_passed: bool) -> Check:
    """Checks that a pass is no luck: the 95% interval may span the limit, but must rule out twice the allowed loss."""
    decision = evaluation.decide(limits.min_retention, limits.max_drop)
    samples = counted(evaluation.samples, "sample")
    if decision.decided:
        message = f"With {samples}, the 95% interval lies on one side of the limit."
        return checked("enough-data", True, message, "", evaluation.samples)
    value, interval = held_figure(evaluation.metric.kept, limits.max_drop)
    if limits.max_drop is None:
        allowed = 1 - limits.min_retention
        most = 1 - interval.low if interval else ONE_SAMPLE_SPREAD * (1 - value)
        worst = f"as little as {max(1 - most, 0):.2%} may be kept"
    else:
        allowed = limits.max_drop
        most = interval.high if interval else ONE_SAMPLE_SPREAD * value
        worst = f"as much as {figure(most, evaluation.metric.reference)} may be lost"
    is_luck = metric_passed and most > DOUBT_ALLOWED * allowed
    if interval is None:
        message, remedy = f"Too little data to decide: {samples} gave no interval.", "Give more with --val."
    elif is_luck:
        message = f"Too little data to pass: with {samples}, {worst}."
        remedy = f"Give about {_samples_to_pass(evaluation, most, value, allowed, limits):,} or more with --val."
    else:
        message = f"The result is near the limit: with {samples}, the 95% interval spans it."
        remedy = (
            "No practical number of samples would decide it. For more room, `run` with a higher --search-retention."
        )
        if decision.samples_needed:
            remedy = f"About {decision.samples_needed:,} samples would decide it: give more with --val."
    otherwise: Status = "fail" if limits.gate_on_bound or is_luck else "warn"
    return checked("enough-data", False, message, remedy, evaluation.samples, decision.samples_needed, otherwise)


def _samples_to_pass(evaluation: Evaluation, most: float, value: float, allowed: float, limits: GateLimits) -> int:
    """Returns how many samples would narrow the interval enough, and at least twice as many as there are."""
    lost = 1 - value if limits.max_drop is None else value
    room = max(DOUBT_ALLOWED * allowed - lost, (most - lost) / MOST_GROWTH)
    return math.ceil(evaluation.samples * max(((most - lost) / room) ** 2, 2))


def _precision_or_recall(name: str, score: Score, conf: float, limit: float, limits: GateLimits) -> Check:
    """Checks the drop at the deployed threshold.

    Among few detections one object is several points, so a drop whose interval includes 0 only warns.
    """
    value, interval = score.drop, score.drop_interval
    moved = change(score)
    if interval and limits.gate_on_bound and interval.high != value:
        value = interval.high
        moved += f", by up to {figure(value)} within the interval"
    message = f"At confidence {conf:g}, {name} {moved}; at most {limit:g} may be lost."
    if interval and interval.low <= 0 and not limits.gate_on_bound:
        remedy = "With so few detections this may be chance: give more with --val."
        return checked(name, value <= limit, message, remedy, value, limit, "warn")
    return checked(name, value <= limit, message, KEEP_MORE_FLOAT, value, limit)


def _score_drift(point: OperatingPoint, limits: GateLimits) -> Check:
    value, where, interval = point.score_drift, "on average", point.score_drift_interval
    if interval and limits.gate_on_bound:
        value, where = max(interval.low, interval.high, key=abs), "at the worse end of the interval"
    message = f"Confident scores move by {value:+.3f} {where}; at most {limits.max_score_drift:g} is allowed."
    remedy = "A deployed threshold would act differently. Keep the layers that make the scores in float with --fp32."
    return checked("score-drift", abs(value) <= limits.max_score_drift, message, remedy, value, limits.max_score_drift)


def _output_error(evaluation: Evaluation, limits: GateLimits) -> Check:
    worst = min(evaluation.outputs, key=lambda output: output.sqnr)
    message = (
        f"SQNR of the worst output, {worst.label}: {decibels(worst.sqnr)}; at least {limits.min_sqnr:g} dB is required."
    )
    return checked("output-error", worst.sqnr >= limits.min_sqnr, message, KEEP_MORE_FLOAT, worst.sqnr, limits.min_sqnr)


def _worst_case(evaluation: Evaluation, limits: GateLimits) -> Check:
    worst = min(evaluation.worst_cases, key=lambda case: case.margin(limits.min_sqnr))
    passed, limit = worst.margin(limits.min_sqnr) >= 0, min(worst.limit, limits.min_sqnr)
    verdict = "Part of the output is lost:"
    if passed:
        verdict = "No sample, channel or other part is lost. The nearest is"
    message = f"{verdict} {worst.where}, at {decibels(worst.sqnr)}; at least {limit:.0f} dB is required."
    return checked("worst-case", passed, message, KEEP_MORE_FLOAT, worst.sqnr, limit)
