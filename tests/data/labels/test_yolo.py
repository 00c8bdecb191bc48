import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.labels.yolo import read_labels
from tests.datasets import save_text

SIZE = (200, 100)
CLEAN = "0 0.5 0.5 0.25 0.5\n2 0.25 0.75 0.5 0.5\n"


def instances(tmp_path, text, keypoint_shape=None):
    path = save_text(tmp_path / "a.txt", text)
    return read_labels(path, [0, 1, 2], keypoint_shape).instances(path, SIZE)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(".", ","),
        CLEAN.replace("\n", "  \n\n "),
        CLEAN.replace("0 ", "0.0 ").replace("0.25", "2.5e-01"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.strip(),
        CLEAN + CLEAN,
        "# two objects\n" + CLEAN,
    ],
)
def test_however_it_was_saved(tmp_path, text):
    found = [(held.class_index, held.box) for held in instances(tmp_path, text)]
    assert found == [(0, (75, 25, 50, 50)), (2, (0, 50, 100, 50))]


def test_a_polygon_gives_its_mask_box_and_area(tmp_path):
    triangle, box = instances(tmp_path, "1 0.25 0.25 0.75 0.25 0.25 0.75\n0 0.5 0.5 1 1")
    assert (triangle.box, triangle.area) == ((50, 25, 100, 50), 2500)
    assert (triangle.segmentation, box.segmentation) == ([[50, 25, 150, 25, 50, 75]], None)


def test_keypoints_without_visibility_are_no_polygon(tmp_path):
    (found,) = instances(tmp_path, "0 0.5 0.5 1 1 0.25 0.5 0 0", (2, 2))
    assert (found.box, found.keypoints, found.segmentation) == ((0, 0, 200, 100), (50, 50, 2, 0, 0, 0), None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "class 3 is not one of the 3"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("0.5 0.5 0.1 0.1 1", "class 0.5"),
        ("cat 0.5 0.5 0.1 0.1", "numbers only"),
        ("0 120 80 30 40", "120 is outside 0..1"),
        ("0 0.5 0.5 -0.05 0.1", "negative"),
        ("0 0.5 nan 0.1 0.1", "not finite"),
        ("0 0.5 0.5 0.1", "found 4 values"),
        ("0 0.5 0.5 0.1 0.1 0.9", "found 6 values"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{message}"):
        instances(tmp_path, CLEAN + line)


@given(
    rows=st.lists(st.tuples(st.integers(0, 2), *[st.floats(0, 1)] * 4), unique=True, max_size=5),
    gap=st.sampled_from([" ", "\t", "   "]),
    end=st.sampled_from(["\n", "\r\n", " \n\n"]),
)
def test_written_rows_come_back(tmp_path, rows, gap, end):
    found = instances(tmp_path, "".join(gap.join(map(repr, row)) + end for row in rows))
    assert [held.class_index for held in found] == [row[0] for row in rows]
    for (x, y, width, height), row in zip((held.box for held in found), rows, strict=True):
        np.testing.assert_allclose(
            np.divide((x + width / 2, y + height / 2, width, height), SIZE * 2), row[1:], atol=1e-9
        )


@given(st.lists(st.sampled_from(["0", "1", "0.5", "0.25", "-1", "1e999", "x", ",", "\n", "#"]), max_size=14))
def test_any_text_gives_valid_objects_or_a_message(tmp_path, words):
    try:
        found = instances(tmp_path, " ".join(words), (2, 3))
    except InputError as error:
        assert "a.txt, line" in str(error)
    else:
        assert all(held.class_index in (0, 1) and min(held.box[2:]) >= 0 for held in found)
