"""Building an engine in a process of its own, because the builder can crash, and explaining its failures."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pipeline.build import layer_list
from pipeline.build.request import (
    ENGINE_FILE,
    MESSAGES_FILE,
    REPLY_FILE,
    REQUEST_FILE,
    TIMING_FILE,
    Failure,
    Reply,
    Request,
)
from pipeline.core.engine import BACKEND_TITLES, BuildResult
from pipeline.core.errors import InputError, MachineError, one_line
from pipeline.core.files import write_atomic
from pipeline.core.graph.axis_names import with_independent_axes
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.execution.runtime import ERROR_SEVERITIES, readable

WEIGHTS_MEMORY = re.compile(r"Total Weights Memory: (\d+)")
CURRENT_NODE = re.compile(r"(?:Parsing node|Registering layer): (.+?) (?:\[\w+\]|for ONNX node)")
INCONSISTENT_PROFILE = re.compile(r"not self-consistent|reshape (would change|changes) volume", re.IGNORECASE)
MISSING_FROM_RTX = re.compile(r"has no runners that implement it|plugin creator version \d+ was not found")
# TensorRT-RTX before 1.7 fails an internal check that lists the types of its Convs.
NO_INT8_CONV = re.compile(r"cudnn_impl\.cpp:\d+: CHECK\(dtype == myelinTypeFloat")
INT8_CONV_REMEDY = "Install TensorRT-RTX 1.7, or quantize a model that has Convs with --precision fp8 or fp16"
# Without a GPU, RTX appends this to many errors, whatever their cause.
NO_DRIVER_SUFFIX = re.compile(
    r"[;\s]*(\[\S+\] )?Error Code 1: Cuda Runtime \( ?\(cudaError 35[^)]*\)\)|\s*\(cudaError 35: CUDA driver[^)]*\)"
)
# The first that matches the builder's message is given.
REMEDIES = {
    r"No space left|quota exceeded": "Free some space, or choose another --out",
    r"Plugin not found|could not find plugin": "Load its plugin with --plugin, or export the model without it",
    r"workspace limit|insufficient workspace|workspace memory": "Raise --workspace, or leave it out",
    r"out of memory|OutOfMemory|bad_alloc|SIGKILL": "Free some memory, or lower --workspace or --max-batch",
    r"zero point|\bscales?\b|must have type": "`trt-pipeline lint` explains this, and `lint --fix` may repair it",
    r"HW-specific datatypes|\bFP8": "FP8 needs compute capability 8.9 and TensorRT 10: build for those, or use INT8",
    r"CUDA init|driver|no CUDA-capable": "Install a driver that suits this TensorRT, or use --backend tensorrt-rtx",
    r"not find any implementation": "This GPU has no kernel for it: keep that node in float with --fp32",
    INCONSISTENT_PROFILE.pattern: "Give shapes that the model can take, or export it with truly dynamic axes",
    r"": "Run `trt-pipeline lint` on the model, and check that this TensorRT supports its operators and opset",
}
Message = tuple[str, str]  # severity and text


class MissingOperator(MachineError):
    """TensorRT-RTX lacks an operator that classic TensorRT has."""


class MissingInt8Conv(MachineError):
    """This TensorRT-RTX builds MatMuls in INT8, but no Convs."""


class InconsistentProfile(InputError):
    """The graph cannot take the profile's shapes, as when it reshapes to a fixed batch."""


@dataclass(frozen=True)
class Built:
    """A build's result and the text of its log."""

    result: BuildResult
    log: str


def build(request: Request, model: Model, engine: Path, timing_cache: Path | None = None) -> Built:
    """Builds an engine in a subprocess and writes it atomically. `model` is the one in the request's file."""
    with tempfile.TemporaryDirectory(prefix=".builder-", dir=engine.parent) as scratch:
        folder = Path(scratch).absolute()
        request = _with_independent_axes(request, model, folder)
        (folder / REQUEST_FILE).write_text(request.model_dump_json(), "utf-8")
        if timing_cache:
            (folder / TIMING_FILE).write_bytes(_read_timing_cache(timing_cache))
        crash = run_worker(folder)
        messages = _read_messages(folder / MESSAGES_FILE)
        reply = _crashed(crash, messages) if crash else Reply.model_validate_json((folder / REPLY_FILE).read_bytes())
        _raise_failure(request, model, reply, messages)
        if timing_cache:
            write_atomic(timing_cache, (folder / TIMING_FILE).read_bytes())
        (folder / ENGINE_FILE).replace(engine)
    return Built(_result(request, reply, messages, engine), _log_text(reply, messages))


def _log_text(reply: Reply, messages: list[Message]) -> str:
    """Of the verbose messages, only the layer list is kept."""
    lines = []
    for severity, text in messages:
        if severity != "VERBOSE" or text.startswith("Layers:"):
            lines.append(f"{severity}: {text}\n")
    return "".join(lines) + (reply.inspector_json or "")


def _with_independent_axes(request: Request, model: Model, folder: Path) -> Request:
    """Returns the request with copies of its models, where the builder would take unrelated axes for one."""
    if with_independent_axes(model) is model:
        return request
    copies = {}
    for field in ("model", "weak_model"):
        if path := getattr(request, field):
            copies[field] = folder / f"{field}.onnx"
            save_model(with_independent_axes(load_model(path)), copies[field])
    return request.model_copy(update=copies)


