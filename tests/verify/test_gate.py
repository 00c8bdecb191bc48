"""Each check passes on one side of its limit and fails on the other."""

import numpy as np
import pytest

from pipeline.core.options import Budget, GateLimits
from pipeline.core.plan import Plan, Search
from pipeline.core.target import Target
from pipeline.quantization.result import missed_budgets
from pipeline.verify.engine.audit import Audit, NodeAudit
from pipeline.verify.gate.class_checks import is_lost
from pipeline.verify.gate.verdict import apply_gate, blame_engine
from pipeline.verify.report.schema import DataFacts, Quantization
from tests.reports import SEARCHED, classes, engine, evaluation, findings, point, score
from tests.views import view


def outcome(found, status="fail", baseline=None, **options):
    report = apply_gate(found, view(GateLimits, **options), baseline=baseline)
    assert report.passed == (not report.failures)
    assert all(check.remedy for check in report.failures)
    return {check.name for check in report.checks if check.status == status}


def measured(**changes):
    return findings(evaluation=evaluation(**changes))


@pytest.mark.parametrize(
    ("name", "found", "strict", "lenient"),
    [
        ("metric", measured(metric=score(40, 39.5)), {}, {"min_retention": 0.98}),
        ("metric", measured(metric=score(40, 39)), {"max_drop": 0.9}, {"max_drop": 1.1}),
        ("worst-class", measured(classes=classes((50, 44, 30))), {"max_class_drop": 5}, {}),
        ("worst-class", measured(classes=classes((50, 0, 30))), {}, {"max_class_drop": 100}),
        ("precision", measured(operating_point=point(precision=score(70, 64))), {}, {"max_precision_drop": 7}),
        ("recall", measured(operating_point=point(recall=score(50, 44))), {}, {"max_recall_drop": 7}),
        ("score-drift", measured(operating_point=point(score_drift=0.04)), {}, {"max_score_drift": 0.05}),
        ("score-drift", measured(operating_point=point(score_drift=-0.04)), {}, {"max_score_drift": 0.05}),
        ("output-error", findings(), {"min_sqnr": 26}, {}),
        ("int8-share", findings(), {"min_int8": 0.95}, {"min_int8": 0.9}),
        ("int8-share", findings(quantization=None), {"min_int8": 0.1}, {}),
        ("int8-share", findings(audit=Audit(status="pass", quantized_share=0.5)), {"min_int8": 0.9}, {}),
        ("search", findings(quantization=SEARCHED), {}, {"min_retention": 0.97}),
        ("evidence", findings(evidence="built"), {"require": "executed"}, {"require": "built"}),
        ("speedup", findings(engine_checks=engine(speedup=1.1)), {"min_speedup": 1.2}, {"min_speedup": 1.1}),
        ("speedup", findings(), {"min_speedup": 1.2}, {}),
    ],
)
def test_a_limit_decides(name, found, strict, lenient):
    assert outcome(found, **strict) == {name}
    assert outcome(found, **lenient) == set()


@pytest.mark.parametrize("status", ["fail", "unknown"])
def test_only_a_clean_audit_passes(status):
    node = NodeAudit(planned="int8", built="fp32", status="mismatch", note="runs in fp32")
    report = apply_gate(findings(audit=Audit(status=status, kernels=3, nodes={"conv7": node})), view(GateLimits))
    assert [check.name for check in report.failures] == ["audit"]
    assert "conv7" in report.reason


def test_too_little_data_warns_says_how_much_would_do_and_fails_on_the_bound():
    found = measured(metric=score(40, 39.8, spread=0.6))
    (warning,) = apply_gate(found, view(GateLimits)).warnings
    assert warning.limit == pytest.approx(100 * (0.6 / 0.2) ** 2, abs=2)
    assert f"{warning.limit:.0f} samples" in warning.remedy
    assert outcome(found) == set()
    assert outcome(found, gate_on_bound=True) == {"metric", "enough-data"}
    assert outcome(findings(), gate_on_bound=True) == set()


def test_a_drop_in_recall_that_may_be_chance_only_warns():
    found = measured(operating_point=point(recall=score(50, 44, spread=8)))
    assert (outcome(found), outcome(found, "warn")) == (set(), {"recall"})
    assert outcome(found, gate_on_bound=True) == {"recall"}


@pytest.mark.parametrize(
    ("figures", "lost"),
    [((100, 0, 1), False), ((60, 0, 2), False), ((60, 20, 4), False), ((3, 1, 30), False), ((50, 48, 500), False),
     ((50, 40, 500), True), ((50, 40, 20), False),
     ((40, 0, 3), True), ((8, 0, 40), True), ((50, 15, 30), True)],
)  # fmt: skip
def test_which_detector_classes_count_as_lost(figures, lost):
    assert outcome(measured(classes=classes(figures))) == ({"worst-class"} if lost else set())


def test_chance_seldom_loses_one_of_many_small_classes():
    rng, alarms = np.random.default_rng(0), 0
    many = evaluation(classes=classes(count=200), operating_point=None)
    for _ in range(100):
        supports = rng.integers(1, 8, 200)
        kept = rng.binomial(supports, 0.97) / supports
        harmed = classes(
            *((100, 100 * share, int(count)) for share, count in zip(kept, supports, strict=True) if share < 0.5),
            count=0,
        )
        alarms += any(is_lost(held, many) for held in harmed)
    assert alarms <= 1


def test_a_baseline_is_compared_only_as_far_as_it_can_be():
    earlier = apply_gate(measured(metric=score(42, 42)), view(GateLimits))
    assert outcome(findings(), baseline=earlier) == {"baseline"}
    assert outcome(findings(), baseline=earlier, max_regression=3) == set()
    other_data = findings(validation=DataFacts(samples=100, fingerprint="other"))
    assert (outcome(other_data, baseline=earlier), outcome(other_data, "warn", earlier)) == (set(), {"baseline"})
    assert outcome(measured(metric=score(99, 99, name="top-1")), baseline=earlier) == {"baseline"}


def test_the_engine_is_blamed_only_for_its_own_error():
    def blamed(**changes):
        report = apply_gate(findings(evidence="executed", **changes), view(GateLimits))
        assert not report.passed
        return blame_engine(report, view(GateLimits)) is not None

    poor = evaluation(metric=score(40, 20))
    assert blamed(engine_checks=engine("engine"), simulation=evaluation())
    assert blamed(engine_checks=engine(), simulation=evaluation(), evaluation=poor)
    assert not blamed(engine_checks=engine("quantization"), simulation=poor, evaluation=poor)


@pytest.mark.parametrize(
    ("reached", "met", "limit", "passes"),
    [(0.995, True, 0.99, True), (0.995, False, 0.99, False), (0.98, False, 0.99, False), (0.98, False, 0.97, True)],
)
def test_quantize_and_the_gate_agree_on_the_budget(reached, met, limit, passes):
    """In the second case only --min-sqnr was missed."""
    search = Search(measure="agreement", samples=16, wanted=0.99, reached=reached, met=met)
    found = findings(quantization=Quantization(precision="INT8", target="tensorrt", share=0.9, search=search))
    plan = Plan(model_digest="", target=Target(), nodes={}, search=search)
    assert apply_gate(found, view(GateLimits, min_retention=limit)).passed == passes
    assert (missed_budgets(plan, view(Budget, min_retention=limit)) == []) == passes
