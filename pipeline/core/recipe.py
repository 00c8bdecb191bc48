"""The table of options, from which the command line, TOML recipes and the Python API are made.

The views and the typed keywords repeat names and types for the type checker, and tests keep them in step.
Imports stay light here, because `--help` reads it.
"""

import re
from dataclasses import Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

Evidence = Literal["simulated", "built", "executed"]
Method = Literal["max", "percentile", "entropy", "mse"]
Granularity = Literal["channel", "tensor"]
Preprocess = Literal["yolo", "yolox", "imagenet", "paddleocr", "symmetric", "unit", "raw"]
Resize = Literal["letterbox", "top-left", "crop", "stretch", "native", "line"]
WaveformScale = Literal["standard", "unit"]
HeadLayout = Literal[
    "yolov8",
    "yolov5",
    "yolox",
    "yunet",
    "scrfd",
    "nanodet",
    "nanodet-plus",
    "boxes-scores",
    "deepstream",
    "detr",
    "detr-sigmoid",
    "rows",
    "columns",
    "yolov7-nms",
    "yolo-nas-flat",
    "paddle",
]
Server = Literal["deepstream", "triton"]
TrtVersion = Literal["8.6", "10", "11", "rtx"]
PrecisionChoice = Literal["auto", "int8", "fp8", "fp16"]
FloatType = Literal["fp32", "fp16"]
TaskName = Literal["detect", "segment", "pose", "obb", "semantic", "restore", "classify", "embed", "ctc", "raw"]
ChannelOrder = Literal["rgb", "bgr"]
Effort = Literal["fast", "standard"]
WeightMethod = Literal["max", "mse"]
BackendChoice = Literal["auto", "tensorrt", "tensorrt-rtx", "simulate"]
RunnerName = Literal["polygraphy", "pycuda"]
Device = Literal["cpu", "cuda"]
View = TypeVar("View")
OptionGroup = Literal[
    "out", "calib", "val", "data", "calibrate", "quantize", "speed", "budget", "build", "gate", "machine"
]
NO_OPTION = {"section": None, "help": ""}


def _option(section: OptionGroup, text: str, default: Any = None, metavar: str | None = None, **limits: float) -> Any:
    return field(default=default, metadata={"section": section, "help": text, "metavar": metavar, **limits})


