"""Fits the latency model to measured engines, and reports its error with each engine left out of the fit.

    python scripts/fit_latency.py ENGINES

ENGINES holds NAME.layers.json, NAME.profile.json and NAME.device.json for each engine, as NVIDIA's
trt-engine-explorer writes them. Engines whose name has --fit in it are fitted; the rest are only reported.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pipeline.core.engine import ELEMENT_BYTES
from pipeline.core.speed_records import GpuSpec
from pipeline.speed.fusion import GENERATIONS
from pipeline.speed.kernels import as_conv, with_fp32_output
from pipeline.speed.roofline import Kernel, Roofline

# Multiply-adds for each SM and clock, from NVIDIA's architecture whitepapers: FP32, TF32, FP16, INT8.
RATES_PER_SM = {7.5: (64, 64, 512, 1024), 8.0: (64, 512, 1024, 2048), 8.6: (128, 128, 512, 1024)}
GENERATION = GENERATIONS["8.6"]


class Measured(NamedTuple):
    """One engine's kernels, with the time of each."""

    name: str
    gpu: GpuSpec
    kernels: list[Kernel]
    milliseconds: list[float]  # under the profiler, which adds to each
    whole_ms: float  # of one inference without the profiler

    def estimate(self, roofline: Roofline) -> np.ndarray:
        """Returns the estimated time of each kernel."""
        return np.array([roofline.milliseconds(kernel, self.gpu) for kernel in self.kernels])


def read_engine_dump(stem: Path) -> Measured:
    """Reads one engine. Layers that take no time launch no kernel."""
    layers, profile, device = (
        json.loads(Path(f"{stem}.{part}.json").read_bytes()) for part in ("layers", "profile", "device")
    )
    times = {entry["name"]: entry["averageMs"] for entry in profile if "name" in entry}
    running = [layer for layer in layers["Layers"] if times.get(layer["Name"])]
    kernels = [_kernel(layer) for layer in running]
    return Measured(
        stem.name,
        _gpu(device["device_information"]),
        kernels,
        [times[layer["Name"]] for layer in running],
        device["performance_summary"]["GPU Compute Time"][2],
    )


def fit(engines: list[Measured]) -> Roofline:
    """Returns the coefficients with the least error in each profiled kernel and total. Long kernels count more."""
    launch_ms = statistics.mean(min(engine.milliseconds) for engine in engines)

    def residuals(values: np.ndarray) -> np.ndarray:
        parts = []
        for engine in engines:
            measured, estimated = np.array(engine.milliseconds), engine.estimate(Roofline(launch_ms, *values))
            parts += [
                (estimated - measured) / np.sqrt(measured * measured.sum()),
                [estimated.sum() / measured.sum() - 1],
            ]
        return np.concatenate(parts)

    least = (0, 1, 1, 1, 1)  # no kernel beats the data sheet
    return Roofline(launch_ms, *least_squares(residuals, (0.05, 2, 2, 2, 2), bounds=(least, np.inf)).x.tolist())


def without_profiler(roofline: Roofline, engines: list[Measured]) -> Roofline:
    """Returns the coefficients less what the profiler adds to each kernel of these engines."""
    added = statistics.mean((sum(engine.milliseconds) - engine.whole_ms) / len(engine.kernels) for engine in engines)
    return roofline._replace(launch_ms=roofline.launch_ms - added)


def _gpu(device: dict[str, Any]) -> GpuSpec:
    capability = device["Compute Capability"]
    fp32, tf32, fp16, int8 = (
        2e-3 * rate * device["SMs"] * device["Compute Clock Rate"] for rate in RATES_PER_SM[capability]
    )
    return GpuSpec(
        title=device["Selected Device"],
        compute_capability=str(capability),
        fp32_tflops=fp32,
        tf32_tflops=tf32,
        fp16_tflops=fp16,
        int8_tops=int8,
        bandwidth_gbs=2 * device["Memory Clock Rate"] * device["Memory Bus Width"] / 8,
    )


def _kernel(layer: dict[str, Any]) -> Kernel:
    moved = sum(map(_bytes, (*layer["Inputs"], *layer["Outputs"])))
    dtype, (batch, inputs, *sides) = _dtype(layer["Inputs"][0]), layer["Inputs"][0]["Dimensions"]
    prefix = "Conv" if layer["LayerType"] == "ConvActPool" else ""
    if f"{prefix}OutMaps" not in layer:
        is_reformat = layer["LayerType"] in ("Reformat", "Shuffle")
        return Kernel(layer["Name"], "reformat" if is_reformat else "pointwise", dtype, 0, moved)
    outputs, groups = layer[f"{prefix}OutMaps"], layer[f"{prefix}Groups"]
    weights = outputs * inputs // groups * math.prod(layer[f"{prefix}Kernel"])
    macs = weights * batch * math.prod(sides) / math.prod(layer[f"{prefix}Stride"])
    arithmetic = "tf32" if dtype == "fp32" and "tf32" in layer.get("TacticName", "") else dtype
    kernel = Kernel(layer["Name"], "layer", arithmetic, macs, moved, weights * ELEMENT_BYTES[dtype])
    kernel = as_conv(kernel, inputs // groups, outputs, groups, GENERATION)
    return with_fp32_output(kernel) if (dtype, _dtype(layer["Outputs"][0])) == ("int8", "fp32") else kernel


def _dtype(port: dict[str, Any]) -> str:
    return next(dtype for dtype in ("int8", "fp16", "fp32") if dtype in port["Format/Datatype"].lower())


def _bytes(port: dict[str, Any]) -> int:
    batch, channels, *rest = port["Dimensions"]
    return batch * GENERATION.stored_channels(channels, _dtype(port)) * math.prod(rest) * ELEMENT_BYTES[_dtype(port)]


def main(arguments: list[str] | None = None) -> None:
    """Prints the fitted coefficients and a table of errors."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", type=Path)
    parser.add_argument("--fit", default="resnet")
    args = parser.parse_args(arguments)
    stems = (Path(str(path).removesuffix(".profile.json")) for path in sorted(args.engines.glob("*.profile.json")))
    engines = [read_engine_dump(stem) for stem in stems]
    fitted = [engine for engine in engines if args.fit in engine.name]
    print(without_profiler(fit(fitted), fitted))
    print("| Engine | Sum of layers, ms | Estimate | Error | Whole engine, ms | Estimate | Error |")
    for engine in engines:
        others = [other for other in fitted if other is not engine]
        profiled = fit(others)
        cells = []
        for measured, roofline in (
            (sum(engine.milliseconds), profiled),
            (engine.whole_ms, without_profiler(profiled, others)),
        ):
            estimated = engine.estimate(roofline).sum()
            cells.append(f"{measured:.2f} | {estimated:.2f} | {estimated / measured - 1:+.0%}")
        print(f"| {engine.name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
