"""Labels and the comparison with the float model give one figure, and chance does not decide the verdict."""

from functools import cache

import numpy as np
import pytest

from pipeline.core.options import GateLimits
from pipeline.core.samples import Sample
from pipeline.tasks.classify import Classify
from pipeline.tasks.embed import Embed
from pipeline.tasks.reading import Reading
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.gate.verdict import apply_gate
from pipeline.verify.measure import bootstrap
from pipeline.verify.measure.combine import combined, with_model_error
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.conclude import conclude
from pipeline.verify.measure.tally import Tally
from pipeline.verify.report.schema import Report
from tests.reports import evaluation, findings, score
from tests.scenes import Made, compare, detector, labels, mild_noise, numbered
from tests.views import view

CLASSES, SAMPLES, DRAWS = 10, 300, 8
NOISE = {0.98: 0.55, 0.997: 0.21}  # on the logits, for each share of top-1 that is truly kept


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)


def drawn(seed, count=SAMPLES):
    """Calibrated logits, noise for them, and labels."""
    rng = np.random.default_rng(seed)
    logits, noise = rng.standard_normal((2, count, CLASSES))
    return 5.6 * logits, noise, (5.6 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def evaluated(reference, candidate, answers, task=None):
    task, tally = task or Classify(output="y", width=reference.shape[1], scale="logits"), Tally()
    for row, answer in enumerate(answers):
        sample, readings = Sample(str(row), class_index=int(answer)), []
        for side in (reference, candidate):
            prediction = task.predict(outputs := {"y": side[row : row + 1]}, {})
            readings.append(Reading(sample, outputs, {}, prediction, task.grade(prediction, sample)))
        tally.add(task, *readings)
    return conclude(tally, task, ("", ""), None, True)


def failed(found, **options):
    return {check.name for check in accuracy_checks(found, view(GateLimits, **options)) if check.status == "fail"}


@cache
def draws(truth, scale):
    return [
        evaluated(scale * logits, scale * (logits + NOISE[truth] * noise), answers)
        for logits, noise, answers in map(drawn, range(DRAWS))
    ]


@pytest.mark.parametrize("truth", NOISE)
def test_the_noise_costs_what_is_stated(truth):
    logits, noise, answers = drawn(0, 400_000)
    before, after = (np.mean(side.argmax(axis=1) == answers) for side in (logits, logits + NOISE[truth] * noise))
    assert after / before == pytest.approx(truth, abs=0.001)


@pytest.mark.parametrize("scale", [1, 0.2, 5], ids=["calibrated", "underconfident", "overconfident"])
@pytest.mark.parametrize("truth", NOISE)
def test_every_draw_gets_the_right_verdict_where_the_labels_alone_would_not(truth, scale):
    found, is_good = draws(truth, scale), truth > 0.99
    assert [not failed(each) for each in found] == [is_good] * DRAWS
    assert any((each.metric.retention >= 0.99) != is_good for each in found)
    intervals = [each.metric.kept.retention_interval for each in found]
    assert sum(each.low <= truth <= each.high for each in intervals) >= DRAWS - 1


def test_labels_fail_a_loss_that_the_float_models_scores_do_not_show():
    """Every near tie that the float model gets right is turned, by the least change that does it."""
    logits, _, answers = drawn(0)
    gaps = np.diff(np.sort(logits)[:, -2:])[:, 0]
    turned = np.flatnonzero((gaps < 0.6) & (logits.argmax(axis=1) == answers))
    candidate = logits.copy()
    candidate[turned, answers[turned]] -= gaps[turned] + 0.01
    found = evaluated(logits, candidate, answers)
    assert next(each for each in found.secondary if "estimated" in each.name).retention > found.retention + 0.02
    assert "metric" in failed(found)


def test_the_figure_lies_within_the_labels_interval_and_nears_them_where_they_refute_the_estimate():
    estimate = score(100, 99.8)
    for drop in np.linspace(-5, 30, 50):
        measured = score(80, 80 - drop, spread=2)
        kept = combined(measured, estimate, 0.5).kept
        assert abs(kept.drop - drop) <= 2 + 1e-9
        assert kept.drop_interval.low < kept.drop < kept.drop_interval.high
    assert kept.drop == pytest.approx(30, abs=0.3)
    assert combined(score(80, 79, spread=2), estimate, 0.5).kept.retention == pytest.approx(0.998, abs=1e-4)
    assert combined(score(80, 79, spread=0.001), estimate, 0.5).kept.drop == pytest.approx(1, abs=0.001)


def test_an_estimate_alone_admits_its_own_error_and_more_samples_do_not_remove_it():
    found = evaluation(metric=with_model_error(score(100, 99.2), 0.75))
    assert found.retention == pytest.approx(0.992)
    assert found.metric.kept.retention_interval.low == pytest.approx(0.986, abs=1e-4)
    assert found.decide(0.99).model_dump() == {"decided": False, "samples_needed": None}


def test_an_embedders_verdict_is_steadier_than_its_neighbours():
    found = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        answers = rng.integers(CLASSES, size=SAMPLES)
        vectors = rng.standard_normal((CLASSES, 16))[answers] + rng.standard_normal((SAMPLES, 16))
        found.append(
            evaluated(vectors, vectors + 0.04 * rng.standard_normal(vectors.shape), answers, Embed(output="y"))
        )
    assert np.std([each.retention for each in found]) < np.std([each.metric.retention for each in found]) / 4
    assert not any(map(failed, found))


def test_a_detectors_figure_is_narrower_than_its_labels_and_both_are_reported():
    found = compare(detector(), detector("v8", mild_noise), numbered(24, labels))
    own, kept = found.metric.retention_interval, found.metric.kept.retention_interval
    assert kept.high - kept.low < (own.high - own.low) / 2
    assert found.metric.retention == pytest.approx(found.metric.candidate / found.metric.reference)
    report = apply_gate(findings(evaluation=found), view(GateLimits))
    assert next(check.value for check in report.checks if check.name == "metric") == found.retention


@pytest.mark.parametrize(("turned", "is_lost"), [(2, False), (15, True)])
def test_a_class_may_not_lose_more_than_chance_explains(turned, is_lost):
    answers = np.arange(2400) % 40
    logits = 4 * np.eye(40)[answers]
    candidate = logits.copy()
    candidate[: 40 * turned : 40, 1] = 4.1  # of the 60 examples of class 0
    assert failed(evaluated(logits, candidate, answers)) == ({"worst-class"} if is_lost else set())


@pytest.mark.parametrize(("samples", "noise", "status"), [(1, 0.01, "warn"), (1, 0.07, "fail"), (32, 0.07, "pass")])
def test_one_sample_passes_only_by_a_wide_margin(samples, noise, status):
    found = compare(lambda _: {"y": np.ones((1, 9))}, lambda _: {"y": np.ones((1, 9)) + noise}, numbered(samples), {})
    checks = {check.name: check.status for check in accuracy_checks(found, view(GateLimits))}
    assert (checks["metric"], checks["enough-data"]) == ("pass", status)


@pytest.mark.parametrize("limits", [{}, {"max_drop": 0.4}])
def test_a_pass_needs_an_interval_that_rules_out_twice_the_allowed_loss(limits):
    assert failed(evaluation(metric=score(40, 39.8, spread=0.5)), **limits) == set()
    assert failed(evaluation(metric=score(40, 39.8, spread=0.7)), **limits) == {"enough-data"}


def test_a_users_noisy_metric_gets_the_tasks_evidence_and_an_exact_one_stands_alone():
    logits, noise, answers = drawn(3)
    source = numbered(SAMPLES, lambda number: {"class_index": int(answers[number])})
    reference, candidate = (
        Made(lambda number, side=side: {"y": side[number : number + 1]}) for side in (logits, logits + 0.21 * noise)
    )

    def judged(metric):
        return evaluate(
            reference, {"": candidate}, source, Classify(output="y", width=10, scale="logits"), metric=metric
        )[""]

    right = judged(lambda outputs, _, sample: outputs["y"].argmax() == sample.class_index)
    assert right.metric.retention_interval.low < 0.98 and not failed(right)
    same = judged(lambda outputs, reference, _: outputs["y"].argmax() == reference["y"].argmax())
    assert same.metric.combined is None and "metric" in failed(same)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_baseline_is_compared_by_the_same_figure(is_old):
    logits, noise, answers = drawn(1)
    good = [evaluated(logits, logits + 0.21 * np.roll(noise, turn, 0), answers) for turn in range(6)]
    good.sort(key=lambda each: each.metric.candidate)
    assert good[-1].metric.candidate - good[0].metric.candidate > 0.5
    values = apply_gate(findings(evaluation=good[-1]), view(GateLimits)).model_dump()
    if is_old:
        del values["evaluation"]["metric"]["combined"]

    def status(found):
        report = apply_gate(findings(evaluation=found), view(GateLimits), baseline=Report.model_validate(values))
        return next(check.status for check in report.checks if check.name == "baseline")

    assert status(good[0]) == "pass"
    assert status(evaluated(logits, logits + 0.55 * noise, answers)) == "fail"


def test_reports_show_the_judged_figure_beside_the_metrics_own_values():
    found = evaluation(metric=combined(score(80, 79, spread=2), score(100, 99.8), 0.5))
    summary = apply_gate(findings(evaluation=found), view(GateLimits)).summary()
    assert "99.80% kept" in summary and "float 80.00, now 79.00" in summary and "98.75%" not in summary
