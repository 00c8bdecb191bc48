from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.tasks.detection import comparison
from pipeline.tasks.detection.boxes import nms
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from tests import scenes
from tests.scenes import (
    FAULTS,
    LAYOUTS,
    NAMES,
    Made,
    compare,
    detector,
    judge_for,
    labels,
    mild_noise,
    numbered,
    shell,
    table,
)

LABELLED, UNLABELLED = numbered(12, labels), numbered(12)
pytestmark = pytest.mark.usefixtures("few_resamples")


def judge(make, source=UNLABELLED, metadata=NAMES):
    return judge_for(shell(make(0), metadata), Made(make), source)


@pytest.mark.parametrize("metadata", [NAMES, {}], ids=["metadata", "none"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_map(layout, metadata):
    source = LABELLED.subset(range(4))
    plain, found = (compare(detector(each), detector(each), source, metadata) for each in ("v8", layout))
    assert (found.task, found.basis, found.retention, found.faults) == ("detect", "labels", 1, ())
    assert 30 < found.metric.reference < 90
    assert found.metric.reference == pytest.approx(plain.metric.reference)


def test_exact_boxes_score_100_in_the_original_image():
    def make(number):
        rows = table(number)
        rows[:20, 4:] *= scenes.truth(number)[3].repeat(scenes.PER_OBJECT)[:, None]
        return {"y": rows.T[None]}

    found = compare(make, make, numbered(4, lambda number: labels(number, error=0)))
    assert found.metric.reference == pytest.approx(100)
    assert found.operating_point.precision.reference == 100


@pytest.mark.parametrize("layout", ["v8", "v5", "end to end", "efficient nms", "listed"])
def test_without_labels_mild_noise_passes_and_every_fault_fails(layout):
    held = judge(detector(layout))
    assert held.score(Made(detector(layout))).retention == 1
    assert held.score(Made(detector(layout))).error == 0
    assert 0.99 < held.score(Made(detector(layout, mild_noise))).retention < 1
    for fault in FAULTS:
        assert held.score(Made(detector(layout, fault))).retention < 0.95, fault.__name__


@pytest.mark.parametrize("layout", ["v8", "end to end"])
def test_another_nms_winner_costs_nothing(layout):
    def swap_winner(rows, rng):
        rows[[0, 1], 4:] = rows[[1, 0], 4:]

    assert judge(detector(layout)).score(Made(detector(layout, swap_winner))).retention == pytest.approx(1)


def test_a_box_whose_float_anchors_disagree_costs_less_to_move():
    def loss(scatter):
        def make(shift):
            def change(rows, rng):
                rows[:20, 0] += shift + scatter * (np.arange(20) % scenes.PER_OBJECT > 0)

            return detector("v8", change)

        return judge(make(0)).score(Made(make(1))).error

    assert 0.3 * loss(0) < loss(5) < 0.7 * loss(0)


def test_a_flood_of_invented_objects_fails_by_the_same_measure(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_ENTRIES", 40)
    found = compare(detector(), detector("v8", lambda rows, rng: rows[20:, 4:].fill(0.99)), UNLABELLED)
    assert (found.basis, found.retention) == ("float", 0)


def test_the_order_of_final_detections_does_not_matter():
    make = detector("end to end")
    found = compare(make, lambda number: {"y": make(number)["y"][:, ::-1]}, UNLABELLED)
    assert found.retention == 1
    assert [(each.part, each.sqnr) for each in found.outputs] == [("scores", 200), ("boxes", 200)]


def test_a_score_that_slips_under_the_graphs_threshold_is_no_lost_object():
    def make(number, factor=1.0):
        rows = table(number)
        rows[:, 4:] *= factor
        return {"y": scenes.chosen(rows, floor=0.4)[None]}

    found = compare(make, lambda number: make(number, 0.95), numbered(30))
    assert any(np.count_nonzero(make(n)["y"][..., 4]) > np.count_nonzero(make(n, 0.95)["y"][..., 4]) for n in range(30))
    assert found.retention > 0.995
    assert min(each.sqnr for each in found.outputs) > 10


def test_duplicates_from_an_end_to_end_head_fail():
    make = detector("end to end")
    doubled = Made(lambda number: {"y": make(number)["y"][:, :10].repeat(2, axis=1)})
    assert judge(make).score(doubled).retention < 0.5


def test_the_estimate_is_near_what_labels_show():
    def noise(rows, rng):
        mild_noise(rows, rng, logit=0.3, pixels=0.7)

    found = compare(detector(), detector("v8", noise), numbered(200, labels))
    early = judge(detector(), numbered(16)).score(Made(detector("v8", noise)))
    assert found.retention < 0.97
    assert 1 - early.retention == pytest.approx(1 - found.retention, rel=0.5)


def test_squeezed_scores_keep_map_but_show_at_the_threshold():
    for source in (LABELLED, UNLABELLED):
        found = compare(detector(), detector("v8", scenes.squeeze_scores), source)
        point = found.operating_point
        assert (found.retention == 1) == source.labelled
        assert point.score_drift < -0.1
        assert point.score_drift_interval.low <= point.score_drift <= point.score_drift_interval.high < 0
        assert point.recall.drop > 0
        assert point.candidate_detections < point.reference_detections


@pytest.mark.parametrize("source", [LABELLED, UNLABELLED], ids=["labels", "none"])
def test_a_lost_class_is_named(source):
    found = compare(detector(), detector("v8", scenes.lose_class), source)
    assert {each.name: round(each.retention, 2) for each in found.classes} == {"cat": 1, "dog": 0, "fox": 1}
    assert all(each.support > 0 for each in found.classes)
    assert "dog" in {box.class_name for box in found.worst[0].reference_boxes}
    assert "dog" not in {box.class_name for box in found.worst[0].candidate_boxes}


def test_boxes_and_scores_are_judged_apart():
    for fault, harmed in ((scenes.zero_scores, "scores"), (scenes.shift_boxes, "boxes")):
        found = compare(detector(), detector("v8", fault), UNLABELLED)
        assert [each.part for each in found.outputs if each.sqnr < 200] == [harmed]


def test_a_float_model_that_sees_nothing_is_compared_by_its_outputs():
    def blind(level):
        return detector("v8", lambda rows, rng: rows[:, 4:].fill(level))

    found = compare(blind(1e-4), blind(2e-4), LABELLED)
    assert (found.basis, found.retention) == ("outputs", pytest.approx(0))
    assert "next to nothing" in found.notes[0]
    assert compare(blind(1e-4), blind(1e-4), UNLABELLED).retention == 1
    empty = detector("end to end", scenes.zero_scores)
    assert "nothing was verified" in compare(empty, empty, UNLABELLED).faults[0]


def test_batches_and_their_padding_change_nothing():
    single, batched = (compare(detector(), detector("v8", mild_noise), replace(LABELLED, rows=rows)) for rows in (1, 5))
    assert single.model_dump(exclude={"feeds"}) == batched.model_dump(exclude={"feeds"})


def test_a_list_for_the_whole_batch_is_split_by_image():
    task = judge(detector("listed")).task
    rows = [scenes.listed(table(number))["y"] for number in (0, 1)]
    both = np.concatenate([rows[0], rows[1] + np.eye(7, dtype=np.float32)[0]])
    split = task.split({"y": both}, replace(UNLABELLED, rows=2).batch(0))
    assert [each["y"].tolist() for each in split] == [each.tolist() for each in rows]


def test_labels_of_other_classes_are_refused():
    with pytest.raises(InputError, match=r"labels have 2 classes.* has 3"):
        compare(detector(), detector(), replace(LABELLED, class_names=("a", "b")), {})
    foreign = numbered(2, lambda number: {"instances": (replace(labels(1)["instances"][0], class_index=7),)})
    with pytest.raises(InputError, match=r"s0 has an object of class 7"):
        compare(detector(), detector(), foreign)


def test_nms_on_a_prefix_equals_nms_on_all():
    rng = np.random.default_rng(0)
    starts = rng.uniform(-20, 5, (600, 2))
    boxes, classes = np.hstack([starts, starts + 40]), rng.integers(2, size=600)
    assert nms(boxes, classes, 25).tolist() == nms(boxes, classes, 600)[:25].tolist()
    assert nms(boxes[[0, 0]], np.array([0, 1]), 9).tolist() == [0, 1]


def segmenter(side=1.0):
    """The prototypes are x and 1, so each mask is one half of its box."""

    def make(number):
        rows, across = table(number), np.tile(np.arange(32, dtype=np.float32) * 4 + 2, (32, 1))
        coefficients = side * np.c_[-np.ones(len(rows)), rows[:, 0]].astype(np.float32)
        return {"y": np.hstack([rows, coefficients]).T[None], "protos": np.stack([across, np.ones_like(across)])[None]}

    return make


def poser(shift=0.0):
    def make(number):
        rows = table(number)
        points = np.dstack([scenes.joints(rows[:, :4]) + shift, np.full((len(rows), scenes.POINTS), 0.9)])
        return {"y": np.hstack([rows, points.reshape(len(rows), -1)]).astype(np.float32).T[None]}

    return make


POSE = {**NAMES, "kpt_shape": "[5, 3]"}


@pytest.mark.parametrize(
    ("make", "broken", "metadata", "task", "metric"),
    [(segmenter(), segmenter(-1), NAMES, "segment", "mask"), (poser(), poser(20), POSE, "pose", "keypoint")],
)
def test_masks_and_keypoints_count_although_the_boxes_are_right(make, broken, metadata, task, metric):
    found = compare(make, broken, numbered(6, lambda number: labels(number, error=0)), metadata)
    boxes = next(each for each in found.secondary if each.name == "box mAP50-95")
    assert (found.task, found.metric.name) == (task, f"{metric} mAP50-95")
    assert found.metric.reference == pytest.approx(boxes.reference, abs=3)
    assert found.retention < 0.1
    assert boxes.retention == 1
    held = judge(make, numbered(4), metadata)
    assert held.score(Made(make)).retention == 1
    assert held.score(Made(broken)).retention < 0.1


def test_labels_without_masks_score_the_boxes_and_say_so():
    def plain(number):
        return {"instances": tuple(replace(each, segmentation=None) for each in labels(number)["instances"])}

    found = compare(segmenter(), segmenter(), numbered(3, plain))
    assert found.metric.name == "mAP50-95"
    assert "no mask mAP" in found.notes[0]


def test_labels_with_another_number_of_keypoints_are_refused():
    def short(number):
        return {"instances": (replace(labels(1)["instances"][0], keypoints=(1.0, 1.0, 2.0)),)}

    with pytest.raises(InputError, match="has 1 keypoints"):
        compare(poser(), poser(), numbered(2, short), POSE)


def decoded_kept(weak_shift=0, strong_shift=0, weak_score=0.4, cut=False, raised=0):
    """Two strong boxes and eight weak ones, as a decoder gives them. With `cut`, others end the candidate's list."""
    places = np.column_stack([np.arange(10) * 100.0, np.zeros(10)])
    rows = np.column_stack([places, places + 24, np.r_[0.9, 0.9, np.linspace(0.41, 0.4, 8)], np.zeros(10)])
    rows[2:, 4] += raised
    changed = rows.copy()
    changed[:2, [0, 2]] += strong_shift
    changed[2:, [0, 2]] += 50 if cut else weak_shift
    changed[2:, 4] += weak_score - 0.4
    faint = np.array([[0, 0, 9, 9, 0.05, 0]])  # another image shows the decoder's threshold
    task = Detect(head=DecoderHead(boxes="y", scores="y", decoder=lambda outputs, size: outputs["y"]))
    pairs = [[task.predict({"y": side}, {}) for side in pair] for pair in ((rows, changed), (faint, faint))]
    agreements = [task.agree(*pair) for pair in pairs]
    return task.estimate(agreements).metrics.at(np.ones(2))[1, 0], task.share_lost(agreements[0])


@pytest.mark.parametrize(
    "change", [{"weak_shift": 8}, {"weak_shift": 12}, {"cut": True}, {"weak_shift": 12, "raised": 0.2}]
)
def test_a_decoders_other_choice_among_weak_ties_is_no_loss(change):
    assert decoded_kept(**change) == pytest.approx((100, 0), abs=0.01)


@pytest.mark.parametrize(
    "change",
    [
        {"weak_shift": 8, "strong_shift": 8},
        {"weak_shift": 12, "raised": 0.4},
        {"strong_shift": 12},
        {"weak_shift": 12, "weak_score": 0.2},
    ],
)
def test_a_decoders_moved_or_faded_boxes_are_a_loss(change):
    assert decoded_kept(**change)[0] < 80
