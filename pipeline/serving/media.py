"""Predicting on images, videos and recordings, and saving the drawn results with their JSON."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pipeline.core.errors import InputError, PipelineError, Terminated
from pipeline.core.runtime.progress import log, track
from pipeline.core.wording import counted, printable
from pipeline.data.images import read_image
from pipeline.serving.drawing import drawn
from pipeline.serving.inputs import Picture, media_at, recordings_at
from pipeline.serving.predictor import Predictor
from pipeline.serving.results import Prediction, RestoreResult, TextResult
from pipeline.serving.save_folder import SaveFolder
from pipeline.serving.video import Video, VideoWriter

# A detector's results have a format of their own.
RESULT_FILES = {True: "detections", False: "predictions"}
LONGEST_JPEG_SIDE = 65_500  # libjpeg's limit
LONGEST_STEM = 50  # in characters, so that a name of four-byte ones stays within 255 bytes
MOST_PRINTED = 20  # chosen: texts that fit a terminal
Stream = Callable[[Any], Iterator[Prediction]]


@dataclass(frozen=True)
class SavedPredictions:
    """What `predict` wrote."""

    path: Path
    runner: str
    results: list[dict[str, Any]]
    passed: bool = True
    noun: str = "picture"  # of an input

    def summary(self) -> str:
        """Returns what the command prints."""
        texts = [printable(f"{each['file']}: {each['text']}") for each in self.results if "text" in each]
        if texts:
            total = f"{counted(len(texts), 'text')}, by {self.runner}: see {self.path}"
            return "\n".join([*texts[:MOST_PRINTED], total])
        found = [len(each["detections"]) for each in self.results if "detections" in each]
        detections = f"{counted(sum(found), 'detection')} in " if found else ""
        return f"{detections}{counted(len(self.results), self.noun)}, by {self.runner}: see {self.path}"


def predict_files(predictor: Predictor, places: Sequence[Any], save: Path, **limits: Any) -> SavedPredictions:
    """Writes a picture for each image and a video for each video. They are numbered, so that equal names stay apart.

    An input that cannot be read is an error, which is raised once the results of all the others are saved.
    """
    if predictor.deployment.tokenizing:
        raise InputError("This model takes text, and `predict` reads images and videos. Use load(DIR).predict(texts).")

    def stream(inputs: Any) -> Iterator[Prediction]:
        return predictor.stream(inputs, **limits)

    stream([])  # checks the limits before anything is written
    with SaveFolder(save) as folder:
        takes_audio = predictor.deployment.audio is not None
        inputs = _recordings(places) if takes_audio else _inputs(places, folder)
        stems = {each: f"{number:04}_{_stem(each)}" for number, each in enumerate(inputs)}
        folder.check_free(f"{kind}.json" for kind in RESULT_FILES.values())
        folder.check_free(stem + suffix for stem in stems.values() for suffix in (".jpg", ".png", ".mp4"))
        entries: dict[Path | Video, list[dict[str, Any]]] = {each: [] for each in stems}
        images = {each: stem for each, stem in stems.items() if isinstance(each, Path)}
        errors = _predict_each(stream, images, None if takes_audio else folder, entries)
        for video in [each for each in stems if isinstance(each, Video)]:
            try:
                _predict_video(stream, video, folder, f"{stems[video]}.mp4", entries[video])
            except PipelineError as error:
                errors.append(error)
        results = [entry for found in entries.values() for entry in found]
        if not results:
            raise errors[0] if errors else InputError("No frame was read. Let the camera or the stream run longer.")
        kind = RESULT_FILES["detections" in results[0]]
        document = {"format": f"trt-pipeline-{kind}", "version": 1, "runner": predictor.runner, "results": results}
        with folder.writing(f"{kind}.json") as path:
            path.write_text(json.dumps(document, indent=1))
    noun = "recording" if takes_audio else "picture"
    saved = SavedPredictions(save / f"{kind}.json", predictor.runner, results, noun=noun)
    errors.sort(key=lambda error: -error.exit_status)
    for later in errors[1:]:
        log.warning("%s", later)
    if errors:
        raise type(errors[0])(f"{errors[0]} All that could be read is in {saved.path}.")
    return saved


def _inputs(places: Sequence[Any], folder: SaveFolder) -> list[Path | Video]:
    """Returns each input once. Of a folder's files, only those that `predict` itself wrote are left out."""
    found: list[Path | Video] = []
    for place in places:
        media = media_at(place)
        if not isinstance(place, int) and Path(place).is_dir():
            media = [each for each in media if not folder.wrote(each if isinstance(each, Path) else Path(each.name))]
        if not media:
            raise InputError(f"{place} holds no images or videos of yours. Leave it out, or check the path.")
        found += media
    if not found:
        raise InputError("There are no inputs. Give images, videos or folders of them.")
    if len([each for each in found if isinstance(each, Video) and each.is_live]) > 1:
        raise InputError("The first camera or stream may never end. Give one to each call.")
    return list(dict.fromkeys(found))


