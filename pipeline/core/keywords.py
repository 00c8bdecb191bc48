"""The recipe's options as typed keywords, for editors and type checkers.

They cannot be made from the recipe: a type checker reads only what is written, and a caller may give more types than
the recipe holds, such as text for a Path. A test keeps the two in step.
"""

import builtins  # the option `float` hides that type
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from pipeline.core.recipe import (
    PUBLIC_NAMES,
    BackendChoice,
    ChannelOrder,
    Device,
    Effort,
    Evidence,
    FloatType,
    Granularity,
    HeadLayout,
    Method,
    PrecisionChoice,
    Preprocess,
    Resize,
    RunnerName,
    Server,
    TaskName,
    WaveformScale,
    WeightMethod,
    options_of,
)

# A path, an array, a dict of arrays, image paths, or any iterable of batches.
Data = str | Path | Mapping[str, Any] | Iterable[Any]


class Keywords(TypedDict, total=False):
    """Every option but `out`, with `_` for the flag's `-`."""

    config: str | Path
    calib: Data
    max_samples: int
    val: Data
    preprocess: Preprocess
    size: str | builtins.float | Sequence[builtins.float]
    resize: Resize
    mean: str | builtins.float | Sequence[builtins.float]
    std: str | builtins.float | Sequence[builtins.float]
    channel_order: ChannelOrder
    serve: Server
    classes: str | Path | Sequence[int | str]  # a list is for `predict`
    images: str | Path
    targets: str | Path
    tokenizer: str | Path
    text_column: str | Sequence[str]
    label_column: str
    max_tokens: int
    charset: str | Path
    sample_rate: int
    waveform: WaveformScale
    skip_corrupt: bool
    method: Method
    percentile: builtins.float
    calibrator: Any
    target: str | Path
    effort: Effort
    precision: PrecisionChoice
    float: FloatType
    fp32: str | Sequence[str]
    weight_method: WeightMethod
    granularity: Granularity
    quantize_attention: bool
    decompose_rnn: bool
    without: str | Sequence[str]
    thresholds: str | Path
    plan: str | Path
    overrides: Sequence[Mapping[str, Any]]
    gpu: str | Path | Sequence[str | Path]
    trt_version: str | int | builtins.float
    batch: int
    tune: bool
    task: TaskName
    layout: HeadLayout
    decoder: Any
    ignore_index: int
    min_retention: builtins.float
    search_retention: builtins.float
    min_int8: builtins.float
    backend: BackendChoice
    min_shapes: str | Sequence[str]
    opt_shapes: str | Sequence[str]
    max_shapes: str | Sequence[str]
    max_batch: int
    workspace: int
    timing_cache: str | Path
    plugin: str | Path | Sequence[str | Path]
    compute_capability: str | Sequence[str]
    tf32: bool
    dla_core: int
    require: Evidence
    metric: Any
    max_drop: builtins.float
    max_class_drop: builtins.float
    conf: builtins.float
    max_precision_drop: builtins.float
    max_recall_drop: builtins.float
    max_score_drift: builtins.float
    min_sqnr: builtins.float
    baseline: str | Path
    max_regression: builtins.float
    gate_on_bound: bool
    min_speedup: builtins.float
    runner: RunnerName
    device: Device
    scheduler: str


def described_options(command: str) -> str:
    """Returns a line for each of a command's options, as --help describes it."""
    lines = ""
    for option in options_of(command):
        if option.metadata["help"]:
            lines += f"    {PUBLIC_NAMES.get(option.name, option.name)}: {option.metadata['help']}\n"
    return lines
