from itertools import islice
from types import SimpleNamespace

import numpy as np

from pipeline.core.engine import ShapeRange
from pipeline.execution.shapes import feeds_at, profile_points


def numbered(count):
    """Sample n is filled with n, and is n + 2 long."""
    return SimpleNamespace(
        batch_count=count,
        batch=lambda n: SimpleNamespace(
            feed={"ids": np.full((1, n + 2), n), "state": np.full((2, 1, 3), n), "rate": np.array(7)}
        ),
    )


def test_rows_are_different_samples_on_whichever_axis_holds_the_batch():
    feeds = list(islice(feeds_at(numbered(3), {"ids": (3, 3), "state": (2, 3, 3), "rate": ()}), 2))
    assert [feed["ids"].tolist() for feed in feeds] == [[[n] * 3 for n in order] for order in ((0, 1, 2), (1, 2, 0))]
    assert feeds[1]["state"][0, :, 0].tolist() == [1, 2, 0] and feeds[0]["rate"] == 7


def test_equal_points_come_once():
    profiles = [{"x": ShapeRange(min=(1,), opt=(4,), max=(4,))}, {"x": ShapeRange(min=(9,), opt=(9,), max=(9,))}]
    assert list(profile_points(profiles)) == [
        (0, "min", {"x": (1,)}),
        (0, "opt=max", {"x": (4,)}),
        (1, "fixed", {"x": (9,)}),
    ]
