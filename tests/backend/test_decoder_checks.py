"""A decoder that is wrong on this machine is left out, with a message, and the next best takes its place."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from boxwright.devices import open_video_codec
from boxwright.manifest import Limits, Serving
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import admit, decode
from boxwright.usage import Usage
from boxwright.video_codec import SoftwareCodec, say_why_in_software
from boxwright_client.video.protocol import VideoParameters
from tests.support.graphs import blob_detector

pytest.importorskip("cuda.bindings")

from boxwright.cuda.decoding import decoder, nvdec, nvdec_check
from boxwright.cuda.stream import CudaStream
from tests.support.emulator.jpeg import StandInJpeg
from tests.video import nvdec_stand_in

PHOTO = admit(PHOTO_FILES[2].read_bytes(), Limits())
OPEN_KERNELS, NVDEC_FAULT = decoder.PictureDecoder._open_kernels, nvdec_check.nvdec_fault
FAULTS = {
    "blue for red": lambda pixels: pixels[..., ::-1],
    "one black row": lambda pixels: np.vstack([pixels[:-1], 0 * pixels[-1:]]),
    "studio range": lambda pixels: (16 + pixels * (219 / 255)).astype(np.uint8),
    "turned": np.rot90,
}


@pytest.fixture
def open_decoder(gpu, monkeypatch):
    monkeypatch.setattr(decoder.PictureDecoder, "_open_kernels", OPEN_KERNELS)
    decoder._say_once.cache_clear()

    def open_(engines, kernels, **options):
        monkeypatch.setattr(decoder, "HardwareJpeg", engines)
        monkeypatch.setattr(decoder, "KernelJpeg", kernels)
        return closing(decoder.PictureDecoder(CudaStream(), 1 << 20, max_batch=1, **options))

    return open_


def counts_of_a_right_decoding(opened):
    usage = Usage()
    (picture,) = opened.decode([PHOTO], usage)
    pixels = opened._stream.read(picture.pointer, (*picture.shape, 3), np.uint8)
    assert np.array_equal(pixels, decode(PHOTO))
    return {name: count for name, count in usage.counts.items() if count}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_jpeg_engines_give_way_to_the_kernels(open_decoder, capsys, fault):
    with open_decoder(StandInJpeg(FAULTS[fault]), StandInJpeg()) as opened:
        assert (counts_of_a_right_decoding(opened), opened.has_engines) == ({}, False)
    assert "hardware decoder is left out, and the JPEG kernels take its place" in capsys.readouterr().err


def test_with_both_wrong_the_cpu_decodes_and_further_lanes_say_no_more(open_decoder, capsys):
    for _ in range(2):
        with open_decoder(StandInJpeg(np.rot90), StandInJpeg(np.flipud)) as opened:
            assert counts_of_a_right_decoding(opened) == {"decoder_fallbacks": 1}
    _, second = capsys.readouterr().err.splitlines()
    assert "kernels are left out, and the CPU takes their place: it decodes a 4:4:4 JPEG" in second


def test_a_batch_that_the_engines_fail_on_goes_to_the_kernels_and_the_next_does_not(open_decoder, capsys):
    engines, kernels = StandInJpeg(), StandInJpeg()
    with open_decoder(engines, kernels) as opened:
        assert (counts_of_a_right_decoding(opened), kernels.is_available) == ({}, False)
        engines.failures = 1
        assert counts_of_a_right_decoding(opened) == {"decoder_failures": 1}
        taken = kernels.decoded
        assert (counts_of_a_right_decoding(opened), kernels.decoded) == ({}, taken)
    assert taken and not capsys.readouterr().err


@pytest.mark.parametrize(("spoil", "has_engines"), [(np.copy, False), (np.flipud, True)])
def test_kernels_that_go_first_replace_the_engines_only_if_they_are_right(open_decoder, spoil, has_engines):
    with open_decoder(StandInJpeg(), StandInJpeg(spoil), kernels_first=True) as opened:
        assert (counts_of_a_right_decoding(opened), opened.has_engines) == ({}, has_engines)


def test_engines_that_go_on_failing_are_not_asked_again(open_decoder, capsys):
    with open_decoder(engines := StandInJpeg(), StandInJpeg()) as opened:
        engines.failures = 100
        assert [counts_of_a_right_decoding(opened) for _ in range(2)] == [{"decoder_failures": 1}, {}]
    assert "status 6" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_real_kernels_take_over_from_the_real_engines(monkeypatch):
    with closing(decoder.PictureDecoder(CudaStream(), 1 << 26)) as opened:
        if not opened.has_engines:
            pytest.skip("this GPU has no JPEG engine")
        monkeypatch.setattr(opened._hardware._slow, "nvjpegDecodeBatchedEx", lambda *_: 6)
        assert counts_of_a_right_decoding(opened) == {"decoder_failures": 1}
        assert (counts_of_a_right_decoding(opened), opened.has_engines) == ({}, False)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_wrong_nvdec_gives_way_to_software(gpu, monkeypatch, capsys, is_wrong):
    right = nvdec_stand_in.semi_planar
    monkeypatch.setattr(nvdec_stand_in, "semi_planar", lambda frame: right(frame) | is_wrong)
    monkeypatch.setattr(nvdec, "load_library", lambda: nvdec_stand_in.LIBRARY)
    monkeypatch.setattr(nvdec_check, "nvdec_fault", NVDEC_FAULT)
    monkeypatch.setattr(nvdec_check, "_fault", nvdec_check._fault.__wrapped__)
    for remembered in (nvdec._pool_of, say_why_in_software):
        remembered.cache_clear()
    manifest = replace(blob_detector().manifest, serving=Serving(device="gpu"))
    codec = open_video_codec(manifest, 0, VideoParameters("h264"))
    nvdec._pool_of.cache_clear()
    assert (isinstance(codec, SoftwareCodec), bool(codec.fallback)) == (is_wrong, is_wrong)
    assert ("in software, since NVDEC fails its self-test for h264" in capsys.readouterr().err) == is_wrong
