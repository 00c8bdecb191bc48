"""The proof on real hardware: `pytest -m gpu -rs`. Each test runs on every back end and runner that is installed."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import platformdirs
import pytest

import pipeline
from pipeline.build.implicit import entropy_calibrator
from pipeline.build.job import check_rtx_executes
from pipeline.build.runners import RUNNERS
from pipeline.cli.doctor import doctor_command
from pipeline.core.engine import ENGINE_NAMES
from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import BuilderOptions
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.demo.dataset import write_demo
from pipeline.execution import machine
from pipeline.execution.engine_file import why_not_runnable
from pipeline.execution.runtime import installed_version, load_runtime
from pipeline.execution.timing import measure_latency
from pipeline.speed.gpu import gpu_spec_for
from tests.graphs import Net, small_cnn
from tests.standins.models import DYNAMIC, build, half_net, qdq_net

pytestmark = pytest.mark.gpu
RTX = "tensorrt-rtx"
TWO_PROFILES = {"min_shapes": ["x:1x16x8x8", "x:4x16x8x8"], "max_shapes": ["x:3x16x8x8", "x:12x16x8x8"]}
FLOAT_TOLERANCE = 5e-3  # TensorRT-RTX's FP32 Convs have the error of TF32, which is 2.3e-3 after three
RANDOM = np.random.default_rng(0)
# The heavy model: Convs that keep any GPU busy, so that its time is arithmetic and not launches.
DEPTH, CHANNELS, SIDE = 8, 128, 56
FLOP_PER_ROW = DEPTH * 2 * 9 * CHANNELS**2 * SIDE**2


def for_this_gpu(backend):
    return {"backend": backend, "compute_capability": ("current",) if backend == RTX else ()}


@cache
def why_not(backend):
    if reason := why_not_runnable(backend):
        return reason
    if backend == RTX:
        try:
            check_rtx_executes(Recipe(**for_this_gpu(backend)).view(BuilderOptions))
        except MachineError as error:
            return str(error)
    return None


def need(backend):
    if reason := why_not(backend):
        pytest.skip(reason)
    return backend


def need_precision(backend, precision):
    """Skips where the installed TensorRT is known to have no Conv of this type."""
    runtime, capability = load_runtime(backend), machine.find_gpu().capability
    if precision == "int8" and backend == RTX and runtime.release < (1, 7):
        pytest.skip(f"TensorRT-RTX {runtime.version} has no INT8 Conv")
    if precision == "int8" and backend == RTX and capability == (7, 5):
        pytest.skip("TensorRT-RTX has no INT8 Conv for compute capability 7.5")
    if precision == "fp8" and backend != RTX and runtime.release < (10, 2):
        pytest.skip(f"TensorRT {runtime.version} has no FP8 Conv")
    if precision == "fp8" and capability < (8, 9):
        pytest.skip("this GPU has no FP8")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, **_: tmp_path / "user cache" / name)


@pytest.fixture(params=ENGINE_NAMES)
def backend(request):
    return need(request.param)


@pytest.fixture(params=RUNNERS)
def runner(request, backend):
    if lacking := RUNNERS[request.param].lacking():
        pytest.skip(lacking)
    return request.param


@pytest.fixture
def engine_of(backend, runner, tmp_path):
    def opened(net, **options):
        outcome = build(net, tmp_path, **for_this_gpu(backend), **options)
        assert outcome.passed, outcome.summary()
        return RUNNERS[runner](outcome.engine)

    return opened


def float_net():
    net = Net()
    return net.output(net.conv(net.block(net.block(net.input(shape=DYNAMIC)))))


def heavy_net(rows):
    net = Net()
    x = net.input(shape=(rows, CHANNELS, SIDE, SIDE))
    for _ in range(DEPTH):
        x = net.block(x, cin=CHANNELS, cout=CHANNELS)
    return net.output(x)


def maps(rows):
    return {"x": RANDOM.standard_normal((rows, 16, 8, 8), np.float32)}


def assert_right(outputs, net, feed, tolerance=FLOAT_TOLERANCE):
    """Row by row, so that one stale or misplaced row shows."""
    expected = OnnxRunner(net.model()).infer(feed)["conv2_out"]
    assert outputs["conv2_out"].shape == expected.shape
    for given, wanted in zip(outputs["conv2_out"], expected, strict=True):
        assert np.linalg.norm(given - wanted) < tolerance * np.linalg.norm(wanted)


def test_doctor_reaches_executed(backend):
    found = doctor_command(Recipe(**for_this_gpu(backend)))
    assert found.evidence == "executed" and "as a CUDA graph" in found.summary()


@pytest.mark.parametrize(("precision", "remainder"), [("int8", "fp32"), ("int8", "fp16"), ("fp8", "fp16")])
def test_the_demo_detector_passes_its_gate_on_the_engine(backend, runner, tmp_path, precision, remainder):
    need_precision(backend, precision)
    model, data = write_demo(tmp_path, calib=64, val=100)
    options = {"runner": runner, "precision": precision, "float": remainder, **for_this_gpu(backend)}
    report = pipeline.run(
        model, calib=data, val=data, out=tmp_path / "out", require="executed", min_retention=0.97, **options
    )
    assert (report.verdict, report.evidence) == ("pass", "executed"), report.summary()
    checks = report.engine_checks
    assert checks.shapes and not checks.engine_faults
    assert 1 / 3 < checks.speedup < 3  # so small a model is bound by its number of kernels in any precision


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_graphs_stay_right_as_shapes_profiles_and_buffers_change(backend, engine_of, tmp_path, precision):
    need_precision(backend, precision)
    net, tolerance = (qdq_net(DYNAMIC), 0.02) if precision == "int8" else (float_net(), FLOAT_TOLERANCE)
    with engine_of(net, timing_cache=tmp_path / "timing.cache", **TWO_PROFILES) as engine:
        for rows in (1, 2, 1, *range(12, 0, -1), 12, 5, 1):  # more shapes than there are contexts
            for _ in range(4):
                feed = maps(rows)
                assert_right(engine.infer(feed), net, feed, tolerance)
            assert engine.replays_graph


def test_two_runners_capture_and_run_from_threads(runner, engine_of):
    net, feeds = float_net(), [maps(1 + index % 3) for index in range(60)]
    with engine_of(net) as first, RUNNERS[runner](first.path) as second, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda index: (first, second)[index % 2].infer(feeds[index]), range(len(feeds)))
        for feed, outputs in zip(feeds, results, strict=True):
            assert_right(outputs, net, feed)


def test_inputs_filled_in_place(engine_of):
    net = float_net()
    with engine_of(net) as engine:
        for feed in map(maps, [2] * 5):
            outputs = engine.infer_filled({"x": (2, 16, 8, 8)}, lambda arrays, x=feed["x"]: np.copyto(arrays["x"], x))
            assert_right(outputs, net, feed)


def test_a_torch_tensor_is_read_after_the_work_that_writes_it(engine_of):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    net, ballast = float_net(), torch.ones(4096, 4096, device="cuda")
    with engine_of(net) as engine, torch.cuda.stream(torch.cuda.Stream()):
        for feed in map(maps, (2, 2, 2, 2, 11)):
            values = torch.from_numpy(feed["x"]).cuda()
            tensor = torch.zeros_like(values)
            for _ in range(10):  # so that the tensor is still zeros when `infer` begins
                torch.mm(ballast, ballast)
            tensor.copy_(values)
            assert_right(engine.infer({"x": tensor}), net, feed)
        with pytest.raises(InputError, match="contiguous"):
            engine.infer({"x": values.transpose(2, 3)})
        with pytest.raises(InputError, match="is float16"):
            engine.infer({"x": values.half()})


def test_rtx_writes_its_runtime_cache_and_runs_from_it(backend, runner, engine_of, tmp_path):
    if backend != RTX:
        pytest.skip("only TensorRT-RTX compiles kernels as it runs")
    net, feed = float_net(), maps(3)
    with engine_of(net) as engine:
        engine.infer(feed)
    (file,) = (tmp_path / "user cache").rglob("*.cache")
    assert file.stat().st_size > 1000
    with RUNNERS[runner](engine.path) as again:
        assert_right(again.infer(feed), net, feed)


def test_an_fp32_layer_stays_fp32_in_an_fp16_graph(backend, tmp_path):
    assert build(half_net(["Relu"]), tmp_path, **for_this_gpu(backend)).audit.nodes["conv0"].built == "fp32"


@pytest.mark.parametrize("is_summed", [False, True], ids=["at the output", "inside"])
def test_a_shape_that_depends_on_the_data(backend, engine_of, is_summed):
    if backend == RTX:
        pytest.skip("TensorRT-RTX has no NonZero")
    net = Net()
    result = net.op("NonZero", net.op("Greater", net.input(shape=(1, 6)), net.const(0)))
    result = net.op("ReduceSum", result) if is_summed else result
    with engine_of(net.output(result, dtype=np.int64)) as engine:
        for values in ([0, 7, 0, 0, 0, 0], [1] * 6, [0, 0, 1, 0, 1, 0]) * 2 + ([0] * 6,):
            feed = {"x": np.float32([values])}
            np.testing.assert_array_equal(engine.infer(feed)[result], OnnxRunner(net.model()).infer(feed)[result])


def test_timing_repeats_follows_the_work_and_leaves_out_the_copies(runner, engine_of):
    """Fewer than 8 rows leave a large GPU partly idle, and its time then follows the work less."""
    feed = {"x": RANDOM.standard_normal((32, CHANNELS, SIDE, SIDE), np.float32)}
    with (
        engine_of(heavy_net("batch"), batch=32, max_batch=32) as full,
        RUNNERS[runner](full.path) as twin,
        RUNNERS[runner](full.path) as quarter,
    ):
        full.infer(feed)
        twin.infer(feed)
        quarter.infer({"x": feed["x"][:8]})
        first, second, small = measure_latency([full, twin, quarter], 32)
        assert full.replays_graph
        start = time.perf_counter()
        full.infer(feed)
        whole_call_ms = 1000 * (time.perf_counter() - start)
    assert second.median_ms == pytest.approx(first.median_ms, rel=0.1)
    assert 2 < first.median_ms / small.median_ms < 6
    assert 32 * FLOP_PER_ROW / 1e12 < first.median_ms < whole_call_ms  # no GPU does 1,000 TFLOPS in FP32


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_latency_model_is_near_the_timing(backend, tmp_path, precision):
    """With -rP it prints both, for comparison with the errors in docs/speed.md."""
    need_precision(backend, precision)
    if not gpu_spec_for(machine.find_gpu())[1]:
        pytest.skip(f"there is no built-in data sheet for {machine.find_gpu()}")
    net = heavy_net(8)
    data = net.save_feeds(tmp_path / "data", 2)
    options = {"trt_version": "rtx" if backend == RTX else installed_version(), **for_this_gpu(backend)}
    options |= {"precision": precision, "effort": "fast", "task": "raw", "min_retention": 0.5, "require": "executed"}
    report = pipeline.run(net.save(tmp_path / "model.onnx"), calib=data, val=data, out=tmp_path / "out", **options)
    (estimate,), checks = report.estimates, report.engine_checks
    pairs = {precision: (estimate.ms, checks.latency), "fp16": (estimate.fp16_ms, checks.fp16_latency)}
    for name, (estimated, latency) in pairs.items():
        print(f"{estimate.place}, {name}: {estimated:.3f} ms estimated, {latency.median_ms:.3f} measured")
    for estimated, latency in pairs.values():
        assert 1 / 1.6 < estimated / latency.median_ms < 1.6  # about twice the model's stated error


def test_implicit_calibration_writes_a_cache(tmp_path):
    runtime = load_runtime(need("tensorrt"))
    if runtime.release >= (11,):
        pytest.skip("TensorRT 11 has no calibrator")
    from polygraphy.backend.trt import CreateConfig, network_from_onnx_path

    net, cache = small_cnn(), tmp_path / "calibration.cache"
    builder, network, _parser = network_from_onnx_path(str(net.save(tmp_path / "model.onnx")))
    config = CreateConfig(int8=True)(builder, network)
    source = open_source(net.save_feeds(tmp_path / "calib"), net.model(), Recipe(), "calib")
    with entropy_calibrator(source, cache) as config.int8_calibrator:
        assert builder.build_serialized_network(network, config) is not None
    assert "EntropyCalibration2" in cache.read_text()
