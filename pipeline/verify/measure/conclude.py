"""From the records of all samples to an `Evaluation`."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.tasks.task import AtConfidence, MetricFunction, Task, TaskMetrics
from pipeline.verify.measure.bootstrap import scores
from pipeline.verify.measure.combine import combined, corrected, with_model_error
from pipeline.verify.measure.evaluation import (
    Basis,
    ClassScore,
    Evaluation,
    Interval,
    Loss,
    OperatingPoint,
    Score,
    WorstCase,
)
from pipeline.verify.measure.output_error import ErrorTable
from pipeline.verify.measure.tally import Tally
from pipeline.verify.measure.user_metric import UserMetric
from pipeline.verify.measure.worst_cases import worst_case, worst_cases

Resample = Callable[[MetricFunction, list[str]], list[Score | None]]
USER_MODEL_ERROR = 1.0  # chosen: the task's metric is only a guide to the user's
UNUSABLE_LABELS = "The labels could not be used: they don't suit the task `{}`, or the float model scores 0 on them."
NOTHING_TO_COMPARE = (
    "The float model gives nothing but zeros or empty outputs on this data, so nothing was verified. "
    "Check the preprocessing, and use data on which it responds."
)


def conclude(
    tally: Tally,
    task: Task,
    runner_names: tuple[str, str],
    metric: UserMetric | None,
    labelled: bool,
    metric_reads: Collection[str] = (),
) -> Evaluation:
    """Returns the evaluation of one candidate. `runner_names` are the reference's and the candidate's.

    `metric_reads` are the outputs that the user's metric depends on.
    """
    errors, count = tally.errors(), len(tally.records)
    resample = partial(scores, samples=count, identical=errors.identical and _same_predictions(tally, task))
    unlabelled_basis, estimate = tally.without_labels(task, errors)
    graded = _with_labels(tally, task)
    scoring = graded or estimate
    basis: Basis = "labels" if graded else unlabelled_basis
    named, classes = _scores(scoring.metrics, task, resample)
    if graded:
        named = _with_expected(named, graded, resample)
    else:
        named[0] = with_model_error(named[0], estimate.model_error)
    notes, unlabelled = scoring.notes, None
    if graded and unlabelled_basis == "float":
        estimated, _ = _scores(estimate.metrics, task, resample, by_class=False)
        named += [each for each in estimated if _is_new(each, named)]
        if graded.partial and metric is None:
            unlabelled = with_model_error(estimated[0], estimate.model_error)
    elif labelled and not graded and metric is None:
        notes += (UNUSABLE_LABELS.format(task.name),)
    point = _operating_point(scoring.at_conf, basis, resample) if scoring.at_conf else None
    scored = () if basis == "outputs" else task.scored
    others = task.other_heads(errors.names, [*scored, *metric_reads]) if scored or metric_reads else []
    other_outputs = [_scores(errors.of_output(name), task, resample)[0][0] for name in others]
    if metric is not None:
        if scored and len(task.other_heads(scored, metric_reads)) == len(scored):
            other_outputs.append(named[0])
        basis, named = "user", [_user_score(metric, tally, named[0]), *named]
    return Evaluation(
        task=task.name,
        layout=task.layout,
        basis=basis,
        samples=count,
        reference_label=runner_names[0],
        candidate_label=runner_names[1],
        metric=named[0],
        secondary=tuple(named[1:]),
        classes=classes,
        operating_point=point,
        outputs=errors.outputs(tally.non_finite),
        worst_cases=_worst_of_each_kind(tally, errors, task),
        unlabelled=unlabelled,
        other_outputs=tuple(other_outputs),
        chance=scoring.chance,
        feeds=tuple(tally.feeds.values()),
        worst=tuple(tally.worst),
        error=estimate.error,
        faults=tuple(_faults(tally, errors.all_zero, metric)),
        notes=(*notes, *task.notes),
    )


def _with_expected(measured: list[Score], graded: TaskMetrics, resample: Resample) -> list[Score]:
    """Combines each labelled score with what the comparison with the float model expects of it."""
    by_name = {score.name: score for score in measured}
    for measure in graded.expected:
        for expected in resample(measure, list(measure.names)):
            if expected is None or expected.name not in by_name:
                continue
            estimate: Loss = expected
            model_error = graded.model_error
            if graded.pooled and expected.name == measured[0].name:
                pooled, pooled_estimate = (resample(each, list(each.names))[0] for each in graded.pooled)
                if pooled and pooled_estimate:
                    estimate, model_error = corrected(expected, pooled, pooled_estimate, model_error), 0
            by_name[expected.name] = combined(by_name[expected.name], estimate, model_error)
    return list(by_name.values())


def _user_score(metric: UserMetric, tally: Tally, own: Score) -> Score:
    """Returns the user's metric. Where chance hides whether it rose or fell, the task's `own` figure counts too."""
    measure = metric.measure([record.user_metric for record in tally.records])
    (score,) = scores(measure, measure.names, len(tally.records))
    assert score is not None
    if score.drop_interval and score.drop_interval.low < 0 < score.drop_interval.high:
        return combined(score, own.kept, USER_MODEL_ERROR)
    return score


def _worst_of_each_kind(tally: Tally, errors: ErrorTable, task: Task) -> tuple[WorstCase, ...]:
    found = list(worst_cases(tally.local, errors.totals, task.tolerated_share))
    share, sample = tally.most_lost
    if share:
        found.append(worst_case("detections", f"the detections of sample {sample}", share))
    return tuple({case.kind: case for case in sorted(found, key=lambda case: -case.sqnr)}.values())


def _same_predictions(tally: Tally, task: Task) -> bool:
    """Returns whether all predictions agree. Output parts omit some values, such as detections' classes."""
    return not any(task.loss(agreement) for agreement in tally.agreements())


