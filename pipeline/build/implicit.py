"""Calibrators for TensorRT's implicit quantization, which 8.6 and 10 have and 11 and RTX lack."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import write_atomic
from pipeline.execution import cudart
from pipeline.execution.runtime import Runtime, load_runtime

Feed = dict[str, Any]  # named arrays; NumPy is not imported here, to keep the builder's process quick to start


def entropy_calibrator(batches: Iterable[Any], cache: Path | None = None) -> Any:
    """Returns a `tensorrt.IInt8EntropyCalibrator2` over a data source, for a build of your own.

    A `cache` that exists is used in place of the data; otherwise it is written. Build inside `with calibrator:`,
    which frees its buffers and raises what went wrong: TensorRT only prints an exception from a calibrator.
    """
    cached = cache.read_bytes() if cache and cache.is_file() else None
    calibrator = _calibrator(load_runtime("tensorrt"), _of_one_shape(batches), cached, cache)
    if not cached and not cudart.load_cudart():
        raise MachineError(f"Cannot send calibration data to the GPU: {cudart.MISSING}.")
    return calibrator


def cache_calibrator(runtime: Runtime, cache_text: str) -> Any:
    """Returns a calibrator that gives TensorRT precomputed scales and no data.

    The cache's header is rewritten, because TensorRT ignores a cache of another version.
    """
    major, minor, patch = runtime.release
    version = major * (1000 if major < 10 else 10000) + minor * 100 + patch
    scales = cache_text.partition("\n")[2]
    return _calibrator(runtime, iter(()), f"TRT-{version}-EntropyCalibration2\n{scales}".encode(), None)


def _of_one_shape(batches: Iterable[Any]) -> Iterator[Feed]:
    first = None
    for batch in batches:
        shapes = {name: array.shape for name, array in batch.feed.items()}
        first = first or shapes
        if shapes != first:
            raise InputError(
                f"Implicit calibration needs batches of one shape, but {batch.samples[0].name} gives {shapes} "
                f"after {first}. Use batches of one sample, and one input size."
            )
        yield batch.feed


def _calibrator(runtime: Runtime, feeds: Iterator[Feed], cached: bytes | None, cache: Path | None) -> Any:
    if not hasattr(runtime.trt, "IInt8EntropyCalibrator2"):
        raise MachineError(
            f"TensorRT {runtime.version} has no calibrator, so it takes neither calibration data nor a cache. "
            "Build the Q/DQ model that `quantize --target tensorrt` writes, or use TensorRT 8.6 or 10."
        )
    from polygraphy.cuda import DeviceArray

    base = runtime.trt.IInt8EntropyCalibrator2

    class Calibrator(base):  # type: ignore[misc,valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.buffers: dict[str, Any] = {}
            self.failure: Exception | None = None

        def get_batch_size(self) -> int:
            return 1  # the batch is part of the input's shape

        def get_batch(self, names: list[str]) -> list[int] | None:
            try:
                feed = next(feeds, None)
                return None if feed is None else [self._upload(name, feed[name]) for name in names]
            except Exception as error:
                self.failure = error
                return None

        def read_calibration_cache(self) -> bytes | None:
            return cached

        def write_calibration_cache(self, content: Any) -> None:
            if cache and not self.failure:  # scales from part of the data would be trusted next time
                write_atomic(cache, bytes(content))

        def _upload(self, name: str, array: Any) -> int:
            narrow = array.dtype == "int64" and runtime.release < (10,)  # 8.6 binds int64 inputs as int32
            raw = array.astype("int32" if narrow else array.dtype, order="C").reshape(-1).view("uint8")
            if name not in self.buffers:
                self.buffers[name] = DeviceArray.raw(raw.shape)
            return int(self.buffers[name].copy_from(raw).ptr)

        def __enter__(self) -> "Calibrator":
            return self

        def __exit__(self, *_: object) -> None:
            while self.buffers:
                self.buffers.popitem()[1].free()
            if self.failure:
                raise self.failure

    return Calibrator()
