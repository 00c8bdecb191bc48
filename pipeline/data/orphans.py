"""Labels that name no image. An image without labels is background, so a mismatch of names would go unnoticed."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.runtime.progress import log
from pipeline.core.wording import counted

MOST_UNPAIRED = 0.1  # of the images; chosen above the stray files of real data sets, such as COCO128's 2


def check_pairing(where: Path, orphans: Sequence[str], bare: Sequence[str], images: int) -> None:
    """Raises if many images have no labels while as many labels have no image. Either alone is usual."""
    if not orphans or not bare:
        return
    finding = (
        f"{where} has labels for {counted(len(orphans), 'image')} that it lacks, such as {orphans[0]}, and none for "
        f"{len(bare):,} of its {images:,}, such as {bare[0]}"
    )
    if min(len(orphans), len(bare)) > max(MOST_UNPAIRED * images, 1):
        raise InputError(f"{finding}. Make their names or ids agree, or remove the labels that have no image.")
    log.warning("%s, which count as background.", finding)
