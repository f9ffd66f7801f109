"""Our own JPEG decoder gives OpenCV's bytes, or says that the CPU must decode the file."""

import random
from contextlib import closing, suppress

import cv2
import numpy as np
import pytest

from boxwright.manifest import Limits
from boxwright.pictures import admit, decode_or_refuse
from boxwright.refusal import RefusalError
from boxwright.runner.batcher import QueuedJob, with_pictures
from boxwright.runner.lane import Lane
from boxwright.runner.messages import Job
from boxwright.runner.shared_memory import PictureReader, PictureWriter
from boxwright.usage import Usage
from boxwright_client.contract import Parameters
from tests.support import jpeg_files
from tests.support.field_graphs import with_shade_classifier
from tests.support.graphs import blob_detector, blob_picture
from tests.support.jpeg_files import SAMPLINGS, START_OF_SCAN, encoded, photo, turned, with_segment
from tests.support.waiting import wait_until

pytest.importorskip("cuda.bindings")

from boxwright.cuda.decoding import SWITCH_VARIABLE, kernel_jpeg
from boxwright.cuda.decoding.decoder import PictureDecoder
from boxwright.cuda.decoding.kernel_jpeg import KernelJpeg
from boxwright.cuda.kernels.compiler import compile_source
from boxwright.cuda.stream import CudaStream

OPEN_KERNELS = PictureDecoder._open_kernels
LIMITS = Limits(max_image_pixels=30_000_000)
SMALL = photo()[200:261, 300:383]
SOUND = encoded(SMALL)
CUT_SHORT = SOUND[:-300] + SOUND[-2:]


@pytest.fixture
def fates(gpu):
    """For each file: "exact", "wrong", or why the CPU gets it: "refused", "left" or "damaged"."""
    stream = CudaStream()

    def of(files, limits=LIMITS, batch=16):
        files, found = list(files), []
        for start in range(0, len(files), batch):
            some, pictures = files[start : start + batch], {}
            for slot, file in enumerate(some):
                with suppress(RefusalError):
                    pictures[slot] = admit(file, limits)
            decoded = decoder.decode(pictures)
            stream.synchronize()
            found += [fate(slot, pictures, decoded) for slot in range(len(some))]
        return found

    def fate(slot, pictures, decoded):
        if slot not in decoded:
            return "left" if slot in pictures else "refused"
        if slot in decoder.damaged():
            return "damaged"
        pixels = stream.read(decoded[slot].pointer, (*decoded[slot].shape, 3), np.uint8)
        return "exact" if np.array_equal(pixels, decode_or_refuse(pictures[slot])) else "wrong"

    with closing(KernelJpeg(stream, LIMITS.decode_budget_bytes)) as decoder:
        yield of


@pytest.fixture
def kernels_in_use(gpu, monkeypatch):
    monkeypatch.setenv(SWITCH_VARIABLE, "off")
    monkeypatch.setattr(PictureDecoder, "_open_kernels", OPEN_KERNELS)


