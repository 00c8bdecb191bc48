"""An engine's execution contexts: one for each recent set of input shapes, as each CUDA graph needs its own."""

import hashlib
import zlib
from collections import OrderedDict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from pipeline.core.errors import MachineError
from pipeline.core.files import hash_values, write_atomic
from pipeline.execution.buffers import Buffers, CudaLibrary
from pipeline.execution.context import ExecutionContext, Shapes, check
from pipeline.execution.driver import Stream
from pipeline.execution.runtime import Runtime

MAX_CONTEXTS = 8  # chosen: one for each size of the default batch range
# 8.6 allows one context for each profile, and 10.0 lacks the calls with which several share their memory.
FIRST_WITH_SHARED_CONTEXTS = (10, 1)
KEPT_FILES = 32  # a chosen bound: every build is a new engine, and --tune makes several
DIGEST_BYTES = hashlib.sha256().digest_size
NO_USABLE_FOLDER = (OSError, MachineError, RuntimeError)  # the last is for a user without a home


class ContextPool:
    """The contexts, and all that they share: the stream, the buffers, the activation memory and RTX's kernels.

    They can share these because one inference runs at a time.
    """

    def __init__(
        self,
        runtime: Runtime,
        engine: Any,
        cuda: CudaLibrary,
        dtypes: dict[str, np.dtype],
        is_dynamic: bool,
        cuda_graphs: bool,
        rtx_cache: str | None,
    ) -> None:
        self._runtime, self._engine, self._cuda_graphs = runtime, engine, cuda_graphs
        can_share = runtime.backend == "tensorrt-rtx" or runtime.release >= FIRST_WITH_SHARED_CONTEXTS
        self._limit = MAX_CONTEXTS if is_dynamic and cuda_graphs and can_share else 1
        self._recent: OrderedDict[tuple[int, Shapes], ExecutionContext] = OrderedDict()
        self._config: Any = None
        self._kernels: RuntimeCache | None = None
        with ExitStack() as resources:
            self.stream = Stream()
            resources.callback(self.stream.close)
            self._buffers = Buffers(cuda, dtypes)
            resources.callback(self._buffers.close)
            if self._limit > 1:
                self._activations = cuda.allocate(max(engine.device_memory_size_v2, 1))
                resources.callback(cuda.free, self._activations)
            if rtx_cache:
                self._configure_rtx(rtx_cache)
            self._resources = resources
            self._unused = [self._new_context()]  # now, so that a lack of memory shows at loading
            self._resources = resources.pop_all()

    def context_for(self, profile: int, shapes: Shapes) -> ExecutionContext:
        """Returns the context that last ran these shapes, or a new one, or the one that has gone unused for longest."""
        key = (profile, shapes)
        if key in self._recent:
            self._recent.move_to_end(key)
        elif self._unused:
            self._recent[key] = self._unused.pop()
        elif len(self._recent) < self._limit:
            self._recent[key] = self._new_context()
        else:
            _, self._recent[key] = self._recent.popitem(last=False)
        return self._recent[key]

    def save_kernels(self) -> None:
        """Keeps what TensorRT-RTX has compiled so far for the next load."""
        if self._kernels:
            self._kernels.save()

    def close(self) -> None:
        """Frees everything, the contexts first."""
        try:
            with self._resources:
                self.save_kernels()
        finally:
            self._config = None
            self._kernels = None
            self._engine = None

    def _configure_rtx(self, cache: str) -> None:
        trt = self._runtime.trt
        self._config = self._engine.create_runtime_config()
        check(self._config, "create_runtime_config")
        # By default a generic kernel runs while the shape's own compiles, and a graph would keep the generic one.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = eager
        self._config.set_execution_context_allocation_strategy(self._allocation_strategy())
        self._kernels = RuntimeCache(self._config, cache)
        self._runtime.errors.clear()  # of a cache that it refused

    def _allocation_strategy(self) -> Any:
        strategies = self._runtime.trt.ExecutionContextAllocationStrategy
        return strategies.USER_MANAGED if self._limit > 1 else strategies.STATIC

    def _new_context(self) -> ExecutionContext:
        if self._config is not None:
            context = self._engine.create_execution_context(self._config)
        elif self._limit > 1:
            context = self._engine.create_execution_context(self._allocation_strategy())
        else:
            context = self._engine.create_execution_context()
        check(context, "create_execution_context")
        # Engines are built with every detail for the audit, which would slow each plain launch.
        context.nvtx_verbosity = self._runtime.trt.ProfilingVerbosity.NONE
        if self._limit > 1:
            context.set_device_memory(self._activations, self._engine.device_memory_size_v2)
        wrapped = ExecutionContext(self._runtime, self._engine, context, self._buffers, self.stream, self._cuda_graphs)
        self._resources.callback(wrapped.close)
        return wrapped


def cache_name(engine: bytes, machine: str) -> str:
    """Returns the name of an engine's cache on a runtime and GPU. A clash only costs time, so a quick hash serves."""
    return f"{hash_values(zlib.crc32(engine), len(engine), machine)}.cache"


class RuntimeCache:
    """An IRuntimeCache and its file. Where that is damaged or cannot be written, kernels are compiled again."""

    def __init__(self, config: Any, name: str) -> None:
        self._name, self._digest = name, b""
        self._cache = config.create_runtime_cache()  # the config does not keep it alive
        with suppress(*NO_USABLE_FOLDER):
            self._load()
        config.set_runtime_cache(self._cache)

    @property
    def _path(self) -> Path:
        return platformdirs.user_cache_path("trt-pipeline", appauthor=False) / "rtx" / self._name

    def save(self) -> None:
        """Writes the file if it lacks kernels, and deletes those that have gone unused for longest."""
        serialized = self._cache.serialize()
        if serialized is None:
            return
        content = bytes(serialized)
        digest = hashlib.sha256(content).digest()
        if digest == self._digest:
            return
        with suppress(*NO_USABLE_FOLDER):
            write_atomic(self._path, digest + content)
            self._digest = digest
            files = sorted(self._path.parent.glob("*.cache"), key=lambda path: path.stat().st_mtime)
            for path in files[:-KEPT_FILES]:
                path.unlink()

    def _load(self) -> None:
        stored = self._path.read_bytes()
        digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        # TensorRT checks that the cache suits this machine. The digest keeps damaged code from the GPU.
        if hashlib.sha256(content).digest() == digest and self._cache.deserialize(content):
            self._digest = digest
            self._path.touch()
