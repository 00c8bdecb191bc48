import pytest

from pipeline.build.backend_choice import choose_backend, compute_capabilities, rtx_covers
from pipeline.core.errors import MachineError
from pipeline.core.options import BackendOptions
from pipeline.core.target import Target
from pipeline.execution import machine
from tests.views import view

BOTH = ("tensorrt", "tensorrt-rtx")


@pytest.fixture
def equip(monkeypatch):
    def equipped(capability, installed):
        monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("GPU", capability) if capability else "no driver")
        monkeypatch.setattr(machine, "is_installed", installed.__contains__)

    return equipped


@pytest.mark.parametrize(
    ("capability", "installed", "options", "runtime", "chosen"),
    [
        ((8, 9), BOTH, {}, "tensorrt", "tensorrt"),
        (None, BOTH, {}, "tensorrt", "tensorrt-rtx"),
        (None, BOTH[:1], {}, "tensorrt", None),
        ((8, 9), BOTH, {"compute_capability": ("8.6",)}, "tensorrt", "tensorrt-rtx"),
        (None, BOTH, {}, "tensorrt-dla", None),
        ((8, 9), BOTH, {}, "other", None),
        ((8, 9), BOTH, {"require": "built"}, "other", "tensorrt"),
    ],
)
def test_auto(equip, capability, installed, options, runtime, chosen):
    equip(capability, installed)
    backend, reason = choose_backend(view(BackendOptions, **options), Target(runtime=runtime))
    assert (backend, bool(reason)) == (chosen, chosen is None)


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [((8, 6), [], True), ((12, 1), [], True), ((9, 0), [], False), ((8, 7), [], False), ((8, 6), ["8.9"], False)],
)
def test_the_absent_gpus_that_an_rtx_engine_covers(capability, built_for, runs):
    assert rtx_covers(capability, built_for) == runs


def test_current_is_the_gpu_that_is_present(equip):
    equip((9, 0), BOTH)
    assert compute_capabilities(["Current"], fp8=True) == ["9.0"]
    assert compute_capabilities(["current,8.6"], fp8=False) == ["8.6", "9.0"]
    fingerprint = machine.builder_fingerprint("tensorrt-rtx")
    equip((8, 6), BOTH)
    assert machine.builder_fingerprint("tensorrt-rtx") != fingerprint  # or a cached build would serve another GPU
    equip(None, BOTH)
    with pytest.raises(MachineError, match="current needs a GPU, and no driver"):
        compute_capabilities(["current"], fp8=False)
