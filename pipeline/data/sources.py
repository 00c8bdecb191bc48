"""Opening any form of data as a Source, and splitting off a holdout set."""

from collections import Counter
from pathlib import Path
from typing import Literal

from pipeline.core.errors import InputError
from pipeline.core.files import given_path
from pipeline.core.graph.model import Model
from pipeline.core.options import DataOptions
from pipeline.core.recipe import Recipe
from pipeline.core.samples import Source
from pipeline.data.arrays.files import arrays_in
from pipeline.data.arrays.polygraphy import DEFAULT_FUNCTION, json_records, script_records
from pipeline.data.arrays.source import FeedRecord, source_of_feeds, source_of_stack
from pipeline.data.audio import takes_a_waveform
from pipeline.data.file_source import file_source
from pipeline.data.forms import SCRIPT
from pipeline.data.in_memory import source_of_paths
from pipeline.data.items import ItemSource
from pipeline.data.json_files import is_json_list, read_json
from pipeline.data.labels.class_folders import files_by_class
from pipeline.data.labels.coco import images_of_coco, is_coco
from pipeline.data.labels.data_yaml import images_of_yaml
from pipeline.data.labels.dataset_folder import DatasetFolder, dataset_folder, warn_of_unread_labels, with_labels_inside
from pipeline.data.labels.files import FileSet, unlabelled
from pipeline.data.labels.lists import read_label_list
from pipeline.data.labels.targets import Companions, find_companions, with_targets
from pipeline.data.labels.transcripts import FORMS as TRANSCRIPT_FORMS
from pipeline.data.labels.transcripts import files_of_list, refuse_unused, with_transcripts
from pipeline.data.listing import (
    ARRAY_SUFFIXES,
    AUDIO_SUFFIXES,
    IMAGE_SUFFIXES,
    exists,
    is_own_json,
    under,
    with_suffix,
)
from pipeline.data.model.charset import is_ctc
from pipeline.data.model.classes import given_class_names
from pipeline.data.model.kinds import gives_a_map, is_classifier, is_unstated
from pipeline.data.preprocess import refuse_unprepared
from pipeline.data.text.source import text_source
from pipeline.data.text.tables import TEXT_SUFFIXES

Split = Literal["calib", "val"]
FORMS = (
    "a folder of images, recordings or .npz files, a data.yaml, a COCO JSON, a .npy or .npz file, a Polygraphy "
    "loader, a label file, or a table of text"
)
# Chosen by judgement: most samples must remain for calibration, and each holdout sample costs an inference per trial.
HOLDOUT_ONE_IN = 8
MIN_SAMPLES_TO_SPLIT = 4
MAX_HOLDOUT = 64


def open_source(
    path: Path, model: Model, recipe: Recipe | DataOptions, split: Split, labels: bool = True
) -> ItemSource:
    """Opens any form of data. Layout, shapes and labels are checked now, and each sample when it is read.

    With `labels=False` no label is read. Validation data that should have labels and has none is an error.
    """
    options = recipe.view(DataOptions) if isinstance(recipe, Recipe) else recipe
    source = _open(given_path(path, f"--{split}"), model, options, split, labels)
    if options.preprocess and source.preprocessing is None:
        refuse_unprepared(source.batch(0).feed, path, options)
    source.class_names = source.class_names or given_class_names(model, options)
    return source


def _open(path: Path, model: Model, options: DataOptions, split: Split, labels: bool) -> ItemSource:
    if labels and options.targets and not gives_a_map(model, options):
        raise InputError(f"--targets holds masks or target images, which --task {options.task} cannot use. Drop one.")
    if held := options.held_data.get(str(path)):
        return held.open(model, options, labels)
    if script := SCRIPT.fullmatch(str(path)):
        path = Path(script[1])
    if not exists(path):
        raise InputError(f"{path} does not exist. Give --{split} {FORMS}.")
    path = path.absolute()  # a Dask worker has its own working directory
    if path.is_dir():
        return _open_folder(path, model, options, split, labels)
    if script:
        limit = options.max_samples if split == "calib" else None
        return source_of_feeds(script_records(path, script[2] or DEFAULT_FUNCTION, limit), model, options, labels)
    return _open_file(path, model, options, split, labels)


def open_calibration(path: Path | None, model: Model, options: DataOptions) -> Source:
    """Opens calibration data without its labels, limited to --max-samples."""
    if path is None:
        raise InputError("There is no calibration data. Give --calib DATA: real inputs, like those of deployment.")
    source = open_source(path, model, options, "calib", labels=False)
    return source.spread(options.max_samples) if options.max_samples else source


