"""Reading videos and animated images, and writing H.264, one frame at a time."""

import struct
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image, ImageOps, ImageSequence

from ..errors import UnreadableImageError, UsageError
from ..runtime.atomic import write_atomically
from .video_files import PILLOW_ERRORS, VIDEO_SUFFIXES

# PyAV before 19, which Python 3.10 gets, raises by default on a title or comment that is not UTF-8.
_OPEN_KWARGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_TIME_BASE = Fraction(1, 90_000)  # of the output, in seconds
_BT709 = 1  # FFmpeg's identifier of that color matrix, and of its primaries and transfer function


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    """RGB, as a player displays it: rotated, and with square pixels."""
    time: float
    """Seconds since the first frame."""
    duration: float


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield the frames in display order. A damaged file raises `UnreadableImageError` after its readable frames."""
    try:
        yield from _read_video(path) if path.suffix.lower() in VIDEO_SUFFIXES else _read_animation(path)
    except (av.FFmpegError, *PILLOW_ERRORS) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImageError(path, f"not a video that can be decoded ({reason})") from error


def _read_animation(path: Path) -> Iterator[Frame]:
    time = 0.0
    with Image.open(path) as animation:
        for page in ImageSequence.Iterator(animation):
            image = Image.alpha_composite(Image.new("RGBA", page.size, "white"), page.convert("RGBA")).convert("RGB")
            duration = (page.info.get("duration") or 100) / 1000  # browsers show a frame of 0 ms for 100 ms
            yield Frame(image, time, duration)
            time += duration


def _read_video(path: Path) -> Iterator[Frame]:
    # An absolute path is never parsed as a URL, and the whitelist covers the files that a playlist names.
    with av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"}, **_OPEN_KWARGS) as container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UnreadableImageError(path, "it has no video stream that FFmpeg decodes")
        stream.codec_context.thread_type = "AUTO"
        previous, offset = None, 0.0
        for decoded in _decode_stream(container, stream, path):
            timestamp = decoded.dts if container.format.name == "avi" else decoded.pts  # AVI stores no pts
            time = previous.time + previous.duration if previous else 0.0
            if timestamp is not None:
                seconds = float(timestamp * stream.time_base)
                if previous and seconds + offset > previous.time:
                    time = seconds + offset
                else:  # the first frame, or a restart of the timestamps, as in concatenated recordings
                    offset = time - seconds
            duration = float(decoded.duration * stream.time_base) or 1 / float(stream.guessed_rate or 25)
            previous = Frame(_convert_frame(decoded, float(stream.sample_aspect_ratio or 1)), time, duration)
            yield previous
        if previous is None:
            raise UnreadableImageError(path, "its video stream has no frames")


def _decode_stream(container: Any, stream: Any, path: Path) -> Iterator[av.VideoFrame]:
    """Decode `stream`, then check that the file is as long as its header states.

    A frame count cannot show that: it is an estimate at a variable frame rate, and includes trimmed frames.
    """
    end_time, has_frames = 0.0, False
    for packet in container.demux():  # all streams, since the audio may be longer than the video
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
        try:
            frames = packet.decode() if packet.stream.index == stream.index else []
        except av.InvalidDataError:
            if has_frames:
                raise
            continue  # a recording may begin between two keyframes
        has_frames = has_frames or bool(frames)
        yield from frames
    duration = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # whose duration FFmpeg scales to the size of the file
        duration = float(stream.frames * stream.time_base)
    if end_time and end_time < 0.9 * duration - 0.1:
        raise UnreadableImageError(path, f"it is truncated after {end_time:.1f} of {duration:.1f} seconds")


def _convert_frame(frame: av.VideoFrame, sample_aspect_ratio: float) -> Image.Image:
    image = frame.to_image(width=max(1, round(frame.width * sample_aspect_ratio)), height=frame.height)
    # `frame.side_data` would create a reference cycle, and keep decoded frames alive until a garbage collection.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]
    if (display_matrix := side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", bytes(display_matrix))  # (x, y) is displayed at (ax + cy, bx + dy)
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    image = ImageOps.mirror(image) if a < 0 else image
    return ImageOps.flip(image) if d < 0 else image


class VideoWriter(ExitStack):
    """A context manager that writes an MP4 file for browsers: H.264 in 8-bit 4:2:0, with its index at the start.

    `path` is replaced on exit, unless the block raises an exception or writes no frame.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._stream: Any = None
        self._reformatter = VideoReformatter()  # reused, because its setup is slow
        self._last_pts = -1
        self._durations: deque[int] = deque()  # of the frames that the encoder has buffered

    def write_frame(self, frame: Frame) -> None:
        """Frames are resized to the size of the first one, rounded up to even numbers as 4:2:0 requires."""
        with self._translate_errors():
            if self._stream is None:
                self._stream = self.enter_context(self._open_stream(frame.image.size))
            encoder = self._stream.codec_context
            converted = self._reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(np.asarray(frame.image)),
                encoder.width,
                encoder.height,
                encoder.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            self._last_pts = max(self._last_pts + 1, round(frame.time / _TIME_BASE))
            converted.pts, converted.time_base = self._last_pts, _TIME_BASE
            self._durations.append(max(1, round(frame.duration / _TIME_BASE)))
            self._encode_frame(converted)

    @contextmanager
    def _open_stream(self, size: tuple[int, int]) -> Iterator[Any]:
        with ExitStack() as resources:
            temporary_path = resources.enter_context(write_atomically(self.path))
            container = av.open(str(temporary_path.absolute()), "w", "mp4", options={"movflags": "+faststart"})
            # Without B-frames, packets leave the encoder in the order of `_durations`.
            stream = container.add_stream("libx264", options={"preset": "superfast", "crf": "20", "bf": "0"})
            encoder = stream.codec_context
            encoder.width, encoder.height = (side + side % 2 for side in size)
            encoder.pix_fmt, encoder.color_range = "yuv420p", ColorRange.MPEG
            encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
            encoder.time_base = stream.time_base = _TIME_BASE
            try:
                yield stream
                with self._translate_errors():
                    self._encode_frame(None)
                    container.close()
                    resources.close()
            finally:
                with suppress(av.FFmpegError):  # after a failed write, closing fails too
                    container.close()

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        """None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.popleft()
            self._stream.container.mux(packet)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise UsageError(f"cannot write the video {self.path}: {error.strerror}") from error
