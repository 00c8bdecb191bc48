"""Checks of the calibration and validation data. They only warn, since each finding may be intended."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.core.graph.model import Model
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
MIN_SAMPLES = {"calibration": 32, "validation": 16}  # with fewer, single samples decide the ranges or the metric
RANGE_SAMPLES = 8  # a scaling mistake shows in any sample, so a few are enough
RANGE_RATIO = 16  # about the square root of 255: well above what samples differ by, well below a missed 1/255
# The standard deviation to expect of a trained network's first Conv, on the pixel range that it was trained with.
USUAL_RESPONSE = (0.02, 30.0)
ORDER_SAMPLES = (8, 32)  # each costs two more float runs, so the second number is tried only if swapping did no harm
MAX_CLIPPED_SHARE = 0.01  # 100 times what a 99.99th percentile clips on its calibration data


def data_checks(
    model: Model, val: Source, calib: Source | None, task: Task, channel_order: str | None, compute: Compute
) -> Iterator[Check]:
    """Yields the checks of data size, duplicates, overlap, input range and channel order."""
    sources = {"validation": val}
    if calib:
        sources["calibration"] = calib
    yield _sizes(sources)
    yield _duplicates(sources)
    if calib:
        yield _overlap(val, calib)
    skipped: dict[str, None] = {}
    for source in sources.values():
        skipped.update(dict.fromkeys(source.skipped))
    if skipped:
        message = f"{counted(len(skipped), 'corrupt file')} left out: {listed(list(skipped))}."
        yield _warn("skipped", False, message, "Replace or remove what is damaged.")
    axis = _channel_axis(model, val)
    yield _range(model, val, calib, is_image=axis is not None)
    if axis is not None:
        yield from _channel_order(model, axis, val, task, channel_order, compute)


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
    remedy = "Calibrate on samples like these, and without a --method or --percentile that clips much."
    yield _warn("clipping", not often, message, remedy, ranked[0].share, MAX_CLIPPED_SHARE)


def _warn(name: str, passed: bool, message: str, remedy: str, *figures: float) -> Check:
    value, limit = figures or (None, None)
    return checked(f"data-{name}", passed, message, remedy, value, limit, "warn")


def _sizes(sources: dict[str, Source]) -> Check:
    sizes, too_few, wanted = [], [], []
    for role, source in sources.items():
        sizes.append(counted(len(source), f"{role} sample"))
        if len(source) < MIN_SAMPLES[role]:
            too_few.append(sizes[-1])
            wanted.append(f"{MIN_SAMPLES[role]} for {role}")
    if too_few:
        return _warn("size", False, f"Only {' and '.join(too_few)}.", f"Give at least {' and '.join(wanted)}.")
    return _warn("size", True, f"{' and '.join(sizes)}.", "")


def _duplicates(sources: dict[str, Source]) -> Check:
    found = []
    for role, source in sources.items():
        names = defaultdict(list)
        for digest, name in zip(source.sample_hashes(), source.sample_names(), strict=True):
            names[digest].append(name)
        same = max(names.values(), key=len, default=[])
        if len(same) > 1:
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


def _range(model: Model, val: Source, calib: Source | None, is_image: bool) -> Check:
    spans = _spans(val)
    if calib:
        for name, other in _spans(calib).items():
            own = spans.get(name, other)
            small, large = sorted([max(map(abs, own)), max(map(abs, other))])
            if 0 < small * RANGE_RATIO < large:
                message = f"Input {name} spans {_show(other)} in calibration but {_show(own)} in validation."
                return _warn("range", False, message, "Prepare both in the same way.")
    for name, span in spans.items():
        expected = is_image and _expected_range(model, name, span, val)
        if not expected:
            continue
        message = f"Input {name} spans {_show(span)}, but the model seems to expect {expected}."
        return _warn("range", False, message, "Check --preprocess, --mean and --std, or how the arrays were saved.")
    return _warn("range", True, "Nothing suggests that the inputs' range is wrong.", "")


def _spans(source: Source) -> dict[str, tuple[float, float]]:
    """Returns the minimum and maximum of each float input, over a few samples."""
    spans: dict[str, tuple[float, float]] = {}
    for batch in source.spread(RANGE_SAMPLES):
        for name, array in batch.feed.items():
            if array.dtype.kind != "f":
                continue
            finite = array[np.isfinite(array)]
            if finite.size:
                low, high = spans.get(name, (np.inf, -np.inf))
                spans[name] = min(low, float(finite.min())), max(high, float(finite.max()))
    return spans


def _show(span: tuple[float, float]) -> str:
    return f"{span[0]:.3g} to {span[1]:.3g}"


def _channel_axis(model: Model, source: Source) -> int | None:
    """Returns the channel axis of the model's only input, if that input looks like colour images."""
    if len(model.inputs) != 1:
        return None
    shape = source.batch(0).feed[model.inputs[0].name].shape
    for axis in (1, 3):
        if len(shape) == 4 and shape[axis] == 3:
            return axis
    return None


