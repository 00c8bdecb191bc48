"""Writing the demo out as the files that a user would bring: a model, images, YOLO labels and a data.yaml."""

import hashlib
import io
import json
import os
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.core.destination import not_ours
from pipeline.core.files import check_can_be_folder, hash_file, put_in_place, scratch_folder, write_atomic
from pipeline.core.output_folder import DEMO_LEDGER
from pipeline.data.listing import files_under
from pipeline.demo.scenes import CLASS_NAMES, Scene, Use, draw_scene

# Chosen by judgement: enough scenes for a stable mAP, and few enough for a short demo.
CALIB_SCENES = 256
VAL_SCENES = 400
DATA_YAML = f"train: images/calib\nval: images/val\nnames: [{', '.join(CLASS_NAMES)}]\n"


def write_demo(folder: Path, calib: int = CALIB_SCENES, val: int = VAL_SCENES) -> tuple[Path, Path]:
    """Writes the demo and returns folder/model.onnx and folder/data.yaml. The same counts give the same files.

    It replaces only what an earlier demo wrote, and changes nothing if another file is in the way.
    """
    check_can_be_folder(folder)
    files = {
        "model.onnx": resources.files("pipeline.demo").joinpath("detector.onnx").read_bytes(),
        "data.yaml": DATA_YAML.encode(),
        **_split_files("calib", calib),
        **_split_files("val", val),
    }
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with scratch_folder(folder) as scratch:
        existing = _earlier_files(folder, hashes)
        moves = {}
        for name, content in files.items():
            if existing.get(name) != hashes[name]:
                new = scratch / name.replace("/", "-")
                new.write_bytes(content)
                moves[new] = folder / name
        write_atomic(folder / DEMO_LEDGER, json.dumps(sorted({*existing.values(), *hashes.values()})))
        surplus = [folder / name for name in existing.keys() - files.keys()]  # of an earlier, larger demo
        put_in_place(moves, remove=surplus, durable=False)
    return folder / "model.onnx", folder / "data.yaml"


def _split_files(use: Use, count: int) -> dict[str, bytes]:
    files = {}
    for number in range(count):
        scene, stem = draw_scene(use, number), f"scene_{number:04}"
        files[f"images/{use}/{stem}.jpg"] = _jpeg(scene.image)
        files[f"labels/{use}/{stem}.txt"] = _label_rows(scene).encode()
    return files


def _earlier_files(folder: Path, hashes: dict[str, str]) -> dict[str, str]:
    """Returns the hash of each file that is in the demo's places. Raises InputError for one that no demo wrote."""
    places = {folder / name for name in hashes}
    for split in {path.parent for path in places} - {folder}:
        if split.is_dir():
            places.update(files_under(split))
    known = {*hashes.values(), *_ledger(folder)}
    existing = {}
    for path in sorted(filter(os.path.lexists, places)):
        digest = hash_file(path) if path.is_file() else None
        if digest is None or digest not in known:
            raise not_ours(path)
        existing[path.relative_to(folder).as_posix()] = digest
    return existing


def _ledger(folder: Path) -> list[str]:
    """Returns the hashes of what earlier demos wrote: another release of Pillow gives other bytes."""
    try:
        return [str(digest) for digest in json.loads((folder / DEMO_LEDGER).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _jpeg(image: np.ndarray) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=92, subsampling=0)
    return stream.getvalue()


def _label_rows(scene: Scene) -> str:
    low, high = np.split(scene.boxes / np.tile(scene.image.shape[1::-1], 2), 2, axis=1)
    rows = zip(scene.classes, np.hstack([(low + high) / 2, high - low]), strict=True)
    lines = []
    for kind, box in rows:
        coordinates = " ".join(f"{value:.5f}" for value in box)
        lines.append(f"{kind} {coordinates}\n")
    return "".join(lines)
