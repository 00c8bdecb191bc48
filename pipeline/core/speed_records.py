"""Speed as plain data: a GPU's figures, a plan's goal, an estimate, and the plans that were weighed."""

from typing import Any, Literal

from pydantic import Field

from pipeline.core.formats import Record
from pipeline.core.recipe import TrtVersion

MIN_USEFUL_SPEEDUP = 1.05  # a chosen bound: a smaller gain is near timing noise, and does not justify INT8's error


class GpuSheet(Record):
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

    gpu: GpuSheet | None = None  # None where the model is not for TensorRT on a GPU
    for_time: bool = False  # otherwise accuracy comes first, and the GPU is an example
    trt_version: TrtVersion = "10"
    batch: int | None = None  # the planner puts the opt shape's in the place of None
    float_type: Literal["fp32", "fp16"] = "fp32"  # of the non-quantized layers

    def __str__(self) -> str:
        return f"{self.gpu and self.gpu.title}, TensorRT {self.trt_version}, batch {self.batch}"


def take_goal(trade_off: Any) -> dict[str, Any]:
    """Removes the goal's keys from a stored version 2 `trade_off`, and returns them."""
    if not isinstance(trade_off, dict):
        return {}
    goal = {key: trade_off.pop(key) for key in ("gpu", "trt_version", "batch") if key in trade_off}
    return goal | {"for_time": trade_off.pop("planned", False)}


class TimeEstimate(Record):
    """The latency model's figures for one plan. No engine was timed for them."""

    gpu: str
    runtime: str
    batch: int
    planned: bool  # --gpu named this GPU; otherwise it is an example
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

    def headline(self) -> str:
        """Returns the estimate as a sentence."""
        where = f"{self.gpu}, {self.runtime}, batch {self.batch}"
        times = f"{self.ms:.3g} ms against {self.fp16_ms:.3g}"
        return f"{self.speedup:.2f} times plain FP16 on {where} ({times}). {self.advice}".rstrip()

    def breakdown(self) -> str:
        """Returns where the time goes, as shares."""
        return f"on {self.runtime}: " + ", ".join(f"{name} {ms / self.ms:.0%}" for name, ms in self.parts.items())


class TriedPlan(Record):
    """One of the plans that were weighed."""

    label: str
    estimated_ms: float
    retention: float | None = None  # simulated on the calibration data; None where it was not judged
    measured_ms: float | None = None  # by --tune
    chosen: bool = False


class TradeOff(Record):
    """Accuracy against time for the plans that were tried for a goal."""

    fp16_ms: float
    plans: list[TriedPlan] = Field(default_factory=list)
    measured_on: str = ""  # the GPU and builder, where --tune ran

    def add(self, tried: TriedPlan) -> None:
        """Lists a plan. One that has the same time as an earlier one is that plan, and completes its entry."""
        for earlier in self.plans:
            if earlier.estimated_ms == tried.estimated_ms:
                earlier.retention = earlier.retention if tried.retention is None else tried.retention
                earlier.measured_ms = tried.measured_ms or earlier.measured_ms
                earlier.chosen = earlier.chosen or tried.chosen
                return
        self.plans.append(tried)

    def measured(self) -> list[str]:
        """Returns a line for each plan that --tune timed."""
        return [
            f"{each.label}: {each.measured_ms:.3g} ms measured, {each.estimated_ms:.3g} estimated"
            + ", chosen" * each.chosen
            for each in self.plans
            if each.measured_ms is not None
        ]