def _recordings(places: Sequence[Any]) -> list[Path | Video]:
    found = [path for place in places for path in recordings_at(str(place))]
    if not found:
        raise InputError("There are no inputs. Give recordings, or folders of them.")
    return list(dict.fromkeys(found))


def _stem(given: Path | Video) -> str:
    if isinstance(given, Video) and given.is_live:
        return re.sub(r"\W+", "_", given.name)[:LONGEST_STEM]
    return Path(given.name).stem[:LONGEST_STEM]


def _predict_each(
    stream: Stream,
    stems: dict[Path, str],
    pictures: SaveFolder | None,
    entries: dict[Path | Video, list[dict[str, Any]]],
) -> list[PipelineError]:
    """Returns the errors of the files that failed. Drawn results go into `pictures`."""
    waiting = deque(stems)
    errors: list[PipelineError] = []
    while waiting:
        try:
            for result in track(stream(list(waiting)), "Predicting", len(waiting)):
                path = waiting[0]
                if pictures and not isinstance(result, TextResult):
                    _draw(path, result, pictures, stems[path])
                entries[waiting.popleft()].append({"file": str(path), **result.to_json()})
        except InputError as error:
            path = waiting.popleft()
            errors.append(error if str(path) in str(error) else InputError(f"{path}: {error}"))
    return errors


def _draw(path: Path, result: Prediction, folder: SaveFolder, stem: str) -> None:
    """The image is read again for drawing, so that none waits in memory."""
    picture = result.image if isinstance(result, RestoreResult) else drawn(read_image(path), result)
    is_lossless = isinstance(result, RestoreResult) or max(picture.shape) > LONGEST_JPEG_SIDE
    _save_picture(picture, folder, stem + (".png" if is_lossless else ".jpg"), path)


def _save_picture(rgb: np.ndarray, folder: SaveFolder, name: str, source: Path) -> None:
    is_encoded = False
    with suppress(cv2.error):
        is_encoded, content = cv2.imencode(Path(name).suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    if not is_encoded:
        raise InputError(f"Cannot draw {source}: no picture can be {rgb.shape[1]}x{rgb.shape[0]}. Cut it into parts.")
    with folder.writing(name) as path:
        path.write_bytes(content.tobytes())


def _predict_video(stream: Stream, video: Video, folder: SaveFolder, name: str, entries: list[dict[str, Any]]) -> None:
    """Adds each frame's result to `entries`. The frames before a fault are kept, and so are a stopped camera's."""
    waiting: deque[np.ndarray] = deque()
    failure = None
    with closing(video.open()) as reader, folder.writing(name) as path:

        def remembered() -> Iterator[Picture]:
            for pixels in reader.frames():
                waiting.append(pixels)
                yield Picture(pixels, is_live=video.is_live)

        with closing(VideoWriter(path, reader.rate, folder.path / name)) as writer:
            results = stream(remembered())
            if video.is_live:
                log.info("Reading %s. Ctrl-C stops, and saves the results", video.name)
            elif reader.count:
                results = track(results, printable(Path(video.name).name), reader.count)
            try:
                for number, result in enumerate(results):
                    writer.write(drawn(waiting.popleft(), result))
                    entries.append({"file": video.name, "frame": number, **result.to_json()})
            except InputError as error:
                failure = error
            except (KeyboardInterrupt, Terminated):
                if not video.is_live:
                    raise
    if failure:
        raise failure
