"""The inputs that an If's or a Loop's body gets while its graph runs on the calibration data."""

import hashlib
from collections.abc import Iterator

import numpy as np

from pipeline.core.files import hash_values
from pipeline.core.graph.bodies import Body
from pipeline.core.graph.model import Model, TensorSpec, raw_bytes
from pipeline.core.options import Compute
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Arrays, Sample, Source
from pipeline.data.arrays.files import Spool
from pipeline.data.arrays.source import InputSlice
from pipeline.data.items import Item, ItemSource

# Both are chosen bounds on time and disk space.
KEPT_ITERATIONS = 8  # of each sample's loop, evenly spread
MOST_ITERATIONS = 4096


class BodyItem(Item):
    """One run of a body, kept in a temporary file."""

    def __init__(self, name: str, feed: Arrays, spool: Spool) -> None:
        self.name = name
        self.parts = [
            InputSlice(TensorSpec(key, None, None), spool.keep(array), None, array.shape) for key, array in feed.items()
        ]
        self.known_digest = hash_values([hashlib.sha256(raw_bytes(array)).hexdigest() for array in feed.values()])

    def load(self) -> tuple[Arrays, Sample]:
        return {part.spec.name: part.read() for part in self.parts}, Sample(self.name)

    def hash_content(self) -> str:
        return str(self.known_digest)

    def label_values(self) -> None:
        return None


def body_feeds(model: Model, body: Body, inner: Model, data: Source, compute: Compute) -> tuple[Source, float]:
    """Returns the body's feeds, and how often it runs for one batch of `data`. `inner` is the body as a model."""
    own = [value.name for value in body.graph.input]
    captured = [spec.name for spec in inner.inputs if spec.name not in own]
    outer = OnnxRunner(model.extract([*filter(None, body.node.input), *captured]), device=compute.device)
    runner, spool = OnnxRunner(inner, device=compute.device), Spool(body.key)
    items: list[Item] = []
    runs = 0
    for batch in data.spread(len(data)):
        values = outer.infer(batch.feed)
        shared = {name: values[name] for name in captured}
        if body.node.op_type == "If":
            is_taken = bool(values[body.node.input[0]].item()) == (body.attribute == "then_branch")
            feeds = [shared] if is_taken else []
        else:
            feeds = list(_iterations(body, runner, values, shared))
        runs += len(feeds)
        spread = np.unique(np.linspace(0, len(feeds) - 1, min(len(feeds), KEPT_ITERATIONS)).astype(int))
        items += [BodyItem(f"{batch.samples[0].name}, run {at}", feeds[at], spool) for at in spread]
    return ItemSource(items, None, stacked=False), runs / data.batch_count


def _iterations(body: Body, runner: OnnxRunner, values: Arrays, shared: Arrays) -> Iterator[Arrays]:
    """Yields the feed of each of a Loop's iterations. ONNX Runtime shows nothing from inside one."""
    trips, condition, *carried = (values[name] if name else None for name in body.node.input)
    has_condition = condition is not None
    state = [condition if has_condition else np.array(True), *carried]
    for iteration in range(MOST_ITERATIONS if trips is None else min(trips.item(), MOST_ITERATIONS)):
        if has_condition and not np.all(state[0]):
            return
        feed = dict(zip(runner.model.input_names, map(np.asarray, [iteration, *state]), strict=False))
        for spec in runner.model.inputs[:2]:  # the iteration and the condition may have one axis, or none
            if spec.static_shape is not None:
                feed[spec.name] = feed[spec.name].reshape(spec.static_shape)
        yield feed | shared
        outputs = runner.infer(feed | shared)
        state = [outputs[name] for name in runner.model.output_names[: len(state)]]
