"""The inputs on which `accept` and `bench` try a deployed graph, prepared as deploy.json says."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.samples import Arrays, Source
from pipeline.data.file_source import with_preprocessing
from pipeline.data.generated import (
    HeldFeed,
    generated_array,
    generated_line,
    generated_picture,
    generated_sound,
    generated_text,
)
from pipeline.data.items import BatchAxis, ItemSource
from pipeline.data.sources import open_source
from pipeline.data.text.tables import TEXT_SUFFIXES, read_text_rows
from pipeline.data.text.tokenizing import Tokenizing
from pipeline.release.deployment import Deployment, Interface
from pipeline.tasks.images import sides_of

GENERATED_SAMPLES = 32  # chosen: enough to tell a drift of a detector's scores from rounding
MOST_SAMPLES = 100  # chosen: each is simulated twice on the device's CPU


def generated_data(interface: Interface, tokenizing: Tokenizing | None) -> Source:
    """Returns feeds of one row, or at the first profile's opt shapes for a model that takes only arrays."""
    feeds = [generated_feed(interface, tokenizing, seed) for seed in range(GENERATED_SAMPLES)]
    return ItemSource([HeldFeed(f"generated {at}", feed) for at, feed in enumerate(feeds)], None, stacked=False)


def generated_feed(interface: Interface, tokenizing: Tokenizing | None, seed: int) -> Arrays:
    """Returns one such feed."""
    if tokenizing:
        return tokenizing.feed([(generated_text(seed),)])[0]
    shapes = {name: bounds.opt for name, bounds in interface.whole_profiles()[0].items()}
    if preprocessing := interface.preprocessing:
        draw = generated_line if preprocessing.resize == "line" else generated_picture
        return preprocessing.feed(draw(seed, *sides_of(shapes[preprocessing.input_name])))[0]
    if isinstance(interface, Deployment) and (audio := interface.audio):
        return audio.feed(generated_sound(seed, shapes[audio.input_name][-1]), audio.rate, "A generated recording")
    feed = {}
    for number, each in enumerate(interface.inputs):
        feed[each.name] = generated_array((seed, number), each.name, np.dtype(each.dtype), shapes[each.name])
    return feed


def given_data(
    path: Path, model: Model, interface: Interface, tokenizing: Tokenizing | None, options: DataOptions
) -> Source:
    """Opens --val without its labels, and returns at most --max-samples of it."""
    preprocessing = interface.preprocessing
    if tokenizing and path.suffix.lower() in TEXT_SUFFIXES and path.is_file():
        rows = read_text_rows(path, options)[: options.max_samples or MOST_SAMPLES]
        items = [HeldFeed(f"text {at + 1}", tokenizing.feed([row.texts])[0]) for at, row in enumerate(rows)]
        return ItemSource(items, BatchAxis.of(model))
    if preprocessing:  # these options only let the images be opened: the stored preprocessing replaces them
        size = f"{preprocessing.height}x{preprocessing.width}" if preprocessing.height and preprocessing.width else None
        if preprocessing.resize == "line":
            size = size or str(preprocessing.height)
        mean = "0" if np.dtype(preprocessing.dtype).kind == "f" else None
        options = replace(options, resize=preprocessing.resize, size=size, mean=mean)
    if isinstance(interface, Deployment) and interface.audio:
        options = replace(options, sample_rate=interface.audio.rate, waveform=interface.audio.scale)
    source = open_source(path, model, options, "val", labels=False)
    if preprocessing and source.preprocessing:
        source = with_preprocessing(source, preprocessing)
    return source.spread(options.max_samples or MOST_SAMPLES)
