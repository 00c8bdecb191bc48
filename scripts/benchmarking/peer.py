"""Quantizes with ModelOpt or ONNX Runtime: symmetric INT8, weights per channel, FP32 elsewhere.

Runs in the peer's own environment, so it imports nothing of trt-pipeline.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]


class FeedFolder:
    """What feeds.py wrote, as the calibration data reader that both peers take."""

    def __init__(self, folder: Path) -> None:
        self.names = json.loads((folder / "index.json").read_text("utf-8"))["inputs"]
        self.files = sorted(folder.glob("*.npz"))
        self.rewind()

    def __iter__(self) -> Iterator[Feed]:
        for path in self.files:
            with np.load(path) as arrays:
                yield {name: arrays[f"arr_{at}"] for at, name in enumerate(self.names)}

    def get_next(self) -> Feed | None:
        return next(self._pending, None)

    def get_first(self) -> Feed:
        return next(iter(self))

    def rewind(self) -> None:
        self._pending = iter(self)

    def joined(self) -> Feed | None:
        """Each input's arrays end to end, if their shapes allow it."""
        first = self.get_first()
        whole = {name: np.empty((len(self.files), *array.shape), array.dtype) for name, array in first.items()}
        for at, feed in enumerate(self):
            for name, array in feed.items():
                if not array.shape or array.shape != first[name].shape:
                    return None
                whole[name][at] = array
        return {name: array.reshape(-1, *array.shape[2:]) for name, array in whole.items()}


def run_modelopt(options: argparse.Namespace, feeds: FeedFolder) -> None:
    from modelopt.onnx.quantization import quantize

    data: dict[str, Any] = {"calibration_data_reader": feeds}
    if (joined := feeds.joined()) is not None:  # its documented way to take data
        shapes = (f"{name}:{'x'.join(map(str, array.shape))}" for name, array in feeds.get_first().items())
        data = {"calibration_data": joined, "calibration_shapes": ",".join(shapes)}
    quantize(
        str(options.model),
        output_path=str(options.out),
        calibration_method=options.method,
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        nodes_to_exclude=options.exclude,
        **data,
    )


def run_onnxruntime(options: argparse.Namespace, feeds: FeedFolder) -> None:
    from onnxruntime.quantization import quantize_static

    settings: dict[str, Any] = {"ActivationSymmetric": True, "QuantizeBias": False}  # as TensorRT needs them
    weighted = ["Conv", "Gemm", "MatMul"] if options.weighted_only else None
    if weighted:
        settings["OpTypesToExcludeOutputQuantization"] = weighted
    quantize_static(
        str(options.model),
        str(options.out),
        feeds,
        per_channel=True,
        op_types_to_quantize=weighted,
        calibration_providers=["CPUExecutionProvider"],
        extra_options=settings,
    )


def main() -> None:
    tools = {"modelopt": run_modelopt, "onnxruntime": run_onnxruntime}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    for name in ("model", "feeds", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--method")
    parser.add_argument("--exclude", nargs="+")
    parser.add_argument("--weighted-only", action="store_true")
    options = parser.parse_args()
    tools[options.tool](options, FeedFolder(options.feeds))


if __name__ == "__main__":
    main()
