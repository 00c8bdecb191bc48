from types import SimpleNamespace

import numpy as np
import pytest

import pipeline
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import SearchBudget
from pipeline.core.plan import load_plan
from pipeline.core.recipe_file import make_recipe
from pipeline.qdq.grid import Grid
from pipeline.quantization.passes import fallback
from pipeline.quantization.passes.budget import with_margin
from pipeline.quantization.passes.error_shares import expected_errors
from pipeline.verify.measure.judge import Judgement
from tests.graphs import MAP, Net
from tests.quantizing import Job


def planted(kind, at=13, depth=24):
    """Residual blocks, and one Conv named `harmful` whose input no 8-bit scale can hold."""
    net = Net()
    x = net.block(net.input(), k=1)
    for index in range(depth):
        x = net.op("Add", x, net.op("Tanh", net.conv(x, k=1, weight=0.1 * net.kernel(k=1))))
        if index == at and kind == "offset":
            weight = net.kernel(k=1)
            shifted = net.op("Abs", net.op("Add", x, net.const(500)))
            x = net.conv(shifted, k=1, weight=weight, bias=-500 * weight.sum((1, 2, 3)), name="harmful")
        elif index == at:  # its own output looks clean: the noise shows only once two large halves are subtracted
            wide = net.op("Concat", x, net.op("Mul", net.op("Sin", x), net.const(400)), axis=1)
            common, own = net.kernel(k=1), net.kernel(k=1)
            weight = np.concatenate([np.concatenate([sign * own, common], 1) for sign in (0.5, -0.5)])
            both = net.conv(wide, 32, 32, 1, weight, np.zeros(32), name="harmful")
            x = net.op("Sub", *net.op("Split", both, outputs=2, axis=1))
    return net.output(net.conv(x, k=1))


@pytest.mark.parametrize("kind", ["offset", "hidden"])
def test_the_search_moves_the_planted_layer_and_nothing_else(tmp_path, kind):
    job = Job(planted(kind), tmp_path)
    result = job.quantize(without="thresholds")
    assert result.passed and result.plan.fallback_layers == ["harmful"]
    assert [name for name, node in result.plan.nodes.items() if node.rule == "search" and node.inputs] == ["harmful"]
    step = next(step for step in result.plan.search.steps if step.group == "harmful")
    assert step.retention_before < 0.99 <= step.retention_after
    source, model = job.net.model(), load_model(result.model)
    for port in (1, 2):
        assert np.array_equal(
            model.weights[model.node["harmful"].input[port]], source.weights[source.node["harmful"].input[port]]
        )
    assert job.sqnr(result) > 20


def test_a_budget_out_of_reach_fails_and_says_how_near_it_came(tmp_path):
    result = Job(planted("offset", 1, 3), tmp_path).quantize(min_int8=0.95)
    assert not result.passed and result.plan.int8_share >= 0.95
    assert f"reached {result.plan.search.reached:.4f}" in result.summary()


def test_an_all_float_model_never_counts_as_meeting_the_budget(tmp_path):
    result = Job(planted("offset", 1, 3), tmp_path).quantize(min_retention=1.0)
    assert not result.passed and result.plan.int8_share > 0


def test_the_validation_data_decides_nothing(tmp_path):
    job = Job(planted("offset", 1, 3), tmp_path)
    for name, gain in (("a", 1), ("b", 5)):
        val = job.net.save_feeds(tmp_path / f"val_{name}", 4, lambda gain=gain: {"x": job.net.feed()["x"] * gain})
        pipeline.run(job.model, calib=job.calib, val=val, out=tmp_path / name, backend="simulate")
    assert (tmp_path / "a/model.int8.onnx").read_bytes() == (tmp_path / "b/model.int8.onnx").read_bytes()


def peak_job(tmp_path, peaks_matter):
    """One value of each sample is 20, the rest are near 0.1, and the model reads only the one or only the rest."""
    net = Net()

    def draw():
        x = 0.1 * net.rng.standard_normal(MAP)
        x[0, 0].flat[net.rng.integers(64)] = 20
        return {"x": x.astype(np.float32)}

    weight = net.kernel(k=1) * ((np.arange(16) == 0) == peaks_matter).reshape(1, -1, 1, 1)
    return Job(net.output(net.conv(net.input(), k=1, weight=weight, bias=np.zeros(16))), tmp_path, draw)


@pytest.mark.parametrize(("peaks_matter", "low", "high"), [(True, 19, 20.1), (False, 0.2, 2)])
def test_peaks_survive_exactly_where_the_output_depends_on_them(tmp_path, peaks_matter, low, high):
    plan = peak_job(tmp_path, peaks_matter).quantize(without="offsets").plan
    assert low < Grid.of(plan.quantizers["activation:x"]).threshold < high


