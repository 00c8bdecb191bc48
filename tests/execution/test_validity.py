"""The runtime, and no table, says whether an engine runs on the GPU that is present."""

import sys
from types import SimpleNamespace

import pytest

from pipeline.build import builder, worker
from pipeline.build.backend_choice import why_unsuitable
from pipeline.build.job import BuildJob, temporary_engine
from pipeline.build.runners import why_cannot_execute
from pipeline.core.engine import BuildResult
from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import EngineOptions
from pipeline.core.recipe import Recipe
from pipeline.core.speed_records import Goal
from pipeline.execution import machine
from pipeline.qdq.read.as_plan import read_plan
from pipeline.speed.gpu import load_gpu
from pipeline.stages.build import check_machine
from tests.standins.models import qdq_net, refuse_with_the_capabilities
from tests.standins.tensorrt import RTX, serialized

pytest_plugins = ["tests.standins.machine"]
UNSUPPORTED_CC, OLD_CUDA_DRIVER = 2, 4


@pytest.mark.parametrize(
    ("capability", "diagnostics", "loads", "reason"),
    [
        ((9, 0), 0, True, None),
        ((9, 0), UNSUPPORTED_CC, True, None),
        ((9, 0), UNSUPPORTED_CC, False, "not built for this GPU, so try --compute-capability current"),
        ((8, 9), UNSUPPORTED_CC | OLD_CUDA_DRIVER, False, "--backend tensorrt; the NVIDIA driver is too old"),
    ],
)
def test_rtx_is_asked_about_an_engine_without_a_build_record(classic, tmp_path, capability, diagnostics, loads, reason):
    controls, path = classic(RTX), tmp_path / "model.served.rtx.engine"
    controls.gpu.capability, controls.rtx_diagnostics, controls.rtx_loads = capability, diagnostics, loads
    path.write_bytes(serialized(sys.modules["tensorrt_rtx"].__version__, qdq_net().model()))
    found = why_cannot_execute(path, Recipe().view(EngineOptions))
    assert found is None if reason is None else reason in found
    built = BuildResult(backend="tensorrt-rtx", engine=path.name)
    present, absent = ("h100", "rtx4090") if capability == (9, 0) else ("rtx4090", "h100")
    assert (why_unsuitable(built, Goal(gpu=load_gpu(present)), path) is None) == loads
    assert (why_unsuitable(built, Goal(gpu=load_gpu(absent)), path) is None) == (absent == "rtx4090")


def test_a_run_that_needs_execution_stops_early_if_the_real_rtx_refuses(rtx, monkeypatch):
    monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("Imagined GPU", (1, 0)))
    monkeypatch.setattr("pipeline.execution.driver.load_cudart", lambda: True)
    check_machine(Recipe(backend="tensorrt-rtx"))
    with pytest.raises(MachineError, match=r"In a trial, TensorRT-RTX .* cannot run the engine on Imagined GPU"):
        check_machine(Recipe(backend="tensorrt-rtx", require="executed", compute_capability=("7.5",)))


@pytest.mark.parametrize(
    ("present", "asked", "members"),
    [((9, 0), ["9.0"], ["CURRENT"]), ((8, 9), ["8.6", "8.9"], ["SM86", "SM89"]), ((9, 0), ["8.9", "9.0"], None)],
)
def test_the_present_gpu_alone_is_built_for_as_current(monkeypatch, present, asked, members):
    trt = pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")
    monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("GPU", present))
    given = []
    config = SimpleNamespace(set_compute_capability=lambda member, index: given.append(member.name) or True)
    if members is None:
        with pytest.raises(InputError, match="give `current` alone"):
            worker._set_compute_capabilities(trt, config, asked)
    else:
        worker._set_compute_capabilities(trt, config, asked)
        assert given == members


def test_an_engine_that_is_only_timed_is_built_for_the_present_gpu(classic, monkeypatch):
    classic(RTX).gpu.capability = (7, 5)  # which TensorRT-RTX leaves out by default
    monkeypatch.setattr(builder, "build", refuse_with_the_capabilities)
    model, options = qdq_net().model(), Recipe().view(EngineOptions)
    job = BuildJob(model, read_plan(model), "tensorrt-rtx", options.builder)
    with pytest.raises(MachineError, match=r"for \['7.5'\]"), temporary_engine(job, [], options):
        pass
