"""The base of both engine runners: loading, checking feeds, choosing a profile, and one inference at a time."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pipeline.core.engine import BACKEND_TITLES, Profile, Shape, ShapeRange
from pipeline.core.errors import InputError, MachineError, PipelineError, one_line
from pipeline.core.samples import Arrays
from pipeline.execution import machine
from pipeline.execution.buffers import CudaLibrary
from pipeline.execution.context import ExecutionContext, Shapes
from pipeline.execution.context_pool import ContextPool, cache_name
from pipeline.execution.dlpack import DeviceTensor, borrow, is_on_gpu
from pipeline.execution.engine_file import EngineFile, read_engine
from pipeline.execution.runtime import load_runtime
from pipeline.execution.shapes import covers, infer_in_parts, shapes_at

Self = TypeVar("Self", bound="EngineRunner")
REMEMBERED_SHAPES = 1024  # a chosen bound on the shapes whose profile is not looked up again


class EngineRunner(ABC):
    """A `Runner` for an engine file with or without Ultralytics' header, and a context manager.

    Shapes that recur are replayed as a CUDA graph, unless `cuda_graphs` is off.
    """

    name: str
    dtypes: dict[str, np.dtype]
    profiles: list[Profile]
    engine: Any = None

    def __init__(
        self, path: Path | str, plugins: Sequence[Path] = (), dla_core: int = 0, cuda_graphs: bool = True
    ) -> None:
        self._lock = threading.Lock()
        file = read_engine(Path(path))
        gpu = machine.find_gpu()
        if isinstance(gpu, str):
            raise MachineError(f"Cannot run {path}: {gpu}. Run it on a machine with an NVIDIA GPU.")
        if missing := self.lacking():
            raise MachineError(f"Cannot run {path}: {missing}.")
        self.path, self.backend, self.metadata = file.path, file.backend, file.metadata
        self.runtime = load_runtime(file.backend)
        place = f"{BACKEND_TITLES[file.backend]} {self.runtime.version} on {gpu.name}"
        self.label = f"{place}, through {self.name}"
        self._last: ExecutionContext | None = None  # of the last inference, if that succeeded
        self._has_run = False
        self.runtime.errors.clear()
        self.runtime.load_plugins(plugins)
        try:
            self._cuda = self._connect()
        except PipelineError:
            raise
        except Exception as error:
            raise self._explained("load", error) from error
        with self._on_gpu("load"):
            engine = self._load(file, dla_core)
            is_dynamic = len(self.profiles) > 1 or any(each.min != each.max for each in self.profiles[0].values())
            rtx_cache = cache_name(file.engine, place) if file.backend == "tensorrt-rtx" else None
            self._contexts = ContextPool(
                self.runtime, engine, self._cuda, self.dtypes, is_dynamic, cuda_graphs, rtx_cache
            )
            self.engine = engine

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self.engine is not None and not sys.is_finalizing():
            with suppress(PipelineError):
                self.close()

    @property
    def replays_graph(self) -> bool:
        """Whether the last inference or timing was the launch of a CUDA graph."""
        return self._last is not None and self._last.graph is not None

    def infer(self, feed: Mapping[str, Any], profile: int | None = None) -> Arrays:
        """Runs one inference and returns the outputs by name.

        An input is an array, or a tensor on the GPU that has `__dlpack__`. A batch whose size alone is outside every
        profile is split, or padded with repeated rows.
        """
        with self._lock:
            self._check_call(feed)
            return self._infer({name: self._typed(name, feed[name]) for name in self.input_names}, profile)

    def infer_filled(self, shapes: dict[str, Shape], fill: Callable[[Arrays], None]) -> Arrays:
        """Runs one inference on inputs of these shapes, which `fill` writes straight into pinned memory.

        It must write every element, keep none of the arrays, and not call this runner.
        """
        with self._lock:
            self._check_call(shapes)
            ordered = tuple(tuple(shapes[name]) for name in self.input_names)
            profile = self._profile_for(ordered)
            if profile is None:
                feed = {name: np.empty(shapes[name], self.dtypes[name]) for name in self.input_names}
                fill(feed)
                return self._infer(feed)
            with self._on_gpu("run"):
                context, pinned = self._prepare(profile, ordered)
            fill(pinned)  # what it raises is the caller's own
            with self._on_gpu("run"):
                return self._run(context, {})

    def time_runs(self, runs: int) -> list[float]:
        """Repeats the last inference without its copies, and returns the GPU's milliseconds for each run."""
        with self._lock:
            if self._last is None:
                raise InputError(f"The runner of {self.path} has no inference to time. Call `infer` first.")
            with self._on_gpu("time"):
                return self._last.time(runs)

    def close(self) -> None:
        """Releases the engine and its GPU memory. A second call does nothing."""
        with self._lock:
            if self.engine is None:
                return
            self.engine = self._last = None
            with self._on_gpu("close"):
                self._contexts.close()
                self._loader = None  # after the engine that it loaded

    @staticmethod
    @abstractmethod
    def lacking() -> str | None:
        """Returns a message on the dependency that this runner is missing, or None."""

    @abstractmethod
    def _connect(self) -> CudaLibrary: ...

    def _load(self, file: EngineFile, dla_core: int) -> Any:
        trt = self.runtime.trt
        self._loader = trt.Runtime(self.runtime.logger)
        if dla_core:
            self._loader.DLA_core = dla_core
        engine = self._loader.deserialize_cuda_engine(file.engine)
        if engine is None:
            raise MachineError(
                f"{BACKEND_TITLES[self.backend]} {self.runtime.version} cannot load {self.path}: "
                f"{self.runtime.take_errors()}. An engine runs only on the TensorRT version and the kind of GPU "
                "that it was built for: build it again here. Check the driver and --plugin too."
            )
        self.dtypes = {}
        self.input_names: list[str] = []
        self.output_names: list[str] = []
        self._host_inputs: list[str] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            self.dtypes[name] = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
                self.output_names.append(name)
                continue
            self.input_names.append(name)
            if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
                self._host_inputs.append(name)
        count = engine.num_optimization_profiles
        self.profiles = [_read_profile(engine, self.input_names, index) for index in range(count)]
        self._profile_for = lru_cache(REMEMBERED_SHAPES)(partial(_best_profile, self.profiles, self.input_names))
        return engine

    def _check_call(self, given: Mapping[str, object]) -> None:
        if self.engine is None:
            raise InputError(f"The runner of {self.path} is closed. Open it again.")
        for name in self.input_names:
            if name not in given:
                raise InputError(
                    f"{self.path} needs input {name!r}, but got {list(given)}. Check that it is this model's."
                )

    def _typed(self, name: str, value: Any) -> np.ndarray | DeviceTensor:
        """Checks an input's type. An array is converted as it is copied: TensorRT 8.6 takes int64 as int32."""
        dtype = self.dtypes[name]
        if is_on_gpu(value):
            subject = f"Input {name!r} of {self.path}"
            if name in self._host_inputs:
                raise InputError(f"{subject} decides shapes, so TensorRT reads it on the host. Give a NumPy array.")
            return borrow(value, dtype, self._contexts.stream.handle, subject)
        try:
            array = np.asarray(value)
        except TypeError as error:
            raise InputError(f"Input {name!r} of {self.path} is no array: {one_line(error)}. Convert it.") from error
        if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "same_kind"):
            raise InputError(
                f"Input {name!r} of {self.path} has the wrong type: it is {array.dtype}, "
                f"and the engine takes {dtype}. Convert it."
            )
        return array

    def _infer(self, feed: dict[str, Any], profile: int | None = None) -> Arrays:
        shapes = tuple(value.shape for value in feed.values())
        if profile is None:
            profile = self._profile_for(shapes)
        if profile is None:
            return infer_in_parts(self._infer, feed, self.profiles, self.path)
        with self._on_gpu("run"):
            context, pinned = self._prepare(profile, shapes)
            on_gpu = {}
            for name, value in feed.items():
                if isinstance(value, DeviceTensor):
                    on_gpu[name] = value
                else:
                    pinned[name][...] = value
            return self._run(context, on_gpu)

    def _prepare(self, profile: int, shapes: Shapes) -> tuple[ExecutionContext, Arrays]:
        self._last = None
        context = self._contexts.context_for(profile, shapes)
        return context, context.prepare(profile, shapes)

    def _run(self, context: ExecutionContext, on_gpu: dict[str, DeviceTensor]) -> Arrays:
        outputs = context.run(on_gpu)
        self._last = context
        if not self._has_run:  # a server may never close its runner
            self._has_run = True
            self._contexts.save_kernels()
        return outputs

    @contextmanager
    def _on_gpu(self, verb: str) -> Iterator[None]:
        """Makes the CUDA context current for the calling thread, which may be any, and explains failures."""
        try:
            self._cuda.push()
            try:
                yield
            finally:
                self._cuda.pop()
        except PipelineError:
            raise
        except Exception as error:  # TensorRT, Polygraphy and pycuda share no base class
            raise self._explained(verb, error) from error

    def _explained(self, verb: str, error: Exception) -> MachineError:
        detail = f" ({self.runtime.take_errors()})" if self.runtime.errors else ""
        return MachineError(
            f"Cannot {verb} {self.path} through {self.name}: {one_line(error)}{detail}. "
            "Check that the GPU has memory free; `trt-pipeline doctor` tests the installation."
        )


def _read_profile(engine: Any, input_names: list[str], index: int) -> Profile:
    """Returns one optimization profile, static inputs included."""
    profile = {}
    for name in input_names:
        shape = tuple(engine.get_tensor_shape(name))
        points = engine.get_tensor_profile_shape(name, index) if -1 in shape else [shape] * 3
        min_shape, opt_shape, max_shape = map(tuple, points)
        profile[name] = ShapeRange(min=min_shape, opt=opt_shape, max=max_shape)
    return profile


def _best_profile(profiles: list[Profile], input_names: list[str], shapes: Shapes) -> int | None:
    """Returns the index of a profile whose opt shapes are these, else of the first that covers them."""
    named = dict(zip(input_names, shapes, strict=True))
    covering = [index for index, profile in enumerate(profiles) if covers(profile, named)]
    for index in covering:
        if shapes_at(profiles[index], "opt") == named:
            return index
    return covering[0] if covering else None
