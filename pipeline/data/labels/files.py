"""What every reader of labels gives: image files or recordings, each with its labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.core.errors import InputError
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Instance
from pipeline.core.wording import counted

MOST_UNPAIRED = 0.1  # of the images; chosen above the stray files of real data sets, such as COCO128's 2


class ObjectLabels(Protocol):
    """The labelled objects of one image."""

    def instances(self, image: Path, size: tuple[int, int]) -> tuple[Instance, ...]:
        """Returns the objects in pixels, given the decoded image's width and height."""

    def values(self) -> Any:
        """Returns the labels as JSON values, for hashing."""


@dataclass(frozen=True)
class SampleFile:
    """An image file or a recording, and its labels if it has any."""

    path: Path
    name: str
    class_index: int | None = None
    objects: ObjectLabels | None = None
    target: Path | None = None
    transcript: str | None = None

    @property
    def labelled(self) -> bool:
        return any(label is not None for label in (self.class_index, self.objects, self.target, self.transcript))


@dataclass(frozen=True)
class FileSet:
    """Images or recordings, and the names of their classes."""

    entries: Sequence[SampleFile]
    class_names: tuple[str, ...] | None = None
    class_ids: tuple[int, ...] | None = None

    @property
    def labelled(self) -> bool:
        return any(each.labelled for each in self.entries)


@dataclass(frozen=True)
class PixelObjects:
    """The annotations of one image, and the image size that the file records for them."""

    found: tuple[Instance, ...]
    labelled_size: tuple[int, int] | None

    def instances(self, image: Path, size: tuple[int, int]) -> tuple[Instance, ...]:
        if self.labelled_size is not None and self.labelled_size != size:
            rotated = self.labelled_size == size[::-1]
            cause = "Its EXIF rotation was ignored in labelling: remove it" if rotated else "Use the labelled images"
            raise InputError(
                f"{image} is {size[0]}x{size[1]}, but its labels are for "
                f"{self.labelled_size[0]}x{self.labelled_size[1]}. {cause}."
            )
        return self.found

    def values(self) -> Any:
        return [list(vars(instance).values()) for instance in self.found]


def unlabelled(root: Path, paths: Sequence[Path]) -> FileSet:
    """Returns the files without labels, named by their path under `root`."""
    return FileSet([SampleFile(path, path.relative_to(root).as_posix()) for path in paths])


def common_folder(paths: Sequence[Path]) -> Path:
    """Returns the deepest folder that holds all of these files."""
    return Path(os.path.commonpath([path.parent for path in paths]))


def check_pairing(where: Path, orphans: Sequence[str], backgrounds: Sequence[str], images: int) -> None:
    """Raises if many labels have no image (`orphans`) and as many images have no labels. Either alone is usual.

    An image without labels is background, so a mismatch of names would otherwise go unnoticed.
    """
    if not orphans or not backgrounds:
        return
    finding = (
        f"{where} has labels for {counted(len(orphans), 'image')} that it lacks, such as {orphans[0]}, and none for "
        f"{len(backgrounds):,} of its {images:,}, such as {backgrounds[0]}"
    )
    if min(len(orphans), len(backgrounds)) > max(MOST_UNPAIRED * images, 1):
        raise InputError(f"{finding}. Make their names or ids agree, or remove the labels that have no image.")
    log.warning("%s, which count as background.", finding)