@dataclass(frozen=True)
class Override:
    """Choices for the nodes or tensors that match a pattern."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    node: str | None = None
    tensor: str | None = None
    precision: Literal["int8", "fp32"] | None = None
    method: Method | None = None
    percentile: float | None = field(default=None, metadata={"gt": 0, "le": 100})
    threshold: float | None = field(default=None, metadata={"gt": 0, "lt": 3e38})  # within float32's range
    calibrator: Any = None
    weight_method: WeightMethod | None = None
    weight_threshold: float | None = field(default=None, metadata={"gt": 0, "lt": 3e38})
    granularity: Granularity | None = None


@dataclass(frozen=True)
class RecipeFile:
    """The file of --config, and the options that stand in it, under their public names."""

    path: Path
    values: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """The user's validated options. Make one with `recipe_file.make_recipe`."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    out: Path | None = _option("out", "The output folder. [required]", metavar="DIR")
    calib: Path | None = _option(
        "calib",
        "Calibration data: a folder of images, a data.yaml, a COCO JSON, text, recordings or arrays.",
        metavar="DATA",
    )
    max_samples: int | None = _option("calib", "Calibrate on at most this many samples.", ge=1)
    val: Path | None = _option("val", "Validation data, with labels or without.", metavar="DATA")

    preprocess: Preprocess | None = _option("data", "How images become input. YOLO exports are recognized without it.")
    size: str | None = _option(
        "data", "The input size, where the model leaves it open: 640, or 480x640.", metavar="HxW"
    )
    resize: Resize | None = _option("data", "How an image is fitted to the input.")
    mean: str | None = _option("data", "Subtracted from pixels in 0..1 (0..255 with `raw`).", metavar="R,G,B")
    std: str | None = _option("data", "Divides the pixels after --mean.", metavar="R,G,B")
    channel_order: ChannelOrder | None = _option("data", "The order that the model expects. [default: rgb]")
    serve: Server | None = _option("data", "Prepare images as this server does, and gate what it will compute.")
    classes: Path | None = _option("data", "Class names, one a line, in the model's order.", metavar="FILE")
    images: Path | None = _option("data", "The folder of the files that DATA lists, if it is not found.", metavar="DIR")
    targets: Path | None = _option("data", "Masks or target images, named as the images are.", metavar="DIR")
    tokenizer: Path | None = _option("data", "A tokenizer.json, to read DATA as text.", metavar="FILE")
    text_column: tuple[str, ...] = _option("data", "A table's column of text; twice for pairs.", (), "NAME")
    label_column: str | None = _option("data", "A table's column of labels.", metavar="NAME")
    max_tokens: int | None = _option("data", "Cut longer text. [default: the tokenizer's limit, or 512]", ge=1)
    charset: Path | None = _option("data", "A CTC model's characters: one a line, or a vocab.json.", metavar="FILE")
    sample_rate: int | None = _option(
        "data", "The rate that the model takes audio at. [default: 16000]", metavar="HZ", ge=1000, le=384_000
    )
    waveform: WaveformScale | None = _option(
        "data", "Mean 0 and variance 1, or -1..1. [default: standard for an input named input_values]"
    )
    skip_corrupt: bool = _option("data", "Skip and count unreadable images and recordings.", False)

    method: Method | None = _option(
        "calibrate", "How activation thresholds are chosen. [default: by the error that they cause]"
    )
    # The default is that of ONNX Runtime's percentile calibrator and of Paddle's histogram quantizer.
    percentile: float = _option(
        "calibrate", "The percentile to clip at. It selects --method percentile.", 99.999, gt=0, le=100
    )
    calibrator: Any = _option("calibrate", "Your own threshold rule.", metavar="FILE.py:CLASS")

    target: str = _option(
        "quantize",
        "The runtime to quantize for, such as tensorrt-dla or onnxruntime, or a TOML file.",
        "tensorrt",
        "NAME",
    )
    effort: Effort = _option(
        "quantize",
        "`fast` only calibrates. `standard` also fits weights and keeps sensitive layers in float.",
        "standard",
    )
    precision: PrecisionChoice | None = _option(
        "quantize", "`auto` ships the fastest that passes. [default: auto, or int8 if no GPU is named or found]"
    )
    float_type: FloatType | None = _option(
        "quantize", "The type of the non-quantized layers. [default: fp16 for TensorRT on a GPU]"
    )
    fp32: tuple[str, ...] = _option("quantize", "Keep nodes of this name or operator type in FP32.", (), "PATTERN")
    weight_method: WeightMethod = _option("quantize", "How weight thresholds are chosen.", "max")
    granularity: Granularity | None = _option(
        "quantize", "One weight scale for each channel, or for the tensor. [default: the target's]"
    )
    quantize_attention: bool = _option("quantize", "Also quantize MatMuls of two activations.", False)
    decompose_rnn: bool = _option("quantize", "Rewrite LSTM, GRU and RNN as Gemms, to quantize them.", False)
    without: tuple[str, ...] = _option("quantize", "Skip a pass of standard effort, such as offsets.", (), "PASS")
    thresholds: Path | None = _option("quantize", "Take thresholds from a calibration cache.", metavar="FILE")
    plan: Path | None = _option("quantize", "Replay this plan.json; needs no data.", metavar="FILE")
    overrides: tuple[Override, ...] = _option("quantize", "", ())

    gpu: tuple[str, ...] = _option(
        "speed",
        "The GPU that will serve, such as l4 or orin-nx, or a TOML file. Repeat it to get a release for each. "
        "[default: this machine's, or rtx3090]",
        (),
        "NAME",
    )
    trt_version: TrtVersion | None = _option(
        "speed", "The TensorRT that will run the engine. [default: the installed one, or 10]"
    )
    batch: int | None = _option("speed", "The batch to plan, estimate and tune for. [default: the opt shape's]", ge=1)
    tune: bool = _option("speed", "Time the best plans on this machine's GPU, and keep the fastest.", False)
    task: TaskName | None = _option("budget", "How outputs are judged. [default: from the model]")
    layout: HeadLayout | None = _option("budget", "How a detector's outputs are laid out. [default: from the model]")
    decoder: Any = _option("budget", "Turns any other outputs into detections.", metavar="FILE.py:FUNCTION")
    ignore_index: int | None = _option("budget", "The mask value that is not scored. [default: 255]")
    min_retention: float = _option("budget", "The share of the float metric to keep.", 0.99, "SHARE", ge=0, le=1)
    search_retention: float | None = _option(
        "budget", "The share to keep on the calibration data. [default: --min-retention]", None, "SHARE", ge=0, le=1
    )
    min_int8: float = _option("budget", "The least share of multiply-adds to quantize.", 0.0, "SHARE", ge=0, le=1)

    backend: BackendChoice = _option("build", "The builder.", "auto")
    min_shapes: tuple[str, ...] = _option(
        "build", "The smallest input shapes, such as images:1x3x640x640. Repeat it for each profile.", (), "SHAPES"
    )
    opt_shapes: tuple[str, ...] = _option("build", "The shapes to optimize for.", (), "SHAPES")
    max_shapes: tuple[str, ...] = _option("build", "The largest shapes.", (), "SHAPES")
    max_batch: int = _option("build", "The largest batch, where it is dynamic and no shapes are given.", 8, ge=1)
    workspace: int | None = _option("build", "The builder's workspace limit.", metavar="MIB", ge=0)
    timing_cache: Path | None = _option("build", "Read and update this timing cache.", metavar="FILE")
    plugin: tuple[Path, ...] = _option("build", "Load a plugin library.", (), "FILE")
    compute_capability: tuple[str, ...] = _option(
        "build", "The GPUs that TensorRT-RTX builds for, such as 8.9, or `current`.", (), "X.Y"
    )
    tf32: bool = _option("build", "Let FP32 layers round to TF32.", False)
    dla_core: int = _option("build", "The DLA core, for --target tensorrt-dla.", 0, ge=0)

    # The default limits of the budget and the gate are chosen by judgement. `conf` is Ultralytics' default.
    require: Evidence = _option("gate", "The least evidence that may pass.", "simulated")
    metric: Any = _option("gate", "Your own metric.", metavar="FILE.py:FUNCTION")
    max_drop: float | None = _option("gate", "Gate on this absolute drop, in points, not on retention.", ge=0)
    max_class_drop: float | None = _option(
        "gate", "The most that one class may lose, in points. [default: what chance explains]", ge=0
    )
    conf: float = _option("gate", "A detector's confidence threshold when it is served.", 0.25, gt=0, lt=1)
    max_precision_drop: float = _option("gate", "The most precision to lose at --conf, in points.", 5.0, ge=0)
    max_recall_drop: float = _option("gate", "The most recall to lose at --conf, in points.", 5.0, ge=0)
    max_score_drift: float = _option("gate", "The largest mean shift of confident scores.", 0.03, ge=0)
    min_sqnr: float = _option("gate", "The lowest signal-to-noise ratio of any output.", 10.0, "DB")
    baseline: Path | None = _option("gate", "An earlier release to compare this one with.", metavar="DIR")
    max_regression: float = _option("gate", "The most to lose against --baseline, in points.", 0.5, ge=0)
    gate_on_bound: bool = _option("gate", "Gate on the worse end of the 95% interval.", False)
    min_speedup: float | None = _option("gate", "The least speed relative to an FP16 engine.", gt=0)
    runner: RunnerName = _option("gate", "What executes the engine.", "polygraphy")

    device: Device = _option("machine", "Where ONNX Runtime runs.", "cpu")
    scheduler: str | None = _option("machine", "A Dask scheduler to spread the work over.", metavar="ADDRESS")

    # The names of the options that the user gave, even at their default values.
    given_options: frozenset[str] = field(default=frozenset(), compare=False, metadata=NO_OPTION)
    # Data that the caller gave in memory, under the names that stand for it in `calib` and `val`.
    held_data: Any = field(default_factory=dict, compare=False, metadata=NO_OPTION)
    # How the command was called, for the remedies that repeat it.
    file: RecipeFile | None = field(default=None, compare=False, metadata=NO_OPTION)
    model_in_memory: bool = field(default=False, compare=False, metadata=NO_OPTION)

    def view(self, kind: type[View]) -> View:
        """Returns the options that a view declares as its fields. A field may be another view."""
        values = {}
        for wanted in fields(kind):  # type: ignore[arg-type]
            if isinstance(wanted.type, type) and is_dataclass(wanted.type):
                values[wanted.name] = self.view(wanted.type)
            else:
                values[wanted.name] = getattr(self, wanted.name)
        return kind(**values)


