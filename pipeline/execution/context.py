"""One execution context, set to one profile and one set of input shapes, and the CUDA graph that replays it."""

from typing import Any

from pipeline.core.engine import Shape
from pipeline.core.samples import Arrays
from pipeline.execution.buffers import Buffers, Tensor, output_allocator
from pipeline.execution.dlpack import DeviceTensor
from pipeline.execution.driver import Stream
from pipeline.execution.runtime import Runtime

# TensorRT needs one, in which it finishes its work on new shapes. The second spares a capture for a rare shape.
PLAIN_RUNS_BEFORE_CAPTURE = 2
Shapes = tuple[Shape, ...]  # of an engine's inputs, in their order
Copies = tuple[tuple[int, int, int], ...]  # target, source and size


def check(succeeded: object, call: str) -> None:
    """Raises if a TensorRT call returned failure."""
    if not succeeded:
        raise RuntimeError(f"{call} failed")


class ExecutionContext:
    """Runs inferences on one context: `prepare`, write the inputs, then `run`.

    A graph holds the context's state and every address as they were at its capture, so it goes when either changes.
    """

    def __init__(
        self, runtime: Runtime, engine: Any, context: Any, buffers: Buffers, stream: Stream, cuda_graphs: bool
    ) -> None:
        trt = runtime.trt
        self._runtime, self._context, self._buffers, self._stream = runtime, context, buffers, stream
        self._input_names: list[str] = []
        self._output_names: list[str] = []
        self._on_host: set[str] = set()  # shape tensors, which TensorRT reads and writes as it enqueues
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self._input_names if is_input else self._output_names).append(name)
            if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
                self._on_host.add(name)
        self._cuda_graphs = cuda_graphs and not self._on_host
        self._allocator = output_allocator(trt, buffers)
        self._active_profile = self._profile = 0
        self._shapes: Shapes = ()
        self._bound_generation: int | None = None  # of the buffers, once the context has their addresses
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}  # without those whose shape depends on the data
        self._uploads: Copies = ()
        self._downloads: Copies = ()
        self.graph: int | None = None
        self._graph_copies: tuple[Copies, Copies] = ((), ())
        self._plain_runs = 0
        self._may_capture = False

    def prepare(self, profile: int, shapes: Shapes) -> Arrays:
        """Returns the pinned arrays that the next `run` reads its inputs from."""
        if self._bound_generation != self._buffers.generation or profile != self._profile or shapes != self._shapes:
            self._bound_generation = None
            self._profile, self._shapes = profile, shapes
            for name, shape in zip(self._input_names, shapes, strict=True):
                self._inputs[name] = self._buffers.tensor(name, shape)
        return {name: tensor.array for name, tensor in self._inputs.items()}

    def run(self, on_gpu: dict[str, DeviceTensor]) -> Arrays:
        """Runs one inference and returns copies of its outputs. The inputs in `on_gpu` replace their pinned arrays."""
        try:
            if self._bound_generation is None or self._on_host:  # a shape tensor's values may have changed
                self._bind()
            uploads = self._uploads
            if on_gpu:
                self._gather(on_gpu)
                uploads = self._uploads_except(on_gpu)
            self._choose_copies(uploads, self._downloads)
            if self._plain_runs >= PLAIN_RUNS_BEFORE_CAPTURE:
                self._capture()
            self._launch()
            outputs = self._outputs
            if len(outputs) < len(self._output_names):
                outputs = outputs | self._download_data_dependent()
        finally:
            self._stream.synchronize()  # after a failure too: a copy may be reading the caller's tensor
        return {name: outputs[name].array.copy() for name in self._output_names}

    def time(self, runs: int) -> list[float]:
        """Repeats the last `run` without its copies, and returns the GPU's milliseconds for each repeat."""
        self._choose_copies((), ())
        self._capture()
        return self._stream.time(self._launch, runs)

    def close(self) -> None:
        """Frees the graph, and then the context that it refers to."""
        try:
            self._drop_graph()
        finally:
            self._context = None

    def _bind(self) -> None:
        self._drop_graph()
        self._bound_generation = None
        context = self._context
        if self._profile != self._active_profile:
            changed = context.set_optimization_profile_async(self._profile, self._stream.handle)
            check(changed, "set_optimization_profile_async")
            self._active_profile = self._profile
        for name, tensor in self._inputs.items():
            check(context.set_input_shape(name, tensor.array.shape), f"set_input_shape of {name!r}")
            self._set_address(name, tensor)
        self._outputs = {}
        downloads = []
        for name in self._output_names:
            shape = tuple(context.get_tensor_shape(name))
            if -1 in shape:
                check(context.set_output_allocator(name, self._allocator), f"set_output_allocator of {name!r}")
                continue
            self._outputs[name] = tensor = self._buffers.tensor(name, shape)
            self._set_address(name, tensor)
            if name not in self._on_host:
                downloads.append((tensor.host, tensor.device, tensor.array.nbytes))
        self._uploads, self._downloads = self._uploads_except({}), tuple(downloads)
        self._may_capture = self._cuda_graphs and len(self._outputs) == len(self._output_names)
        self._bound_generation = self._buffers.generation

    def _set_address(self, name: str, tensor: Tensor) -> None:
        address = tensor.host if name in self._on_host else tensor.device
        check(self._context.set_tensor_address(name, address), f"set_tensor_address of {name!r}")

    def _uploads_except(self, on_gpu: dict[str, DeviceTensor]) -> Copies:
        uploads = []
        for name, tensor in self._inputs.items():
            if name not in on_gpu and name not in self._on_host:
                uploads.append((tensor.device, tensor.host, tensor.array.nbytes))
        return tuple(uploads)

    def _gather(self, on_gpu: dict[str, DeviceTensor]) -> None:
        """Copies tensors within the GPU. Their addresses change with each call, so this stays outside the graph."""
        for name, tensor in on_gpu.items():
            target = self._inputs[name].device
            for source, size in tensor.pieces:
                self._stream.copy(target, source, size)
                target += size

    def _choose_copies(self, uploads: Copies, downloads: Copies) -> None:
        if (uploads, downloads) != self._graph_copies:
            self._drop_graph()
            self._graph_copies = (uploads, downloads)

    def _launch(self) -> None:
        if self.graph is not None:
            self._stream.launch(self.graph)
        else:
            self._enqueue()
            self._plain_runs += 1

    def _enqueue(self) -> None:
        uploads, downloads = self._graph_copies
        for copy in uploads:
            self._stream.copy(*copy)
        self._allocator.shapes.clear()
        self._allocator.failure = None
        launched = self._context.execute_async_v3(self._stream.handle)
        if self._allocator.failure:
            raise self._allocator.failure
        check(launched, "execute_async_v3")
        for copy in downloads:
            self._stream.copy(*copy)

    def _capture(self) -> None:
        """Loops, data-dependent shapes inside the engine and the DLA make this fail. It is then not tried again."""
        if self.graph is not None or not self._may_capture:
            return
        if self._runtime.backend == "tensorrt" or self._context.is_stream_capturable(self._stream.handle):
            try:
                self.graph = self._stream.capture(self._enqueue)
            except RuntimeError:
                self._runtime.errors.clear()
        self._may_capture = self.graph is not None

    def _drop_graph(self) -> None:
        graph, self.graph = self.graph, None
        self._plain_runs = 0
        if graph is not None:
            self._stream.destroy_graph(graph)

    def _download_data_dependent(self) -> dict[str, Tensor]:
        self._stream.synchronize()  # TensorRT may report the shapes as late as this
        outputs = {}
        for name in self._output_names:
            if name not in self._outputs:
                check(name in self._allocator.shapes, f"notify_shape of {name!r}")
                outputs[name] = tensor = self._buffers.tensor(name, self._allocator.shapes[name])
                if name not in self._on_host:
                    self._stream.copy(tensor.host, tensor.device, tensor.array.nbytes)
        return outputs
