"""Running a release with the preprocessing and decoding that its gate used."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from pipeline.core.errors import InputError, MachineError, PipelineError
from pipeline.core.graph.model import TensorSpec
from pipeline.core.options import EngineOptions
from pipeline.core.recipe import Evidence
from pipeline.core.runtime.parallel import overlapped
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Arrays, Batch, Sample
from pipeline.data.arrays.feeds import as_input_type, check_numeric, fits, to_numpy, wrong_shape
from pipeline.execution.dlpack import is_on_gpu
from pipeline.execution.shapes import any_covers
from pipeline.serving.inputs import Picture, as_rgb, pictures
from pipeline.serving.modalities import modality_of
from pipeline.serving.opening import OpenedRelease, recognized_task, stored_task
from pipeline.serving.preparing import (
    PreparedInput,
    batches,
    host_pixels,
    prepared_picture,
    restored_in_tiles,
)
from pipeline.serving.results import (
    Classes,
    DetectionFilter,
    DetectionResult,
    Prediction,
    RestoreResult,
    checked_limits,
    detections_of,
    result_of,
)
from pipeline.serving.route import FoundEngine, Route
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import MAX_DETECTIONS
from pipeline.tasks.detection.layouts.rows import CandidatesHead
from pipeline.tasks.images import sides_of
from pipeline.tasks.reading import read_batch, screen_reference
from pipeline.tasks.recognition.decide import is_blank
from pipeline.tasks.restore import Restore

# A path, a height x width x 3 uint8 RGB array, a PIL image, a URL or a camera's index. For text: a text or a pair.
# For audio: a path, samples, or samples and their rate.
ModelInput = Any


class Predictor:
    """A loaded release. Use it in a `with` statement, which frees the GPU's memory at its end.

    `evidence` is "executed" where the engine runs, and "simulated" where ONNX Runtime stands in for it.
    """

    def __init__(
        self,
        release: OpenedRelease,
        options: EngineOptions,
        require: Evidence | None,
        conf: float | None = None,
        served: bool = True,
    ) -> None:
        self.deployment, self.release, self._conf = release.deployment, release, conf
        self._options, self._require = options, require
        self.task = stored_task(release)
        self._lock, self._is_closed = threading.Lock(), False
        engine = self._first_choice(served)
        self.route = self._open(engine)
        self._plain = self.route if engine.interface is self.deployment else None
        self.modality = modality_of(self.deployment, engine.interface)
        self.evidence: Evidence = "executed" if self.route.engine else "simulated"
        self.runner = self.route.label
        self._frame_shapes = _shapes_of_one_frame(self.route)
        # It stands in for a frame that went straight into the runner, since decoding reads only its size.
        self._blank = {name: np.broadcast_to(np.uint8(0), shape) for name, shape in self._frame_shapes.items()}

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Predictor of {self.release.folder}: {self.runner}>"

    def close(self) -> None:
        """Frees the engines or the sessions. A second call does nothing."""
        with self._lock:
            self._is_closed = True
            self.route.close()
            if self._plain:
                self._plain.close()

    def infer(self, feed: Mapping[str, Any] | np.ndarray) -> Arrays:
        """Runs the model's own inputs, by name or as the only array, and returns its outputs by name."""
        route = self._plain_route()
        given = feed if isinstance(feed, Mapping) else {self.deployment.inputs[0].name: feed}
        return route.run_in_parts(_checked(given, route))

    def predict(
        self,
        inputs: ModelInput | Iterable[ModelInput],
        conf: float | None = None,
        *,
        iou: float | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
    ) -> list[Prediction]:
        """Returns a result for each image, frame, text or recording. One input may be given alone."""
        return list(self.stream(inputs, conf, iou=iou, classes=classes, max_det=max_det))

    def stream(
        self,
        inputs: ModelInput | Iterable[ModelInput],
        conf: float | None = None,
        *,
        iou: float | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
    ) -> Iterator[Prediction]:
        """Yields the same results one by one. Reading, the GPU and decoding overlap, on a few inputs at a time."""
        conf = self._conf if conf is None else conf
        wanted = checked_limits(self.task, self.deployment.classes, conf, iou, classes, max_det)
        preprocessing = self.route.interface.preprocessing
        if isinstance(self.task, Restore) and preprocessing and preprocessing.resize == "native":
            return map(self._restored, pictures(inputs))
        is_single = self.modality.is_single(inputs)
        if is_single and self._frame_shapes:
            return iter([self._one_frame(as_rgb(cast(np.ndarray, inputs)), wanted)])
        prepared = self.modality.prepared(self.route, inputs)
        if is_single:
            return iter(self._results_of(self.route, list(prepared), wanted))
        return self._in_batches(prepared, wanted)

    def _first_choice(self, may_use_served: bool) -> FoundEngine:
        """An accepted engine comes first, then any engine, and else the served graph before the model."""
        plain = FoundEngine(self.release, self.deployment, self._options)
        if not may_use_served or self.deployment.served is None:
            return plain
        served = FoundEngine(self.release, self.deployment.served, self._options)
        if not served.accepted and plain.accepted:
            return plain
        if served.runs or (not plain.runs and self.release.has_model(served.interface)):
            return served
        return plain

    def _open(self, engine: FoundEngine) -> Route:
        if self._require == "executed" and engine.obstacle:
            raise MachineError(
                f"No engine can run: {engine.obstacle.rstrip('.')}. `trt-pipeline doctor` says what to install."
            )
        return Route(engine)

    def _plain_route(self) -> Route:
        """Returns the model with its own inputs and outputs, which is opened when it is first needed."""
        with self._lock:
            if self._is_closed:
                raise InputError(f"The predictor of {self.release.folder} is closed. Load it again.")
            if self._plain is None:
                self._plain = self._open(FoundEngine(self.release, self.deployment, self._options))
            return self._plain

    def _one_frame(self, image: np.ndarray, wanted: DetectionFilter) -> Prediction:
        """The shortest way: no thread, and the image is resized straight into the runner's memory."""
        route, shapes, geometries = self.route, self._frame_shapes, []
        preprocessing = route.interface.preprocessing
        assert preprocessing is not None

        def fill(buffers: Arrays) -> None:
            geometries.append(preprocessing.write_into(buffers[preprocessing.input_name][0], image))

        outputs = route.run_filled(shapes, fill)
        (result,) = self._decoded(route, outputs, Batch(self._blank, (Sample("", None, geometries[0]),)), wanted)
        return result or self._from_every_anchor(prepared_picture(route, Picture(image)), wanted)

    def _in_batches(self, prepared: Iterator[PreparedInput], wanted: DetectionFilter) -> Iterator[Prediction]:
        """A tensor on the GPU runs on the caller's thread, whose CUDA stream wrote it and may write it again."""
        work = partial(self._results_of, self.route, wanted=wanted)
        for results in overlapped(work, batches(self.route, prepared), is_urgent=lambda group: group[0].runs_alone):
            yield from results

    def _results_of(self, route: Route, group: list[PreparedInput], wanted: DetectionFilter) -> list[Prediction]:
        """Runs inputs of one shape, in as many batches as the profiles demand."""
        found: list[Prediction | None] = []
        for batch in PreparedInput.joined(group, route.profiles, self.release.folder):
            found += self._decoded(route, route.run(batch.feed), batch, wanted)
        results = []
        for each, result in zip(group, found, strict=True):
            result = result or self._from_every_anchor(each, wanted)
            results.append(replace(result, source=each.source, frame=each.frame) if each.source else result)
        return results

    def _decoded(self, route: Route, outputs: Arrays, batch: Batch, wanted: DetectionFilter) -> list[Prediction | None]:
        """Returns each sample's result, or None where it needs more candidates than the served graph gives."""
        task = route.task
        if isinstance(task, Detect) and isinstance(task.head, CandidatesHead):
            return [_of_candidates(task, task.head, outputs, batch, row, wanted) for row in range(len(batch.samples))]
        outputs = screen_reference(outputs).arrays
        if task is None or not outputs.keys() >= set(task.decoded):
            task = recognized_task(self.release, outputs, batch)
            route.task = None if is_blank(task, outputs, batch) else task
        return [result_of(task, reading, wanted) for reading in read_batch(task, outputs, batch)]

    def _from_every_anchor(self, prepared: PreparedInput, wanted: DetectionFilter) -> Prediction:
        """Runs a crowded image again, through the model itself."""
        own, pixels = self.deployment.preprocessing, self.route.interface.preprocessing
        assert own is not None and pixels is not None
        if self._plain is None:
            log.info("An image has more candidates than the served graph gives. Such images run through the model too")
        try:
            plain = self._plain_route()
        except PipelineError as error:
            raise type(error)(
                f"{prepared.source or 'An image'} has more candidates than the served graph gives, and the model "
                f"itself cannot run. {error} Copy the whole release, or raise conf."
            ) from error
        feed = own.feed_from(pixels, {name: to_numpy(array) for name, array in prepared.feed.items()})
        return self._results_of(plain, [prepared._replace(feed=feed)], wanted)[0]

    def _restored(self, picture: Picture) -> Prediction:
        route, image = self.route, host_pixels(picture)
        preprocessing = route.interface.preprocessing
        assert preprocessing is not None
        width, height = preprocessing.width or image.shape[1], preprocessing.height or image.shape[0]
        if route.profiles:
            bounds = max(
                (profile[preprocessing.input_name] for profile in route.profiles), key=lambda each: each.max[1:]
            )
            least, most = (sides_of(shape) for shape in (bounds.min, bounds.max))
            width, height = np.clip((width, height), least, most).tolist()
        sized = replace(preprocessing, width=width, height=height)

        def restore(tile: np.ndarray) -> np.ndarray:
            feed, geometry = sized.feed(tile)
            (result,) = self._results_of(route, [PreparedInput(feed, Sample("", None, geometry))], DetectionFilter())
            assert isinstance(result, RestoreResult)
            return result.image

        whole = restored_in_tiles(image, (width, height), restore)
        return RestoreResult(whole, source=picture.source, frame=picture.frame)


