"""The pycuda runner on real pycuda. test_real_pycuda.py runs these in a process that has the stand-in libcuda."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pycuda.driver
import pytest

from pipeline.build import builder, worker
from pipeline.build.pycuda_runner import PycudaRunner
from pipeline.core.errors import MachineError
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.execution import machine
from tests.graphs import Net
from tests.standins import cuda
from tests.standins.models import DYNAMIC, build, qdq_net
from tests.standins.tensorrt import V10, Controls, make_tensorrt

GPU = cuda.Gpu()
DRIVER = cuda.Driver(GPU)
for name in DRIVER.names():
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), f"standin_{name}").value = DRIVER.address(name)


def maps(rows):
    return {"x": np.random.default_rng(rows).standard_normal((rows, 16, 8, 8), np.float32)}


@pytest.fixture(scope="module", autouse=True)
def tensorrt():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", make_tensorrt(V10, GPU, Controls()))
        patch.setattr(builder, "run_worker", worker.serve)
        yield


@pytest.fixture(autouse=True)
def nothing_is_left_allocated():
    yield
    assert GPU.is_empty and not GPU.violations
    assert pycuda.driver.Context.get_current() is None


def test_the_gpu_is_found_through_the_driver():
    assert machine.find_gpu() == machine.Gpu("Stand-in GPU", (8, 9))


def test_growing_batches_over_two_profiles_from_threads(tmp_path):
    net = qdq_net(DYNAMIC)
    shapes = {"min_shapes": ["x:1x16x8x8", "x:5x16x8x8"], "max_shapes": ["x:3x16x8x8", "x:6x16x8x8"]}
    feeds = [maps(rows) for rows in (1, 3, 6, 2, 8, 2, 2, 2)]
    with PycudaRunner(build(net, tmp_path, **shapes).engine) as engine, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(engine.infer, feeds))
        assert GPU.graph_launches and engine.time_runs(2) == [1, 1]
    for feed, given in zip(feeds, results, strict=True):
        np.testing.assert_allclose(given["conv2_out"], OnnxRunner(net.model()).infer(feed)["conv2_out"], atol=1e-5)


def test_data_dependent_and_empty_outputs(tmp_path):
    net = Net()
    net.output(net.op("NonZero", net.input("ids", (1, 6), np.int64)), dtype=np.int64)
    with PycudaRunner(build(net, tmp_path).engine) as engine:
        for ids in ([0, 7, 0, 0, 0, 0], [0] * 6, [1] * 6):
            np.testing.assert_array_equal(engine.infer({"ids": np.array([ids])})["nonzero0_out"], np.nonzero([ids]))


def test_one_engine_closes_while_another_is_open(tmp_path):
    path = build(qdq_net(), tmp_path).engine
    with PycudaRunner(path) as staying:
        with PycudaRunner(path) as leaving:
            expected = leaving.infer(maps(1))["conv2_out"]
        np.testing.assert_array_equal(staying.infer(maps(1))["conv2_out"], expected)
    assert GPU.contexts_retained == 1


def test_a_runner_goes_on_after_running_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(GPU, "largest_allocation", 1 << 20)
    with PycudaRunner(build(qdq_net(DYNAMIC), tmp_path, max_batch=512).engine) as engine:
        with pytest.raises(MachineError, match="out of memory"):
            engine.infer(maps(512))
        assert engine.infer(maps(1))["conv2_out"].shape == (1, 16, 8, 8)