def split_holdout(source: Source) -> tuple[Source, Source]:
    """Returns the remaining samples and a holdout of about an eighth.

    The split is by content hash, so duplicates stay on one side.
    """
    hashes = source.sample_hashes()
    copies = Counter(hashes)
    minimum = 2 if len(hashes) >= HOLDOUT_ONE_IN else 1
    wanted = min(max(round(len(hashes) / HOLDOUT_ONE_IN), minimum), MAX_HOLDOUT)
    holdout, count = set(), 0
    if len(hashes) >= MIN_SAMPLES_TO_SPLIT:
        # `spread` takes the lowest hashes and this the highest, so a later `spread` of the rest is unaffected.
        for digest in sorted(copies, reverse=True):
            if count < wanted and count + copies[digest] <= min(len(hashes) // 2, MAX_HOLDOUT):
                holdout.add(digest)
                count += copies[digest]
    remaining = [at for at, digest in enumerate(hashes) if digest not in holdout]
    selected = [at for at, digest in enumerate(hashes) if digest in holdout]
    return source.subset(remaining), source.subset(selected)


def _open_file(path: Path, model: Model, options: DataOptions, split: Split, labels: bool) -> ItemSource:
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return _open_table(path, model, options, labels)
    if suffix in ARRAY_SUFFIXES:
        return source_of_stack(FeedRecord(path.name, str(path), arrays_in(path)), model, options, labels)
    if suffix in (".yaml", ".yml"):
        return file_source(images_of_yaml(path, model, options, split, labels), path, model, options)
    if suffix == ".json":
        document = None if is_json_list(path) else read_json(path)
        if document and is_coco(document):
            return file_source(images_of_coco(document, path, model, options, labels), path, model, options)
        return source_of_feeds(json_records([path], path), model, options, labels)
    if suffix in IMAGE_SUFFIXES | AUDIO_SUFFIXES:
        return source_of_paths([path], path, model, options, labels)
    if suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise InputError(f"{path} is a pickle, which is never loaded. Save the arrays with np.savez.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is not a known form of data. Save the sheet as CSV.")
    raise InputError(f"{path} is not a known form of data. Give --{split} {FORMS}.")


def _open_table(path: Path, model: Model, options: DataOptions, labels: bool) -> ItemSource:
    """Opens text, or a list of images or recordings."""
    rows = [] if options.tokenizer else read_label_list(path, options)
    if not rows and is_ctc(model, options):
        raise InputError(
            f"{path} names no image or recording that exists. {TRANSCRIPT_FORMS}. "
            "If the files lie elsewhere, give their folder as --images."
        )
    if not rows:
        return text_source(path, model, options, labels)
    found = files_of_list(rows, path, model, options, labels)
    return file_source(found, path, model, options)


def _open_recordings(
    folder: Path, files: list[Path], model: Model, options: DataOptions, split: Split, labels: bool
) -> ItemSource:
    recordings = with_suffix(files, AUDIO_SUFFIXES)
    found = unlabelled(folder, recordings)
    if labels and is_classifier(model, options):
        found = files_by_class(folder, recordings, model, options, split == "val")
    elif labels and (is_ctc(model, options) or is_unstated(options)):
        found = with_transcripts(found, folder, files, options)
        if found.labelled and not is_ctc(model, options):
            refuse_unused(folder, model, options)
    return file_source(found, folder, model, options)


def _open_folder(root: Path, model: Model, options: DataOptions, split: Split, labels: bool) -> ItemSource:
    data = dataset_folder(root, split, gives_a_map(model, options))
    folder, images = data.samples, data.images
    files = under(folder, data.files)
    image_stems = {image.with_suffix("") for image in with_suffix(files, IMAGE_SUFFIXES)}
    # Ultralytics caches x.jpg as x.npy.
    arrays = [path for path in with_suffix(files, ARRAY_SUFFIXES) if path.with_suffix("") not in image_stems]
    if images and arrays:
        raise InputError(f"{folder} holds both images ({images[0].name}) and arrays ({arrays[0].name}). Keep one kind.")
    if arrays:
        records = (FeedRecord(path.relative_to(folder).as_posix(), str(path), arrays_in(path)) for path in arrays)
        return source_of_feeds(records, model, options, labels)
    if with_suffix(files, AUDIO_SUFFIXES) and (takes_a_waveform(model) or not images):
        return _open_recordings(folder, files, model, options, split, labels)
    if images:
        images, companions = find_companions(images, gives_a_map(model, options))
        found = None
        if labels:
            found = _labelled_images(data._replace(images=images), companions, model, options, split)
        return file_source(found or unlabelled(folder, images), folder, model, options)
    saved = [path for path in with_suffix(files, [".json"]) if not is_own_json(path)]
    if saved:
        return source_of_feeds(json_records(saved, folder), model, options, labels)
    raise InputError(f"{folder} holds no images, recordings, .npz or .npy files. Give --{split} {FORMS}.")


def _labelled_images(
    data: DatasetFolder, companions: Companions, model: Model, options: DataOptions, split: Split
) -> FileSet | None:

    found, plain = None, unlabelled(data.samples, data.images)
    if is_ctc(model, options):
        return with_transcripts(plain, data.samples, under(data.samples, data.files), options)
    if is_classifier(model, options) and not options.targets:
        found = files_by_class(data.samples, data.images, model, options, split == "val")
    elif gives_a_map(model, options):
        found = with_targets(plain, data.samples, options, companions=companions)
    found = found or with_labels_inside(data.root, data.images, data.files, model, options)
    if not (found and found.labelled) and options.task not in ("raw", "embed"):
        warn_of_unread_labels(data.root, data.images, data.files)
    return found
