"""Views of the recipe: each part of the pipeline receives only the options that it reads.

A view's fields have the recipe's names, and `Recipe.view` fills them in. A stage's cache key holds the digests of the
views that it was given, so no option can be left out of a key.
"""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core.files import hash_file, hash_values
from pipeline.core.recipe import (
    BackendChoice,
    ChannelOrder,
    Device,
    Evidence,
    Granularity,
    HeadLayout,
    Method,
    Override,
    PrecisionChoice,
    Preprocess,
    Resize,
    RunnerName,
    Server,
    TaskName,
    WaveformScale,
)
from pipeline.core.target import load_target

View = TypeVar("View", bound="Options")
# Data counts by its fingerprint, wherever it lies.
WITHOUT_EFFECT_ON_RESULTS = ("scheduler", "timing_cache", "held_data", "images", "targets", "tokenizer")
USER_CODE = ("calibrator", "metric", "decoder")


@dataclass(frozen=True)
class Options:
    """The base class of all views."""

    def digest(self) -> str:
        """Returns a hash of the options' values, and of the content of the files that they name."""
        return hash_values(type(self).__name__, _identity("", self))

    def changed(self: "View", **values: Any) -> "View":
        """Returns a copy with these values, for those options that this view or one inside it has."""
        inner = {name: held.changed(**values) for name, held in vars(self).items() if isinstance(held, Options)}
        return replace(self, **inner, **{name: value for name, value in values.items() if name in vars(self)})


@dataclass(frozen=True)
class Compute(Options):
    """Where ONNX Runtime runs."""

    device: Device
    scheduler: str | None


@dataclass(frozen=True)
class PreprocessOptions(Options):
    """How an image becomes the model's input."""

    preprocess: Preprocess | None
    size: str | None
    resize: Resize | None
    mean: str | None
    std: str | None
    channel_order: ChannelOrder | None
    task: TaskName | None
    charset: Path | None
    serve: Server | None


@dataclass(frozen=True)
class DataOptions(PreprocessOptions):
    """How a data set is opened."""

    classes: Path | None
    images: Path | None
    skip_corrupt: bool
    max_samples: int | None
    targets: Path | None
    tokenizer: Path | None
    text_column: tuple[str, ...]
    label_column: str | None
    max_tokens: int | None
    sample_rate: int | None
    waveform: WaveformScale | None
    layout: HeadLayout | None
    decoder: Any
    held_data: Any


@dataclass(frozen=True)
class TaskHints(Options):
    """What the user says about how the model's outputs are read."""

    task: TaskName | None
    layout: HeadLayout | None
    preprocess: Preprocess | None
    conf: float
    decoder: Any
    ignore_index: int | None
    charset: Path | None


@dataclass(frozen=True)
class PlacementOptions(Options):
    """Which nodes are quantized."""

    target: str
    fp32: tuple[str, ...]
    granularity: Granularity | None
    quantize_attention: bool
    overrides: tuple[Override, ...]


@dataclass(frozen=True)
class ThresholdRule(Options):
    """The user's rule for activation thresholds."""

    method: Method | None
    percentile: float
    calibrator: Any


@dataclass(frozen=True)
class Budget(Options):
    """What quantization may cost, and the least that it must cover."""

    min_retention: float
    min_sqnr: float
    min_int8: float

    @property
    def retention(self) -> float:
        """The share of the metric to keep."""
        return self.min_retention


@dataclass(frozen=True)
class SearchBudget(Budget):
    """The budget as the passes see it."""

    search_retention: float | None

    @property
    def retention(self) -> float:
        """The share of the metric that the plan must keep on the calibration data."""
        return self.min_retention if self.search_retention is None else self.search_retention


@dataclass(frozen=True)
class BackendOptions(Options):
    """Which builder is used."""

    backend: BackendChoice
    require: Evidence
    compute_capability: tuple[str, ...]
    precision: PrecisionChoice | None


@dataclass(frozen=True)
class ProfileOptions(Options):
    """The shapes that an engine is built for."""

    min_shapes: tuple[str, ...]
    opt_shapes: tuple[str, ...]
    max_shapes: tuple[str, ...]
    max_batch: int
    batch: int | None


@dataclass(frozen=True)
class SpeedOptions(Options):
    """What an estimate of time reads besides the goal."""

    shapes: ProfileOptions = ProfileOptions((), (), (), 1, None)
    tf32: bool = False


@dataclass(frozen=True)
class BuilderOptions(Options):
    """The builder's configuration."""

    workspace: int | None
    timing_cache: Path | None
    plugin: tuple[Path, ...]
    compute_capability: tuple[str, ...]
    tf32: bool
    dla_core: int


@dataclass(frozen=True)
class EngineOptions(Options):
    """How an engine is executed and judged. `builder` builds the FP16 engine that it is timed against."""

    runner: RunnerName
    builder: BuilderOptions
    min_sqnr: float
    min_speedup: float | None


@dataclass(frozen=True)
class GateLimits(SearchBudget):
    """The limits that the gate applies to the measurements."""

    max_drop: float | None
    max_class_drop: float | None
    max_precision_drop: float
    max_recall_drop: float
    max_score_drift: float
    max_regression: float
    gate_on_bound: bool
    task: TaskName | None
    min_speedup: float | None
    require: Evidence


def _identity(name: str, value: Any) -> Any:
    """Returns JSON values that change whenever the option could lead to another result."""
    if value is None or name in WITHOUT_EFFECT_ON_RESULTS:
        return None
    if name in USER_CODE or (name == "tune" and value):
        return uuid.uuid4().hex  # user code may read any file, and timings change: neither is ever reused
    if name == "target":
        return load_target(value).model_dump()
    if isinstance(value, Options | Override):
        return {key: _identity(key, inner) for key, inner in vars(value).items()}
    if isinstance(value, tuple):
        return [_identity(name, item) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, Path):
        return hash_file(value) if value.is_file() else str(value.absolute())
    return value
