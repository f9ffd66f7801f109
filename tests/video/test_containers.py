"""Which files are videos, and which of a file's streams is read."""

import io
import os
import random
import wave

import av
import pytest
from av.stream import Disposition
from PIL import Image

from boxwright_client.video.containers import is_video
from tests.video.clips import add_encoder, number_in, numbered, write_clip

_JPEGS = {"codec": "mjpeg", "pixel_format": "yuvj420p"}
FORMS = {
    "clip.asf": {"codec": "wmv2"},
    "clip.mxf": {"codec": "mpeg2video"},
    "clip.vob": {"codec": "mpeg2video"},
    "clip.ivf": {"codec": "libvpx"},
    "clip.y4m": {"codec": "rawvideo"},
    "clip.mjpeg": _JPEGS | {"full_range": True},
    "clip.h264": {},
    "clip.mp4": {},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_video_is_read_whatever_its_name(grpc_client, tmp_path, name):
    path = write_clip(tmp_path / name, 12, **FORMS[name])
    assert is_video(path)
    for other in ("recording", "recording.dat", *["recording.jpg"] * name.endswith(".mp4")):
        path = path.rename(tmp_path / other)
        assert is_video(path), other
        frames = grpc_client.detect_video("blobs", path)
        assert [number_in(frame.detections) for frame in frames] == list(range(12)), other


def saved(kind, count=1):
    first, *others = (Image.fromarray(each) for each in numbered(count))
    first.save(file := io.BytesIO(), kind, **{"save_all": True, "append_images": others} if others else {})
    return file.getvalue()


def test_an_animated_gif_is_a_video(tmp_path):
    (path := tmp_path / "clip.gif").write_bytes(saved("GIF", 3))
    assert is_video(path)


def test_what_is_no_video(tmp_path):
    contents = [saved(kind) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM", "ICO")]
    contents += [saved("MPO", 3), saved("TIFF", 3), saved("PNG", 3), saved("AVIF", 3)]
    contents += [b"", b"0 0.5 0.5 0.1 0.1\n" * 2000, random.Random(0).randbytes(20_000)]
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16_000))
    for number, content in enumerate([*contents, sound.getvalue()]):
        for suffix in ("", ".txt", ".jpg"):
            (path := tmp_path / f"{number}{suffix}").write_bytes(content)
            assert not is_video(path), path
    os.mkfifo(tmp_path / "pipe")
    assert not any(map(is_video, [tmp_path, tmp_path / "pipe", tmp_path / "missing"]))


@pytest.mark.parametrize(
    ("name", "streams", "size"),
    [
        ("default.mkv", [((128, 160), 8, False), ((96, 128), 8, True)], (96, 128)),
        ("default.mp4", [((128, 160), 8, False), ((96, 128), 8, True)], (96, 128)),
        ("preview-first.ts", [((48, 64), 8, False), ((96, 128), 8, False)], (96, 128)),
        ("poster-first.mkv", [((128, 160), 1, True), ((96, 128), 8, True)], (96, 128)),
    ],
)
def test_the_main_stream_is_read(client, tmp_path, name, streams, size):
    with av.open(str(tmp_path / name), "w") as container:
        added = [add_encoder(container, sides, **_JPEGS if count == 1 else {}) for sides, count, _ in streams]
        for stream, (_, _, is_default) in zip(added, streams, strict=True):
            stream.disposition = Disposition.default if is_default else Disposition(0)
        for stream, (sides, count, _) in zip(added, streams, strict=True):
            for pixels in numbered(count, sides):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
    frames = client.detect_video("blobs", tmp_path / name)
    assert [(each.detections.image_size, number_in(each.detections)) for each in frames] == [
        (size, number) for number in range(8)
    ]