def _expected_range(model: Model, name: str, span: tuple[float, float], source: Source) -> str | None:
    """Returns the pixel range that the model seems to expect, or None if `span` is plausible.

    It goes by the first Conv's response, which also works for a model that scales its own input.
    """
    first = next((node for node in model.nodes if node.op_type == "Conv"), None)
    if first is None:
        return None
    if is_yolo(model) and first.input[0] == name and "stride" in model.metadata:
        return "0 to 1" if span[0] < -0.5 or span[1] > 2 else None
    end = first.output[0]
    reader = model.only_consumer(end)
    if reader and reader.op_type == "BatchNormalization":
        end = reader.output[0]
    runner, response = OnnxRunner(model.extract([end])), 0.0
    for batch in source.spread(RANGE_SAMPLES):
        maps = runner.infer(batch.feed)[end].astype(np.float32)
        response = max(response, float(maps.reshape(*maps.shape[:2], -1).std(-1).mean()))
    if span[1] > RANGE_RATIO and response > USUAL_RESPONSE[1]:
        return "values near 0 to 1"
    if span[1] < RANGE_RATIO and 0 < response < USUAL_RESPONSE[0]:
        return "0 to 255"
    return None


@dataclass(frozen=True)
class _Swapped:
    """A runner that swaps red and blue first."""

    runner: Runner
    axis: int
    label: str = "red and blue swapped"

    def infer(self, feed: Arrays) -> Arrays:
        return self.runner.infer({name: np.flip(array, self.axis).copy() for name, array in feed.items()})


def _channel_order(
    model: Model, axis: int, val: Source, task: Task, order: str | None, compute: Compute
) -> Iterator[Check]:
    """Checks for RGB/BGR confusion, from YOLO metadata or by scoring the float model with the two swapped."""
    remedy = "Check --channel-order, or how the arrays were saved."
    if "stride" in model.metadata and is_yolo(model) and val.batch(0).samples[0].image:
        message = f"This YOLO export takes RGB, and gets {(order or 'rgb').upper()}."
        yield _warn("channel-order", order != "bgr", message, remedy)
        return
    if not val.labelled:
        return
    runner = OnnxRunner(model, device=compute.device)
    for count in ORDER_SAMPLES:
        few = val.spread(count)
        metric = evaluate(runner, {"swapped": _Swapped(runner, axis)}, few, task)["swapped"].metric
        if metric.drop > 0:
            break
    better = metric.drop_interval is not None and metric.drop_interval.high <= 0 and metric.drop < 0
    message = (
        f"With red and blue of input {model.inputs[0].name} swapped, the float model's {metric.name} on "
        f"{counted(len(few), 'sample')} {change(metric)}."
    )
    yield _warn("channel-order", not better, message, remedy)
