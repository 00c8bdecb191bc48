"""The check that no class pays for a good mean."""

import math
from collections.abc import Iterator

from pipeline.core.options import GateLimits
from pipeline.core.wording import counted, listed
from pipeline.verify.figures import change
from pipeline.verify.findings import Check, checked
from pipeline.verify.measure.evaluation import ClassScore, Evaluation

# All of these are chosen bounds.
MIN_CLASS_EXAMPLES = 10  # with fewer, one example moves a class's metric by over 10 points
CLASS_ALLOWANCE = 3  # a class may lose this many times the share that the whole metric may
LEAST_ALLOWANCE = 0.03
OBJECT_LOSS_RATE = 0.1  # the most that a correct quantization is assumed to lose of a class's objects
FALSE_ALARM_RATE = 0.01  # the share of correct runs in which any class may be reported as lost
# A class whose AP falls to exactly 0 is lost if it has this many objects and had this many points.
ZERO_AP_MIN_OBJECTS, ZERO_AP_MIN_REFERENCE = 3, 10.0


def class_check(evaluation: Evaluation, limits: GateLimits, allowed_share: float) -> Iterator[Check]:
    """Yields the check of the worst class. `allowed_share` is what the whole metric may lose."""
    classes, limit = sorted(evaluation.classes, key=lambda score: -score.drop), limits.max_class_drop
    if not classes:
        if limit is not None:
            message = f"--max-class-drop cannot be checked: {evaluation.metric.name} has no figure for each class."
            yield checked("worst-class", False, message, "Give --task, if the model has classes.", None, limit)
        return
    allowance = max(CLASS_ALLOWANCE * allowed_share, LEAST_ALLOWANCE)
    lost = [score for score in classes if is_lost(score, evaluation, allowance)]
    judged = [score for score in classes if score.support >= MIN_CLASS_EXAMPLES or score in lost]
    failing = lost if limit is None else [score for score in judged if score.drop > limit]
    if not judged:
        message = f"No class is lost, but none has the {MIN_CLASS_EXAMPLES} examples needed to measure its drop."
        remedy = "Give more samples with --val."
        yield checked("worst-class", limit is None, message, remedy, None, limit)
        return
    worst = (failing or judged)[0]
    moved = f"{change(worst)} over {counted(worst.support, 'example')}"
    if limit is not None:
        message = f"The worst class, {worst.name}, {moved}; at most {limit:g} may be lost."
    elif failing:
        harm = "is lost" if worst.retention < 0.5 else "loses far more than chance explains"
        message = f"Class {worst.name} {harm}: it {moved}."
    else:
        message = f"No class loses more than chance explains. The worst, {worst.name}, {moved}."
    if len(failing) > 1:
        message += f" Also failing: {listed([score.name for score in failing[1:]])}."
    remedy = "Calibrate on data that holds this class, and keep the last layer in float with --fp32."
    yield checked("worst-class", not failing, message, remedy, worst.drop, limit)


def is_lost(score: ClassScore, evaluation: Evaluation, allowance: float = LEAST_ALLOWANCE) -> bool:
    """Returns whether a class loses more than the share `allowance`, by more than chance explains in any class."""
    lost = min(1 - score.retention, 1)
    if lost <= min(allowance, 0.5):
        return False
    found = score.reference / 100
    if evaluation.operating_point and evaluation.operating_point.basis == "labels":
        # AP counts detections of any confidence, so chance hardly brings it to exactly 0.
        if score.candidate == 0 and score.support >= ZERO_AP_MIN_OBJECTS and score.reference >= ZERO_AP_MIN_REFERENCE:
            return True
        found = math.sqrt(found)  # AP is about precision times recall
    examples, surprise = score.support * found, math.log(len(evaluation.classes) / FALSE_ALARM_RATE)
    if lost > 0.5 and examples * _divergence(lost, OBJECT_LOSS_RATE) > surprise:
        return True
    # A class that is often confused moves both ways, which only its own interval shows.
    interval = score.retention_interval
    is_beyond = interval is None or interval.high < 1 - allowance
    return is_beyond and examples * _divergence(lost, allowance) > surprise


def _divergence(share: float, rate: float) -> float:
    """Returns the exponent of Chernoff's bound, per example, on losing `share` where each is lost at `rate`."""
    if share <= rate:
        return 0.0
    divergence = share * math.log(share / rate)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - rate))
    return divergence
