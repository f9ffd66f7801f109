"""Whatever form a picture has, the server and `draw` see the same pixels, and a notebook shows them."""

import base64
import io
import os
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxwright_client import Client, InvalidInputError, draw
from boxwright_client.picture_files import decode_file
from boxwright_client.picture_inputs import read_picture
from tests.clients.scenes import RED, encoded, numbered_file, numbered_frame, objects
from tests.support.graphs import blob_picture

NOISE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GREY = NOISE[..., 0]


def seen(picture, channel_order="rgb"):
    content = read_picture(picture, channel_order)
    return decode_file(content) if isinstance(content, bytes) else content.copy()


def written(data):
    file = io.BytesIO()
    file.write(data)
    return file


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


FORMS = {
    "image": Image.fromarray,
    "unread image": lambda rgb: Image.open(io.BytesIO(encoded(rgb))),
    "file that was just written": lambda rgb: written(encoded(rgb)),
    "opaque": lambda rgb: np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)]),
    "channels first": lambda rgb: rgb.transpose(2, 0, 1).copy(),
    "batch of one": lambda rgb: rgb[None],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_objects_and_drawing(client, form):
    rgb = blob_picture(96, 128, ((10, 20, 50, 60), RED))
    picture = FORMS[form](rgb)
    found = client.detect("blobs", picture)
    assert (found.boxes.tolist(), found.labels) == ([[10, 20, 50, 60]], ["red"])
    np.testing.assert_array_equal(draw(picture, found), draw(rgb, found))


@pytest.mark.parametrize("size", [(20, 30), (900, 1000)])
@pytest.mark.parametrize("channel_order", ["rgb", "bgr"])
def test_an_array_may_have_any_strides(size, channel_order):
    pixels = np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8)
    planar = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    views = pixels, pixels[..., ::-1], pixels[::-1, ::2], pixels[3:, 5:-1], planar, planar[..., ::-1]
    for view in (*views, np.asfortranarray(pixels), np.broadcast_to(pixels[:1, :1], pixels.shape)):
        assert np.array_equal(seen(view, channel_order), view if channel_order == "rgb" else view[..., ::-1])


def test_grey_and_cut_out_arrays_look_as_their_files_do():
    cut_out = np.dstack([NOISE, np.where(np.arange(30) < 10, 0, np.full((20, 1), 255)).astype(np.uint8)])
    for array in (GREY, cut_out):
        np.testing.assert_array_equal(seen(array), seen(encoded(array)))
    np.testing.assert_array_equal(seen(GREY[..., None]), seen(GREY))
    np.testing.assert_array_equal(seen(cut_out[..., [2, 1, 0, 3]], "bgr"), seen(cut_out))
    assert (seen(cut_out)[:, :10] == 255).all()


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "LA", "RGBA", "I;16"])
def test_an_image_looks_as_its_file_does_whatever_its_mode_and_orientation(mode):
    image = Image.fromarray(GREY * np.uint16(257)) if mode == "I;16" else Image.fromarray(NOISE).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(file := io.BytesIO(), "PNG", exif=exif)
    assert seen(file).shape == (30, 20, 3)
    np.testing.assert_array_equal(seen(Image.open(file), "bgr"), seen(file))


def test_a_tensor_may_have_its_channels_at_either_end():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(NOISE)
    for picture in (tensor, tensor.permute(2, 0, 1), tensor.permute(2, 0, 1).contiguous()[None]):
        np.testing.assert_array_equal(seen(picture), NOISE)
    np.testing.assert_array_equal(seen(torch.from_numpy(GREY)[None]), seen(GREY))
    with pytest.raises(InvalidInputError, match=r"not bfloat16.*\(picture \* 255\)\.round\(\)\.byte\(\)"):
        seen(tensor.bfloat16())
    with pytest.raises(InvalidInputError, match="either end"):
        seen(tensor[:3])


def test_a_pipe_is_read_to_its_end():
    reading, writing = os.pipe()
    os.write(writing, encoded(NOISE))
    os.close(writing)
    np.testing.assert_array_equal(seen(f"/dev/fd/{reading}"), NOISE)
    os.close(reading)


@pytest.mark.parametrize(
    ("picture", "remedy"),
    [
        (NOISE / 255, r"not float64.*\(picture \* 255\)"),
        (NOISE.astype(np.uint16), "not uint16.*PNG or TIFF"),
        (np.stack([NOISE, NOISE]), "detect_many"),
        ([NOISE], "detect_many"),
        (NOISE[:0], r"not \[0, 30, 3\]"),
        (None, "what OpenCV gives"),
        (io.StringIO("text"), "'rb'"),
        (Image.open(io.BytesIO(encoded(NOISE)[:200])), "cannot read the PIL image"),
        ("https://user:secret@example.invalid/a.jpg", r"^a URL [^@]*urlopen\(url\)"),
        ("a\0b.jpg", "cannot read"),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_or_unreadable_is_refused_with_the_remedy(picture, remedy):
    with pytest.raises(InvalidInputError, match=remedy):
        draw(picture, objects([]))


def shown(found):
    match = re.match(r'<img src="data:image/jpeg;base64,([^"]+)"', found._repr_html_())
    return match and decode_file(base64.b64decode(match[1]))


def is_shown_with(found, picture):
    return np.abs(shown(found).astype(int) - draw(picture, found)).mean() < 3


def test_a_notebook_shows_the_picture_as_it_was_sent(client):
    buffer = numbered_frame(90)
    found = client.detect("blobs", buffer)
    buffer[:] = 255
    client.detect("blobs", buffer)
    assert is_shown_with(found, numbered_frame(90)) and is_shown_with(found[:0], numbered_frame(90))
    copied = pickle.loads(pickle.dumps(found))
    assert shown(copied) is None and copied[copied.labels == "red"].labels == ["red"]
    assert "<b>" not in replace(found, labels=["<b>"])._repr_html_()


def test_old_results_keep_only_a_path(client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(numbered_file(1))
    of_path, of_array = client.detect("blobs", path), client.detect("blobs", numbered_frame(1))
    later = list(client.detect_many("blobs", map(numbered_frame, range(20))))
    assert is_shown_with(of_path, path) and is_shown_with(later[-1], numbered_frame(19))
    assert shown(of_array) is None and "1 red" in of_array._repr_html_()
    path.write_bytes(encoded(numbered_frame(1), "BMP"))
    assert shown(of_path) is None
    path.unlink()
    assert shown(of_path) is None
