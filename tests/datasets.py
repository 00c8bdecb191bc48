"""Small models, images and data sets on disk, for tests of the data readers."""

import numpy as np
from PIL import Image

from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from tests.graphs import Net

NAMES = ("cat", "dog", "bird")
WIDTH, HEIGHT = 40, 20


def picture(seed=0, size=(WIDTH, HEIGHT)):
    """Smooth, so that it survives JPEG."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), np.uint8)
    return np.array(Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR))


def save_image(path, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(seed)).save(path, **options)
    return path


def save_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def passthrough(shape=(1, 3, 32, 32), dtype=np.float32, **metadata):
    net = Net()
    net.metadata = {key: str(value) for key, value in metadata.items()}
    return net.output(net.op("Identity", net.input(shape=shape, dtype=dtype)), dtype=dtype).model()


def detector(names=NAMES, shape=(1, 3, 32, 32), **metadata):
    """Only its input and metadata are a detector's."""
    return passthrough(shape, stride=32, names=dict(enumerate(names)), **metadata)


def classifier(classes=3, shape=(1, 3, 32, 32), **metadata):
    net = Net()
    net.metadata = {key: str(value) for key, value in metadata.items()}
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.input(shape=shape)))
    return net.output(net.linear(pooled, shape[1], classes)).model()


def opened(path, model=None, split="val", labels=True, **options):
    return open_source(path, model or detector(), Recipe(**options), split, labels)


def samples_of(source):
    return [sample for batch in source for sample in batch.samples]


def rows_of(source, name="x"):
    return np.concatenate([batch.without_padding(batch.feed[name]) for batch in source])