def test_sensitivity_tells_weights_from_activations_and_accumulates(tmp_path):
    noise = Job(planted("offset", 1, 3), tmp_path).quantize(without="search").plan.sensitivity
    assert max(noise, key=lambda name: noise[name].alone) == "harmful"
    assert noise["harmful"].activations > 100 * noise["harmful"].weights
    assert noise["conv5"].accumulated > 10 * noise["conv5"].alone


@pytest.mark.parametrize("overshoots", [False, True])
def test_a_layer_that_the_budget_does_not_need_stays_quantized(tmp_path, monkeypatch, overshoots):
    """A cheap layer is picked first for its error per cost, and only the costly one that follows was needed."""
    if overshoots:
        monkeypatch.setattr(fallback, "LEAST_STEP", 0.93)
        monkeypatch.setattr(fallback, "LEAST_TIME_SAVED", 1e-6)
    net = Net()
    x = net.block(net.input(), k=1)
    for name, kernel, shift in (("cheap", 1, 22), ("costly", 7, 60)):
        weight = net.kernel(k=kernel) / 2**0.5
        shifted = net.op(
            "Abs", net.op("Add", net.op("Pad", x, net.ints([0, 0, kernel // 2, kernel // 2] * 2)), net.const(shift))
        )
        x = net.op("Conv", shifted, net.const(weight), net.const(-shift * weight.sum((1, 2, 3))), name=name)
    plan = Job(net.output(net.conv(x)), tmp_path, count=64).quantize(without="thresholds", min_retention=0.985).plan
    detour = [("cheap", "to float"), ("costly", "to float"), ("cheap", "given back")]
    assert [(step.group, step.action) for step in plan.search.steps] == (detour if overshoots else detour[1:2])
    assert plan.fallback_layers == ["costly"] and plan.search.met


def judgement(errors):
    return Judgement(1 - sum(errors), sum(errors), 30, tuple(errors))


def test_a_gain_counts_only_beyond_its_own_uncertainty():
    rng = np.random.default_rng(0)
    before = rng.exponential(1e-4, 128)
    as_good = [rng.exponential(1e-4, 128) for _ in range(200)]
    assert sum(judgement(each).improves_on(judgement(before)) for each in as_good) < 30
    assert judgement(before * 0.97).improves_on(judgement(before))  # small, but on every sample
    assert judgement(before).improves_on(judgement(np.r_[before[0] + 0.1, before[1:]]))  # one sample's disaster


def test_the_search_says_that_no_step_is_worth_its_cost(tmp_path):
    net = Net()
    result = Job(net.output(net.conv(net.block(net.block(net.input())))), tmp_path).quantize(min_retention=1.0)
    assert "the search stopped because no further step is worth its cost" in result.summary()


def test_the_search_has_its_own_budget(tmp_path):
    job = Job(planted("offset", 1, 3), tmp_path)
    lax = pipeline.run(
        job.model, calib=job.calib, out=tmp_path / "lax", search_retention=0, min_sqnr=-99, backend="simulate"
    )
    assert not lax.quantization.fallback_layers and [check.name for check in lax.failures] == ["metric"]
    strict = job.quantize(min_retention=0, min_sqnr=-99, search_retention=0.99)
    assert strict.plan.fallback_layers == ["harmful"] and strict.plan.search.samples == job.count


def test_each_sample_is_judged_by_weights_that_were_not_fitted_on_it(tmp_path):
    """With 24 rows for 256 inputs, the fit could hide nearly all rounding error on its own samples."""
    net = Net()
    weight = net.rng.standard_normal((256, 64)) * np.where(np.arange(256) == 0, 30, 1)[:, None]
    net.output(net.op("MatMul", net.input(shape=(2, 256)), net.const(weight)))
    job = Job(net, tmp_path, lambda: {"x": (net.rng.uniform(-1, 1, (2, 256)) * (np.arange(256) > 0)).astype("f")})
    result = job.quantize(without=["search", "equalization"])
    assert -10 * np.log10(1 - result.plan.search.reached) == pytest.approx(job.sqnr(result), abs=1)


def dense_detector(selects):
    net = Net()
    net.metadata = {"names": "{0: 'cat', 1: 'dog'}", "stride": "32"}
    features = net.silu(net.silu(net.input()))

    def head(channels):
        return net.op("Sigmoid", net.op("Reshape", net.conv(features, cout=channels, k=1), net.ints([0, channels, 64])))

    cells = np.stack([*(100 * axis.ravel() for axis in np.mgrid[:8, :8]), np.full(64, 40), np.full(64, 40)])
    dense = net.op("Concat", net.op("Add", net.op("Mul", head(4), net.const(20)), net.const(cells)), head(2), axis=1)
    if not selects:
        return net.output(dense)
    rows = net.op("Transpose", dense, perm=[0, 2, 1])
    scores = net.op("Slice", rows, net.ints([4]), net.ints([6]), net.ints([2]))
    best = net.op("ReduceMax", scores, axes=[2], keepdims=1)
    _, index = net.op("TopK", best, net.ints([10]), axis=1, outputs=2)
    return net.output(net.op("GatherElements", rows, net.op("Tile", index, net.ints([1, 1, 6])), axis=1))


def test_a_topk_tail_changes_nothing_before_it(tmp_path):
    jobs = [Job(dense_detector(selects), tmp_path / str(selects)) for selects in (False, True)]
    jobs[1].calib = jobs[0].calib
    dense, selecting = (job.quantize(min_retention=0.99999).plan for job in jobs)
    assert dense.search.measure == "estimated mAP50-95 kept"
    assert (dense.quantizers, dense.search.reached) == (selecting.quantizers, selecting.search.reached)
    assert dense.nodes.items() <= selecting.nodes.items()


@pytest.mark.parametrize(("uncertainty", "aim"), [(0, 0.99), (0.0004, 0.9904), (0.1, 0.9915)])
def test_the_search_aims_one_standard_error_above_the_budget_within_a_limit(uncertainty, aim):
    budget = make_recipe().view(SearchBudget)
    assert with_margin(budget, SimpleNamespace(uncertainty=uncertainty)).retention == pytest.approx(aim)


def test_an_offset_is_a_move_of_the_search_and_spares_a_layer_from_float(tmp_path):
    net = Net()
    net.output(net.conv(net.silu(net.silu(net.silu(net.input())))))
    job = Job(net, tmp_path, lambda: {"x": net.rng.standard_t(3, MAP).astype(np.float32)})
    plan = job.quantize(min_retention=0.9999).plan
    offsets = [step.group for step in plan.search.steps if step.action == "offset"]
    assert plan.search.met and any(plan.quantizers[name].offsets for name in offsets if name in plan.quantizers)
    assert not job.quantize("without", min_retention=0.9999, without="offsets").plan.search.met


def test_boxes_are_decoded_in_fp32_only_in_the_kernel_that_writes_the_output(tmp_path):
    net = dense_detector(selects=False)
    net.output(net.op("Mul", net.outputs.pop().name, net.const([[2]] * 4 + [[1]] * 2), name="to_pixels"))
    nodes = Job(net, tmp_path).quantize(effort="fast").plan.nodes
    assert [name for name, node in nodes.items() if node.precision == "fp32"] == ["to_pixels"]


@pytest.mark.parametrize("float_type", ["fp16", "fp32"])
def test_the_diagnosis_does_not_blame_the_conv_that_adds_an_offset_back(tmp_path, float_type):
    net = Net()
    x = net.silu(net.silu(net.input()))
    net.output(net.conv(net.op("Add", net.conv(net.silu(x, k=1), k=1, name="restoring"), x)))
    job, out = Job(net, tmp_path), tmp_path / "out"
    options = {"trt_version": "11", "precision": "int8", "float": float_type, "without": ["search", "ranges"]}
    clipped = [{"tensor": "x", "threshold": 1.2}]
    report = pipeline.run(job.model, calib=job.calib, out=out, overrides=clipped, backend="simulate", **options)
    plan = load_plan(out / "plan.json")
    assert plan.quantizers[plan.nodes["add0"].inputs[1]].offsets
    assert report.diagnosis.suspects and "restoring" not in [suspect.node for suspect in report.diagnosis.suspects]


def test_equal_noise_is_expected_to_do_less_harm_in_a_branch():
    net = Net()
    trunk = net.conv(net.input(), name="trunk")
    joined = net.op("Concat", net.conv(trunk, name="branch"), trunk, trunk, trunk, axis=1)
    model = net.output(net.conv(joined, 64, name="last")).model()
    names = ["trunk", "branch", "last"]
    plan = SimpleNamespace(movable_groups=names, sensitivity={name: SimpleNamespace(alone=0.01) for name in names})
    assert expected_errors(model, plan) == pytest.approx({"trunk": 0.01, "branch": 0.0025, "last": 0.01})
