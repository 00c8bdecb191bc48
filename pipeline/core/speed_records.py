"""Speed as plain data: a GPU's figures, a plan's goal, an estimate, and the plans that were weighed."""

from typing import Any, Literal

from pydantic import Field

from pipeline.core.formats import Record
from pipeline.core.recipe import FloatType, TrtVersion
from pipeline.core.wording import milliseconds

MIN_USEFUL_SPEEDUP = 1.05  # a chosen bound: a smaller gain is near timing noise, and does not justify INT8's error


class GpuSpec(Record):
    """Rates are dense, at boost clock. docs/speed.md explains each key."""

    version: Literal[1] = 1
    title: str
    driver_names: tuple[str, ...] = ()  # how the driver's name for it ends
    compute_capability: str = Field(pattern=r"^\d+\.\d$")
    fp32_tflops: float = Field(gt=0)
    tf32_tflops: float | None = Field(default=None, gt=0)
    fp16_tflops: float = Field(gt=0)
    int8_tops: float = Field(gt=0)
    fp8_tflops: float | None = Field(default=None, gt=0)
    bandwidth_gbs: float = Field(gt=0)
    source: str = ""

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)

    def operations_per_second(self, arithmetic: str) -> float:
        """Returns the peak rate for a type, or for "dp4a": INT8 on CUDA cores. FP8 and TF32 may be missing."""
        rates = {
            "int8": self.int8_tops,
            "fp8": self.fp8_tflops or self.fp16_tflops,
            "dp4a": 4 * self.fp32_tflops,
            "fp16": self.fp16_tflops,
            "tf32": self.tf32_tflops or self.fp32_tflops,
        }
        return 1e12 * rates.get(arithmetic, self.fp32_tflops)


class Goal(Record):
    """What a plan is made for."""

    gpu: GpuSpec | None = None  # None where the model is not for TensorRT on a GPU
    assumed: bool = False  # for the reports: the GPU was neither named nor found
    trt_version: TrtVersion = "10"
    batch: int | None = None  # the planner puts the opt shape's in the place of None
    float_type: FloatType = "fp32"  # of the non-quantized layers

    def __str__(self) -> str:
        gpu = self.gpu.title if self.gpu else "no GPU"
        if self.gpu and self.assumed:
            gpu += " (assumed)"
        return f"{gpu}, {trt_title(self.trt_version)}, batch {self.batch}"


def trt_title(version: str) -> str:
    """Returns a generation's name, such as "TensorRT 10"."""
    return "TensorRT-RTX" if version == "rtx" else f"TensorRT {version}"


def take_goal(trade_off: Any) -> dict[str, Any]:
    """Removes the goal's keys from a stored version 2 `trade_off`, and returns them."""
    if not isinstance(trade_off, dict):
        return {}
    goal = {key: trade_off.pop(key) for key in ("gpu", "trt_version", "batch") if key in trade_off}
    return goal | {"assumed": not trade_off.pop("planned", False)}


class Latency(Record):
    """An engine's measured time on the GPU, without the copies to and from it."""

    median_ms: float
    p99_ms: float
    throughput: float  # samples a second
    runs: int


class TimeEstimate(Record):
    """The latency model's figures for one plan. No engine was timed for them."""

    gpu: str
    runtime: str
    batch: int
    planned: bool  # this GPU was named or found; otherwise it is assumed
    ms: float
    fp16_ms: float  # of the same model, all in FP16
    kernels: int
    parts: dict[str, float]  # milliseconds by the kind of kernel
    slowest: dict[str, float]  # milliseconds by node or tensor
    advice: str = ""

    @property
    def speedup(self) -> float:
        """The estimated speed, as a multiple of plain FP16's."""
        return self.fp16_ms / self.ms

    @property
    def place(self) -> str:
        """The GPU, runtime and batch, in words."""
        return f"{self.gpu}{'' if self.planned else ' (assumed)'}, {self.runtime}, batch {self.batch}"

    def headline(self) -> str:
        """Returns the estimate as a sentence."""
        times = f"{milliseconds(self.ms)} ms against {milliseconds(self.fp16_ms)}"
        return f"{against_fp16(self.speedup)}, by estimate ({times}). {self.advice}".rstrip()

    def breakdown(self) -> str:
        """Returns where the time goes, as shares."""
        return ", ".join(f"{name} {ms / self.ms:.0%}" for name, ms in self.parts.items())


def is_slower(speedup: float) -> bool:
    """Whether a speed-up is under 1 as the reports show it."""
    return round(speedup, 2) < 1


def against_fp16(speedup: float) -> str:
    """Returns a speed-up in words, which say so where it is none."""
    ratio = f"{speedup:.2f} times FP16's speed"
    return f"SLOWER than plain FP16: {ratio}" if is_slower(speedup) else ratio


class TriedPlan(Record):
    """One of the plans that were weighed."""

    label: str
    estimated_ms: float
    retention: float | None = None  # simulated on the calibration data; None where it was not judged
    measured_ms: float | None = None  # by --tune
    chosen: bool = False


class TriedPlans(Record):
    """Accuracy against time for the plans that were tried for a goal."""

    fp16_ms: float
    plans: list[TriedPlan] = Field(default_factory=list)
    measured_on: str = ""  # the GPU and builder, where --tune ran

    def add(self, tried: TriedPlan) -> None:
        """Lists a plan. One with an earlier one's time, and no other accuracy, is that plan and completes its entry."""
        for earlier in reversed(self.plans):
            is_alike = None in (earlier.retention, tried.retention) or earlier.retention == tried.retention
            if earlier.estimated_ms == tried.estimated_ms and is_alike:
                if tried.retention is not None:
                    earlier.retention = tried.retention
                earlier.measured_ms = tried.measured_ms or earlier.measured_ms
                earlier.chosen = earlier.chosen or tried.chosen
                return
        self.plans.append(tried)

    def measured(self) -> list[str]:
        """Returns a line for each plan that --tune timed."""
        lines = []
        for tried in self.plans:
            if tried.measured_ms is not None:
                line = f"{tried.label}: {tried.measured_ms:.3g} ms measured, {tried.estimated_ms:.3g} estimated"
                lines.append(f"{line}, chosen" if tried.chosen else line)
        return lines