# The sections and single options that each command takes.
QUANTIZING = ("out", "calib", "data", "calibrate", "quantize", "speed", "budget", "machine")
COMMAND_OPTIONS = {
    "calibrate": ("out", "calib", "data", "machine"),
    "run": (*QUANTIZING, "val", "build", "gate"),
    "quantize": (*QUANTIZING, "build", "min_sqnr", "conf", "runner"),
    "build": ("out", "build", "preprocess", "size", "target", "require", "batch"),
    "verify": (
        *("out", "calib", "val", "data", "budget", "gate", "machine", "target", "backend", "plugin"),
        *("gpu", "trt_version", "batch", "max_batch", "min_shapes", "opt_shapes", "max_shapes"),
    ),
    "export": ("calib", "val", "data", "calibrate", "device"),
    "accept": (
        *("val", "images", "max_samples", "text_column", "require", "min_speedup", "backend", "compute_capability"),
        *("workspace", "timing_cache", "plugin", "dla_core", "runner", "decoder"),
    ),
    "bench": ("conf", "require", "runner", "plugin", "decoder"),
    "predict": ("conf", "require", "runner", "plugin", "decoder"),
    "check": ("require",),
    "lint": ("target",),
    "doctor": ("require", "compute_capability", "plugin"),
    "demo": ("out", "calibrate", "quantize", "speed", "budget", "build", "gate"),
}
# `float` cannot name a field without hiding the type from the fields below it.
PUBLIC_NAMES = {"float_type": "float"}


def flag_of(name: str) -> str:
    """Returns an option as the command line spells it, such as --min-retention."""
    return "--" + PUBLIC_NAMES.get(name, name).replace("_", "-")


def options_of(command: str) -> list[Field[Any]]:
    """Returns the fields of the options that a command takes."""
    wanted = COMMAND_OPTIONS[command]
    return [each for each in fields(Recipe) if each.name in wanted or each.metadata["section"] in wanted]


def choices_of(option: Field[Any]) -> tuple[str, ...]:
    """Returns the words that an option may be, or nothing if it is no choice among words."""
    for kind in (option.type, *get_args(option.type)):
        if get_origin(kind) is Literal:
            return get_args(kind)
    return ()


def trt_generation(version: str) -> str:
    """Returns "10" for 10.16.1 and the like, and any other text in lower case."""
    text = version.strip().lower()
    found = re.fullmatch(r"v?(8\.6|10|11)(\.(\d+|x))*(\.?post\d+)?", text)
    if found:
        return found[1]
    return "8.6" if text == "8" else text
