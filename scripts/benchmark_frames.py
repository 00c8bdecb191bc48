"""Times `predict` outside the runtime's call, beside Ultralytics and beside the least that the host must do.

    python scripts/benchmark_frames.py RELEASE IMAGE_FOLDER
    python scripts/benchmark_frames.py RELEASE TEXT_TABLE

Ultralytics is timed on the release's float model, where it is installed and the model is one of its exports.
Every figure is a median in milliseconds. All three run in turns, on the same decoded inputs.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import trt_pipeline
from pipeline.core.options import DataOptions
from pipeline.core.recipe import Recipe
from pipeline.data.text.tables import read_text_rows
from pipeline.serving.inputs import pictures
from pipeline.serving.predictor import Predictor
from pipeline.serving.preparing import host_pixels

INPUTS, ROUNDS = 48, 3
Timer = Callable[[Any], float]  # the seconds that one input takes


def outside(call: Callable[[Any], object], owner: Any, *methods: str) -> Timer:
    """Returns a timer of `call` that leaves out the time inside these methods of `owner`."""
    inside = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            inside[0] += time.perf_counter() - start
            return result

        return run

    for name in methods:
        setattr(owner, name, timed(getattr(owner, name)))

    def seconds(given: Any) -> float:
        inside[0] = 0
        start = time.perf_counter()
        call(given)
        return time.perf_counter() - start - inside[0]

    return seconds


def floor_of(predictor: Predictor) -> Timer:
    """Returns a timer of one resize into uint8, or of the tokenizer, just after the runtime has cooled the caches."""
    tokenizing, pixels = predictor.deployment.tokenizing, predictor.route.interface.preprocessing
    if tokenizing:
        return outside(tokenizing.tokenizer.encode, None)
    assert pixels is not None
    canvas = np.empty(pixels.shape[1:], np.uint8)
    return outside(lambda image: pixels.write_into(canvas, image), None)


def ultralytics_of(release: Path, predictor: Predictor, image: np.ndarray) -> Timer | None:
    """Returns a timer of Ultralytics' `predict`, which is given BGR as it expects."""
    model = predictor.release.model
    if not find_spec("ultralytics") or model is None or "Ultralytics" not in model.metadata.get("author", ""):
        return None
    from ultralytics import YOLO

    peer = YOLO(str(release / "model.float.onnx"), task=model.metadata["task"])
    peer.predict(image, verbose=False)
    timer = outside(
        lambda bgr: peer.predict(bgr, verbose=False), peer.predictor.model.session, "run", "run_with_iobinding"
    )
    return lambda rgb: timer(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))


def with_masks(predictor: Predictor) -> Callable[[Any], object]:
    """Returns a call that also draws every mask at the image's size."""
    return lambda image: [each.mask for each in predictor.predict(image)[0].detections]  # type: ignore[union-attr]


def medians(timers: dict[str, Timer], inputs: Sequence[Any]) -> str:
    """Returns each timer's median."""
    taken: dict[str, list[float]] = {name: [] for name in timers}
    for given in [inputs[0], *list(inputs) * ROUNDS]:
        for name, timer in timers.items():
            taken[name].append(timer(given))
    return ", ".join(f"{name} {1000 * statistics.median(seconds[1:]):.3f}" for name, seconds in taken.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path)
    parser.add_argument("inputs", type=Path)
    options = parser.parse_args()
    predictor = trt_pipeline.load(options.release)
    if predictor.route.engine:
        parser.error("An engine runs here, so use `trt-pipeline bench`.")
    runner = predictor.route.runner
    timers = {"predict": outside(predictor.predict, runner, "infer"), "floor": floor_of(predictor)}
    if predictor.deployment.tokenizing:
        rows = read_text_rows(options.inputs, Recipe().view(DataOptions))[:INPUTS]
        print("texts:", medians(timers, [row.texts[0] for row in rows]))
        return
    images = [host_pixels(picture) for picture in islice(pictures(options.inputs), INPUTS)]
    if predictor.task and predictor.task.name == "segment":
        timers["with masks"] = outside(with_masks(predictor), runner, "infer")
    if peer := ultralytics_of(options.release, predictor, images[0]):
        timers["Ultralytics"] = peer
    print("images:", medians(timers, images))
    print("1080p:", medians(timers, [cv2.resize(image, (1920, 1080)) for image in images]))


if __name__ == "__main__":
    main()
