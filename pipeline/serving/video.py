"""Reading a video file, a camera or a stream, and writing a video, without losing a frame in silence.

OpenCV reports neither a damaged file nor a failed write, so PyAV does all but the cameras.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import cv2
import numpy as np

from pipeline.core.errors import InputError, MachineError, one_line
from pipeline.core.runtime.progress import log

VIDEO_SUFFIXES = frozenset(
    {
        ".3gp",
        ".asf",
        ".avi",
        ".flv",
        ".m2ts",
        ".m4v",
        ".mkv",
        ".mov",
        ".mp4",
        ".mpeg",
        ".mpg",
        ".mts",
        ".ts",
        ".webm",
        ".wmv",
    }
)
STREAM_URL = re.compile(r"(rtsps?|rtmps?|https?|udp|tcp|srt)://", re.IGNORECASE)
USUAL_FRAME_RATE = 30  # where a video states none
TIMEOUT_SECONDS = 15.0  # chosen: how long a stream may take to open, and to send a frame
LARGEST_TIMEBASE = 65_535  # MPEG-4's limit


@dataclass(frozen=True)
class Video:
    """A file, a camera's index or a stream's URL."""

    source: Path | int | str

    @property
    def name(self) -> str:
        """The name for messages and results. A URL's password and query stay out of it."""
        if isinstance(self.source, Path):
            return str(self.source)
        if isinstance(self.source, int):
            return f"camera {self.source}"
        parts = urlsplit(self.source)
        if "@" in parts.path + parts.query + parts.fragment:  # the password holds a character that ends a host
            return f"{parts.scheme}://{self.source.rpartition('@')[2].partition('?')[0]}"
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def is_live(self) -> bool:
        """Whether frames come at their own pace, and perhaps without end."""
        return not isinstance(self.source, Path)

    def open(self) -> "CameraReader | VideoReader":
        """Returns a reader, which the caller closes."""
        return CameraReader(self.source) if isinstance(self.source, int) else VideoReader(self)


class CameraReader:
    """An open camera."""

    count = 0

    def __init__(self, index: int) -> None:
        self.index, self._capture = index, cv2.VideoCapture(index)
        if not self._capture.isOpened():
            raise InputError(f"Cannot open camera {index}. Check that it is connected, and that nothing else holds it.")
        self.rate = max(self._capture.get(cv2.CAP_PROP_FPS), 0) or USUAL_FRAME_RATE

    def frames(self) -> Iterator[np.ndarray]:
        """Yields each frame as RGB."""
        while True:
            is_read, bgr = self._capture.read()
            if not is_read:
                raise InputError(f"Camera {self.index} gives no more frames. Check its connection.")
            yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, bgr)

    def close(self) -> None:
        """Releases the device."""
        self._capture.release()


class VideoReader:
    """An open file or stream. `count` is the number of frames that it states, or 0."""

    def __init__(self, video: Video) -> None:
        import av

        self.video = video
        self._faults: list[str] = []
        if av.logging.get_level() is None:  # a demuxer that skips damaged data says so only in its log
            av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        remedy = "Check the address and the password" if video.is_live else "Check the path, or convert it to MP4"
        self._unreadable = InputError(f"Cannot read the video {video.name}. {remedy}.")
        place = video.source.absolute() if isinstance(video.source, Path) else video.source
        options: dict[str, Any] = {"timeout": TIMEOUT_SECONDS}
        if int(av.__version__.split(".")[0]) < 19:  # these raise on a title that is not UTF-8; 19 has no such option
            options["metadata_errors"] = "replace"
        try:
            with av.logging.Capture():
                self._container = av.open(str(place), "r", **options)
        except av.FFmpegError:
            raise self._unreadable from None  # its message holds the whole URL
        self._stream: Any = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self.close()
            raise self._unreadable
        self.count = self._stream.frames
        self.rate = float(self._stream.average_rate or self._stream.guessed_rate or USUAL_FRAME_RATE)

    def frames(self) -> Iterator[np.ndarray]:
        """Yields each frame as upright RGB. It then raises InputError if a part of a file could not be read."""
        done = 0
        for frame in self._decoded():
            done += 1
            pixels = frame.to_ndarray(format="rgb24")
            yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
        name = self.video.name
        if not done:
            raise self._unreadable
        if self._faults and self.video.is_live and not self.count:
            log.warning("The stream %s ended after %d frames, and some were lost: %s", name, done, self._faults[0])
        elif self._faults:
            raise InputError(
                f"{name} is damaged or cut short, and {done} frames can be read: {self._faults[0]}. "
                "Copy it again, or encode it anew."
            )

    def close(self) -> None:
        """Closes the file or the connection."""
        self._container.close()

    def _decoded(self) -> Iterator[Any]:
        """Yields the frames that decode, and notes what kept the others from it."""
        import av

        packets, last = self._container.demux(self._stream), None
        count = 0
        while True:
            with av.logging.Capture() as logged:
                try:
                    packet = next(packets)
                except StopIteration:
                    break
                except av.FFmpegError as error:
                    self._note(str(error.strerror))
                    packet = None  # this flushes the decoder, and the next call ends the packets
            if logged:
                self._note(logged[0][2])
            if packet is not None and packet.size:
                last, count = packet, count + 1
                if packet.is_corrupt:
                    self._note("a packet is incomplete")
            try:
                with av.logging.Capture():
                    frames = self._stream.decode(packet)
            except av.FFmpegError as error:
                self._note(str(error.strerror))
                continue
            if any(frame.is_corrupt for frame in frames):
                self._note("a frame is incomplete")
            yield from frames
        # An AVI also counts the frames that it only repeats, and its last packet's time includes those.
        if last and "avi" in self._container.format.name:
            count = (last.dts or 0) + 1
        if count < self.count:
            self._note(f"it states {self.count} frames")

    def _note(self, fault: str) -> None:
        if not self._faults:
            self._faults.append(one_line(fault).rstrip("."))


class VideoWriter:
    """Writes an MP4 file, at the size of its first picture."""

    def __init__(self, path: Path, rate: float, shown_as: Path) -> None:
        self.path, self.shown_as = path, shown_as
        self.rate = Fraction(rate).limit_denominator(max(int(LARGEST_TIMEBASE / max(rate, 1)), 1))
        self._container: Any = None
        self._stream: Any = None

    def write(self, rgb: np.ndarray) -> None:
        """Adds a frame."""
        import av

        try:
            if self._container is None:
                self._container = av.open(str(self.path.absolute()), "w")
                self._stream = self._container.add_stream("mpeg4", self.rate)
                encoder = self._stream.codec_context
                encoder.height, encoder.width = rgb.shape[:2]
                encoder.bit_rate = min(int(rgb.size * self.rate / 6), 1 << 30)  # half a bit for each pixel
            self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        except av.FFmpegError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        """Ends the file."""
        import av

        container, self._container = self._container, None
        if container is None:
            return
        try:
            with container:
                container.mux(self._stream.encode())
        except av.FFmpegError as error:
            raise self._failure(error) from error

    def _failure(self, error: Any) -> MachineError:
        return MachineError(
            f"Cannot write {self.shown_as}: {error.strerror}. Free some space, or choose another --save."
        )
