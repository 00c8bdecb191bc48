"""Fixtures that give a test the machine it wants: a stand-in GPU with classic TensorRT, or no builder at all.

A test module gets them with `pytest_plugins = ["tests.standins.machine"]`.
"""

import ctypes
import importlib.machinery
import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import platformdirs
import pytest

from pipeline.build import builder, worker
from pipeline.execution import machine, runtime, timing
from tests.standins import cuda
from tests.standins.list_names import describe
from tests.standins.tensorrt import RTX, V10, Controls, make_tensorrt


def _polygraphy_modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "polygraphy"}


@pytest.fixture
def in_process(monkeypatch):
    """The builder's code runs in this process, which saves starting one."""
    monkeypatch.setattr(builder, "run_worker", worker.serve)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "find_gpu", lambda: "this machine has no NVIDIA driver")


@pytest.fixture
def rtx(in_process, no_gpu):
    """The real TensorRT-RTX builder."""
    pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")


@pytest.fixture
def no_builder(monkeypatch, no_gpu):
    monkeypatch.setattr(machine, "is_installed", lambda backend: False)


@cache
def _stand_in(version):
    """Kept for the session with the Polygraphy that is bound to it, because importing that again is slow."""
    controls, gpu, rtx_names = Controls(), cuda.Gpu(), None
    if version == RTX:
        real = pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")
        ((version, rtx_names),) = describe(real).items()
    trt = make_tensorrt(version, gpu, controls, rtx_names)
    return SimpleNamespace(controls=controls, gpu=gpu, driver=cuda.Driver(gpu), trt=trt, modules={}, loaded={})


def _swap_polygraphy(modules):
    before = _polygraphy_modules()
    for name in before:
        del sys.modules[name]
    sys.modules.update(modules)
    return before


@pytest.fixture
def classic(monkeypatch, in_process, tmp_path):
    """`classic(version)` installs that stand-in and returns its Controls, with the GPU as `.gpu`."""
    load_library, installed = ctypes.CDLL, [outside := SimpleNamespace()]
    monkeypatch.setattr(machine, "find_gpu", machine.find_gpu.__wrapped__)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, **_: tmp_path / "user cache" / name)
    for name in ("WARM_UP_MS", "DURATION_MS", "TURN_MS"):
        monkeypatch.setattr(timing, name, 2)

    def install(version=V10):
        held = _stand_in(version)
        installed[-1].modules = _swap_polygraphy(held.modules)
        installed.append(held)
        held.controls.__init__()
        held.gpu.__init__()
        held.controls.gpu = gpu = held.gpu

        def library(name, *arguments, **options):
            if "cudart" in str(name):
                return cuda.runtime_library(gpu)
            is_driver = name in ("libcuda.so.1", "nvcuda.dll")
            return held.driver.library() if is_driver else load_library(name, *arguments, **options)

        pycuda = ModuleType("pycuda")
        pycuda.__spec__ = importlib.machinery.ModuleSpec("pycuda", None, origin=__file__)
        pycuda.driver = cuda.pycuda_driver(gpu)
        backend = "tensorrt-rtx" if version == RTX else "tensorrt"
        monkeypatch.setattr(machine, "is_installed", lambda name: name == backend)
        monkeypatch.setattr(ctypes, "CDLL", library)
        monkeypatch.setattr(runtime, "_loaded", held.loaded)
        for name, module in {"pycuda": pycuda, "pycuda.driver": pycuda.driver, held.trt.__name__: held.trt}.items():
            monkeypatch.setitem(sys.modules, name, module)
        return held.controls

    yield install
    if installed[-1] is not outside:
        installed[-1].modules = _swap_polygraphy(outside.modules)
    for held in installed[1:]:
        assert not held.gpu.violations and not held.gpu.context_stack