def _is_new(score: Score, known: list[Score]) -> bool:
    return all(score.name != other.name for other in known)


def _with_labels(tally: Tally, task: Task) -> TaskMetrics | None:
    """Returns the task's metric against the labels, or None if a sample has none or the float model scores 0."""
    reference, candidate = zip(*(record.grades for record in tally.records), strict=True)
    if any(grade is None for grade in (*reference, *candidate)):
        return None
    scoring = task.score(reference, candidate, tally.agreements())
    return scoring if scoring and scoring.metrics.at(np.ones(len(reference)))[0, 0] > 0 else None


def _scores(
    measure: MetricFunction, task: Task, resample: Resample, by_class: bool = True
) -> tuple[list[Score], tuple[ClassScore, ...]]:
    """Returns the measure's overall scores, and those of the classes that occur."""
    support = measure.support if measure.support is not None and by_class else np.zeros(0, int)
    present, overall = np.flatnonzero(support), len(measure.names)
    columns = np.r_[:overall, overall + present]
    narrowed = replace(measure, at=lambda weights: measure.at(weights)[:, columns])
    found = resample(narrowed, [*measure.names, *map(task.class_name, present.tolist())])
    classes = tuple(
        ClassScore(**dict(score), index=index, support=int(support[index]))
        for index, score in zip(present.tolist(), found[overall:], strict=True)
        if score is not None
    )
    return [score for score in found[:overall] if score is not None], classes


def _operating_point(measured: AtConfidence, basis: Basis, resample: Resample) -> OperatingPoint:
    precision, recall = resample(measured.rates, list(measured.rates.names))
    assert precision is not None and recall is not None
    (mean,) = resample(measured.mean_score, list(measured.mean_score.names))
    drops = mean.drop_interval if mean else None
    return OperatingPoint(
        conf=measured.conf,
        basis=basis,
        precision=precision,
        recall=recall,
        score_drift=mean.candidate - mean.reference if mean else 0.0,
        score_drift_interval=Interval(low=-drops.high, high=-drops.low) if drops else None,
        reference_detections=measured.detections[0],
        candidate_detections=measured.detections[1],
    )


def _faults(tally: Tally, all_zero: bool, metric: UserMetric | None) -> Iterator[str]:
    yield from tally.faults.values()
    values = [record.user_metric[1] for record in tally.records]
    if metric and not tally.faults and math.isnan(metric.total(values)):
        where = f" on {sum(map(math.isnan, values))} of {len(values)} samples" if metric.is_per_sample else ""
        yield f"Your metric is not finite for the candidate{where}."
    if all_zero:
        yield NOTHING_TO_COMPARE
