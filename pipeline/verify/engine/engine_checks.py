"""What only a running engine shows: where its error comes from at each shape, and how fast it is."""

from typing import Literal

from pydantic import Field

from pipeline.core.engine import Shape
from pipeline.core.formats import Record
from pipeline.core.speed_records import Latency


class ErrorSplit(Record):
    """The SQNR in dB between float, simulation and engine, for one part of one output (boxes, scores...)."""

    part: str
    float_to_simulation: float | None = None  # what quantization costs; None where simulation cannot compute the part
    simulation_to_engine: float | None = None  # what the engine adds
    float_to_engine: float | None = None
    worst_row: int | None = None  # counted from 0: where in the batch an engine at fault is furthest off
    blame: Literal["engine", "quantization"] | None = None
    note: str = ""


class ShapeCheck(Record):
    """The error of every output part at one shape of one profile."""

    profile: int
    point: str  # "min", "opt", "max", several joined by "=", or "fixed"
    shapes: dict[str, Shape]
    batches: int
    splits: list[ErrorSplit] = Field(default_factory=list)


class EngineChecks(Record):
    """The error and latency of an engine that ran on a GPU."""

    runner: str
    shapes: list[ShapeCheck] = Field(default_factory=list)
    latency: Latency | None = None
    fp16_latency: Latency | None = None
    min_speedup: float | None = None
    notes: list[str] = Field(default_factory=list)  # what could not be checked, and advice

    @property
    def speedup(self) -> float | None:
        """The speed-up over an FP16 engine of the same model, by median latency."""
        return self.fp16_latency.median_ms / self.latency.median_ms if self.latency and self.fp16_latency else None

    @property
    def fast_enough(self) -> bool:
        """Whether --min-speedup is met. One that was asked for and could not be measured is not."""
        return self.min_speedup is None or (self.speedup or 0) >= self.min_speedup

    @property
    def splits(self) -> list[ErrorSplit]:
        """The error of every part at every shape."""
        return [split for check in self.shapes for split in check.splits]

    @property
    def compared(self) -> list[ErrorSplit]:
        """Those for which there was a simulation to hold the engine against."""
        return [split for split in self.splits if split.simulation_to_engine is not None]

    @property
    def engine_faults(self) -> list[str]:
        """A sentence for each part and shape at which the engine diverges from its simulation."""
        return [split.note for split in self.splits if split.blame == "engine"]

    @property
    def blame(self) -> Literal["engine", "quantization"] | None:
        """The source of excessive error, if any. The engine comes first where both are at fault."""
        found = {split.blame for split in self.splits}
        if "engine" in found:
            return "engine"
        return "quantization" if "quantization" in found else None

    @property
    def passed(self) -> bool:
        """Whether the engine itself is correct and fast enough. The accuracy checks cover quantization error."""
        return not self.engine_faults and self.fast_enough