def run_worker(folder: Path) -> str | None:
    """Runs the builder process on the request in `folder`. Returns how it crashed, or None if it replied."""
    # The child finds the packages that this process does, and nothing in the working directory shadows them.
    paths = os.pathsep.join(str(Path(path).absolute()) for path in (*sys.path, str(Path(__file__).parents[2])) if path)
    start = "import sys; sys.path = [*filter(None, sys.path)]; from pipeline.build.worker import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", start, str(folder)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": paths},
    )
    if done.returncode == 0 and (folder / REPLY_FILE).exists():
        return None
    signals = {-member.value: member.name for member in signal.Signals}
    how = signals.get(done.returncode, f"exit status {done.returncode}")
    last_line = one_line(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return f"{how}, {last_line}" if last_line else how


def _read_timing_cache(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise InputError(f"Cannot read the timing cache {path}: {error.strerror}. Name a file.") from error


def _read_messages(path: Path) -> list[Message]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # a crash may cut the last one short
    return [(severity, text) for severity, text in map(json.loads, lines)]


def _crashed(how: str, messages: list[Message]) -> Reply:
    failure = Failure(message=f"the builder crashed ({how})")
    errors = [message for message in messages if message[0] in ERROR_SEVERITIES]
    if messages:
        _, last = (errors or messages)[-1]
        failure.message += f"; its last message was: {readable(last)}"
    for _, text in messages[-3:]:
        if found := CURRENT_NODE.search(text):
            failure.node = found[1]
    return Reply(failures=[failure])


def _raise_failure(request: Request, model: Model, reply: Reply, messages: list[Message]) -> None:
    if reply.refusal:
        status, message = reply.refusal
        raise (InputError if status == InputError.exit_status else MachineError)(message)
    # TensorRT only warns of these, and builds an engine that fails at those shapes.
    conflicts = [text for level, text in messages if level != "VERBOSE" and INCONSISTENT_PROFILE.search(text)]
    if conflicts and request.profiles:
        raise InconsistentProfile(_explain(request, model, reply, Failure(message=readable(conflicts[0]))))
    if reply.failures:
        for failure in reply.failures:
            if NO_INT8_CONV.search(failure.message):
                builder = f"{BACKEND_TITLES[request.backend]} {reply.version}"
                raise MissingInt8Conv(f"{builder} cannot build {model.label}: it has no INT8 Conv. {INT8_CONV_REMEDY}.")
            if not _only_rtx_lacks(request, failure):
                raise MachineError(_explain(request, model, reply, failure))
        raise MissingOperator(_explain(request, model, reply, reply.failures[0]))


def _only_rtx_lacks(request: Request, failure: Failure) -> bool:
    stock_plugin = failure.operator.endswith("_TRT") and "Plugin not found" in failure.message
    return request.backend == "tensorrt-rtx" and (stock_plugin or MISSING_FROM_RTX.search(failure.message) is not None)


def _explain(request: Request, model: Model, reply: Reply, failure: Failure) -> str:
    if request.backend == "tensorrt-rtx":
        failure = failure.model_copy(update={"message": NO_DRIVER_SUFFIX.sub("", failure.message)})
    node, operator = failure.node or _node_named_in(failure.message, model), failure.operator
    if not operator and node in model.node:
        operator = model.node[node].op_type
    where = f" at node {node!r}" if node else ""
    if node and operator:
        where += f" ({operator})"
    remedy = next(text for pattern, text in REMEDIES.items() if re.search(pattern, failure.message, re.IGNORECASE))
    if _only_rtx_lacks(request, failure):
        remedy = "TensorRT-RTX lacks that operator: use --backend tensorrt, or export without it"
    builder = f"{BACKEND_TITLES[request.backend]} {reply.version}".strip()
    return f"{builder} cannot build {model.label}{where}: {failure.message.rstrip('.')}. {remedy}."


def _node_named_in(message: str, model: Model) -> str:
    """Returns the longest node name that stands as a word in the message, perhaps with a number, or ""."""
    for name in sorted(model.node, key=len, reverse=True):
        if re.search(rf"(?<![^\s(\[]){re.escape(name)}(?:_\d+)?(?![\w/])", message):
            return name
    return ""


def _result(request: Request, reply: Reply, messages: list[Message], engine: Path) -> BuildResult:
    weights_bytes, warnings = None, []
    for severity, text in messages:
        if found := WEIGHTS_MEMORY.match(text):
            weights_bytes = int(found[1])
        if severity == "WARNING" and readable(text) not in warnings:
            warnings.append(readable(text))
    if reply.inspector_json:
        layers = layer_list.from_inspector(reply.inspector_json)
    else:
        layers = layer_list.from_log(text for _, text in messages)
    return BuildResult(
        backend=request.backend,
        version=reply.version,
        engine=engine.name,
        profiles=request.profiles,
        compute_capabilities=request.compute_capabilities,
        dla=request.dla is not None,
        layers=layers,
        weights_bytes=weights_bytes,
        warnings=warnings,
    )
