"""Finding CUDA's libraries where NVIDIA's wheels put them, for Polygraphy and for ONNX Runtime."""

import ctypes
import os
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

from pipeline.build.implicit import entropy_calibrator
from pipeline.build.polygraphy_runner import PolygraphyRunner
from pipeline.cli.doctor import doctor_command
from pipeline.core.errors import MachineError
from pipeline.core.recipe import Recipe
from pipeline.core.runtime import runner
from tests.graphs import small_cnn

pytest_plugins = ["tests.standins.machine"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the libraries have their Linux names")


@pytest.fixture
def site_packages(classic, tmp_path, monkeypatch):
    """A GPU machine without the CUDA toolkit: only a libcudart in this folder loads."""
    classic()
    load = ctypes.CDLL

    def library(name, *arguments, **options):
        if "cudart" in str(name) and not Path(name).is_relative_to(tmp_path):
            raise OSError(f"{name}: cannot open shared object file")
        return load(name, *arguments, **options)

    monkeypatch.setattr(ctypes, "CDLL", library)
    monkeypatch.setattr("polygraphy.cuda.cuda.G_CUDA", None)
    monkeypatch.setitem(sys.modules, "pycuda", None)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("file", ["cu13/lib/libcudart.so.13", "cuda_runtime/lib/libcudart.so.12"])
def test_the_wheel_that_doctor_advises_reaches_executed(site_packages, file):
    found = doctor_command(Recipe())
    assert found.evidence == "built" and "pip install nvidia-cuda-runtime" in found.advice[0]
    with pytest.raises(MachineError, match="nvidia-cuda-runtime"):
        entropy_calibrator([])
    (site_packages / "nvidia" / file).parent.mkdir(parents=True)
    (site_packages / "nvidia" / file).touch()
    assert doctor_command(Recipe()).evidence == "executed"


@pytest.mark.parametrize("before", [None, "somewhere"])
def test_cuda_13s_wheel_is_found_and_the_environment_stays(site_packages, monkeypatch, before):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    if before:
        monkeypatch.setenv("LD_LIBRARY_PATH", before)
    (site_packages / "nvidia/cu13/lib").mkdir(parents=True)
    (site_packages / "nvidia/cu13/lib/libcudart.so.13").touch()
    assert PolygraphyRunner.lacking() is None
    assert os.environ.get("LD_LIBRARY_PATH") == before


def test_the_cuda_provider_starts_after_its_libraries_and_without_tf32(monkeypatch, capsys):
    calls = []

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **_):
            calls.append(providers[0])
            super().__init__(model, options, providers[1:])

        def get_providers(self):
            return ["CUDAExecutionProvider"]

    def preload_dlls():
        calls.append("preload")
        print("Failed to load libcudnn.so.9")

    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "preload_dlls", preload_dlls)
    runner._preload_cuda_libraries.cache_clear()
    net = small_cnn()
    runner.OnnxRunner(net.model(), device="cuda").infer(net.feed())
    assert calls == ["preload", ("CUDAExecutionProvider", {"use_tf32": "0"})]
    assert capsys.readouterr().out == ""
