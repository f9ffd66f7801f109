"""`doctor` on a machine that we have never seen. Faults are planted in the emulator."""

import pytest

from boxwright.cuda.probe import UnsupportedGpuError, find_gpus
from boxwright.manifest import Serving
from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.arguments import usable_gpus
from boxwright_tools.server.supervisor import free_ports
from tests.support.graphs import blob_detector
from tests.support.programs import port_flags

pytest.importorskip("cuda.bindings")

from boxwright.cuda.decoding import nvdec
from boxwright.cuda.driver import cu
from boxwright.cuda.kernels import compiler
from boxwright_tools.server import self_test
from tests.support.emulator import emulate_builds, emulated_gpu
from tests.support.emulator.jpeg import StandInJpeg
from tests.support.emulator.kernels import compile_for_cpu
from tests.video.nvdec_stand_in import LIBRARY

SIZES = (1, 2, 4, 8, 16)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A sound one, with every decoder."""
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    with emulated_gpu() as driver, pytest.MonkeyPatch.context() as patch:
        emulate_builds(patch, driver)
        patch.setenv("BOXWRIGHT_JPEG_ENGINES", "on")
        patch.setattr(self_test, "HardwareJpeg", StandInJpeg())
        patch.setattr(nvdec, "load_library", lambda: LIBRARY)
        nvdec._pool_of.cache_clear()
        yield patch, driver
        nvdec._pool_of.cache_clear()


def subjects(report, level):
    return [line[8:].partition(":")[0] for line in report.out.splitlines() if line.startswith(level)]


def assert_passed(report):
    assert (report.status, report.out.splitlines()[-1]) == (0, "The self-test passed."), report.out
    tried = {"letterbox kernel", "select kernel", "masks kernel", "RoIAlign kernel", "JPEG kernels"}
    assert tried | {"packages", "driver", "GPU 0", "TensorRT"} < set(subjects(report, "ok"))
    assert all(f"ok      engine: at batch {size}," in report.out for size in SIZES)


def test_a_sound_machine_passes(machine, boxwright):
    report = boxwright("doctor", "--self-test")
    assert_passed(report)
    assert {"JPEG engines", "NVDEC, h264", "NVDEC, hevc"} < set(subjects(report, "ok"))


@pytest.mark.gpu
@pytest.mark.parametrize("engines", ["on", "off"])
def test_this_gpu_passes(boxwright, monkeypatch, engines):
    monkeypatch.setenv("BOXWRIGHT_JPEG_ENGINES", engines)
    assert_passed(boxwright("doctor", "--self-test"))


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "subject"),
    [
        ("select", "nms, limits.iou)", "nms, limits.iou + 0.02f)", "select kernel"),
        ("roi_align", "(sample + 0.5f)", "(sample + 0.0f)", "RoIAlign kernel"),
        ("upright", "along * cosine - across * sine", "along * cosine + across * sine", "upright kernel"),
        ("select", "width + first + at % columns", "width + at % columns", "stage answers kernel"),
    ],
)
def test_a_wrong_kernel_is_caught(machine, boxwright, tmp_path, kernel, right, wrong, subject):
    patch, _ = machine
    source, load = (compiler.SOURCES / f"{kernel}.cu").read_text(), compiler._load
    assert right in source
    (planted := tmp_path / "planted.cu").write_text(source.replace(right, wrong))
    patch.setattr(
        compiler, "_load", lambda name, *_: compile_for_cpu(planted) if name == kernel else load(name)
    )
    report = boxwright("doctor", "--self-test")
    assert (report.status, subjects(report, "error")) == (1, [subject])


def test_an_engine_that_is_wrong_at_one_batch_size_and_a_wrong_decoder_are_caught(machine, boxwright):
    def last_of_eight_is_moved(name, values):
        if len(values) == 8:
            values[-1, :, :4] += 3
        return values

    patch, driver = machine
    emulate_builds(patch, driver, last_of_eight_is_moved)
    patch.setattr(self_test, "HardwareJpeg", StandInJpeg(lambda pixels: pixels[..., ::-1]))
    report = boxwright("doctor", "--self-test")
    assert (report.status, subjects(report, "error")) == (1, ["JPEG engines", "engine"])
    assert "error   engine: at batch 8," in report.out
    assert report.out.endswith("The self-test failed.\n")


def test_with_no_gpu_it_fails_and_says_why(no_gpu, boxwright):
    report = boxwright("doctor", "--self-test")
    assert (report.status, subjects(report, "error")[0]) == (1, "driver, GPU")


@pytest.mark.skipif(cu.CUDA_VERSION < 13_000, reason="is about CUDA 13's needs")
@pytest.mark.parametrize(
    ("call", "answer", "words"),
    [
        ("cuDriverGetVersion", 12_040, r"supports only CUDA 12\.4.* driver 580 or later, or .*cuda12"),
        ("cuDeviceGetAttribute", 6, r"\(compute capability 6\.6\) is older than Turing.*use a newer card"),
    ],
)
def test_an_old_driver_or_card_is_named_with_the_remedy(machine, boxwright, call, answer, words):
    patch, _ = machine
    patch.setattr(cu, call, lambda *_: (cu.CUresult.CUDA_SUCCESS, answer))
    with pytest.raises(UnsupportedGpuError, match=words) as refusal:
        find_gpus()
    with pytest.raises(BoxwrightError, match=words):
        usable_gpus([blob_detector(serving=Serving(device="gpu")).manifest])
    assert f"warning driver, GPU: {refusal.value}" in boxwright("doctor", *port_flags(*free_ports(3))).out
