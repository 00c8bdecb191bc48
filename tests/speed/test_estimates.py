import numpy as np
import pytest

import pipeline
from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import SpeedOptions
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.shapes import specs_for
from pipeline.execution.timing import measure_latency
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.quantization.passes import tuning
from pipeline.speed.estimator import Estimator
from pipeline.speed.gpu import BUILT_IN_GPUS, load_gpu
from pipeline.stages.goals import goal_to_estimate
from tests.graphs import Net
from tests.quantizing import Job, placed

pytest_plugins = ["tests.standins.machine"]
LARGE = {"batch": 4096, "effort": "fast"}  # so that kernels, and not their launches, take the time


def chain(channels=128, depth=3, k=3):
    net = Net()
    x = net.input(shape=("batch", channels, 8, 8))
    for _ in range(depth):
        x = net.silu(x, cin=channels, cout=channels, k=k)
    return net.output(x, ["batch", channels, 8, 8])


def estimator(net, **options):
    model = prepare(net.model()).model
    recipe = make_recipe(**options)
    return Estimator(model, specs_for(model, net.feed()), goal_to_estimate(recipe, None), recipe.view(SpeedOptions))


@pytest.mark.parametrize(("version", "kernels"), [("8.6", 5), ("10", 5), ("11", 7), ("rtx", 7)])
def test_only_older_generations_fuse_the_activation(version, kernels):
    """One reformat for the input; then a kernel or two for each Conv, and on 8.6 and 10 a reformat for the output."""
    plan = placed(chain(), float="fp16")
    assert estimator(chain(), trt_version=version).estimate(plan).kernels == kernels


def test_a_float_layer_in_the_middle_pays_for_its_border():
    timed, plan = estimator(chain(), batch=4096), placed(chain(), gpu="rtx3090")
    whole, broken = timed.estimate(plan), timed.estimate(plan.with_floats([plan.movable_groups[1]]))
    assert broken.kernels > whole.kernels and broken.parts["reformats"] > whole.parts["reformats"]
    assert sum(whole.parts.values()) == pytest.approx(whole.ms, rel=1e-4)


@pytest.mark.parametrize(("version", "further"), [("10", 2), ("11", 0)])
def test_an_offset_and_its_pad_count_as_kernels_unless_known_to_fuse(version, further):
    timed, plan = estimator(chain(), trt_version=version), placed(chain(), gpu="rtx3090")
    before = timed.estimate(plan).kernels
    quantizer = plan.quantizers["activation:mul0_out"]
    quantizer.offsets, quantizer.padded_readers = {"mul0_out": 120}, ["conv1"]
    assert timed.estimate(plan).kernels == before + further


def test_int8_channels_are_padded_to_32():
    def gain(channels):
        return estimator(chain(channels), batch=65536).estimate(placed(chain(channels), gpu="rtx3090")).speedup

    assert gain(16) < 1 < gain(32)


@pytest.mark.parametrize("path", sorted(BUILT_IN_GPUS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_gpu_has_a_source_and_consistent_figures(path):
    gpu = load_gpu(path.stem.upper())
    assert gpu.source and gpu.fp32_tflops < gpu.fp16_tflops < gpu.int8_tops
    assert (gpu.fp8_tflops is not None) == (float(gpu.compute_capability) >= 8.9)


def test_a_users_own_gpu_file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("compute_capability = 8.6\nfp32_tflops = 10\nfp16_tflops = 40\nint8_tops = 80\nbandwidth_gbs = 300")
    assert load_gpu(str(path)).title == "mine"
    path.write_text(path.read_text().replace("300", "0"))
    with pytest.raises(InputError, match=r"mine\.toml.*bandwidth_gbs"):
        load_gpu(str(path))
    with pytest.raises(InputError, match=r"no GPU 'rtx9999'.*rtx3090"):
        load_gpu("rtx9999")


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"gpu": "rtx3090"}, "int8"),
        ({"gpu": "h100", "trt_version": "11"}, "fp8"),
        ({"gpu": "h100", "trt_version": "8.6"}, "int8"),
        ({"gpu": "h100", "trt_version": "11", "precision": "int8"}, "int8"),
    ],
)
def test_the_plan_takes_the_faster_type(tmp_path, options, precision):
    result = Job(chain(48, k=5), tmp_path, count=4).quantize(**LARGE, **options)
    assert {node.precision for node in result.plan.nodes.values()} == {precision, "fp16"}
    assert len(result.estimates) == 1 and result.estimates[0].planned


def test_where_int8_does_not_pay_the_plan_is_fp16_with_a_warning(tmp_path):
    job = Job(chain(16), tmp_path)
    options = {"calib": job.calib, "gpu": "rtx3090", "trt_version": "11", "batch": 4096, "backend": "simulate"}
    report = pipeline.run(job.model, out=tmp_path / "a", **options)
    assert report.passed and report.quantization.share == 0 and report.estimates[0].speedup == 1
    assert "int8-share" in [check.name for check in report.warnings]
    assert report.answer()[0][1].startswith("FP16, since nothing quantized is faster")
    strict = pipeline.run(job.model, out=tmp_path / "a", min_int8=0.5, **options)
    assert [check.name for check in strict.failures] == ["int8-share"]


