from functools import partial

import numpy as np
import pytest

from pipeline.tasks.classify import accuracy
from pipeline.tasks.detection.mean_ap import WeightedAp
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.task import MetricFunction
from pipeline.verify.measure import bootstrap
from pipeline.verify.measure.bootstrap import scores
from pipeline.verify.measure.evaluation import Evaluation
from tests.scenes import CLASSES, NAMES, Made, detector, labels, mild_noise, numbered, shell
from tests.views import HINTS


def mean_of(values):
    return MetricFunction(("mean",), lambda weights: (values @ weights)[:, None] / weights.sum())


def score(measure, samples, **options):
    return scores(measure, measure.names, samples, **options)[0]


def covers(interval, value):
    return interval.low <= value <= interval.high


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)


def test_the_interval_of_a_mean_covers_the_truth_95_times_in_100(few_resamples):
    rng, hits = np.random.default_rng(0), []
    for _ in range(300):
        reference = rng.normal(50, 10, 30)
        found = score(mean_of(np.stack([reference, reference - rng.normal(1, 2, 30)])), 30)
        hits.append((covers(found.drop_interval, 1), covers(found.retention_interval, 0.98)))
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_the_interval_of_an_accuracy_covers_the_truth(few_resamples):
    rng, hits = np.random.default_rng(0), []
    for _ in range(150):
        draw = rng.random(200)
        right = np.stack([draw < 0.8, (draw > 0.03) & (draw < 0.82)])  # 3 in 100 are lost and 2 won
        hits.append(covers(score(accuracy({"top-1": right}, np.zeros(200, int), 1), 200).drop_interval, 1))
    assert 0.92 <= np.mean(hits) <= 0.99


def test_the_interval_of_map_covers_the_drop_of_the_whole_population(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    source, size = numbered(300, labels), 60
    task = task_for(shell(["y"], NAMES), Made(detector()), source, HINTS)
    population = [
        [task.grade(task.predict(make(n), {}), sample).boxes for n, sample in enumerate(source.samples)]
        for make in (detector(), detector("v8", partial(mild_noise, logit=0.3, pixels=0.5)))
    ]

    def mean_ap(images):
        sides = [WeightedAp([side[image] for image in images], CLASSES) for side in population]
        return MetricFunction(("mAP",), lambda weights: np.array([[side.table(weights).mean()] for side in sides]))

    true_drop, rng = -np.diff(mean_ap(range(300)).at(np.ones(300))[:, 0]).item(), np.random.default_rng(0)
    hits = [covers(score(mean_ap(rng.integers(300, size=size)), size).drop_interval, true_drop) for _ in range(80)]
    assert 0.9 <= np.mean(hits) < 1


def test_few_samples_without_a_changed_answer_prove_little():
    measure = accuracy({"top-1": np.ones((2, 20), bool)}, np.zeros(20, int), 1)
    assert score(measure, 20).drop_interval.high >= 5
    assert score(measure, 20, identical=True).drop_interval.high == 0


def evaluation(samples, drop):
    noise = np.resize([-4.0, 4.0], samples)
    metric = score(mean_of(np.stack([np.full(samples, 100.0), 100 - drop + noise])), samples)
    return Evaluation(task="raw", basis="user", samples=samples, reference_label="", candidate_label="", metric=metric)


def test_the_advised_number_of_samples_decides():
    few = evaluation(40, drop=0.5)
    needed = few.decide(0.99).samples_needed
    assert not few.decide(0.99).decided
    assert needed == pytest.approx((1.96 * 4 / 0.5) ** 2, rel=0.3)
    assert few.decide(0.5, max_drop=1).samples_needed == pytest.approx(needed, abs=1)
    assert evaluation(needed // 2 * 3, drop=0.5).decide(0.99).decided
    assert few.decide(0.9).decided
    assert evaluation(40, drop=9).decide(0.99).decided


def test_no_number_of_samples_decides_a_result_on_the_limit():
    assert evaluation(40, drop=1).decide(0.99).model_dump() == {"decided": False, "samples_needed": None}


def test_one_sample_has_no_interval_and_reruns_agree():
    assert evaluation(1, drop=1).metric.drop_interval is None
    assert evaluation(10, drop=1) == evaluation(10, drop=1)
