"""The runners' CUDA graphs, tensors on the GPU, timing and TensorRT-RTX's runtime, on the stand-ins."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import platformdirs
import pytest

from pipeline.build.polygraphy_runner import PolygraphyRunner
from pipeline.build.runners import RUNNERS
from pipeline.core.errors import InputError, MachineError
from pipeline.execution import context_pool, timing
from pipeline.execution.context_pool import MAX_CONTEXTS
from pipeline.execution.dlpack import is_on_gpu
from tests.graphs import Net
from tests.standins.cuda import DeviceArray
from tests.standins.tensorrt import RTX, V8, V10, V11, VERSIONS, serialized

pytest_plugins = ["tests.standins.machine"]
RANDOM = np.random.default_rng(0)
WIDE = {"x": [(1, 4), (2, 4), (32, 4)], "y": [(1, 4), (2, 4), (32, 4)]}


def difference(rows="batch", dtype=np.float32):
    net = Net()
    inputs = [net.input(name, (rows, 4), dtype) for name in "xy"]
    return net.output(net.op("Sub", *inputs), dtype=dtype)


def feed_of(rows):
    return {name: RANDOM.standard_normal((rows, 4), np.float32) for name in "xy"}


def assert_right(engine, feed, given=None):
    np.testing.assert_array_equal(engine.infer(given or feed)["sub0_out"], feed["x"] - feed["y"])


@pytest.fixture
def machine(classic, tmp_path):
    """`machine(version, net, profiles)` returns the stand-in's controls, with the engine's file as `.path`."""

    def install(version=V10, net=None, profiles=(WIDE,)):
        controls = classic(version)
        trt = sys.modules["tensorrt_rtx" if version == RTX else "tensorrt"]
        controls.path = tmp_path / "release" / "model.engine"
        controls.path.parent.mkdir(exist_ok=True)
        controls.path.write_bytes(serialized(trt.__version__, (net or difference()).model(), profiles))
        return controls

    return install


@pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)
@pytest.mark.parametrize("version", [*VERSIONS, RTX])
@pytest.mark.parametrize("is_static", [True, False])
def test_a_recurring_shape_is_one_launch_with_its_copies_inside(machine, version, runner, is_static):
    controls = machine(version, difference(2), ()) if is_static else machine(version)
    with runner(controls.path) as engine:
        for _ in range(3):
            assert_right(engine, feed_of(2))
        controls.gpu.calls.clear()
        controls.enqueues = 0
        assert_right(engine, feed_of(2))
        calls = [name for name in controls.gpu.calls if not name.startswith("cuCtx")]
        assert calls == ["cuGraphLaunch", "cuStreamSynchronize"] and not controls.enqueues and engine.replays_graph
    assert controls.gpu.is_empty


@pytest.mark.parametrize("version", [V10, V11, RTX])
def test_alternating_shapes_keep_their_graphs(machine, version):
    controls = machine(version)
    with PolygraphyRunner(controls.path) as engine:
        for rows in [3, 1, 2] * 6:
            assert_right(engine, feed_of(rows))
    assert (controls.gpu.captures, controls.gpu.graph_launches) == (3, 12)


@pytest.mark.parametrize("version", [V8, V10, RTX])
def test_any_order_of_shapes_profiles_places_and_timings_from_threads(machine, version):
    """Buffers grow under graphs and contexts are taken for other shapes. The stand-ins refuse any stale replay."""
    profiles = [{name: [(low, 4), (low, 4), (high, 4)] for name in "xy"} for low, high in ((1, 6), (7, 12))]
    controls = machine(version, profiles=profiles)
    controls.gpu.largest_allocation = 1024

    def work(seed):
        random = np.random.default_rng(seed)
        for step in range(25):
            rows, on_gpu = random.integers(1, 2 + step), random.random() < 0.3
            for _ in range(random.integers(1, 7)):
                feed = {name: random.standard_normal((rows, 4), np.float32) for name in "xy"}
                assert_right(engine, feed, feed | {"y": DeviceArray(controls.gpu, feed["y"])} if on_gpu else feed)
            if random.random() < 0.2:
                engine.time_runs(2)

    with PolygraphyRunner(controls.path) as engine, ThreadPoolExecutor(2) as pool:
        work(0)
        assert controls.gpu.captures > MAX_CONTEXTS
        list(pool.map(work, (1, 2)))
        assert len(controls.gpu.graphs) <= controls.contexts == (1 if version == V8 else MAX_CONTEXTS)
    assert not controls.gpu.graphs


@pytest.mark.parametrize("version", [V8, V10])
def test_a_graph_is_of_one_profile(machine, version):
    controls = machine(version, profiles=[WIDE, WIDE])
    asked = [0] * 4 + [1] * 4 + [0]
    with PolygraphyRunner(controls.path) as engine:
        for profile in asked:
            engine.infer(feed_of(2), profile)
    assert [profile for profile, _ in controls.batches_run] == asked


def test_shapes_that_seldom_recur_are_never_captured(machine):
    controls = machine()
    with PolygraphyRunner(controls.path) as engine:
        for rows in [*range(32, 0, -1)] * 3:
            assert_right(engine, feed_of(rows))
    assert (controls.gpu.captures, controls.contexts) == (0, MAX_CONTEXTS)


def test_graphs_can_be_turned_off(machine):
    controls = machine()
    with PolygraphyRunner(controls.path, cuda_graphs=False) as engine:
        for rows in (2, 2, 2, 2, 1):
            assert_right(engine, feed_of(rows))
        assert engine.time_runs(2) == [1, 1]
    assert (controls.gpu.captures, controls.contexts) == (0, 1)


@pytest.mark.parametrize(("version", "attempts"), [(V8, 1), (V11, 1), (RTX, 0)])
def test_an_engine_that_waits_inside_is_launched_plainly(machine, version, attempts):
    net = Net()
    indices = net.op("NonZero", net.input(shape=(6,)))
    controls = machine(version, net.output(net.op("ReduceSum", indices), [1, 1], np.int64), ())
    with PolygraphyRunner(controls.path) as engine:
        for index in range(6):
            assert engine.infer({"x": np.eye(6)[index]})["reducesum0_out"].item() == index
        assert engine.time_runs(2) == [1, 1] and not engine.replays_graph and not engine.runtime.errors
    assert controls.gpu.captures == attempts and controls.gpu.is_empty


def test_a_shape_tensors_values_are_never_frozen_in_a_graph(machine):
    net = Net()
    tiled = net.op("Tile", net.input(shape=(2,)), net.input("times", (1,), np.int64))
    controls = machine(V10, net.output(tiled), ())
    controls.host_inputs = ("times",)
    with PolygraphyRunner(controls.path) as engine:
        for times in (2, 2, 2, 2, 5, 1):
            assert engine.infer({"x": [1, 2], "times": [times]})["tile0_out"].tolist() == [1, 2] * times
        with pytest.raises(InputError, match=r"'times' .* reads it on the host"):
            engine.infer({"x": [1, 2], "times": DeviceArray(controls.gpu, np.int64([1]))})


def test_outputs_outlive_the_next_call_and_the_runner(machine):
    feed = feed_of(2)
    with PolygraphyRunner(machine().path) as engine:
        first = engine.infer(feed)["sub0_out"]
        engine.infer(feed_of(2))
    np.testing.assert_array_equal(first, feed["x"] - feed["y"])


def test_a_runner_that_is_dropped_frees_the_gpu(machine):
    controls = machine()
    assert_right(PolygraphyRunner(controls.path), feed_of(2))
    gc.collect()
    assert controls.gpu.is_empty


@pytest.mark.parametrize(("rows", "is_pinned"), [(2, True), (40, False)])
def test_inputs_are_filled_in_place(machine, rows, is_pinned):
    controls = machine()

    def fill(arrays):
        for name, array in arrays.items():
            assert (array.ctypes.data in controls.gpu.pinned) == is_pinned
            array[...] = feed[name]

    with PolygraphyRunner(controls.path) as engine:
        for _ in range(4):
            feed = feed_of(rows)
            outputs = engine.infer_filled({"y": (rows, 4), "x": (rows, 4)}, fill)
            np.testing.assert_array_equal(outputs["sub0_out"], feed["x"] - feed["y"])
        assert engine.replays_graph
        with pytest.raises(ZeroDivisionError):
            engine.infer_filled({"x": (9, 4), "y": (9, 4)}, lambda arrays: 1 / 0)
        assert_right(engine, feed_of(9))


@pytest.mark.parametrize("rows", [2, 40])
def test_tensors_on_the_gpu_never_cross_the_host(machine, rows):
    controls = machine()
    with PolygraphyRunner(controls.path) as engine:
        for _ in range(4):
            feed = feed_of(rows)
            padded = np.concatenate([feed_of(1)["y"], feed["y"]])
            x, y = DeviceArray(controls.gpu, feed["x"]), DeviceArray(controls.gpu, padded, view=lambda whole: whole[1:])
            assert_right(engine, feed, {"x": x, "y": y})
        assert engine.replays_graph and controls.gpu.bytes_uploaded == 0
        assert_right(engine, feed_of(rows))
    assert is_on_gpu(x) and not is_on_gpu(padded) and not is_on_gpu("frame.jpg")


def test_a_library_from_before_dlpack_1_gets_its_tensor_back(machine):
    class Older(DeviceArray):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=stream)

    controls, feed = machine(), feed_of(1)
    tensor = Older(controls.gpu, feed["x"].T, view=lambda whole: whole.T)  # the stride of its one row is odd
    references = sys.getrefcount(tensor._view)
    with PolygraphyRunner(controls.path) as engine:
        assert_right(engine, feed, feed | {"x": tensor})
        after = sys.getrefcount(tensor._view)
    assert after == references


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((2, 4), np.float16), {}, "is float16, and the engine takes float32"),
        (np.zeros((2, 4), bool), {}, "is bool, and"),
        (np.zeros((4, 2), np.float32), {"view": np.transpose}, r"strides \(1, 2\).* contiguous"),
        (np.zeros((2, 4), np.float32), {"device": 1}, "is on GPU 1"),
        (np.zeros((2, 4), ">f4"), {}, "cannot be shared through DLPack"),
    ],
)
def test_tensors_that_the_engine_cannot_read(machine, array, options, message):
    controls = machine()
    with PolygraphyRunner(controls.path) as engine:
        with pytest.raises(InputError, match=f"Input 'x' of .*{message}"):
            engine.infer(feed_of(2) | {"x": DeviceArray(controls.gpu, array, **options)})
        assert_right(engine, feed_of(2))


def test_an_array_of_another_kind_is_refused(machine):
    controls = machine(net=difference(dtype=np.int32))
    with PolygraphyRunner(controls.path) as engine, pytest.raises(InputError, match=r"is float32, and .* takes int32"):
        engine.infer(feed_of(2))


def test_timing_replays_graphs_without_copies_in_turns_after_a_warm_up(machine, monkeypatch):
    controls, order = machine(), []
    for name, value in {"WARM_UP_MS": 20, "DURATION_MS": 400, "TURN_MS": 40}.items():
        monkeypatch.setattr(timing, name, value)
    with PolygraphyRunner(controls.path) as jittery, PolygraphyRunner(controls.path) as steady:
        with pytest.raises(InputError, match="no inference to time"):
            timing.measure_latency([steady], 8)
        jittery.infer(feed_of(8))
        steady.infer(feed_of(8))
        cold, warm = iter([9, 2] + [2] * 3), cycle([1] * 19 + [21])

        def run_ms(model):
            order.append(model is steady.engine._model)
            return 4 if order[-1] else next(cold, None) or next(warm)

        controls.run_ms, controls.enqueues = run_ms, 0
        first, second = timing.measure_latency([jittery, steady], rows=8)
        assert controls.enqueues == 2  # each for its capture
        assert_right(steady, feed_of(8))
    assert (first.median_ms, first.p99_ms, first.throughput) == pytest.approx((1, 21, 4000), rel=0.1)
    assert (second.median_ms, second.p99_ms, second.throughput) == (4, 4, 2000) and second.runs >= 100
    assert np.count_nonzero(np.diff(order)) > 10 and controls.gpu.is_empty


def test_a_failed_inference_is_not_timed(machine):
    controls = machine()
    with PolygraphyRunner(controls.path) as engine:
        engine.infer(feed_of(1))
        controls.failing_call = "set_tensor_address"
        with pytest.raises(MachineError):
            engine.infer(feed_of(9))  # the buffers of the first are gone
        with pytest.raises(InputError, match="no inference to time"):
            engine.time_runs(1)


def compilations_of_a_load(controls):
    controls.compilations = 0
    with PolygraphyRunner(controls.path) as engine:
        for rows in (1, 2, 1):
            assert_right(engine, feed_of(rows))
    return controls.compilations


def test_rtx_keeps_its_kernels_outside_the_release(machine, tmp_path):
    controls = machine(RTX)
    assert [compilations_of_a_load(controls) for _ in range(2)] == [2, 0]
    assert list(controls.path.parent.iterdir()) == [controls.path]
    (file,) = (tmp_path / "user cache").rglob("*.cache")
    for damaged in (b"", file.read_bytes()[:-1]):
        file.write_bytes(damaged)
        assert [compilations_of_a_load(controls) for _ in range(2)] == [2, 0]


def test_rtx_keeps_the_first_kernels_of_a_runner_that_is_never_closed(machine):
    controls = machine(RTX)
    with PolygraphyRunner(controls.path) as server:
        server.infer(feed_of(1))
        assert compilations_of_a_load(controls) == 1


def test_rtx_runs_without_a_usable_cache_folder(machine, tmp_path, monkeypatch):
    controls = machine(RTX)
    (tmp_path / "user cache").write_text("a file in the folder's place")
    assert [compilations_of_a_load(controls) for _ in range(2)] == [2, 2]

    def no_home(*_, **__):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.setattr(platformdirs, "user_cache_path", no_home)
    assert compilations_of_a_load(controls) == 2


def test_the_cache_folder_is_bounded(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(context_pool, "KEPT_FILES", 2)
    for largest in (3, 4, 5):
        compilations_of_a_load(machine(RTX, profiles=[{name: [(1, 4), (1, 4), (largest, 4)] for name in "xy"}]))
    assert len(list((tmp_path / "user cache").rglob("*.cache"))) == 2


def test_opening_an_engine_imports_nothing_heavy():
    listing = "import sys, pipeline.build.runners, pipeline.execution.timing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    heavy = ("pipeline.verify", "pipeline.qdq", "pipeline.tasks", "scipy", "matplotlib")
    assert not [name for name in modules if name.startswith(heavy)]
