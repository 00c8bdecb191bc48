"""Images and recordings, with their labels if they have any, as a Source."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import log, track
from pipeline.core.samples import Arrays, Sample, Source
from pipeline.data.audio import AudioInput, audio_input_for, read_audio
from pipeline.data.items import BatchAxis, Item, ItemSource
from pipeline.data.labels.files import FileSet, SampleFile
from pipeline.data.preprocess import Preprocessing, preprocessing_for


class ImageItem(Item):
    """One image sample, decoded and preprocessed on demand."""

    def __init__(self, entry: SampleFile, preprocessing: Preprocessing) -> None:
        self.name, self.entry, self.preprocessing = entry.name, entry, preprocessing

    def load(self) -> tuple[Arrays, Sample]:
        from pipeline.data.images import read_image  # array data never needs OpenCV

        entry = self.entry
        feed, geometry = self.preprocessing.feed(read_image(entry.path))
        instances = None if entry.objects is None else entry.objects.instances(entry.path, geometry.original_size)
        sample = Sample(self.name, entry.path, geometry, entry.class_index, instances, entry.target)
        return feed, replace(sample, transcript=entry.transcript)

    def hash_content(self) -> str:
        try:
            return hash_file(self.entry.path)
        except OSError as error:
            from pipeline.data.images import unreadable

            raise unreadable(self.entry.path, error) from error

    def label_values(self) -> Any:
        if self.entry.transcript is not None:
            return self.entry.transcript
        if self.entry.target:
            return hash_file(self.entry.target)
        return self.entry.class_index, self.entry.objects and self.entry.objects.values()


def image_source(images: FileSet, where: Path, model: Model, options: DataOptions) -> ItemSource:
    """Returns a source of preprocessed images. With --skip-corrupt, unreadable ones are left out."""
    preprocessing = preprocessing_for(model, options)
    entries = images.entries
    skipped: tuple[str, ...] = ()
    if options.skip_corrupt:
        from pipeline.data.images import read_image

        entries, skipped = readable(entries, where, read_image, "images")
    return ItemSource(
        [ImageItem(entry, preprocessing) for entry in entries],
        BatchAxis.of(model),
        labelled=images.labelled,
        class_names=images.class_names,
        class_ids=images.class_ids,
        skipped=skipped,
        preprocessing=preprocessing,
    )


def with_preprocessing(source: Source, preprocessing: Preprocessing) -> ItemSource:
    """Returns the same images and labels, prepared in another way."""
    assert isinstance(source, ItemSource)
    items = []
    for item in source.items:
        assert isinstance(item, ImageItem)
        items.append(ImageItem(item.entry, preprocessing))
        items[-1].known_digest = item.known_digest
    return replace(source, items=items, preprocessing=preprocessing)


def readable(
    entries: Sequence[SampleFile], where: Path, read: Callable[[Path], object], kind: str
) -> tuple[list[SampleFile], tuple[str, ...]]:
    """Returns the entries that decode and the names of the others, so that the sample count is known up front."""
    kept, skipped = [], []
    results = track(in_order(partial(_decodes, read), entries), f"Checking {kind}", len(entries))
    for entry, decodes in zip(entries, results, strict=True):
        if decodes:
            kept.append(entry)
        else:
            skipped.append(entry.name)
    if not kept:
        raise InputError(f"None of the {len(entries)} {kind} of {where} can be read. Copy the data again.")
    if skipped:
        log.warning("Skipped %d of %d %s of %s: %s", len(skipped), len(entries), kind, where, ", ".join(skipped[:10]))
    return kept, tuple(skipped)


def _decodes(read: Callable[[Path], object], entry: SampleFile) -> bool:
    try:
        read(entry.path)
    except InputError:
        return False
    return True


class AudioItem(Item):
    """One recording, decoded and resampled on demand."""

    def __init__(self, entry: SampleFile, audio: AudioInput) -> None:
        self.name, self.entry, self.audio = entry.name, entry, audio

    def load(self) -> tuple[Arrays, Sample]:
        entry = self.entry
        feed = self.audio.feed(*read_audio(entry.path), entry.path)
        return feed, Sample(self.name, class_index=entry.class_index, transcript=entry.transcript)

    def hash_content(self) -> str:
        try:
            return hash_file(self.entry.path)
        except OSError as error:
            raise InputError(f"Cannot read the recording {self.entry.path}: {error.strerror}. Replace it.") from error

    def label_values(self) -> Any:
        return self.entry.class_index, self.entry.transcript


@dataclass(eq=False, kw_only=True)
class AudioSource(ItemSource):
    """Recordings, each at its own length unless the model's is fixed."""

    audio: AudioInput

    def smallest_shapes(self) -> dict[str, tuple[int, ...]]:
        feed = self.audio.feed(np.zeros((1, 1), np.float32), self.audio.rate, "Silence")
        return {name: (self.rows, *array.shape[1:]) for name, array in feed.items()}

    def fingerprint(self) -> str:
        return hash_values(super().fingerprint(), dataclasses.asdict(self.audio))


def audio_source(files: FileSet, where: Path, model: Model, options: DataOptions) -> AudioSource:
    """Returns a source of recordings. With --skip-corrupt, unreadable ones are left out."""
    audio, axis = audio_input_for(model, options), BatchAxis.of(model)
    if axis and (axis.size or 1) > 1 and not audio.fixed_length:
        raise InputError(
            f"{model.label} has a fixed batch of {axis.size}, which recordings of different lengths cannot share. "
            "Export it with an open batch, or a batch of 1."
        )
    entries = files.entries
    skipped: tuple[str, ...] = ()
    if options.skip_corrupt:
        entries, skipped = readable(entries, where, read_audio, "recordings")
    return AudioSource(
        items=[AudioItem(entry, audio) for entry in entries],
        axis=axis,
        labelled=files.labelled,
        class_names=files.class_names,
        skipped=skipped,
        audio=audio,
    )
