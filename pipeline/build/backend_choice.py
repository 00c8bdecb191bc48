"""Choosing the builder for a recipe on this machine, and checking which GPUs can run its engines."""

import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.engine import BACKEND_TITLES, Backend, BuildResult
from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import BackendOptions
from pipeline.core.speed_records import Goal
from pipeline.core.target import Target
from pipeline.execution import machine
from pipeline.execution.engine_file import why_invalid
from pipeline.execution.machine import EXTRAS, Gpu

FIRST_WITH_FP8 = (8, 9)  # Ada, the first architecture with FP8 Tensor Cores
# The GPUs that TensorRT-RTX builds for: with FP8, and by default.
RTX_FP8_CAPABILITIES = ["8.9", "12.0", "12.1"]
RTX_DEFAULT_CAPABILITIES = ((8, 0), (8, 6), (8, 9))  # and all from the next line on
RTX_OPEN_ENDED_FROM = (12, 0)
RTX_FLOAT_ONLY = (7, 5)  # it builds for Turing on request, and then runs every Conv in float


def choose_backend(options: BackendOptions, target: Target, asked_to_build: bool = False) -> tuple[Backend | None, str]:
    """Returns the builder, or None and why the stage is simulated. Raises if the options forbid simulating."""
    must_build = options.require != "simulated" or options.backend not in ("auto", "simulate")
    if options.backend == "simulate":
        if must_build:
            raise InputError(
                f"--backend simulate builds no engine, so --require {options.require} cannot be met. Drop one."
            )
        return None, "--backend is simulate"
    if target.runtime not in ("tensorrt", "tensorrt-dla") and not (must_build or asked_to_build):
        return None, f"target {target.name} is for another runtime than TensorRT"
    if objection := target.why_tensorrt_cannot_build():
        raise InputError(
            f"TensorRT cannot build the policy of target {target.name}: {objection}. "
            "Quantize with --target tensorrt, or keep to --backend simulate."
        )
    obstacles = {backend: _obstacle(backend, options) for backend in _candidates(options, target)}
    if usable := [backend for backend, obstacle in obstacles.items() if obstacle is None]:
        return usable[0], ""
    reasons = "; ".join(dict.fromkeys(filter(None, obstacles.values())))
    if must_build:
        asked = f"--require {options.require}" if options.require != "simulated" else f"--backend {options.backend}"
        raise MachineError(f"{asked} cannot be met: {reasons}. `trt-pipeline doctor` says what to install.")
    return None, reasons


def compute_capabilities(asked: Sequence[str], fp8: bool) -> list[str]:
    """Returns the compute capabilities for TensorRT-RTX, spelled "8.9". An empty list means its default."""
    wanted = sorted({_parse_capability(text) for given in asked for text in given.split(",")})
    if fp8 and wanted and wanted[0] < FIRST_WITH_FP8:
        raise InputError("FP8 needs compute capability 8.9 or later. Change --compute-capability, or use INT8.")
    return [f"{major}.{minor}" for major, minor in wanted] or (RTX_FP8_CAPABILITIES if fp8 else [])


def rtx_covers(capability: tuple[int, int], built_for: Sequence[str] = ()) -> bool:
    """Whether a TensorRT-RTX engine for these compute capabilities, or for its default ones, runs on such a GPU.

    This is NVIDIA's table, for a GPU that is elsewhere. Of the one that is present, ask `why_invalid`.
    """
    if built_for:
        return capability in map(_parse_capability, built_for)
    return capability in RTX_DEFAULT_CAPABILITIES or capability >= RTX_OPEN_ENDED_FROM


def why_unsuitable(result: BuildResult, goal: Goal, engine: Path | None) -> str | None:
    """Returns why an engine that was just built cannot run on the goal's GPU, or None if it can."""
    if goal.gpu is None or goal.assumed or not result.built:
        return None
    present = machine.find_gpu()
    if result.backend == "tensorrt-rtx":
        can_ask = isinstance(present, Gpu) and present.capability == goal.gpu.capability
        if engine and can_ask and machine.is_installed("tensorrt-rtx"):
            covered = why_invalid(engine) is None
        else:
            covered = rtx_covers(goal.gpu.capability, result.compute_capabilities)
        return None if covered else f"TensorRT-RTX's engine cannot run on {goal.gpu.title}"
    if isinstance(present, Gpu) and present.capability != goal.gpu.capability:
        return f"an engine for {present} cannot run on {goal.gpu.title}"
    return None


def _candidates(options: BackendOptions, target: Target) -> list[Backend]:
    """Returns the builders that the options allow.

    Classic TensorRT is first: it tunes for the local GPU, and supports more operators.
    """
    needs: dict[Backend, str] = {}
    if target.runtime == "tensorrt-dla":
        needs["tensorrt"] = f"target {target.name}"
    if options.compute_capability:
        needs["tensorrt-rtx"] = "--compute-capability"
    possible = [backend for backend in EXTRAS if options.backend in ("auto", backend) and needs.keys() <= {backend}]
    if not possible:
        wants = ", and ".join(f"{option} needs --backend {backend}" for backend, option in needs.items())
        raise InputError(f"The options disagree: {wants}. Drop one of them.")
    return possible


def _obstacle(backend: Backend, options: BackendOptions) -> str | None:
    gpu = machine.find_gpu()
    if options.require == "executed" and not isinstance(gpu, Gpu):
        return gpu
    if not machine.is_installed(backend):
        return f"{BACKEND_TITLES[backend]} is not installed (extra `{EXTRAS[backend]}`)"
    if backend == "tensorrt" and not isinstance(gpu, Gpu):
        return f"classic TensorRT builds only on a GPU, and {gpu}"
    return None


def _parse_capability(text: str) -> tuple[int, int]:
    if text.strip().lower() == "current":
        gpu = machine.find_gpu()
        if not isinstance(gpu, Gpu):
            raise MachineError(f"--compute-capability current needs a GPU, and {gpu}. Name one, such as 8.9.")
        return gpu.capability
    if (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.strip(), re.IGNORECASE)) is None:
        raise InputError(f"--compute-capability is {text!r}. Write it as 8.9, sm89 or current.")
    return int(found[1]), int(found[2])
