"""Feeds in, named arrays out: the one interface to float models, simulated Q/DQ and engines."""

import sys
import threading
from contextlib import redirect_stdout
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
import onnxruntime as ort
from onnx import ModelProto

from pipeline.core.errors import InputError, MachineError, one_line
from pipeline.core.graph.model import Model, TensorSpec, is_inline
from pipeline.core.memory import MAPPED_BYTES
from pipeline.core.runtime.fixed_noise import NOISE_START, noise_start, with_fixed_noise
from pipeline.core.runtime.fp16_quantize import with_rounding_quantizers
from pipeline.core.runtime.parallel import core_count, thread_count
from pipeline.core.samples import Arrays

# A chosen bound: the graph optimizations beyond the basic level take time quadratic in the number of nodes.
MAX_OPTIMIZED_NODES = 5000
# These run even with Q/DQ rewrites off, and drop a Relu or Clip before an FP8 Q as if its range were unsigned.
QDQ_REWRITES = ("ReluQuantRewrite", "ClipQuantRewrite")
# By default the CUDA provider rounds FP32 operands to TF32's 10 bits, which is no float reference.
PROVIDER_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}
_preloading = threading.Lock()


class Runner(Protocol):
    """The interface of all runners. `infer` may be called from several threads, and its arrays belong to the caller."""

    @property
    def label(self) -> str:
        """The runner's name in reports."""

    def infer(self, feed: Arrays) -> Arrays:
        """Runs one feed, and returns the outputs by name."""


class OnnxRunner:
    """A model on ONNX Runtime. Q/DQ is simulated in float unless `integer_kernels` is set. Picklable.

    Random operators give the same noise for the same feed, in every copy of the model, unless `fresh_noise` is set.
    """

    def __init__(
        self,
        model: Model,
        label: str = "ONNX Runtime",
        device: Literal["cpu", "cuda"] = "cpu",
        integer_kernels: bool = False,
        fresh_noise: bool = False,
    ) -> None:
        self.model, self.label, self.device, self.integer_kernels = model, label, device, integer_kernels
        self.fresh_noise, self._has_fixed_noise = fresh_noise, False
        self._session: ort.InferenceSession | None = None
        self._external_weights: list[ort.OrtValue] = []
        self._lock = threading.Lock()
        # ONNX Runtime copies an initializer, and reads an input where it lies.
        self._feeds_weights = model.is_huge and device == "cpu" and not integer_kernels
        self._fed_weights: Arrays = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxRunner, (self.model, self.label, self.device, self.integer_kernels, self.fresh_noise)

    def infer(self, feed: Arrays) -> Arrays:
        with self._lock:
            self._session = self._session or self._open()
            session = self._session
        noise = {NOISE_START: noise_start(feed)} if self._has_fixed_noise else {}
        try:
            inputs = {spec.name: feed[spec.name] for spec in self.model.inputs}
            results = session.run(None, inputs | self._fed_weights | noise)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise _explain(error, f"ONNX Runtime cannot run {self.model.label} on this data") from error
        return dict(zip(self.model.output_names, results, strict=True))

    def close(self) -> None:
        """Frees the session, which holds a batch's activations. The next feed opens another."""
        self._session = None

    def output_dims(self) -> dict[str, list[int]]:
        """Returns each output's shape as the session infers it, with -1 where it is open. An unknown rank gives []."""
        outputs = self._open().get_outputs()
        return {each.name: [dim if isinstance(dim, int) else -1 for dim in each.shape] for each in outputs}

    def _open(self) -> ort.InferenceSession:
        providers = execution_providers(self.device)
        if self.device == "cuda":
            with _preloading:
                _preload_cuda_libraries()
        configured = [(name, PROVIDER_OPTIONS.get(name, {})) for name in providers]
        try:
            model = self._with_weights_as_inputs() if self._feeds_weights else self.model
            model = with_rounding_quantizers(model)
            if not self.fresh_noise:
                given, model = model, with_fixed_noise(model)
                self._has_fixed_noise = model is not given
            graph, disabled = model.skeleton().SerializeToString(), () if self.integer_kernels else QDQ_REWRITES
            session = ort.InferenceSession(graph, self._options(model), configured, disabled_optimizers=disabled)
        except Exception as error:
            raise _explain(error, f"ONNX Runtime cannot load {self.model.label}") from error
        if providers[0] not in session.get_providers():
            raise MachineError("ONNX Runtime could not start CUDA. Check the driver and cuDNN, or drop --device cuda.")
        return session

    def _with_weights_as_inputs(self) -> Model:
        model = self.model
        large = {name: array for name, array in model.weights.items() if array.nbytes >= MAPPED_BYTES}
        self._fed_weights = {name: array for name, array in large.items() if not is_inline(array)}
        proto = ModelProto()
        proto.CopyFrom(model.proto)
        for name, array in self._fed_weights.items():
            proto.graph.input.append(TensorSpec(name, array.dtype, array.shape).value_info())
        return Model(proto, {name: array for name, array in model.weights.items() if name not in self._fed_weights})

    def _options(self, model: Model) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Each thread of `parallel.in_order` works too, so the pool needs only the remaining cores.
        options.intra_op_num_threads = core_count() - thread_count() + 1
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.integer_kernels:
            options.add_session_config_entry("session.x64quantprecision", "1")
        else:  # the default rewrites Q/DQ into kernels with other arithmetic
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        if len(self.model.nodes) > MAX_OPTIMIZED_NODES and not self.integer_kernels:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        if self.model.is_huge:  # optimized and prepacked weights are further copies
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        else:  # the default order leaves the nodes that measure a tensor to the end, and so holds all tensors
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        large = {name: array for name, array in model.weights.items() if not is_inline(array)}
        self._external_weights = [
            ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array)) for array in large.values()
        ]
        if large:
            options.add_external_initializers(list(large), self._external_weights)
        return options


def execution_providers(device: str) -> list[str]:
    """Returns ONNX Runtime's execution providers for a device, in order of preference."""
    if device == "cpu":
        return ["CPUExecutionProvider"]
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        raise MachineError("--device cuda needs ONNX Runtime's CUDA provider. Install onnxruntime-gpu, or drop it.")
    return ["CUDAExecutionProvider", "CPUExecutionProvider"]


@cache
def _preload_cuda_libraries() -> None:
    """Loads CUDA and cuDNN from NVIDIA's wheels, where the CUDA provider does not look."""
    if hasattr(ort, "preload_dlls"):  # from 1.21
        with redirect_stdout(sys.stderr):  # it prints its failures, and standard output is for results
            ort.preload_dlls()


def _explain(error: Exception, what: str) -> Exception:
    if isinstance(error, MemoryError) or "Failed to allocate" in str(error) or "bad_alloc" in str(error):
        return MachineError(f"{what}: out of memory. Use a smaller input size or a larger machine.")
    return InputError(f"{what}: {one_line(error)}. Check the export, and that the data suits the model.")
