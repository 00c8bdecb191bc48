"""Checks of the calibration and validation data. They only warn, since each finding may be intended."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.options import Compute
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays, Source
from pipeline.core.wording import counted, listed
from pipeline.data.model.yolo import is_yolo
from pipeline.tasks.task import Task
from pipeline.verify.figures import change
from pipeline.verify.findings import Check, Probe, checked
from pipeline.verify.measure.compare import evaluate

# All of these are chosen bounds.
MIN_CALIBRATION_SAMPLES, MIN_VALIDATION_SAMPLES = 32, 16  # with fewer, single samples decide the ranges or the metric
RANGE_SAMPLES = 8  # a scaling mistake shows in any sample, so a few are enough
RANGE_RATIO = 16  # about the square root of 255: well above what samples differ by, well below a missed 1/255
# The standard deviation to expect of a trained network's first Conv, on the pixel range that it was trained with.
USUAL_RESPONSE = (0.02, 30.0)
ORDER_SAMPLES = 32  # each costs two more float runs
MAX_CLIPPED_SHARE = 0.01  # 100 times what a 99.99th percentile clips on its calibration data


def data_checks(
    model: Model, val: Source, calib: Source | None, task: Task, channel_order: str | None, compute: Compute
) -> Iterator[Check]:
    """Yields the checks of data size, duplicates, overlap, input range and channel order."""
    sources = {"validation": val, "calibration": calib} if calib else {"validation": val}
    yield _sizes(val, calib)
    yield _duplicates(sources)
    if calib:
        yield _overlap(val, calib)
    if skipped := [name for source in sources.values() for name in source.skipped]:
        names = list(dict.fromkeys(skipped))
        yield _warn(
            "skipped", False, f"{counted(len(names), 'corrupt file')} left out: {listed(names)}.", "Restore them."
        )
    yield _range(model, val, calib)
    if image := _image_input(model, val):
        order_check = _channel_order(model, *image, val, task, channel_order, compute)
        if order_check:
            yield order_check


def clipping_check(probe: Probe) -> Iterator[Check]:
    """Yields a check of how often the activation quantizers clip, if there are any."""
    if not probe.quantizers:
        return
    ranked = sorted(probe.quantizers, key=lambda quantizer: -quantizer.share)
    often = [f"{each.tensor} ({each.share:.1%})" for each in ranked if each.share > MAX_CLIPPED_SHARE]
    where = f"On {counted(probe.samples, 'validation sample')}"
    message = f"{where}, no tensor has over {MAX_CLIPPED_SHARE:.0%} of its values clipped."
    if often:
        message = f"{where}, values are often clipped in {counted(len(often), 'tensor')}: {listed(often)}."
    remedy = "The calibration data may not cover this data. Add samples like it."
    yield _warn("clipping", not often, message, remedy, ranked[0].share, MAX_CLIPPED_SHARE)


def _warn(name: str, passed: bool, message: str, remedy: str, *figures: float) -> Check:
    value, limit = figures or (None, None)
    return checked(f"data-{name}", passed, message, remedy, value, limit, "warn")


def _sizes(val: Source, calib: Source | None) -> Check:
    sizes = [("validation", len(val), MIN_VALIDATION_SAMPLES)]
    if calib:
        sizes.append(("calibration", len(calib), MIN_CALIBRATION_SAMPLES))
    few = [(name, count, least) for name, count, least in sizes if count < least]
    named = " and ".join(counted(count, f"{name} sample") for name, count, _ in few or sizes)
    wanted = " and ".join(f"{least} for {name}" for name, _, least in few)
    return _warn("size", not few, f"Only {named}." if few else f"{named}.", f"Give at least {wanted}.")


def _duplicates(sources: dict[str, Source]) -> Check:
    found = []
    for role, source in sources.items():
        names = defaultdict(list)
        for digest, name in zip(source.sample_hashes(), source.sample_names(), strict=True):
            names[digest].append(name)
        if same := next((group for group in names.values() if len(group) > 1), None):
            copies = counted(len(source) - len(names), "duplicate")
            found.append(f"The {role} data holds {copies}, such as {same[1]} of {same[0]}.")
    remedy = "Remove them: copies make the data look larger than it is."
    return _warn("duplicates", not found, " ".join(found) or "No sample occurs twice.", remedy)


def _overlap(val: Source, calib: Source) -> Check:
    seen = set(calib.sample_hashes())
    shared = [name for name, digest in zip(val.sample_names(), val.sample_hashes(), strict=True) if digest in seen]
    message = "No validation sample is in the calibration data."
    if shared:
        message = f"{len(shared):,} of {len(val):,} validation samples are in the calibration data: {listed(shared)}."
    return _warn(
        "overlap", not shared, message, "This overestimates accuracy. Validate on other samples.", len(shared), 0
    )


def _range(model: Model, val: Source, calib: Source | None) -> Check:
    spans = _spans(val)
    for name, other in (_spans(calib) if calib else {}).items():
        small, large = sorted(max(map(abs, span)) for span in (spans.get(name, other), other))
        if 0 < small * RANGE_RATIO < large:
            message = f"Input {name} spans {_show(other)} in calibration but {_show(spans[name])} in validation."
            return _warn("range", False, message, "Prepare both in the same way.")
    image = _image_input(model, val)
    span = spans.get(image[0].name) if image else None
    if image and span and (expected := _expected_range(model, image[0], span, val)):
        message = f"Input {image[0].name} spans {_show(span)}, but the model seems to expect {expected}."
        return _warn("range", False, message, "Check --preprocess, --mean and --std, or how the arrays were saved.")
    return _warn("range", True, "Nothing suggests that the inputs' range is wrong.", "")


def _spans(source: Source) -> dict[str, tuple[float, float]]:
    """Returns the minimum and maximum of each float input, over a few samples."""
    spans: dict[str, tuple[float, float]] = {}
    for batch in source.spread(RANGE_SAMPLES):
        for name, array in batch.feed.items():
            if array.dtype.kind == "f" and (finite := array[np.isfinite(array)]).size:
                low, high = spans.get(name, (np.inf, -np.inf))
                spans[name] = min(low, float(finite.min())), max(high, float(finite.max()))
    return spans


def _show(span: tuple[float, float]) -> str:
    return f"{span[0]:.3g} to {span[1]:.3g}"


def _image_input(model: Model, source: Source) -> tuple[TensorSpec, int] | None:
    """Returns the model's only input and its channel axis, if that input looks like colour images."""
    if len(model.inputs) != 1:
        return None
    shape = source.batch(0).feed[model.inputs[0].name].shape
    axis = next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] == 3), None)
    return None if axis is None else (model.inputs[0], axis)


