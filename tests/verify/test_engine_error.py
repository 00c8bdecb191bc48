"""The tolerance is statistical: honest rounding must pass, however few the values, and a small fault must not."""

from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.execution.shapes import Point
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import Frame
from pipeline.tasks.detection.layouts.user_decoder import DecoderHead
from pipeline.tasks.task import Task
from pipeline.verify.engine.engine_error import Comparison
from pipeline.verify.engine.without_float_model import at_any_score


def check(rng, width, fault=0.0, rows=8):
    def noisy(feed):  # samples differ tenfold in how much quantization hurts them
        return {"y": feed["x"] + 0.02 * np.exp(feed["x"][:, :1] * 0.8) * rng.standard_normal(feed["x"].shape)}

    def engine(feed):
        outputs = noisy(feed)
        outputs["y"][-1] += fault
        return outputs

    comparison = Comparison(
        SimpleNamespace(infer=lambda feed: {"y": feed["x"]}), SimpleNamespace(infer=noisy), Task(), 10
    )
    feeds = ({"x": rng.standard_normal((rows, width))} for _ in range(5))
    return comparison.at(Point(0, "max", {"x": (rows, width)}), engine, feeds).splits[0]


@pytest.mark.parametrize(("width", "rows"), [(1, 1), (1, 8), (500, 2)])
def test_wholly_independent_rounding_is_not_blamed(width, rows):
    rng = np.random.default_rng(0)
    assert not any(check(rng, width, rows=rows).blame for _ in range(40))


@pytest.mark.parametrize("width", [1, 500])
def test_a_fault_in_the_last_row_alone_is_found(width):
    split = check(np.random.default_rng(0), width, fault=0.3)
    assert (split.blame, split.worst_row) == ("engine", 7) and "in row 8 of the batch" in split.note


def test_scores_as_low_as_those_on_generated_images_are_told_apart():
    def frame(score):
        return Frame(np.array([[0.0, 0, 9, 9]]), np.array([[score]]), None, np.zeros((1, 0)), None, (32, 32))

    task = at_any_score(Detect(head=DecoderHead(boxes="y", scores="y", decoder=None)))
    _, logarithms, *_ = task.parts([frame(8e-5)], [frame(2e-5)])
    assert logarithms.reference - logarithms.candidate == pytest.approx(np.log(4))
