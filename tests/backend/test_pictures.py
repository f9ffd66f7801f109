import contextlib
import io
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from boxwright.jpeg import read_jpeg_header
from boxwright.manifest import Limits
from boxwright.pictures import Picture, admit, decode, decode_picture, within_budget
from boxwright.refusal import RefusalError
from boxwright.usage import Usage
from boxwright_client.contract import Parameters
from tests.clients.scenes import tiff
from tests.support.field_graphs import with_shade_classifier
from tests.support.graphs import blob_detector, blob_picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

UNDECODABLE = ("testorig12.jpg", "hpredict_cmyk.tiff")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
# Smooth, so that lossy formats keep it, and with no symmetry.
SCENE = np.stack([*np.meshgrid(np.arange(96) * 2, np.arange(64) * 3), np.full((64, 96), 40)], -1).astype(
    np.uint8
)


def saved(image_format, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(SCENE).convert(mode).save(file, image_format, **options)
    return file.getvalue()


def seen_by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA"))


def downloaded(stream, picture):
    pixels = np.empty((picture.height, picture.width, 3), np.uint8)
    stream.copy(pixels.ctypes.data, picture.pointer, pixels.nbytes)
    stream.synchronize()
    return pixels


@pytest.fixture
def decoded(device):
    """The pixels that a device's letterbox is given for a file."""
    if device == "cpu":
        yield decode_picture
        return
    from boxwright.cuda.decoding.decoder import PictureDecoder
    from boxwright.cuda.stream import CudaStream

    stream = CudaStream()

    def decode_on_gpu(data):
        (picture,) = decoder.decode([admit(data, Limits())], Usage())
        if isinstance(picture, RefusalError):
            raise picture
        return downloaded(stream, picture)

    with contextlib.closing(PictureDecoder(stream, 1 << 20)) as decoder:
        yield decode_on_gpu


def mean_error(pixels, data):
    """Against Pillow, over the pixels that are opaque."""
    expected = seen_by_pillow(data)
    assert pixels.shape == (*expected.shape[:2], 3)
    return np.abs(pixels.astype(int) - expected[..., :3])[expected[..., 3] >= expected[..., 3].max()].mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_out_upright(decoded, image_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(image_format, exif=exif)
        assert mean_error(decoded(data), data) < 2, orientation
        assert admit(data, Limits()).size == (decoded(data).shape[:2] if image_format == "JPEG" else None)


def test_a_jpegs_orientation_counts_after_another_segment_of_its_kind(decoded):
    exif = Image.Exif()
    exif[0x0112] = 6
    plain, xmp = saved("JPEG", exif=exif), b"http://ns.adobe.com/xap/1.0/\0<x/>"
    data = plain[:2] + b"\xff\xe1" + (2 + len(xmp)).to_bytes(2, "big") + xmp + plain[2:]
    assert mean_error(decoded(data), plain) < 2


@pytest.mark.parametrize("endian", "<>")
def test_a_jpegs_orientation_is_read_in_either_byte_order(endian):
    for orientation, expected in [*((value, value) for value in range(1, 9)), (None, 1), (9, 0)]:
        exif = Image.Exif()
        exif.endian = endian
        exif.update({0x010F: "a camera", **({0x0112: orientation} if orientation else {})})
        assert admit(saved("JPEG", exif=exif), Limits()).jpeg_layout.orientation == expected
    assert admit(saved("JPEG"), Limits()).jpeg_layout.orientation == 1
    assert admit(saved("JPEG", exif=exif.tobytes()[:20]), Limits()).jpeg_layout.orientation == 0


@pytest.mark.gpu
def test_the_jpeg_engines_take_a_mixed_batch_and_leave_what_they_cannot_do():
    from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg
    from boxwright.cuda.stream import CudaStream

    def mixed_batch(seed):
        chance, files = random.Random(seed), [saved("JPEG", progressive=True), saved("JPEG", "L")]
        for _ in range(40):
            file, exif = io.BytesIO(), Image.Exif()
            exif[0x0112] = chance.choice([1, chance.randint(1, 8)])
            image = Image.fromarray(SCENE).resize((chance.randint(96, 700), chance.randint(64, 700)))
            image.save(file, "JPEG", exif=exif, quality=95, subsampling=chance.randrange(3))
            files.append(file.getvalue())
        return files

    stream = CudaStream()
    with contextlib.closing(HardwareJpeg(stream)) as hardware:
        if not hardware.is_available:
            pytest.skip("this GPU has no JPEG engine")
        for files in map(mixed_batch, range(3)):
            pictures = dict(enumerate(admit(file, Limits()) for file in files))
            misread = pictures[1]._replace(jpeg_layout=pictures[1].jpeg_layout._replace(height=8))
            decoded = hardware.decode({**pictures, 99: misread})
            assert list(decoded) == list(range(1, len(files)))
            for slot, picture in decoded.items():
                assert mean_error(downloaded(stream, picture), files[slot]) < 2, slot


@pytest.mark.gpu
def test_a_jpeg_larger_than_we_read_it_to_be_stays_within_its_room():
    from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg
    from boxwright.cuda.stream import CudaStream

    honest, stream = admit(saved("JPEG"), Limits()), CudaStream()
    misread = honest._replace(jpeg_layout=honest.jpeg_layout._replace(height=32))
    with contextlib.closing(HardwareJpeg(stream)) as hardware:
        if not hardware.is_available:
            pytest.skip("this GPU has no JPEG engine")
        whole = hardware.decode({0: honest})[0]
        stream.clear(whole.pointer, SCENE.nbytes)
        stream.synchronize()
        assert hardware.decode({0: misread})[0].pointer == whole.pointer
        written = downloaded(stream, whole).any(axis=(1, 2))
    assert written.tolist() == [True] * 32 + [False] * 32


@pytest.mark.parametrize("library", ["installed", "missing", "unrelated"])
def test_without_jpeg_engines_every_file_is_left_to_the_other_decoders(library, monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    from boxwright.cuda.decoding import hardware_jpeg

    def find(name):
        if library == "missing":
            raise pathfinder.DynamicLibNotFoundError(name)
        return SimpleNamespace(abs_path="libm.so.6")

    if library != "installed":
        monkeypatch.setattr(hardware_jpeg, "load_nvidia_dynamic_lib", find)
    with contextlib.closing(hardware_jpeg.HardwareJpeg(SimpleNamespace(handle=0))) as hardware:
        if library == "installed" and hardware.is_available:
            pytest.skip("this GPU has JPEG engines")
        assert hardware.decode({0: admit(saved("JPEG"), Limits())}) == {}
        assert hardware.count_engines() == 1


def test_only_files_that_are_coded_alike_share_a_coding():
    def coding(mode="RGB", **options):
        return admit(saved("JPEG", mode, **options), Limits()).jpeg_layout.coding

    assert coding(quality=30) == coding(quality=90, optimize=True)
    assert len({coding(), coding("L"), coding(progressive=True), coding(subsampling=0)}) == 4


def test_files_as_cameras_and_editors_save_them(decoded):
    deep_grey = io.BytesIO()
    Image.fromarray(SCENE[..., 0].astype(np.uint16) * 257).save(deep_grey, "TIFF")
    files = {
        "progressive": saved("JPEG", progressive=True),
        "cmyk": saved("JPEG", "CMYK"),
        "grey": saved("JPEG", "L"),
        "stored as rgb": saved("JPEG", keep_rgb=True),
        "alpha": saved("PNG", "RGBA"),
        "palette": saved("PNG", "P"),
        "16-bit grey": deep_grey.getvalue(),
        **{f"{name} with bytes after the end": saved(name) + b"\0trailer" * 9 for name in FORMATS},
    }
    errors = {name: mean_error(decoded(data), data) for name, data in files.items()}
    assert {name: error for name, error in errors.items() if error >= 2} == {}


@pytest.mark.parametrize("tile_size", [0, 64])
def test_a_value_range_holds_for_tiles_and_a_second_stage(pipeline_of, tile_size):
    pixels = blob_picture(64, 128, ((70, 16, 102, 48), (204, 0, 0)))
    thermal, model = tiff(pixels.astype(np.int16) * 4 - 300), with_shade_classifier(blob_detector())
    with pytest.raises(RefusalError, match="--value-range"):
        pipeline_of(model).detect([thermal], Parameters(tile_size=tile_size))
    pipeline = pipeline_of(model, limits=Limits(value_range=(-300, 720)))
    for found in pipeline.detect([thermal, pixels], Parameters(tile_size=tile_size)):
        assert found.boxes.tolist() == [[70, 16, 102, 48]]
        assert found.fields["det_second_scores"] == pytest.approx([0.8], abs=0.001)


def test_real_files_in_awkward_forms(decoded, data_dir):
    errors = {}
    for path in sorted(path for path in data_dir.glob("images/*/*") if path.parent.name != "LICENSES"):
        data = path.read_bytes()
        if path.name in UNDECODABLE:
            with pytest.raises(RefusalError, match=r"12 bits|rare variant"):
                decoded(data)
        else:
            errors[path.name] = mean_error(decoded(data), data)
    assert len(errors) > 50
    assert errors.pop("rgb16-565.bmp") < 4  # decoders widen 5 bits to 8 differently; this is half a step
    assert {name: error for name, error in errors.items() if error >= 2} == {}


@pytest.mark.parametrize("image_format", FORMATS)
def test_a_truncated_file_is_refused(image_format):
    data = saved(image_format)
    for length in (12, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RefusalError, match="truncated"):
            decode_picture(data[:length])


@pytest.mark.parametrize(
    ("content", "limits", "cause", "message"),
    [
        (b"", Limits(), "empty", "0 bytes"),
        (b"hello", Limits(), "format", "not a JPEG, PNG"),
        (saved("PNG")[:33] + b"\x7f" + saved("PNG")[34:], Limits(), "format", "corrupt"),  # a 2 GB chunk
        (saved("GIF"), Limits(), "format", "not a JPEG, PNG"),
        (saved("PNG"), Limits(max_image_bytes=50), "too_large", "the limit is 50"),
        *[(saved(name), Limits(max_image_pixels=6000), "too_large", "96x64") for name in FORMATS],
        (SCENE, Limits(max_image_pixels=6000), "too_large", "96x64"),
        (SCENE[:0], Limits(), "tensor", r"\[0, 96, 3\]"),
        (SCENE / 255, Limits(), "tensor", "float64"),
        (b"\xff\xd8" + b"\xff" * 20_000, Limits(), "corrupt", "segments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_before_any_decoding(content, limits, cause, message):
    with pytest.raises(RefusalError, match=message) as refusal:
        admit(content, limits)
    assert refusal.value.cause == cause


def test_only_jpegs_that_the_gpu_gets_right_count_as_plain():
    layout, is_plain = read_jpeg_header(saved("JPEG"))
    assert (layout.height, layout.width, is_plain) == (64, 96, True)
    assert admit(saved("JPEG", "L"), Limits()).is_plain_jpeg
    assert not admit(saved("JPEG", progressive=True), Limits()).is_plain_jpeg
    assert not admit(saved("JPEG", keep_rgb=True), Limits()).is_plain_jpeg
    assert not admit(saved("JPEG", "CMYK"), Limits()).is_plain_jpeg


@pytest.mark.parametrize("image_format", FORMATS)
def test_fuzzed_files_are_refused_or_decode_to_the_size_admitted(image_format):
    original, chance = saved(image_format), random.Random(0)
    limits, refused = Limits(max_image_pixels=100_000), 0
    for _ in range(3000 if image_format == "JPEG" else 300):
        data = bytearray(original)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(min(len(data), 700 if image_format == "JPEG" else 150))
            data[at : at + chance.choice([0, 1, 1, 1, 5])] = chance.choice(
                [b"", b"\xff", b"\0", chance.randbytes(1)]
            )
        try:
            admitted = admit(bytes(data), limits).pixel_count
            assert decode_picture(bytes(data), limits).size == 3 * admitted
        except RefusalError:
            refused += 1
    assert refused


def test_a_batch_is_split_to_fit_the_memory_budget():
    pictures = [Picture(b"", pixels) for pixels in (10, 10, 20, 99, 5)]
    assert [(run.start, run.stop) for run in within_budget(pictures, 90)] == [(0, 2), (2, 3), (3, 4), (4, 5)]


@pytest.mark.parametrize(
    ("pixels", "lengths"),
    [
        (640 * 480, [32]),
        (1920 * 1080, [14, 14, 4]),
        (3840 * 2160, [7, 7, 7, 7, 4]),
        (24_000_000, [3] * 10 + [2]),
    ],
)
def test_a_run_that_ends_early_gives_every_jpeg_engine_the_same_work(pixels, lengths):
    runs = within_budget([Picture(b"", pixels)] * 32, 256_000_000, enough_bytes=64_000_000, multiple=7)
    assert [run.stop - run.start for run in runs] == lengths


@pytest.fixture(params=["AVIF", "HEIF"])
def phone_format(request):
    if request.param == "HEIF":
        pytest.importorskip("pillow_heif", reason="needs the heic extra").register_heif_opener()
    return request.param


def test_a_phones_photo_comes_out_upright(decoded, phone_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(phone_format, exif=exif.tobytes(), quality=95)
        assert mean_error(decoded(data), saved("PNG", exif=exif)) < 2, orientation


def test_a_phones_photo_is_held_to_the_limits_and_refused_when_cut_short(phone_format):
    data = saved(phone_format)
    with pytest.raises(RefusalError, match="96x64 pixels"):
        admit(data, Limits(max_image_pixels=1000))
    for length in (12, len(data) // 2, len(data) - 40):
        with pytest.raises(RefusalError, match="truncated"):
            decode_picture(data[:length])


def test_heic_without_its_package_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RefusalError, match="pip install pillow-heif"):
        admit(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", Limits())


def test_a_jpeg_that_decodes_to_another_size_than_its_header_gave_is_refused():
    picture = admit(saved("JPEG"), Limits())
    misread = picture._replace(jpeg_layout=picture.jpeg_layout._replace(height=63))
    with pytest.raises(RefusalError, match="size in its header"):
        decode(misread)