def _of_candidates(
    task: Detect, head: CandidatesHead, outputs: Arrays, batch: Batch, row: int, wanted: DetectionFilter
) -> DetectionResult | None:
    sample, floor = batch.samples[row], task.conf if wanted.conf is None else wanted.conf
    assert sample.geometry is not None
    result = detections_of(task, head.candidates(outputs, row, sample.geometry.input_size, floor), sample, wanted)
    # No box affects a better one, so a full list of detections is right whatever lies below the table.
    has_room = len(result.detections) < (wanted.max_det or MAX_DETECTIONS)
    return None if has_room and head.is_cut_short(outputs, row, floor) else result


def _shapes_of_one_frame(route: Route) -> dict[str, tuple[int, ...]]:
    """Returns the input's shape for a single image, where that is fixed and all that the route needs."""
    preprocessing = route.interface.preprocessing
    if preprocessing is None or preprocessing.side_inputs or route.task is None or isinstance(route.task, Restore):
        return {}
    shapes = {preprocessing.input_name: preprocessing.shape}
    is_taken = 0 not in preprocessing.shape and any_covers(route.profiles, shapes)
    return shapes if is_taken else {}


def _checked(feed: Mapping[str, Any], route: Route) -> Arrays:
    checked = {}
    for each in route.interface.inputs:
        if each.name not in feed:
            raise InputError(f"The feed has no input {each.name!r}: it holds {list(feed)}. Give each input by name.")
        dims = None if each.shape is None else tuple(None if dim < 0 else dim for dim in each.shape)
        spec, value = TensorSpec(each.name, np.dtype(each.dtype), dims), feed[each.name]
        stays_on_gpu = route.engine is not None and is_on_gpu(value)
        if not stays_on_gpu:
            value = to_numpy(value)
            check_numeric(value.dtype, each.name, "The feed")
        if not fits(tuple(value.shape), dims and (None, *dims[1:])):
            raise wrong_shape("The feed", spec, tuple(value.shape))
        checked[each.name] = value if stays_on_gpu else as_input_type(value, spec, "The feed")
    return checked
