import pytest

from pipeline.cli import execute
from pipeline.cli.doctor import doctor_command
from pipeline.core.errors import MachineError
from pipeline.core.recipe import Recipe

pytest_plugins = ["tests.standins.machine"]


def test_with_no_builder(no_builder):
    found = doctor_command(Recipe())
    assert found.evidence == "simulated" and "`rtx` extra" in found.summary()
    with pytest.raises(MachineError, match="--require built cannot be met"):
        doctor_command(Recipe(require="built"))


def test_with_the_real_rtx_builder(rtx):
    found = doctor_command(Recipe())
    assert found.evidence == "built" and "`tensorrt` extra" in found.summary()


def test_it_takes_the_gpu_that_rtx_builds_for(rtx, capsys):
    assert execute(["doctor", "--compute-capability", "3.5"]) == 3
    assert "3.5" in capsys.readouterr().err


def test_with_a_gpu_every_runner_is_tried(classic):
    controls = classic()
    found = doctor_command(Recipe())
    assert (found.evidence, len(controls.batches_run)) == ("executed", 8)
    assert found.summary().count("as a CUDA graph") == 2
    assert "Stand-in GPU (compute capability 8.9)" in found.summary()


def test_a_builder_without_int8_convs_is_tried_on_a_matmul(classic):
    classic().has_int8_conv = False
    found = doctor_command(Recipe(require="executed"))
    assert "INT8 Conv  " in found.summary() and "--precision fp8" in found.summary()


def test_a_wrong_answer_fails_the_trial(classic):
    classic().corrupt = lambda outputs: outputs["y"][1].fill(0)
    with pytest.raises(MachineError, match=r"pycuda +FAILED: .*disagrees"):
        doctor_command(Recipe())
