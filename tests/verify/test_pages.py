"""The parts of report.html that only an executed engine, a search or a plan of ours fills."""

import numpy as np
import pytest

from pipeline.core.options import GateLimits
from pipeline.core.plan import SearchStep, Sensitivity
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import recipe_values
from pipeline.core.stats import Stats, TensorStats
from pipeline.core.wording import milliseconds
from pipeline.qdq.read.as_plan import read_plan
from pipeline.verify.engine.audit import Audit, NodeAudit
from pipeline.verify.findings import Clipping, Probe
from pipeline.verify.gate.invocation import shell_step
from pipeline.verify.gate.verdict import apply_gate, blame_engine
from pipeline.verify.report.charts import Axis, interval_chart
from pipeline.verify.report.ci import markdown_summary
from pipeline.verify.report.html import html_report
from tests.reports import SEARCHED, engine, evaluation, findings, score
from tests.standins.models import qdq_net


def test_every_section_is_there_in_order():
    plan = read_plan(qdq_net().model())
    plan.sensitivity["conv0"] = Sensitivity(weights=1e-4, activations=1e-3, alone=1e-2)
    step = SearchStep(
        action="to float",
        group="conv2",
        reason="the noisiest",
        retention_before=0.9,
        retention_after=0.97,
        int8_share=0.6,
    )
    wrong = NodeAudit(planned="int8", built="fp32", status="mismatch", note="runs in fp32")
    found = findings(
        evidence="executed",
        evaluation=evaluation(metric=score(40, 20)),
        simulation=evaluation(),
        engine_checks=engine("engine"),
        audit=Audit(status="fail", kernels=3, nodes={"conv1": wrong}),
        quantization=SEARCHED.model_copy(update={"search": SEARCHED.search.model_copy(update={"steps": [step]})}),
        probe=Probe(
            samples=8,
            layer_sqnr={"conv0": 33},
            quantizers=[Clipping(tensor="x", low=-5.12, high=5.08, share=0, sqnr=38)],
        ),
    )
    recipe = Recipe(max_drop=1)
    report = apply_gate(found, recipe.view(GateLimits))
    report.recipe, report.diagnosis = recipe_values(recipe), blame_engine(report, recipe.view(GateLimits))
    around_one = TensorStats(np.array([0x3F80]), np.array([9]), np.zeros(1), np.full(1, 2.0))
    page = html_report(report, plan, Stats(tensors={"x": around_one}))
    parts = (
        *(
            'class="verdict">FAIL',
            'aria-current="true">executed',
            "The engine is at fault",
            "in simulation, not on the engine",
        ),
        *("The engine on the GPU", "<td>FP16</td>", "Signal to noise of each layer", "20.0 dB", "33.0 dB"),
        *("<td>runs in fp32", "the noisiest", "Histogram of x", "threshold 5.08"),
    )
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert "2.00 times FP16's speed, measured" in markdown_summary(report)


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (Axis("", 0.9851, 1.0013, percent=True), ["99%", "99.5%", "100%"]),
        (Axis("", 0.99998, 1.000001, percent=True), ["99.998%", "99.9985%", "99.999%", "99.9995%", "100%"]),
        (Axis("", 0.5, 1.5, whole=True), ["1"]),
        (Axis("", 0.7, -0.25), ["-0.2", "0", "0.2", "0.4", "0.6"]),
        (Axis.around("", [0, 0]), ["-0.01", "-0.005", "0", "0.005", "0.01"]),
    ],
)
def test_ticks_are_round_and_on_the_axis(axis, labels):
    assert list(axis.ticks().values()) == labels
    assert all(0 <= axis.at(value) <= 100 for value in axis.ticks())


@pytest.mark.parametrize("max_drop", [None, 0.4])
@pytest.mark.parametrize(("candidate", "verdict"), [(39.9, "pass"), (39, "fail")])
def test_the_result_is_drawn_on_its_side_of_the_limit(max_drop, candidate, verdict):
    chart = interval_chart(score(40, candidate).kept, 0.99, max_drop)
    [(_, (value, _), _)] = chart.dots
    assert [style for style, start, end in chart.bands if start <= value <= end] == [verdict]


def test_names_wrap_at_slashes_and_a_command_between_its_options():
    recipe = Recipe()
    report = apply_gate(findings(evaluation=evaluation(metric=score(40, 20))), recipe.view(GateLimits))
    report.recipe, report.next_step = recipe_values(recipe), shell_step("Try.", "run", "a.onnx", "--out", "b")
    plan = read_plan(qdq_net().model())
    plan.nodes["/<a>/Conv"] = plan.nodes.pop("conv0")
    page = html_report(report, plan, None)
    assert "<wbr>/&lt;a&gt;<wbr>/Conv" in page
    assert "<span>trt-pipeline run a.onnx</span> <span>--out b</span>" in page


@pytest.mark.parametrize(("ms", "shown"), [(0.18, "0.180"), (0.00312, "0.00312"), (99.96, "100"), (1234.5, "1234")])
def test_times_have_three_digits_and_no_exponent(ms, shown):
    assert milliseconds(ms) == shown
