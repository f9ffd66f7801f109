"""Files that are not plain 8-bit RGB: deep values, further bands, transparency and pages."""

import io
import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from boxwright.manifest import Limits
from boxwright.pictures import admit, decode_picture
from boxwright.refusal import RefusalError
from boxwright_client import InvalidInputError
from boxwright_client.picture_files import count_pages, decode_file
from boxwright_client.pixel_values import parse_value_range
from tests.clients.scenes import encoded, tiff

ACROSS, DOWN = np.meshgrid(np.arange(96), np.arange(64))
GREY = (ACROSS // 6 * 17).astype(np.uint8)  # sixteen stripes, from black to white
SCENE = np.dstack([GREY, DOWN // 4 * 17, 255 - GREY]).astype(np.uint8)
SHAPE = (np.hypot(ACROSS - 30, DOWN - 30) < 20).astype(np.uint8) * 255


def bmp_with_spare_bytes(rgba):
    """Its header does not say what each pixel's fourth byte is. From 13.1 on, Pillow's would."""
    rows, (height, width) = rgba[::-1, :, [2, 1, 0, 3]].tobytes(), rgba.shape[:2]
    return struct.pack("<2sI4x2I2i2H24x", b"BM", 54 + len(rows), 54, 40, width, height, 1, 32) + rows


def as_rgb(values):
    return np.broadcast_to(np.atleast_3d(values), SCENE.shape)


def error(pixels, expected):
    assert (pixels.dtype, pixels.shape) == (np.uint8, SCENE.shape)
    return np.abs(pixels.astype(int) - as_rgb(expected)).max()


def png(values):
    order = [0] if values.ndim == 2 else [2, 1, 0, 3][: values.shape[2]]
    return cv2.imencode(".png", np.atleast_3d(values)[..., order])[1].tobytes()


def twelve_bit_tiff(values):
    """Of the upper 12 of 16 bits."""
    bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=2)[..., :12]
    file = io.BytesIO(tiff(np.packbits(bits.reshape(len(values), -1), axis=1)))
    tags = tifffile.TiffFile(file).pages.first.tags
    tags["ImageWidth"].overwrite(values.shape[1])
    tags["BitsPerSample"].overwrite(12)
    return file.getvalue()


def between(low, high, dtype, scene=GREY):
    return (low + scene.astype(float) * (high - low) / 255).astype(dtype)


@pytest.mark.parametrize("scene", [GREY, SCENE], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("save", "dtype", "low", "high"),
    [
        (png, "uint16", 7000, 8020),
        (png, "uint16", 0, 16383),
        (tiff, "uint16", 0, 4095),
        (tiff, "int8", -128, 127),
        (tiff, "int16", -500, 1540),
        (tiff, "uint32", 100_000, 102_550),
        (tiff, "int32", -70_000, 70_000),
        (tiff, "float16", 0, 1),
        (tiff, "float32", -10.5, 36.5),
        (tiff, "float64", 0, 0.25),
    ],
)
def test_deep_values_are_refused_with_the_remedy_that_shows_them(save, dtype, low, high, scene):
    data = save(between(low, high, dtype, scene))
    with pytest.raises(RefusalError, match=f"from {low} to {high},.* --value-range auto"):
        decode_picture(data)
    for value_range in ("auto", (low, high)):
        assert error(decode_picture(data, Limits(value_range=value_range)), scene) <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "separate"},
        {"compression": "lzw", "predictor": True},
        {"tile": (16, 16), "byteorder": ">", "bigtiff": True},
        {"photometric": "minisblack"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_a_tiffs_layout_makes_no_difference(options, dtype, white):
    data = tiff(between(0, white, dtype, SCENE), **options)
    assert error(decode_picture(data, Limits(value_range=(0, white))), SCENE) == 0


@pytest.mark.parametrize("value_range", [None, "auto"])
def test_full_range_and_8_bit_files_stay_as_they_are(value_range):
    soft = SCENE // 4 * 3 + 30
    deep = soft.astype(np.uint16) * 256 + 99
    for data in (png(deep), tiff(deep), png(soft), tiff(soft)):
        assert error(decode_file(data, value_range), soft) == 0
    assert error(decode_file(twelve_bit_tiff(deep[..., 0]), value_range), soft[..., 0]) == 0
    assert error(decode_file(tiff(deep[..., 0], photometric="miniswhite"), value_range), ~soft[..., 0]) == 0


def test_a_file_that_loses_nothing_in_8_bits_is_not_refused():
    dim = SCENE // 8
    assert error(decode_file(png(dim.astype(np.uint16) * 257)), dim) == 0
    assert error(decode_file(png(np.full(GREY.shape, 1000, np.uint16))), 3) == 0


def test_values_outside_a_given_range_are_black_and_white():
    pixels = decode_file(tiff(between(-255, 510, "int16")), (0, 255))
    assert error(pixels, (GREY.astype(int) * 3 - 255).clip(0, 255)) == 0


@pytest.mark.parametrize(
    ("dtype", "fill", "tags"),
    [
        ("uint16", 0, []),
        ("uint16", 65535, []),
        ("int16", -32768, []),
        ("float32", -9999, []),
        ("float32", np.nan, []),
        ("float32", np.finfo("float32").min, []),
        ("float32", -77, [(42113, "s", 0, "-77")]),
    ],
)
def test_hot_pixels_and_an_unmeasured_border_do_not_widen_the_range(dtype, fill, tags):
    values = between(29_000, 30_020, dtype)
    values[:8] = fill
    values[8, :3] = 100, 32_000, 32_500
    data = tiff(values, extratags=tags)
    with pytest.raises(InvalidInputError, match="from 29000 to 30020"):
        decode_file(data)
    assert np.array_equal(decode_file(data, "auto")[9:], as_rgb(GREY)[9:])


def test_auto_shows_a_speck_on_an_even_background_and_takes_a_blank():
    values = np.full(GREY.shape, 7000, np.uint16)
    values[5, 5] = 7100
    assert error(decode_file(png(values), "auto"), (values > 7000) * 255) == 0
    for blank in (np.nan, 3):
        assert error(decode_file(tiff(np.full(GREY.shape, blank, np.float32)), "auto"), 0) == 0


@pytest.mark.parametrize("text", ["", "5", "9:1", "1:1", "a:b", "0:inf", "nan:1", "0:1:2", "0-4095"])
def test_a_bad_range_is_refused_with_an_example(text):
    with pytest.raises(InvalidInputError, match="as in 0:4095"):
        parse_value_range(text)


def test_a_range_is_read_as_it_is_typed():
    assert list(map(parse_value_range, [" Auto", "-20.5: 1e3"])) == ["auto", (-20.5, 1000)]


INFRARED = {
    "even": np.full_like(GREY, 8),
    "zero": np.zeros_like(GREY),
    "like the picture": GREY,
    "noise": np.random.default_rng(0).integers(0, 256, GREY.shape, np.uint8),
    "unmeasured in most of it": SHAPE // 3,
    "mostly saturated": 255 - SHAPE // 2,
}


@pytest.mark.parametrize("band", INFRARED)
def test_a_further_band_is_left_out_whatever_the_file_calls_it(band):
    bands = np.dstack([SCENE, INFRARED[band]])
    files = [png(bands), tiff(np.dstack([bands, GREY]), extrasamples=[2, 0])]
    for values in (bands, bands.astype(np.uint16) * 257):
        files += [tiff(values, extrasamples=[kind]) for kind in range(3)]
        files.append(tiff(values, extrasamples=[2], planarconfig="separate"))
    assert [error(decode_picture(data), SCENE) for data in files] == [0] * len(files)


def test_bands_that_have_no_colours_or_take_too_much_memory_are_refused():
    bands = np.zeros((64, 96, 13), np.uint16)
    with pytest.raises(RefusalError, match="13 bands, and does not say which are red"):
        admit(tiff(bands, photometric="minisblack"), Limits())
    with pytest.raises(RefusalError, match="decodes to 159,744 bytes"):
        admit(tiff(bands, extrasamples=[0] * 10), Limits(max_image_pixels=64 * 96))


def test_a_deep_tiff_that_is_cut_short_is_refused():
    data = tiff(SCENE.astype(np.uint16) * 257, compression="lzw", rowsperstrip=8)
    with pytest.raises(RefusalError, match="truncated"):
        decode_picture(data[:-20])


def palette_png(rgba):
    image, file = Image.fromarray(rgba[..., 3]), io.BytesIO()
    image.putpalette(rgba[0, 0, :3].tolist() * 256)
    image.save(file, "PNG", transparency=bytes(range(256)))
    return file.getvalue()


def heic(rgba):
    pytest.importorskip("pillow_heif", reason="needs the heic extra").register_heif_opener()
    return encoded(rgba, "HEIF", quality=-1)


WITH_ALPHA = {
    "PNG": png,
    "16-bit PNG": lambda rgba: png(rgba.astype(np.uint16) * 257),
    "grey PNG": lambda rgba: encoded(rgba[..., 2:]),
    "palette PNG": palette_png,
    "WebP": lambda rgba: encoded(rgba, "WEBP"),
    "AVIF": lambda rgba: encoded(rgba, "AVIF", quality=100),
    "HEIC": heic,
    "BMP": bmp_with_spare_bytes,
    "TIFF": lambda rgba: encoded(rgba, "TIFF", compression="tiff_lzw"),
    "grey TIFF": lambda rgba: encoded(rgba[..., 2:], "TIFF"),
    "16-bit TIFF": lambda rgba: tiff(rgba.astype(np.uint16) * 257, extrasamples=[2]),
}


@pytest.mark.parametrize("kind", WITH_ALPHA)
def test_a_drawing_in_alpha_is_laid_on_white_or_if_its_ink_is_white_on_black(kind):
    for ink, expected in ((0, ~GREY), (255, GREY)):
        data = WITH_ALPHA[kind](np.dstack([np.full_like(SCENE, ink), GREY]))
        assert error(decode_picture(data), expected) <= 2


def test_a_cut_out_is_laid_on_white_as_a_viewer_shows_it():
    rgba = np.dstack([SCENE, cv2.blur(SHAPE, (3, 3))])
    cut_out = Image.fromarray(rgba)
    shown = np.asarray(Image.alpha_composite(Image.new("RGBA", cut_out.size, "white"), cut_out))[..., :3]
    premultiplied = tiff(np.asarray(cut_out.convert("RGBa")), extrasamples=[1])
    for data in (png(rgba), tiff(rgba, extrasamples=[2]), premultiplied):
        assert error(decode_picture(data), shown) <= 1


def test_rubbish_in_a_bmps_spare_bytes_is_ignored():
    assert error(decode_picture(bmp_with_spare_bytes(np.dstack([SCENE, SHAPE]))), SCENE) == 0


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_deep_and_transparent_files_come_out_upright(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    for values in (GREY.astype(np.uint16) * 257, np.dstack([np.zeros_like(SCENE), ~GREY])):
        assert error(decode_picture(encoded(np.rot90(values), image_format, exif=exif)), GREY) == 0


def test_a_client_turns_a_jpeg_as_the_server_does():
    exif, xmp = Image.Exif(), b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="3"/>'
    exif[0x0112] = 6
    for plain in (encoded(np.rot90(SCENE), "JPEG", exif=exif), encoded(SCENE, "JPEG")):
        data = plain[:2] + b"\xff\xe1" + (2 + len(xmp)).to_bytes(2, "big") + xmp + plain[2:]
        assert error(decode_file(data), decode_picture(data)) == 0


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "WEBP", "AVIF"])
def test_pages_and_frames_are_counted(image_format, tmp_path):
    others = [Image.fromarray(~SCENE), Image.fromarray(SCENE // 2)]
    (tmp_path / "three").write_bytes(encoded(SCENE, image_format, save_all=True, append_images=others))
    (tmp_path / "one").write_bytes(encoded(SCENE, image_format))
    assert (count_pages(tmp_path / "three"), count_pages(tmp_path / "one")) == (3, 1)


def test_overviews_are_no_pages_and_other_files_have_one(tmp_path):
    with tifffile.TiffWriter(tmp_path / "map.tif") as writer:
        writer.write(SCENE)
        writer.write(SCENE[::2, ::2], subfiletype=1)
        writer.write(SCENE[::4, ::4])
    (tmp_path / "photo.jpg").write_bytes(encoded(SCENE, "JPEG"))
    assert [count_pages(tmp_path / name) for name in ("map.tif", "photo.jpg", "missing")] == [1, 1, 1]