def _expected_range(model: Model, spec: TensorSpec, span: tuple[float, float], source: Source) -> str | None:
    """Returns the pixel range that the model seems to expect, or None if `span` is plausible.

    It goes by the first Conv's response, which also works for a model that scales its own input.
    """
    first = next((node for node in model.nodes if node.op_type == "Conv"), None)
    if first is None:
        return None
    if is_yolo(model) and first.input[0] == spec.name and "stride" in model.metadata:
        return "0 to 1" if span[0] < -0.5 or span[1] > 2 else None
    reader = model.only_consumer(first.output[0])
    end = (reader if reader and reader.op_type == "BatchNormalization" else first).output[0]
    runner = OnnxRunner(model.extract([end]))
    maps = (runner.infer(batch.feed)[end].astype(np.float32) for batch in source.spread(RANGE_SAMPLES))
    response = max(float(each.reshape(*each.shape[:2], -1).std(-1).mean()) for each in maps)
    if span[1] > RANGE_RATIO and response > USUAL_RESPONSE[1]:
        return "values near 0 to 1"
    return "0 to 255" if span[1] < RANGE_RATIO and 0 < response < USUAL_RESPONSE[0] else None


@dataclass(frozen=True)
class _Altered:
    """A runner that transforms its inputs first."""

    runner: Runner
    alter: Callable[[np.ndarray], np.ndarray]
    label: str

    def infer(self, feed: Arrays) -> Arrays:
        return self.runner.infer({name: np.ascontiguousarray(self.alter(array)) for name, array in feed.items()})


def _channel_order(
    model: Model, spec: TensorSpec, axis: int, val: Source, task: Task, order: str | None, compute: Compute
) -> Check | None:
    """Checks for RGB/BGR confusion, from YOLO metadata or by scoring the float model with the two swapped."""
    remedy = "Check --channel-order, or how the arrays were saved."
    if "stride" in model.metadata and is_yolo(model) and val.batch(0).samples[0].image:
        message = f"This YOLO export takes RGB, and gets {(order or 'rgb').upper()}."
        return _warn("channel-order", order != "bgr", message, remedy)
    if not val.labelled:
        return None
    runner, few = OnnxRunner(model, device=compute.device), val.spread(ORDER_SAMPLES)
    swapped = _Altered(runner, lambda array: np.flip(array, axis), "red and blue swapped")
    metric = evaluate(runner, {"swapped": swapped}, few, task)["swapped"].metric
    better = metric.drop_interval is not None and metric.drop_interval.high <= 0 and metric.drop < 0
    message = (
        f"With red and blue of input {spec.name} swapped, the float model's {metric.name} on "
        f"{counted(len(few), 'sample')} {change(metric)}."
    )
    return _warn("channel-order", not better, message, remedy)
