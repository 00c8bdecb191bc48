import json
import sys

import numpy as np
import pytest

from pipeline.build.runners import RUNNERS
from pipeline.core.errors import InputError, MachineError
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.execution.runtime import load_runtime
from tests.graphs import Net
from tests.standins.models import DYNAMIC, build, qdq_net
from tests.standins.tensorrt import V8, V10, V11, VERSIONS

pytest_plugins = ["tests.standins.machine"]
either_runner = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


def maps(rows):
    return {"x": np.random.default_rng(rows).standard_normal((rows, 16, 8, 8), np.float32)}


def assert_same(given, expected):
    assert given.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(given[name], expected[name], atol=1e-5)


@either_runner
@pytest.mark.parametrize("version", VERSIONS)
def test_dynamic_batches_over_two_profiles_from_threads(classic, tmp_path, version, runner):
    controls, net = classic(version), qdq_net(DYNAMIC)
    shapes = {"min_shapes": ["x:2x16x8x8", "x:5x16x8x8"], "max_shapes": ["x:3x16x8x8", "x:6x16x8x8"]}
    feeds, reference = [maps(rows) for rows in (2, 6, 3, 1, 8)], OnnxRunner(net.model())
    with runner(build(net, tmp_path, **shapes).engine) as engine:
        results = list(in_order(engine.infer, feeds))
        engine.time_runs(2)
    for feed, given in zip(feeds, results, strict=True):
        assert_same(given, reference.infer(feed))
    assert {(profile, len(feed["x"])) for profile, feed in controls.batches_run} == {(0, 2), (0, 3), (1, 6)}
    assert controls.gpu.is_empty


@either_runner
@pytest.mark.parametrize("version", [V8, V11])
def test_data_dependent_shapes_and_int64(classic, tmp_path, version, runner):
    controls, net = classic(version), Net()
    net.output(net.op("NonZero", net.input("ids", (1, 6), np.int64)), dtype=np.int64)
    with runner(build(net, tmp_path).engine) as engine:
        for ids in ([0, 7, 0, 0, 0, 0], [0] * 6, [1] * 6):
            assert_same(engine.infer({"ids": np.array([ids])}), {"nonzero0_out": np.array(np.nonzero([ids]))})
    assert not controls.gpu.memory


@either_runner
def test_buffers_are_made_once(classic, tmp_path, runner):
    gpu = classic().gpu
    with runner(build(qdq_net(DYNAMIC), tmp_path).engine) as engine:
        for rows in (8, 1, 5, 8):
            engine.infer(maps(rows))
    assert gpu.allocations == 3  # the input, the output and the activations


def test_pycuda_retains_the_primary_context_once_and_never_drops_it(classic, tmp_path):
    gpu = classic().gpu
    path = build(qdq_net(), tmp_path).engine
    with RUNNERS["pycuda"](path), RUNNERS["pycuda"](path):
        pass
    assert (gpu.contexts_retained, gpu.contexts_detached) == (1, 0)


@either_runner
def test_every_failure_is_reported_and_frees_everything(classic, tmp_path, runner):
    controls = classic()
    path = build(qdq_net(DYNAMIC), tmp_path).engine
    for controls.failing_call in (
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ):
        said = "[cC]ontext" if "create" in controls.failing_call else f"API Usage Error in {controls.failing_call}"
        with pytest.raises(MachineError, match=said), runner(path) as engine:
            engine.infer(maps(2))
        assert controls.gpu.is_empty


@either_runner
def test_out_of_memory(classic, tmp_path, runner):
    classic().gpu.largest_allocation = 5000
    with runner(build(qdq_net(DYNAMIC), tmp_path).engine) as engine:
        with pytest.raises(MachineError, match="memory free"):
            engine.infer(maps(2))
        assert engine.infer(maps(1))["conv2_out"].shape == (1, 16, 8, 8)


def test_feeds_that_the_engine_cannot_take(classic, tmp_path):
    classic()
    with RUNNERS["pycuda"](build(qdq_net(DYNAMIC), tmp_path).engine) as engine:
        with pytest.raises(InputError, match=r"takes x 1\.\.8x16x8x8, but got"):
            engine.infer({"x": np.zeros((1, 16, 9, 9), np.float32)})
        with pytest.raises(InputError, match="needs input 'x'"):
            engine.infer({"y": np.zeros(1)})
    with pytest.raises(InputError, match="closed"):
        engine.infer(maps(1))


def test_an_engine_behind_an_ultralytics_header(classic, tmp_path):
    classic()
    net, header = qdq_net(), json.dumps({"stride": 32}).encode()
    path = build(net, tmp_path).engine
    path.write_bytes(len(header).to_bytes(4, "little") + header + path.read_bytes())
    with RUNNERS["polygraphy"](path) as engine:
        assert engine.metadata == {"stride": 32}
        assert_same(engine.infer(maps(1)), OnnxRunner(net.model()).infer(maps(1)))


@either_runner
def test_an_engine_of_another_version(classic, tmp_path, runner):
    classic(V8)
    path = build(qdq_net(), tmp_path).engine
    classic(V10)
    with pytest.raises(MachineError, match=r"Version tag does not match.*build it again"):
        runner(path)


def test_no_driver(no_gpu, tmp_path):
    (tmp_path / "model.engine").write_bytes(b"ftrt" + bytes(64))
    with pytest.raises(MachineError, match="no NVIDIA driver"):
        RUNNERS["polygraphy"](tmp_path / "model.engine")


def test_a_polygraphy_that_the_program_imported_stays_the_same_one(rtx):
    from polygraphy.backend.trt import util
    from polygraphy.exception import PolygraphyException

    runtime = load_runtime("tensorrt-rtx")
    assert sys.modules["polygraphy.exception"].PolygraphyException is PolygraphyException
    assert util.trt.Builder is runtime.trt.Builder
