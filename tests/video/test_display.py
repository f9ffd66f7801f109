"""The network, the coordinates and the caller's pixels all have a frame as a player shows it."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from boxwright_client import InvalidInputError
from boxwright_client.video.conversion import RgbConverter, orientation_of
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import HLG, PQ
from tests.support.graphs import blob_picture
from tests.video.clips import (
    ORANGE,
    box_of,
    copy_clip,
    hdr_frame,
    numbered,
    write_clip,
    write_hdr_clip,
)

BOX = [16, 8, 48, 24]
PICTURE = blob_picture(96, 128, (BOX, ORANGE))


def assert_shown(client, path, pictures, boxes):
    frames = list(client.detect_video("blobs", path, pixels=True))
    for frame, picture, box in zip(frames, pictures, boxes, strict=True):
        assert frame.detections.image_size == frame.pixels.shape[:2] == picture.shape[:2]
        assert frame.detections.boxes == pytest.approx(np.array([box]), abs=2.1)
        left, top, right, bottom = box
        inside = np.s_[top + 4 : bottom - 4, left + 4 : right - 4]
        assert np.abs(frame.pixels[inside] - picture[inside].astype(int)).mean() < 6
    # The server's picture is the caller's.
    as_pictures = client.detect_many("blobs", [frame.pixels for frame in frames])
    assert [each.detections.to_dicts() for each in frames] == [each.to_dicts() for each in as_pictures]


def stored(picture, rotation, mirrored):
    return np.ascontiguousarray(np.rot90(picture[:, ::-1] if mirrored else picture, -rotation // 90))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_all_eight_orientations(client, tmp_path, rotation, mirrored):
    pictures = [stored(PICTURE, rotation, mirrored)] * 2
    path = write_clip(tmp_path / "clip.mp4", pictures, rotation=rotation, mirrored=mirrored)
    assert_shown(client, path, [PICTURE] * 2, [BOX] * 2)


def test_an_orientation_is_found_beside_side_data_that_old_pyav_cannot_name():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 2, "a camera"
    Image.fromarray(PICTURE).save(file, "JPEG", exif=exif)
    (frame,) = av.CodecContext.create("mjpeg", "r").decode(av.Packet(file.getvalue()))
    assert orientation_of(frame) == Display(0, mirrored=True)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("b-frames.mp4", {"b_frames": 2}),
        ("bitstream-only.ts", {"codec": "libx265"}),
        ("container-only.mp4", {"codec": "libvpx-vp9"}),
        ("turned.mp4", {"rotation": 90, "mirrored": True}),
        ("dvd.vob", {"codec": "mpeg2video", "options": {"qmax": "2"}}),
    ],
)
def test_wide_pixels_are_stretched(client, tmp_path, name, form):
    squeezed = stored(PICTURE, form.get("rotation", 0), form.get("mirrored"))[:, ::2].copy()
    path = write_clip(tmp_path / name, [squeezed] * 4, sample_aspect_ratio=Fraction(2), **form)
    assert_shown(client, path, [PICTURE] * 4, [BOX] * 4)


def test_narrow_pixels_are_squeezed(client, tmp_path):
    path = write_clip(tmp_path / "clip.mkv", [PICTURE.repeat(2, axis=1)], sample_aspect_ratio=Fraction(1, 2))
    assert_shown(client, path, [PICTURE], [BOX])


def test_a_containers_pixel_shape_overrules_the_bitstreams(client, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", [PICTURE], sample_aspect_ratio=Fraction(2))
    content = path.read_bytes()
    wide = b"pasp\0\0\0\2\0\0\0\1"
    assert wide in content
    path.write_bytes(content.replace(wide, b"pasp\0\0\0\1\0\0\0\1"))
    assert_shown(client, path, [PICTURE], [BOX])


@pytest.mark.parametrize("aspect", [Fraction(1280, 1281), Fraction(255, 1)])
def test_a_trifling_or_absurd_pixel_shape_counts_as_square(client, tmp_path, aspect):
    path = write_clip(tmp_path / "clip.ts", [PICTURE], sample_aspect_ratio=aspect)
    assert_shown(client, path, [PICTURE], [BOX])


def test_the_pixels_shape_may_change_along_the_way(client, tmp_path):
    wide = [each[:, ::2].copy() for each in numbered(12)]
    parts = [
        write_clip(tmp_path / "part.ts", wide, b_frames=2, sample_aspect_ratio=Fraction(2)).read_bytes(),
        write_clip(tmp_path / "part.ts", 12, b_frames=2).read_bytes(),
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert_shown(client, path, list(numbered(12)) * 2, list(map(box_of, range(12))) * 2)


def test_the_pixel_limit_holds_for_the_stretched_frame(grpc_client, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", 1, sample_aspect_ratio=Fraction(2))
    with pytest.raises(InvalidInputError, match="256x96 pixels"):
        list(grpc_client.detect_video("strict", path))


@pytest.mark.parametrize(
    ("name", "codec", "transfer"), [("pq.mp4", "libx265", PQ), ("hlg.ts", "libx264", HLG)]
)
def test_hdr_is_tone_mapped(client, tmp_path, name, codec, transfer):
    path = write_hdr_clip(tmp_path / name, [PICTURE] * 8, transfer, codec)
    assert_shown(client, path, [PICTURE] * 8, [BOX] * 8)


def test_hdr_that_only_the_container_declares(client, tmp_path):
    def declare(stream):
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = 9, 9, PQ

    untagged = {"colorspace": 2, "color_primaries": 2, "color_trc": 2}
    source = write_hdr_clip(tmp_path / "untagged.mp4", [PICTURE] * 2, PQ, "libx264", **untagged)
    assert_shown(client, copy_clip(source, tmp_path / "clip.mkv", prepare=declare), [PICTURE] * 2, [BOX] * 2)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_tone_mapping_keeps_midtones_and_the_order_of_highlights(transfer):
    def shown(colour):
        frame = hdr_frame(np.full((16, 16, 3), colour, float), transfer)
        return RgbConverter().shown(frame, Display())[8, 8].astype(int)

    for colour in [(0, 0, 0), (20, 20, 20), (118, 118, 118), (180, 120, 90), (60, 150, 80), (70, 90, 185)]:
        assert shown(colour) == pytest.approx(colour, abs=2)
    # Diffuse white, and then about 400, 600 and 1,000 nits.
    white, *highlights = (shown(level)[1] for level in (255, 340, 400, 495))
    assert 220 < white < highlights[0] < highlights[1] < highlights[2] <= 255