def test_what_the_user_gives_wins(tmp_path):
    job = Job(chain(16), tmp_path, count=4)
    overrides = [{"node": "conv1", "precision": "int8"}]
    plan = job.quantize(**LARGE, gpu="t4", trt_version="11", fp32="conv0", overrides=overrides).plan
    assert [plan.nodes[f"conv{index}"].precision for index in range(3)] == ["fp32", "int8", "fp16"]
    assert job.quantize(**LARGE, gpu="t4", trt_version="11", precision="int8").plan.int8_share == 1
    assert job.quantize(**LARGE, gpu="t4", float="fp32").plan.float_type == "fp32"
    with pytest.raises(InputError, match="no FP8 on"):
        job.quantize(gpu="t4", precision="fp8")


def test_a_budget_out_of_reach_gives_fp16_and_no_failure(tmp_path):
    result = Job(chain(64), tmp_path).quantize(gpu="rtx3090", batch=4096, min_retention=0.99999)
    assert result.passed and result.plan.int8_share == 0
    assert [each.label for each in result.plan.trade_off.plans if each.chosen] == ["plain FP16"]


def test_an_estimate_is_no_evidence_and_no_speedup(tmp_path):
    job = Job(chain(), tmp_path, count=8)
    report = pipeline.run(
        job.model, calib=job.calib, out=tmp_path / "out", gpu="rtx3090", min_speedup=1.01, backend="simulate", **LARGE
    )
    assert report.estimates[0].speedup > 1.2 and report.evidence == "simulated"
    assert [check.name for check in report.failures] == ["speedup"]


def test_a_model_without_its_plan_gets_the_same_estimate(tmp_path):
    job = Job(chain(), tmp_path, count=4)
    result = job.quantize(gpu="a100", **LARGE)
    alone = result.model.rename(tmp_path / "alone.onnx")
    report = pipeline.verify_model(job.model, alone, val=job.calib, out=tmp_path / "v", gpu="a100", batch=4096)
    assert report.estimates[0].speedup == pytest.approx(result.estimates[0].speedup, rel=0.02)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_real_builder_makes_the_kernels_that_are_estimated(tmp_path, rtx, precision):
    result = Job(chain(64), tmp_path, count=4).quantize(
        gpu="rtx3090", trt_version="rtx", precision=precision, effort="fast"
    )
    assert pipeline.build_engine(result.model, out=result.folder).audit.kernels == result.estimates[0].kernels


@pytest.mark.parametrize("options", [{"tune": True, "gpu": "t4"}, {"gpu": "auto"}])
def test_without_a_gpu_tuning_stops_before_any_work(tmp_path, no_gpu, options):
    with pytest.raises(MachineError, match="no NVIDIA driver"):
        pipeline.run(tmp_path / "not even read.onnx", calib=tmp_path, out=tmp_path / "out", **options)


@pytest.mark.parametrize(("fastest", "min_retention", "share"), [(0, 0.99, 1), (-1, 0.99, 0), (0, 0.99999, 0)])
def test_tuning_keeps_the_fastest_plan_that_meets_the_budget(
    tmp_path, classic, monkeypatch, fastest, min_retention, share
):
    classic()
    timed = []

    def measure(replays, rows):
        timed.extend(measure_latency(replays, rows))
        times = np.linspace(3, 2, len(replays))
        times[fastest] = 1
        return [each.model_copy(update={"median_ms": ms}) for each, ms in zip(timed, times.tolist(), strict=True)]

    monkeypatch.setattr(tuning, "measure_latency", measure)
    result = Job(chain(32), tmp_path).quantize(tune=True, gpu="t4", without="search", min_retention=min_retention)
    measured = [each for each in result.plan.trade_off.plans if each.measured_ms]
    assert len(measured) == len(timed) >= 3 and sum(each.chosen for each in measured) == 1
    assert result.passed and result.plan.int8_share == share and "ms measured" in result.summary()


@pytest.mark.parametrize("activation", ["Relu", "Clip"])
def test_the_fp8_simulation_keeps_the_activation(tmp_path, activation):
    net = Net()
    bounds = [net.const(0), net.const(6)] if activation == "Clip" else []
    job = Job(net.output(net.conv(net.op(activation, net.conv(net.input()), *bounds))), tmp_path, count=8)
    result = job.quantize(precision="fp8", effort="fast")
    assert job.sqnr(result) > 20 and "4090" in result.estimates[0].gpu


def test_the_engine_is_built_for_the_batch_that_was_planned(tmp_path, rtx):
    job = Job(chain(32), tmp_path, count=4)
    result = job.quantize(gpu="t4", batch=32, effort="fast")
    assert pipeline.build_engine(result.model, out=result.folder).result.profiles[0]["x"].opt[0] == 32
    built = pipeline.build_engine(result.model, out=result.folder, batch=4, max_shapes="x:16x32x8x8")
    assert built.result.profiles[0]["x"].opt[0] == 4
