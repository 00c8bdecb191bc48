"""Images and recordings, with their labels if they have any, as a Source."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import track, warn_unless_reported
from pipeline.core.samples import Arrays, Sample, Source
from pipeline.data.audio import AudioInput, audio_input_for, read_audio
from pipeline.data.items import BatchAxis, Item, ItemSource
from pipeline.data.labels.files import FileSet, SampleFile
from pipeline.data.listing import AUDIO_SUFFIXES
from pipeline.data.preprocess import Preprocessing, preprocessing_for


class FileItem(Item):
    """One sample that is a file, decoded on demand."""

    kind: ClassVar[str]  # for messages

    def __init__(self, file: SampleFile) -> None:
        self.name, self.file = file.name, file

    def hash_content(self) -> str:
        try:
            return hash_file(self.file.path)
        except OSError as error:
            raise InputError(
                f"Cannot read the {self.kind} {self.file.path}: {error.strerror}. Replace it, or pass --skip-corrupt."
            ) from error


class ImageItem(FileItem):
    """One image."""

    kind = "image"

    def __init__(self, file: SampleFile, preprocessing: Preprocessing) -> None:
        super().__init__(file)
        self.preprocessing = preprocessing

    def load(self) -> tuple[Arrays, Sample]:
        file = self.file
        feed, geometry = self.preprocessing.feed(_read_image(file.path))
        instances = None
        if file.objects is not None:
            instances = file.objects.instances(file.path, geometry.original_size)
        return feed, Sample(
            self.name, file.path, geometry, file.class_index, instances, file.target, transcript=file.transcript
        )

    def label_values(self) -> Any:
        if self.file.transcript is not None:
            return self.file.transcript
        if self.file.target:
            return hash_file(self.file.target)
        return self.file.class_index, self.file.objects and self.file.objects.values()


class AudioItem(FileItem):
    """One recording."""

    kind = "recording"

    def __init__(self, file: SampleFile, audio: AudioInput) -> None:
        super().__init__(file)
        self.audio = audio

    def load(self) -> tuple[Arrays, Sample]:
        file = self.file
        feed = self.audio.feed(*read_audio(file.path), file.path)
        return feed, Sample(self.name, class_index=file.class_index, transcript=file.transcript)

    def label_values(self) -> Any:
        return self.file.class_index, self.file.transcript


@dataclass(eq=False, kw_only=True)
class AudioSource(ItemSource):
    """Recordings, each at its own length unless the model's is fixed."""

    audio: AudioInput

    def smallest_shapes(self) -> dict[str, tuple[int, ...]]:
        feed = self.audio.feed(np.zeros((1, 1), np.float32), self.audio.rate, "Silence")
        return {name: (self.rows, *array.shape[1:]) for name, array in feed.items()}

    def fingerprint(self) -> str:
        return hash_values(super().fingerprint(), dataclasses.asdict(self.audio))


def file_source(files: FileSet, where: Path, model: Model, options: DataOptions) -> ItemSource:
    """Returns a source of images or of recordings. With --skip-corrupt, unreadable ones are left out."""
    if files.entries[0].path.suffix.lower() in AUDIO_SUFFIXES:
        source: ItemSource = _audio_source(files.entries, where, model, options)
    else:
        source = _image_source(files.entries, where, model, options)
    source.labelled, source.class_names, source.class_ids = files.labelled, files.class_names, files.class_ids
    return source


def with_preprocessing(source: Source, preprocessing: Preprocessing) -> ItemSource:
    """Returns the same images and labels, prepared in another way."""
    assert isinstance(source, ItemSource)
    items = []
    for item in source.items:
        assert isinstance(item, ImageItem)
        changed = copy.copy(item)  # it keeps its hashes
        changed.preprocessing = preprocessing
        items.append(changed)
    return replace(source, items=items, preprocessing=preprocessing)


def _image_source(files: Sequence[SampleFile], where: Path, model: Model, options: DataOptions) -> ItemSource:
    preprocessing = preprocessing_for(model, options)
    skipped: tuple[str, ...] = ()
    if options.skip_corrupt:
        files, skipped = _readable(files, where, _read_image, "images")
    items = [ImageItem(file, preprocessing) for file in files]
    return ItemSource(items, BatchAxis.of(model), skipped=skipped, preprocessing=preprocessing)


def _audio_source(files: Sequence[SampleFile], where: Path, model: Model, options: DataOptions) -> AudioSource:
    audio, axis = audio_input_for(model, options), BatchAxis.of(model)
    if axis and (axis.size or 1) > 1 and not audio.fixed_length:
        raise InputError(
            f"{model.label} has a fixed batch of {axis.size}, which recordings of different lengths cannot share. "
            "Export it with an open batch, or a batch of 1."
        )
    skipped: tuple[str, ...] = ()
    if options.skip_corrupt:
        files, skipped = _readable(files, where, read_audio, "recordings")
    return AudioSource([AudioItem(file, audio) for file in files], axis, skipped=skipped, audio=audio)


def _read_image(path: Path) -> np.ndarray:
    from pipeline.data.images import read_image  # array data never needs OpenCV

    return read_image(path)


def _readable(
    files: Sequence[SampleFile], where: Path, read: Callable[[Path], object], kind: str
) -> tuple[list[SampleFile], tuple[str, ...]]:
    """Returns the files that decode and the names of the others, so that the sample count is known up front."""
    kept, skipped = [], []
    results = track(in_order(partial(_decodes, read), files), f"Checking {kind}", len(files))
    for file, decodes in zip(files, results, strict=True):
        if decodes:
            kept.append(file)
        else:
            skipped.append(file.name)
    if not kept:
        raise InputError(f"None of the {len(files)} {kind} of {where} can be read. Copy the data again.")
    if skipped:
        message = f"Skipped {len(skipped)} of {len(files)} {kind} of {where}: {', '.join(skipped[:10])}"
        warn_unless_reported(message, "corrupt file")
    return kept, tuple(skipped)


def _decodes(read: Callable[[Path], object], file: SampleFile) -> bool:
    try:
        read(file.path)
    except InputError:
        return False
    return True
