"""Videos are read as a player displays them, and written as H.264 with the same timing."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coatformer.data.video import Frame, VideoWriter, read_frames
from coatformer.data.video_files import is_video
from coatformer.errors import UnreadableImageError, UsageError

COLORS = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [220, 220, 30]]], np.uint8)


def draw_quadrants(colors=COLORS, size=(96, 64)):
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def get_quadrant_colors(image):
    return np.asarray(image.resize((2, 2), Image.Resampling.NEAREST), float)


def encode_video(name, timestamps=range(12), rate=25, codec="libx264", options=None, audio_seconds=0, **attributes):
    """`timestamps` are in units of 1 / `rate` seconds. `attributes` are set on the encoder."""
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, width=96, height=64)
        for key, value in attributes.items():
            setattr(stream.codec_context, key, value)
        if audio_seconds:
            audio = container.add_stream("aac", rate=8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
        for timestamp in timestamps:
            pixels = np.array(draw_quadrants())
            pixels[:8] = np.random.default_rng(timestamp + 100).integers(0, 255, (8, 96, 3))  # enlarges the packets
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def write_video(frames, name="out.mp4"):
    with VideoWriter(Path(name)) as writer:
        for frame in frames:
            writer.write_frame(frame)
    return Path(name)


def get_times(path):
    return [frame.time for frame in read_frames(path)]


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(suffix, "libx264") for suffix in ("mp4", "MOV", "mkv", "ts", "m2ts", "flv", "3gp", "avi", "h264")]
    + [("avi", "mpeg4"), ("mpg", "mpeg2video"), ("wmv", "wmv2"), ("webm", "libvpx")],
)
def test_container_yields_all_frames_with_times_from_zero(suffix, codec):
    path = encode_video(f"clip.{suffix}", codec=codec)
    assert is_video(path)
    assert get_times(path) == pytest.approx([index / 25 for index in range(12)], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "rate", "timestamps"),
    [("slow_motion.mov", Fraction(239873, 1000), range(24)), ("variable_rate.mkv", 30, [0, 1, 2, 20, 21, 40, 59])],
)
def test_output_keeps_the_frame_times_and_duration(name, rate, timestamps):
    output = write_video(read_frames(encode_video(name, timestamps, rate)))
    with av.open(output) as container:
        assert container.duration / av.time_base == pytest.approx(float((timestamps[-1] + 1) / rate), abs=2e-3)
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([float(timestamp / rate) for timestamp in timestamps], abs=1e-3)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=6), st.integers(1, 40), st.integers(1, 40))
def test_times_round_trip_at_any_frame_size(milliseconds, width, height):
    durations = np.array(milliseconds) / 1000
    times = (durations.cumsum() - durations).tolist()
    output = write_video(map(Frame, [Image.new("RGB", (width, height))] * len(times), times, durations.tolist()))
    frames = list(read_frames(output))
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-4)
    assert frames[-1].duration == pytest.approx(durations[-1], abs=1e-4)


def test_trimmed_video_is_not_reported_as_truncated():
    path = encode_video("clip.mp4", range(-40, 10))  # the edit list hides the frames before 0, as a phone's trim does
    assert get_times(path) == pytest.approx([index / 25 for index in range(10)])


def test_audio_that_outlasts_the_video_is_not_reported_as_truncation():
    assert len(get_times(encode_video("clip.mkv", audio_seconds=3))) == 12


def test_time_continues_across_concatenated_recordings():
    Path("joined.ts").write_bytes(encode_video("clip.ts").read_bytes() * 2)
    assert get_times(Path("joined.ts")) == pytest.approx([index / 25 for index in range(24)], abs=1e-3)


def test_anamorphic_frames_get_square_pixels():
    path = encode_video("clip.mp4", sample_aspect_ratio=Fraction(4, 3))
    assert {frame.image.size for frame in read_frames(path)} == {(128, 64)}


@pytest.mark.parametrize(
    ("matrix", "expected_colors"),
    [
        ((0, 1, -1, 0), np.rot90(COLORS, -1)),  # a phone held in portrait
        ((0, -1, 1, 0), np.rot90(COLORS)),
        ((-1, 0, 0, -1), np.rot90(COLORS, 2)),
        ((-1, 0, 0, 1), COLORS[:, ::-1]),
    ],
)
def test_display_matrix_is_applied(matrix, expected_colors):
    path, (a, b, c, d) = encode_video("clip.mov"), (value << 16 for value in matrix)
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    image = next(read_frames(path)).image
    assert image.size == ((64, 96) if b else (96, 64))
    np.testing.assert_allclose(get_quadrant_colors(image), expected_colors, atol=8)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animated_image_is_a_video_and_a_still_image_is_not(suffix):
    images = [draw_quadrants(np.rot90(COLORS, count)) for count in range(3)]
    images[0].save(path := Path(f"clip.{suffix}"), save_all=True, append_images=images[1:], duration=[100, 300, 200])
    images[0].save(still_path := Path(f"still.{suffix}"))
    assert is_video(path) and not is_video(still_path)
    frames = list(read_frames(path))
    np.testing.assert_allclose([(frame.time, frame.duration) for frame in frames], [(0, 0.1), (0.1, 0.3), (0.4, 0.2)])
    np.testing.assert_allclose(get_quadrant_colors(frames[2].image), np.rot90(COLORS, 2), atol=8)


def test_output_is_h264_that_browsers_play():
    output = write_video(Frame(draw_quadrants(size=(95, 63)), index / 10, 0.1) for index in range(5))
    with av.open(output) as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt, decoder.width, decoder.height) == ("h264", "yuv420p", 96, 64)
        luma = next(container.decode(video=0)).to_ndarray()[16, 72]
        assert decoder.colorspace == 1  # BT.709
    assert luma == pytest.approx(16 + 219 / 255 * (COLORS[0, 1] @ [0.2126, 0.7152, 0.0722]), abs=2)
    assert output.read_bytes().index(b"moov") < output.read_bytes().index(b"mdat")
    np.testing.assert_allclose(get_quadrant_colors(next(read_frames(output)).image), COLORS, atol=6)
    capture = cv2.VideoCapture(str(output))
    assert (capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)) == (5, 10)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_truncated_video_is_reported(suffix):
    path = encode_video(f"clip.{suffix}", range(50), options={"movflags": "+faststart"} if suffix == "mp4" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UnreadableImageError, match=path.name):
        get_times(path)


@pytest.mark.parametrize("content", [b"", b"no video"])
def test_file_that_is_not_a_video_is_reported(content):
    Path("broken.mp4").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=r"broken\.mp4: not a video"):
        get_times(Path("broken.mp4"))


def test_file_names_and_metadata_need_no_particular_form():
    with av.open("tagged.mkv", "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream("libx264", width=96, height=64)
        container.mux(stream.encode(av.VideoFrame.from_image(draw_quadrants())) + stream.encode())
    Path("猫 %d.mkv").write_bytes(Path("tagged.mkv").read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert get_times(write_video(read_frames(Path("猫 %d.mkv")), "猫 %d.mp4")) == [0]


@pytest.mark.parametrize("frame_count", [2, 200])  # the write fails on closing, or between frames
def test_failed_write_names_the_file_and_keeps_the_previous_one(frame_count):
    resource = pytest.importorskip("resource")
    Path("out.mp4").write_text("previous")
    image = Image.effect_noise((128, 128), 100).convert("RGB")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UsageError, match=r"cannot write the video out\.mp4"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write_video(Frame(image.rotate(index), index / 25, 0.04) for index in range(frame_count))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.mp4": "previous"}