@pytest.mark.parametrize("capability", [(8, 6), (12, 0)], ids=["ampere", "blackwell"])
def test_it_compiles_for_further_cards(capability):
    assert compile_source("jpeg", capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_sides_that_end_anywhere_in_a_block(fates, sampling):
    sides = (1, 2, 3, 4, 5, 8, 15, 16, 17, 33)
    noise = np.random.default_rng(0).integers(0, 256, (33, 33, 3), np.uint8)
    sizes = [*zip(sides, sides, strict=True), *zip(sides, reversed(sides), strict=True)]
    assert set(fates(encoded(noise[:height, :width], sampling) for height, width in sizes)) == {"exact"}


def test_files_of_every_form_share_a_batch(fates):
    chance = random.Random(0)
    assert set(fates(jpeg_files.any_form(chance, 120) for _ in range(100))) == {"exact"}


def test_scans_that_span_many_thread_blocks(fates):
    barred = photo().copy()
    barred[100:400] = 0
    files = [encoded(photo(), "444", 97), encoded(photo(), "420", 97, 7), encoded(barred, "420", 97, 0, True)]
    assert min(map(len, files)) > 16_384
    assert set(fates(files)) == {"exact"}


@pytest.mark.parametrize("optimize", [False, True])
def test_blank_areas_between_details(fates, optimize):
    page = np.full((600, 1000, 3), 255, np.uint8)
    page[100:161, 40:123] = page[400:461, 700:783] = SMALL
    files = [encoded(page, sampling, optimize=optimize) for sampling in ("420", "444", "grey")]
    assert set(fates([*files, encoded(page, restart_mcus=200, optimize=optimize)])) == {"exact"}


def test_sound_files_as_cameras_write_them(fates):
    with_restarts = encoded(SMALL, restart_mcus=2)
    files = {
        "no Huffman tables": SOUND[: SOUND.index(b"\xff\xc4")] + SOUND[SOUND.index(START_OF_SCAN) :],
        "a thumbnail": with_segment(SOUND, 0xE2, encoded(SMALL[:8, :8], "444", 20)),
        "a second picture after it": SOUND + with_restarts,
        "bytes before the end marker": SOUND[:-2] + bytes(50) + SOUND[-2:],
        "fill bytes": with_restarts.replace(b"\xff\xd1", b"\xff\xff\xff\xd1")[:-2] + b"\xff\xff\xd9",
        "16-bit quantisers": jpeg_files.with_wide_quantisers(SMALL),
        **{f"orientation {number}": turned(SOUND, number) for number in range(1, 9)},
    }
    assert dict(zip(files, fates(files.values()), strict=True)) == dict.fromkeys(files, "exact")


def test_a_scan_that_is_not_in_step_after_the_last_launch_goes_to_the_cpu(fates, monkeypatch):
    monkeypatch.setattr(kernel_jpeg, "_SYNCHRONISATIONS", 1)
    assert fates([encoded(photo()), SOUND]) == ["damaged", "exact"]


def test_the_shared_files_in_awkward_forms(fates, data_dir):
    paths = sorted(data_dir.glob("images/jpeg/*.jp*g"))
    found = dict(zip(paths, fates(path.read_bytes() for path in paths), strict=True))
    for path, fate in found.items():
        is_baseline = not any(word in path.name for word in ("progressive", "cmyk", "rgb", "ari", "orig12"))
        assert fate in (["exact"] if is_baseline else ["left", "refused"]), path.name
    assert "exact" in found.values()


@pytest.mark.gpu
def test_every_shared_photo(fates, data_dir):
    files = [path.read_bytes() for path in sorted(data_dir.rglob("*.jpg")) if path.parent.name != "faults"]
    plain = [file for file in files if b"\xff\xc0" in file and admit(file, LIMITS).is_plain_jpeg]
    assert set(fates(plain)) == {"exact"}


@pytest.mark.gpu
def test_large_files_of_every_form(fates):
    chance, large = random.Random(1), cv2.resize(photo(), (6001, 4003))
    files = [jpeg_files.any_form(chance, 900) for _ in range(200)]
    files += [encoded(large), turned(encoded(large, "422", restart_mcus=376), 6)]
    files += [encoded(np.zeros((1080, 1920, 3), np.uint8), optimize=each) for each in (False, True)]
    assert set(fates(files)) == {"exact"}


@pytest.mark.parametrize(("count", "side"), [(1500, 48), pytest.param(10_000, 200, marks=pytest.mark.gpu)])
def test_a_damaged_file_gives_opencvs_bytes_or_goes_to_the_cpu(fates, count, side):
    found = fates(jpeg_files.damaged_files(count, longest_side=side), Limits(max_image_pixels=1_000_000))
    assert [index for index, fate in enumerate(found) if fate == "wrong"] == []
    assert min(found.count("exact"), found.count("damaged")) > count // 10


def test_pictures_take_turns_at_working_memory_and_one_past_the_budget_is_left(gpu):
    stream, budget = CudaStream(), 200_000
    files = [SOUND, encoded(photo()), CUT_SHORT, *[encoded(SMALL[top:]) for top in range(8)]]
    pictures = dict(enumerate(admit(file, LIMITS) for file in files))
    with closing(KernelJpeg(stream, budget)) as decoder:
        decoded = decoder.decode(pictures)
        stream.synchronize()
        assert (set(pictures) - set(decoded), decoder.damaged()) == ({1}, [2])
        assert sum(sum(decoder._plan(pictures[slot]).room) for slot in decoded) > budget
        for slot in decoded.keys() - {2}:
            pixels = stream.read(decoded[slot].pointer, (*decoded[slot].shape, 3), np.uint8)
            assert np.array_equal(pixels, decode_or_refuse(pictures[slot]))


def test_the_cpu_decodes_a_damaged_file_unless_the_call_is_provisional(kernels_in_use):
    stream, usage = CudaStream(), Usage()
    pictures = [admit(file, LIMITS) for file in (SOUND, CUT_SHORT)]
    with closing(PictureDecoder(stream, LIMITS.decode_budget_bytes, max_batch=1)) as decoder:
        for picture, decoded in zip(pictures, decoder.decode(pictures, usage), strict=True):
            pixels = stream.read(decoded.pointer, (*decoded.shape, 3), np.uint8)
            assert np.array_equal(pixels, decode_or_refuse(picture))
        assert (usage.counts["decoder_fallbacks"], decoder.damaged()) == (1, [])
        assert decoder.only_queues(pictures)
        decoder.decode(pictures, usage, provisional=True)
        stream.synchronize()
        assert (usage.counts["decoder_fallbacks"], decoder.damaged()) == (1, [1])


@pytest.mark.parametrize("device", ["gpu"])
def test_a_lane_runs_a_batch_with_damaged_files_again_on_its_own_thread(kernels_in_use, pipeline_of):
    blobs = encoded(blob_picture(64, 128, ((70, 16, 102, 48), (0, 0, 204))), "444", 100)
    files = [blobs[:-40] + blobs[-2:], blobs, blobs.replace(b"\xff\xdb\x00\x43\x00", b"\xff\xdb\x00\x43\x07")]
    pictures = [admit(file, LIMITS) for file in files]
    jobs = [Job(bytes([number]), "fused", Parameters()) for number in range(len(files))]
    lane = Lane(pipeline_of(blob_detector(), max_batch=4).workspace, wake=lambda: None)
    with closing(PictureWriter()) as writer:
        writer.write(jobs, pictures)
        lane.start(with_pictures(jobs, PictureReader(writer.file)))
        assert lane.is_polled
        wait_until(lane.is_done)
        assert not lane.is_polled
        cut_short, sound, unreadable = lane.finish()
    assert cut_short.kept == sound.kept != b""
    assert unreadable.cause == "corrupt"
    assert lane.workspace.usage.counts["decoder_fallbacks"] == 2


@pytest.mark.parametrize("device", ["gpu"])
def test_a_lane_polls_a_chain_through_its_stages_unless_a_file_is_damaged(kernels_in_use, pipeline_of):
    blobs = encoded(blob_picture(64, 128, ((70, 16, 102, 48), (0, 0, 204))), "444", 100)
    lane = Lane(pipeline_of(with_shade_classifier(blob_detector())).workspace, wake=lambda: None)
    for file, stays_polled in ((blobs, True), (blobs[:-40] + blobs[-2:], False), (blobs, True)):
        job = Job(b"", "fused", Parameters())
        lane.start([QueuedJob(job, None, admit(file, LIMITS))])
        wait_until(lane.is_done)
        assert lane.is_polled == stays_polled
        (result,) = lane.finish()
        assert np.frombuffer(result.kept, np.float32)[-2:] == pytest.approx([0.8, 1], abs=0.02)
