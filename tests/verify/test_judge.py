import pickle
from functools import partial

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.verify.measure import judge as judging
from tests.scenes import NAMES, Made, compare, detector, judge_for, mild_noise, numbered, shell

SOURCE = numbered(12)


def make_judge(reference=None):
    return judge_for(shell(["y"], NAMES), reference or Made(detector()), SOURCE)


def noisy(**sizes):
    return Made(detector("v8", partial(mild_noise, **sizes)))


def test_the_judge_and_the_gate_agree():
    found, judgement = compare(detector(), noisy().make, SOURCE), make_judge().score(noisy())
    assert judgement.retention == pytest.approx(found.retention, abs=1e-12)
    assert (judgement.error, judgement.sqnr) == (found.error, min(each.sqnr for each in found.outputs))
    assert make_judge().measure == found.metric.name


def test_the_float_model_runs_once_and_a_prefix_costs_only_itself():
    reference, candidate = Made(detector()), noisy()
    judge = make_judge(reference)
    judge.score(candidate, samples=3)
    judge.score(candidate, samples=99)
    assert (reference.calls, candidate.calls) == (1 + 12, 15)


def test_errors_add_up_and_grow_with_the_noise_power():
    judge = make_judge()
    scores, boxes, both, double = (
        judge.score(noisy(logit=logit, pixels=pixels)).error
        for logit, pixels in ((0.1, 0), (0, 0.1), (0.1, 0.1), (0.2, 0.2))
    )
    assert both == pytest.approx(scores + boxes, rel=0.15)
    assert double == pytest.approx(4 * both, rel=0.15)


def test_background_boxes_do_not_count():
    assert make_judge().score(Made(detector("v8", lambda rows, rng: rows[20:, :4].fill(7)))).error == 0


def first_detector(number):
    return detector()(number)


def test_a_copy_judges_alike_and_carries_no_feeds():
    judge = make_judge(Made(first_detector))
    packed = pickle.dumps(judge)
    assert pickle.loads(packed).score(noisy()) == judge.score(noisy())
    assert len(packed) < SOURCE.batch(0).feed["x"].nbytes


def test_feeds_that_are_not_kept_are_read_again(monkeypatch):
    expected = make_judge().score(noisy())
    monkeypatch.setattr(judging, "FEED_BYTES", 0)
    assert make_judge().score(noisy()) == expected


def test_nan_is_the_worst_judgement_and_from_the_float_model_an_error():
    broken = Made(detector("v8", lambda rows, rng: rows[-1].fill(np.nan)))
    judgement = make_judge().score(broken)
    assert judgement.retention == 0
    assert 1 < judgement.error < np.inf
    with pytest.raises(InputError, match="NaN in output 'y'"):
        make_judge(broken)


def test_samples_with_no_objects_give_no_errors_to_compare_with_those_that_have_some():
    def late(make):
        return Made(lambda number: {"y": make(number)["y"] * (number >= 3)})

    judge = make_judge(late(detector()))
    assert judge.score(late(noisy().make), samples=3).sample_errors == ()
    assert len(judge.score(late(noisy().make)).sample_errors) == 12
