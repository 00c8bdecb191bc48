"""The COCO evaluator, taken one image at a time: only the outcome of its matching is kept, never a mask."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.samples import Sample
from pipeline.tasks.boxes import to_xywh, within_image
from pipeline.tasks.heads import Detections, Frame
from pipeline.tasks.shapes import Boxes

OVERLAPS = 10  # IoU 0.5 to 0.95
WRONG, RIGHT, IGNORED = 0, 1, 2
ALL_AREAS = {"any": [0, 1e10]}


class Matches(NamedTuple):
    classes: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray  # [detections, OVERLAPS]
    truths: np.ndarray  # the class of each object to be found


def match(frame: Frame, found: Detections, sample: Sample, shape: Boxes) -> Matches:
    truths: list[dict[str, Any]] = [
        {"category_id": each.class_index, "bbox": list(each.box), "area": each.area, "iscrowd": int(each.crowd)}
        | shape.truth(each)
        for each in sample.instances or ()
    ]
    found = _best_of_each_class(found, shape.max_detections)
    # A detection of a class that the image lacks is wrong, whatever its shape.
    present = np.isin(found.classes, [truth["category_id"] for truth in truths])
    wrong = np.full((np.count_nonzero(~present), OVERLAPS), WRONG)
    pieces = [Matches(found.classes[~present], found.scores[~present], wrong, np.zeros(0))]
    if truths:
        results = _results(frame, found.take(present), sample, shape)
        size = sample.geometry.original_size if sample.geometry else frame.input_size
        pieces += _evaluate(truths, results, size, shape)
    columns = zip(zip(*pieces, strict=True), (np.int32, np.float32, np.int8, np.int32), strict=True)
    return Matches(*(np.concatenate(column).astype(kind) for column, kind in columns))


def average_precision(matches: Matches, classes: int) -> np.ndarray:
    """The library's [OVERLAPS, classes] for the joined matches of all images. NaN for a class without truth."""
    from faster_coco_eval import faster_eval_api_cpp as native
    from faster_coco_eval.core.cocoeval import Params

    params, table = Params("bbox"), np.full((OVERLAPS, classes), np.nan)
    params.imgIds, params.catIds, params.areaRng, params.areaRngLbl = [0], [0], params.areaRng[:1], ["all"]
    for index, count in zip(*np.unique(matches.truths, return_counts=True), strict=True):
        chosen = matches.classes == index
        outcomes = matches.outcomes[chosen].T.ravel()
        params.maxDets = [max(1, int(chosen.sum()))]
        whole = native.ImageEvaluation.__new__(native.ImageEvaluation)
        right, ignored = (outcomes == RIGHT).astype(int).tolist(), (outcomes == IGNORED).tolist()
        whole.__setstate__((right, [], matches.scores[chosen].tolist(), [False] * count, ignored, []))
        table[:, index] = native.COCOevalAccumulate(params, [whole])["precision"].reshape(OVERLAPS, -1).mean(axis=1)
    return table


def _best_of_each_class(found: Detections, limit: int) -> Detections:
    order = np.argsort(found.classes, kind="stable")
    kept = order[np.arange(len(order)) - np.searchsorted(found.classes[order], found.classes[order]) < limit]
    return found.take(kept)


def _results(frame: Frame, found: Detections, sample: Sample, shape: Boxes) -> list[dict[str, Any]]:
    boxes = to_xywh(within_image(frame.boxes[found.rows], sample.geometry)).tolist()
    columns = (found.classes.tolist(), found.scores.tolist(), boxes, shape.found(frame, found.rows, sample))
    return [
        {"category_id": index, "score": score, "bbox": box, "area": box[2] * box[3]} | more
        for index, score, box, more in zip(*columns, strict=True)
    ]


def _evaluate(
    truths: list[dict[str, Any]], results: list[dict[str, Any]], size: tuple[int, int], shape: Boxes
) -> list[Matches]:
    from faster_coco_eval import COCO, COCOeval_faster

    classes = sorted({truth["category_id"] for truth in truths})
    header = {"images": [{"id": 1, "width": size[0], "height": size[1]}], "categories": [{"id": i} for i in classes]}
    sets = [
        COCO(header | {"annotations": [entry | {"id": i, "image_id": 1} for i, entry in enumerate(entries, 1)]})
        for entries in (truths, results)
    ]
    evaluator = COCOeval_faster(
        *sets, iouType=shape.iou_type, ranges=ALL_AREAS, separate_eval=True, rle_iou_max_workers=1, **shape.settings()
    )
    evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [shape.max_detections]
    evaluator.evaluate()
    return [_unpack(index, each) for index, each in zip(classes, evaluator._evalImgs_cpp, strict=True)]


def _unpack(index: int, evaluation: Any) -> Matches:
    """The library shows its matches only in their pickled form."""
    partners, _, scores, ignored_truths, ignored, *_ = evaluation.__getstate__()
    outcomes = np.where(ignored, IGNORED, np.where(partners, RIGHT, WRONG)).reshape(OVERLAPS, len(scores)).T
    return Matches(np.full(len(scores), index), np.array(scores), outcomes, np.full(ignored_truths.count(False), index))
