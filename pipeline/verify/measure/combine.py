"""One figure from two kinds of evidence.

Labels are unbiased but noisy: on 300 samples their interval is wider than the default limit. The comparison with the
float model is steady, but rests on assumptions. Each counts by its precision, and the labels have the last word.
"""

import math

from pipeline.verify.measure.evaluation import Interval, Loss, Score

# All are chosen.
REFUTED_AT = 1.5  # times the reach of the labels' interval: about 3 standard errors
MOST_GAIN = 2.0  # where a mean over classes loses more times what all objects do, the rest lies in a few rare classes
CLASS_MEAN_ERROR = 0.25  # how far the estimate's error may differ between the two, as a share of the loss


def combined(measured: Score, estimate: Loss, model_error: float) -> Score:
    """Returns the measured score with the figure that both give, which always lies within its own interval.

    `model_error` is how far off the estimate's loss may be with any amount of data, as a share of that loss.
    """
    scale = abs(measured.reference)
    if not scale:
        return measured
    expected = (1 - estimate.retention) * scale
    own, sampled = measured.drop_interval, estimate.retention_interval
    if own is None or sampled is None:  # one sample: its label can only show a loss
        return measured.model_copy(update={"combined": _loss(max(expected, measured.drop), None, scale)})
    below, above = measured.drop - own.low, own.high - measured.drop
    sampling = (estimate.retention - sampled.low) * scale
    doubt = math.hypot(sampling, model_error * expected)
    width = (below + above) / 2
    if not width:
        return measured
    weight = width**2 / (width**2 + doubt**2)
    # An estimate outside the labels' interval moves the figure to that interval's end at most, and one far out less.
    distance = abs(expected - measured.drop)
    reach = above if expected > measured.drop else below
    if distance > reach:
        weight = min(weight, reach / distance, REFUTED_AT * (reach / distance) ** 2)
    drop = weight * expected + (1 - weight) * measured.drop
    # Both come from the same samples, so the result is not taken for steadier than the steadier of them.
    least = min(sampling, width)
    shrink = math.sqrt(1 - weight)
    span = Interval(low=drop - max(shrink * below, least), high=drop + max(shrink * above, least))
    return measured.model_copy(update={"combined": _loss(drop, span, scale)})


def corrected(estimate: Score, pooled: Score, pooled_estimate: Score, model_error: float) -> Loss:
    """Returns the estimate of a mean over classes, corrected by what the labels show for all classes as one.

    That figure has about a third of the mean's chance in it, so it tells sooner how far off the estimate is for this
    model. The interval includes the estimate's own error.
    """
    lost, predicted = 1 - estimate.retention, 1 - pooled_estimate.retention
    shown = combined(pooled, pooled_estimate, model_error).kept
    if not predicted or shown.retention_interval is None or estimate.retention_interval is None:
        return with_model_error(estimate, model_error).kept
    gain = min(lost / predicted, MOST_GAIN)
    loss = lost + gain * (1 - shown.retention - predicted)
    doubt = math.hypot(
        gain * (shown.retention - shown.retention_interval.low),
        model_error * (lost - gain * predicted),
        CLASS_MEAN_ERROR * lost,
        estimate.retention - estimate.retention_interval.low,
    )
    return _loss(loss, Interval(low=loss - doubt, high=loss + doubt), 1)


def with_model_error(estimate: Score, model_error: float) -> Score:
    """Returns an estimate without labels, with an interval that allows for its assumptions too."""
    own = estimate.drop_interval
    if own is None or not model_error:
        return estimate
    drop, doubt = estimate.drop, model_error * estimate.drop
    low, high = drop - math.hypot(drop - own.low, doubt), drop + math.hypot(own.high - drop, doubt)
    span = Interval(low=max(low, 0), high=min(high, estimate.reference))
    loss = _loss(drop, span, estimate.reference).model_copy(update={"retention": estimate.retention})
    return estimate.model_copy(update={"combined": loss})


def _loss(drop: float, span: Interval | None, scale: float) -> Loss:
    def kept(lost: float) -> float:
        return max(1 - lost / scale, 0)

    return Loss(
        drop=drop,
        retention=kept(drop),
        drop_interval=span,
        retention_interval=span and Interval(low=kept(span.high), high=kept(span.low)),
    )
