"""Calibrators for TensorRT's implicit quantization, which 8.6 and 10 have and 11 and RTX lack."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import write_atomic
from pipeline.execution import driver
from pipeline.execution.runtime import Runtime, load_runtime

Feed = dict[str, Any]  # named arrays; NumPy is not imported here, to keep the builder's process quick to start


def entropy_calibrator(batches: Iterable[Any], cache: Path | None = None) -> Any:
    """Returns a `tensorrt.IInt8EntropyCalibrator2` over a data source, for a build of your own.

    A `cache` that exists is used in place of the data; otherwise it is written. Build inside `with calibrator:`,
    which frees its buffers and raises what went wrong: TensorRT only prints an exception from a calibrator.
    """
    runtime = load_runtime("tensorrt")
    failures: list[Exception] = []
    base: Any = type(_calibrator(runtime, _feeds(runtime, batches, failures), cache))
    if not (cache and cache.is_file()) and not driver.load_cudart():
        raise MachineError(f"Cannot send calibration data to the GPU: {driver.CUDART_MISSING}.")

    class Calibrator(base):
        """Polygraphy's takes any failure for the end of the data, and would keep scales from a part of it."""

        def write_calibration_cache(self, content: Any) -> None:
            if cache and not failures:
                write_atomic(cache, bytes(content))

        def __exit__(self, *_: object) -> None:
            self.free()
            if failures:
                raise failures[-1]

    return Calibrator()


def cache_calibrator(runtime: Runtime, cache_text: str, file: Path) -> Any:
    """Returns a calibrator that gives TensorRT precomputed scales, through this file, and no data.

    The cache's header is rewritten, because TensorRT ignores a cache of another version.
    """
    major, minor, patch = runtime.release
    version = major * (1000 if major < 10 else 10000) + minor * 100 + patch
    scales = cache_text.partition("\n")[2]
    file.write_bytes(f"TRT-{version}-EntropyCalibration2\n{scales}".encode())
    return _calibrator(runtime, (), file)


def _calibrator(runtime: Runtime, feeds: Iterable[Feed], cache: Path | None) -> Any:
    if not hasattr(runtime.trt, "IInt8EntropyCalibrator2"):
        raise MachineError(
            f"TensorRT {runtime.version} has no calibrator, so it takes neither calibration data nor a cache. "
            "Build the Q/DQ model that `quantize --target tensorrt` writes, or use TensorRT 8.6 or 10."
        )
    from polygraphy.backend.trt import Calibrator

    return Calibrator(feeds, cache)


def _feeds(runtime: Runtime, batches: Iterable[Any], failures: list[Exception]) -> Iterator[Feed]:
    """Yields the batches as TensorRT binds them. `failures` is empty only before the first and after the last."""
    failures.append(MachineError("Calibration stopped before the end of the data. Free the GPU's memory."))
    try:
        for feed in _of_one_shape(batches):
            if runtime.release < (10,):  # 8.6 binds int64 inputs as int32
                feed = {name: each.astype("int32") if each.dtype == "int64" else each for name, each in feed.items()}
            yield feed
        failures.clear()
    except Exception as error:
        failures.append(error)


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
