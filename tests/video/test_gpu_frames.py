"""A stream's frames on the GPU. Without one, the kernels run in the emulator and NVDEC has a stand-in."""

import ctypes
import threading
from fractions import Fraction
from time import monotonic
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from msgspec.structs import replace

from boxwright.cpu.letterbox import letterbox
from boxwright.geometry import Rectangle
from boxwright.manifest import Recipe
from boxwright.pictures import DeviceFrame, admit
from boxwright.pipeline.detection import open_pipeline
from boxwright.runner.video.decoder import StreamDecoder
from boxwright.runner.video.stream import DecoderPool, DecoderQueue, FrameBudget
from boxwright.runner.video.streams import LoadGauge
from boxwright.video_codec import say_why_in_software
from boxwright.workspace import Region, whole
from boxwright_client.contract import Parameters
from boxwright_client.video.conversion import RgbConverter
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import HLG, MICROSECONDS, PQ, Fate, VideoParameters
from tests.support.graphs import blob_detector
from tests.support.waiting import wait_until
from tests.video.clips import frames_of, numbered, packets_of, run_of, write_clip, write_hdr_clip

pytest.importorskip("cuda.bindings")

from boxwright.cuda.decoding import nvdec, nvdec_check
from boxwright.cuda.kernels.letterbox import Letterbox
from boxwright.cuda.memory import DeviceArray, DevicePicture
from boxwright.cuda.stream import CudaStream
from tests.video.nvdec_stand_in import LIBRARY, semi_planar

MATRICES = {"ITU601": 6, "ITU709": 1, "BT2020": 9}
GPU_MANIFEST = replace(
    blob_detector().manifest, serving=replace(blob_detector().manifest.serving, device="gpu")
)


def uploaded(stream, values):
    array = DeviceArray(values.shape, values.dtype)
    stream.upload(array.pointer, values)
    return array


def colourful_frame(pixel_format, matrix, full_range):
    corners = np.array([[[250, 20, 20], [20, 240, 30]], [[10, 30, 245], [200, 200, 200]]], np.uint8)
    frame = av.VideoFrame.from_ndarray(cv2.resize(corners, (400, 300)), format="rgb24")
    return frame.reformat(
        format=pixel_format, dst_colorspace=matrix, dst_color_range="JPEG" if full_range else "MPEG"
    )


@pytest.mark.skipif(not hasattr(Interpolation, "ACCURATE_RND"), reason="the reference needs PyAV 18")
@pytest.mark.parametrize(
    ("pixel_format", "matrix", "full_range", "rotation", "interpolation"),
    [
        ("yuv420p", "ITU601", False, 0, "bilinear"),
        ("yuv420p", "ITU709", False, 90, "bicubic"),
        ("yuv420p", "ITU709", True, 180, "antialiased"),
        ("yuv420p", "ITU601", True, 270, "antialiased_bicubic"),
        ("yuv420p10le", "ITU709", False, 270, "bilinear"),
        ("yuv420p10le", "BT2020", False, 0, "bilinear"),
    ],
)
def test_the_kernel_agrees_with_ffmpeg(gpu, pixel_format, matrix, full_range, rotation, interpolation):
    stream, recipe = CudaStream(), Recipe(height=48, width=64, interpolation=interpolation)
    decoded = colourful_frame(pixel_format, matrix, full_range)
    samples = uploaded(stream, semi_planar(decoded))
    frame = DeviceFrame(
        samples.pointer,
        300,
        400,
        samples.dtype.itemsize,
        MATRICES[matrix],
        full_range,
        display=Display(rotation),
    )
    # By default FFmpeg's arithmetic is up to three levels low.
    exactly = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    upright = RgbConverter().shown(decoded.reformat(format="rgb24", interpolation=exactly), frame.display)
    assert frame.shape == upright.shape[:2]
    areas = [Rectangle(0, 0, *frame.shape[::-1]), Rectangle(101, 77, 64, 48), Rectangle(93, 121, 151, 90)]
    picture = uploaded(stream, upright)
    sources = [Region(frame, *area) for area in areas]
    canvases = stream.zeros((5, 48, 64, 3), np.uint8)
    as_picture = whole(DevicePicture(picture.pointer, *frame.shape))
    Letterbox(stream, recipe, canvases).run([sources[0], as_picture, *sources[1:]], first_slot=1)
    untouched, *found = stream.download(canvases).astype(int)
    assert not untouched.any()
    for canvas, (left, top, width, height) in zip(found, [areas[0], *areas], strict=True):
        error = np.abs(canvas - letterbox(upright[top : top + height, left : left + width], recipe))
        assert error.max() <= 2 and error.mean() < 0.5


@pytest.fixture
def hardware(gpu, monkeypatch):
    if "Emulated" in CudaStream().gpu.name:
        monkeypatch.setattr(nvdec, "load_library", lambda: LIBRARY)
    # It would open a decoder of its own, and tests here count them.
    monkeypatch.setattr(nvdec_check, "nvdec_fault", lambda *_: None)
    nvdec._pool_of.cache_clear()
    say_why_in_software.cache_clear()


def decode(packets, **parameters):
    """Each frame's time and picture, and whether software decoded them."""
    decoder = StreamDecoder(GPU_MANIFEST, 0, VideoParameters(**parameters))
    frames = decoder.frames(run_of(packets, **parameters))
    return [(time, picture) for time, _, picture in frames], bool(decoder.fallback)


@pytest.mark.parametrize(
    ("codec", "form"),
    [
        ("h264", {"b_frames": 3, "matrix": "ITU709"}),
        ("hevc", {"codec": "libx265", "pixel_format": "yuv420p10le", "b_frames": 2}),
    ],
)
def test_frames_share_a_batch_with_pictures_across_a_change_of_size(hardware, tmp_path, codec, form):
    parts = [
        write_clip(tmp_path / f"{width}.ts", numbered(12, (height, width)), **form)
        for height, width in [(160, 192), (192, 256)]
    ]
    # Days into a stream, with a long pause: far past 32 bits of microseconds.
    packets = [
        (data, (day * 86_400 * 3) * MICROSECONDS + ticks * 100 // 9, is_key)
        for day, path in enumerate(parts, 1)
        for data, ticks, is_key in packets_of(path)
    ]
    frames, in_software = decode(packets, codec=codec, rotation=90)
    assert [time for time, _ in frames] == sorted(time for _, time, _ in packets)
    assert not in_software and all(isinstance(picture.content, DeviceFrame) for _, picture in frames)
    pictures = [np.ascontiguousarray(np.rot90(pixels)) for path in parts for pixels in frames_of(path)]
    blob_detector().save(tmp_path)
    with open_pipeline(tmp_path, "gpu") as pipeline:
        for (_, frame), pixels in list(zip(frames, pictures, strict=True))[::5]:
            both = [frame, admit(pixels, GPU_MANIFEST.serving.limits)]
            found, expected = pipeline.detect_batch(both, [Parameters()] * 2, [False] * 2)
            assert found.image_size == expected.image_size
            assert found.boxes == pytest.approx(expected.boxes, abs=2.1)
        tiled = [pipeline.run_tiled(each, Parameters(tile_size=128), False).kept.copy() for each in both]
    assert len(tiled[0]) and tiled[0][:, :4] == pytest.approx(tiled[1][:, :4], abs=2.1)


def gradient(brightest=255):
    corners = np.array([[[230, 90, 70], [80, 220, 90]], [[70, 90, 235], [brightest] * 3]], np.float32)
    return cv2.resize(corners, (192, 160))


def assert_shown_as_on_the_cpu(path, parameters, shapes):
    """Whole, and in a region. Twenty at once are more than one launch takes of HDR."""
    packets = [(data, 40_000 * at, is_key) for at, (data, _, is_key) in enumerate(packets_of(path))]
    frames, in_software = decode(packets, **parameters)
    on_cpu = StreamDecoder(blob_detector().manifest, 0, VideoParameters(**parameters))
    expected = [picture.content for _, _, picture in on_cpu.frames(run_of(packets, **parameters))]
    assert not in_software
    assert [picture.size for _, picture in frames] == [each.shape[:2] for each in expected] == shapes
    stream, recipe = CudaStream(), Recipe(height=24, width=32)
    for (_, picture), pixels in zip(frames, expected, strict=True):
        areas = [Rectangle(0, 0, *picture.size[::-1]), Rectangle(11, 37, 32, 24)] * 10
        canvases = stream.zeros((len(areas), 24, 32, 3), np.uint8)
        sources = [Region(picture.content, *area) for area in areas]
        Letterbox(stream, recipe, canvases).run(sources)
        for canvas, (left, top, width, height) in zip(stream.download(canvases), areas, strict=True):
            reference = letterbox(pixels[top : top + height, left : left + width], recipe)
            # By default FFmpeg's arithmetic is up to three levels low.
            error = np.abs(canvas.astype(int) - reference)
            assert error.max() <= 5 and error.mean() < 1.6


@pytest.mark.parametrize("pixel_aspect", [None, 1.5, 0.75])
def test_every_orientation_and_pixel_shape_is_as_on_the_cpu(hardware, tmp_path, pixel_aspect):
    path, width = write_clip(tmp_path / "clip.ts", [gradient().astype(np.uint8)]), 192 * (pixel_aspect or 1)
    for rotation in (0, 90, 180, 270):
        for mirrored in (False, True):
            parameters = {"rotation": rotation, "mirrored": mirrored, "pixel_aspect": pixel_aspect}
            shape = (width, 160) if rotation % 180 else (160, width)
            assert_shown_as_on_the_cpu(path, {"codec": "h264", **parameters}, [shape])


def test_the_pixels_shape_follows_the_bitstream(hardware, tmp_path):
    parts = [
        write_clip(tmp_path / "part.ts", [gradient().astype(np.uint8)] * 2, **tags).read_bytes()
        for tags in ({"sample_aspect_ratio": Fraction(4, 3)}, {})
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert_shown_as_on_the_cpu(path, {"codec": "h264"}, [(160, 256)] * 2 + [(160, 192)] * 2)


@pytest.mark.parametrize(
    ("transfer", "primaries", "pixel_aspect"), [(PQ, 9, None), (HLG, 9, 2), (PQ, 12, None)]
)
def test_hdr_is_tone_mapped_as_on_the_cpu(hardware, tmp_path, transfer, primaries, pixel_aspect):
    path = write_hdr_clip(tmp_path / "clip.ts", [gradient(480)], transfer, color_primaries=primaries)
    parameters = {"codec": "hevc", "pixel_aspect": pixel_aspect}
    assert_shown_as_on_the_cpu(path, parameters, [(160, 192 * (pixel_aspect or 1))])


@pytest.mark.parametrize(("codec", "form"), [("h264", {}), ("hevc", {"codec": "libx265"})])
def test_a_decoder_goes_on_after_its_turn_has_ended(hardware, tmp_path, codec, form):
    closed = {"options": {"x265-params": "log-level=none:scenecut=0:pools=none:open-gop=0"}} if form else {}
    packets = packets_of(
        write_clip(tmp_path / "clip.ts", numbered(50, (160, 192)), b_frames=3, **form | closed)
    )
    packets = [(data, ticks * 100 // 9, is_key) for data, ticks, is_key in packets]
    expected, _ = decode(packets, codec=codec)
    decoder = StreamDecoder(GPU_MANIFEST, 0, VideoParameters(codec))
    for turn in (slice(0, 10), slice(20, 30), slice(40, 50)):
        frames = decoder.frames(run_of(packets[turn], codec=codec))
        for (time, _, picture), (due, same) in zip(frames, expected[turn], strict=True):
            assert time == due and np.array_equal(samples_of(picture.content), samples_of(same.content))


def test_the_next_video_of_its_kind_gets_the_same_decoder(hardware, monkeypatch, tmp_path):
    opened, library = [], nvdec.load_library()
    create = library.CreateDecoder
    monkeypatch.setattr(library, "CreateDecoder", lambda **given: opened.append(given) or create(**given))
    sizes, videos = [(160, 192), (160, 192), (192, 256), (160, 192)], []
    for size, length in zip(sizes, (12, 7, 12, 12), strict=True):
        packets = packets_of(write_clip(tmp_path / "clip.ts", numbered(12, size), b_frames=2))
        decoder = StreamDecoder(GPU_MANIFEST, 0, VideoParameters("h264"))
        # The second is given up half way.
        frames = decoder.frames(replace(run_of(packets[:length], codec="h264"), ends=length == 12))
        videos.append([(time, samples_of(picture.content).tobytes()) for time, _, picture in frames])
        decoder.close()
    assert len(opened) == 2
    assert len(videos[0]) == 12 and videos[3] == videos[0]


def test_a_spare_decoder_makes_room_when_the_gpu_has_no_more(hardware, monkeypatch, tmp_path):
    library, in_software = nvdec.load_library(), []
    create = library.CreateDecoder

    def create_unless_one_is_spare(**given):
        return refuse() if nvdec._pool_of(0)._decoders.items() else create(**given)

    monkeypatch.setattr(library, "CreateDecoder", create_unless_one_is_spare)
    for size in [(160, 192), (192, 256)]:
        decoder = StreamDecoder(GPU_MANIFEST, 0, VideoParameters("h264"))
        packets = packets_of(write_clip(tmp_path / "clip.ts", numbered(12, size)))
        assert len(list(decoder.frames(run_of(packets, codec="h264")))) == 12
        in_software.append(bool(decoder.fallback))
        decoder.close()
    assert in_software == [False, False]


@pytest.mark.parametrize(("is_refused", "limit"), [(False, "network"), (True, "decoder")])
def test_a_camera_that_gets_no_decoder_does_not_blame_the_network(
    hardware, monkeypatch, tmp_path, is_refused, limit
):
    if is_refused:
        monkeypatch.setattr(nvdec.load_library(), "CreateDecoder", refuse)
    pool, gauge = DecoderPool(GPU_MANIFEST, 0, FrameBudget(1 << 30, 100)), LoadGauge(is_on_gpu=False)
    run = run_of(timed_packets(write_clip(tmp_path / "clip.ts", numbered(12, (160, 192)))), codec="h264")
    task = DecoderQueue(run.parameters, pool).put(run)
    wait_until(lambda: (task, None) in pool.decoded.copy())
    task.waited_s = task.busy_s
    gauge.add(task)
    gauge.read()
    assert gauge.limit_of(task) == limit


def test_only_new_cameras_give_way_while_many_decoders_open(hardware, monkeypatch, tmp_path):
    packets = timed_packets(write_clip(tmp_path / "clip.ts", numbered(4)))
    pool = DecoderPool(GPU_MANIFEST, 0, FrameBudget(1 << 30, 100))
    pool.budget.most_live_frames = 1000
    run = replace(run_of(packets, codec="h264", low_latency=True), due_at=monotonic() + 3600)

    def fates(camera):
        task = camera.put(run)
        wait_until(lambda: (task, None) in pool.decoded.copy())
        return set(task.fates)

    old, new = (DecoderQueue(run.parameters, pool) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr("boxwright.runner.video.stream._NEW_FOR_S", 0)
        assert fates(old) == {Fate.DETECTED}
    assert fates(new) == {Fate.DETECTED}
    may_open, open_decoder = threading.Event(), nvdec.open_decoder
    monkeypatch.setattr(nvdec, "open_decoder", lambda *given: may_open.wait() and open_decoder(*given))
    try:
        for _ in range(33):
            DecoderQueue(run.parameters, pool).put(run)
        assert (fates(old), fates(new)) == ({Fate.DETECTED}, {Fate.DROPPED})
    finally:
        may_open.set()
    wait_until(lambda: not pool.opening)
    assert fates(new) == {Fate.DETECTED}


@pytest.fixture
def frames_a_call(hardware, monkeypatch):
    counts, call = [], nvdec.Nvdec._call

    def counted(*arguments):
        counts.append(len(decoded := call(*arguments)))
        return decoded

    monkeypatch.setattr(nvdec.Nvdec, "_call", counted)
    return counts


def stored_frames(path):
    with av.open(str(path)) as container:
        return [semi_planar(frame).tobytes() for frame in container.decode(video=0)]


def timed_packets(path):
    return [(data, ticks * 100 // 9, is_key) for data, ticks, is_key in packets_of(path)]


def fates_and_samples(codec, packets, a_run, low_latency=False):
    """Of each frame, by the number of the run that brought it out."""
    decoder = StreamDecoder(GPU_MANIFEST, 0, VideoParameters(codec, low_latency=low_latency))
    return [
        (start // a_run, time, fate, picture and samples_of(picture.content).tobytes())
        for start in range(0, len(packets), a_run)
        for time, fate, picture in decoder.frames(
            replace(run_of(packets[start : start + a_run], codec=codec), ends=start + a_run >= len(packets))
        )
    ]


@pytest.mark.parametrize("a_run", [3, 25])
@pytest.mark.parametrize(
    ("codec", "form"),
    [
        ("h264", {}),
        ("h264", {"options": {"slices": "3"}}),
        ("hevc", {"codec": "libx265", "pixel_format": "yuv420p10le"}),
    ],
)
def test_packets_without_b_frames_share_calls_and_are_answered_at_once(
    frames_a_call, tmp_path, codec, form, a_run
):
    path = write_clip(tmp_path / "clip.ts", numbered(25, (160, 192)), **form)
    packets = timed_packets(path)
    expected = [
        (number // a_run, packets[number][1], Fate.DETECTED, samples)
        for number, samples in enumerate(stored_frames(path))
    ]
    assert fates_and_samples(codec, packets, a_run) == expected
    assert max(frames_a_call) == min(a_run, 4)


def test_a_decoder_that_holds_frames_back_gets_one_packet_at_a_time(frames_a_call, monkeypatch, tmp_path):
    latencies = nvdec.load_library().DisplayDecodeLatencyType
    monkeypatch.setattr(
        nvdec.load_library(), "DisplayDecodeLatencyType", SimpleNamespace(LOW=latencies.NATIVE)
    )
    path = write_clip(tmp_path / "clip.ts", numbered(25, (160, 192)))
    packets = timed_packets(path)
    found = [frame[1:] for frame in fates_and_samples("h264", packets, 25)]
    assert found == [(packets[at][1], Fate.DETECTED, each) for at, each in enumerate(stored_frames(path))]
    assert len(frames_a_call) == len(packets) + 1


@pytest.mark.parametrize(("kept_bytes", "first_lost"), [(0, 14), (1, 12)])
def test_no_frame_gets_the_time_of_one_that_is_missing(hardware, tmp_path, kept_bytes, first_lost):
    path = write_clip(tmp_path / "clip.ts", numbered(30, (160, 192)))
    packets = timed_packets(path)
    # It starts as a picture does, and names parameters that do not exist.
    packets[14] = (kept_bytes * (b"\0\0\1\x41\xcc" + 40 * b"\xff"), *packets[14][1:])
    found = [frame[1:] for frame in fates_and_samples("h264", packets, 30)]
    assert found == [
        (packets[at][1], *((Fate.DAMAGED, None) if first_lost <= at < 20 else (Fate.DETECTED, samples)))
        for at, samples in enumerate(stored_frames(path))
    ]


B_FRAMES = [("h264", {"options": {"x264-params": "b-adapt=0:scenecut=0"}}), ("hevc", {"codec": "libx265"})]


@pytest.mark.parametrize(("codec", "form"), B_FRAMES)
def test_a_cameras_b_frames_share_calls_and_wait_only_for_earlier_ones(frames_a_call, tmp_path, codec, form):
    path = write_clip(tmp_path / "clip.ts", numbered(26, (160, 192)), b_frames=3, group=13, **form)
    packets = timed_packets(path)
    times = sorted(time for _, time, _ in packets)
    expected = [(time, Fate.DETECTED, each) for time, each in zip(times, stored_frames(path), strict=True)]
    one_by_one, in_threes = (fates_and_samples(codec, packets, a_run, low_latency=True) for a_run in (1, 3))
    assert [frame[1:] for frame in one_by_one] == [frame[1:] for frame in in_threes] == expected
    assert max(frames_a_call) == 3
    for number, time, _, _ in one_by_one[2:]:
        assert number == max(at for at, packet in enumerate(packets) if packet[1] <= time)


@pytest.mark.parametrize(("codec", "form"), [("h264", {}), *B_FRAMES])
def test_a_camera_resumes_rightly_after_a_stretch_is_shed(hardware, tmp_path, codec, form):
    path = write_clip(
        tmp_path / "clip.ts", numbered(36, (160, 192)), b_frames=3 * bool(form), group=12, **form
    )
    packets = timed_packets(path)
    right = dict(zip(sorted(time for _, time, _ in packets), stored_frames(path), strict=True))
    decoder, found = StreamDecoder(GPU_MANIFEST, 0, VideoParameters(codec, low_latency=True)), []
    for span, lag_s in [(slice(0, 5), 0), (slice(5, 8), 60), (slice(8, 36), -60)]:
        run = replace(run_of(packets[span], codec=codec), ends=span.stop == 36, due_at=monotonic() - lag_s)
        found += [
            (time, fate, each and samples_of(each.content).tobytes())
            for time, fate, each in decoder.frames(run)
        ]
    kept = [*range(5), *range(12, 36)]
    assert sorted(found, key=lambda frame: frame[0]) == [
        (time, Fate.DETECTED, samples) if at in kept else (time, Fate.DROPPED, None)
        for at, (time, samples) in enumerate(right.items())
    ]


def test_damage_that_nvdec_conceals_is_reported(hardware, capfd, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 160, 192, 3), np.uint8)
    packets = timed_packets(write_clip(tmp_path / "clip.ts", noise))
    data, *rest = packets[4]
    packets[4] = (data[: len(data) // 2], *rest)
    fates = [fate for _, _, fate, _ in fates_and_samples("h264", packets, 1)]
    assert fates == 4 * [Fate.DETECTED] + 6 * [Fate.DAMAGED] + 10 * [Fate.DETECTED]
    ctypes.CDLL(None).printf(b"other text\n")
    assert capfd.readouterr().out == "other text\n"


def fates_on_each_device(packets):
    decoders = [
        StreamDecoder(each, 0, VideoParameters("h264")) for each in (GPU_MANIFEST, blob_detector().manifest)
    ]
    return [[frame[:2] for frame in each.frames(run_of(packets, codec="h264"))] for each in decoders]


def test_intra_refresh_can_be_joined_midway(hardware, tmp_path):
    options = {"x264-params": "intra-refresh=1:ref=1"}
    packets = timed_packets(write_clip(tmp_path / "clip.ts", numbered(50, (160, 192)), options=options))
    on_gpu, on_cpu = fates_on_each_device(packets[[key for _, _, key in packets].index(True, 1) :])
    assert on_gpu == on_cpu
    assert on_gpu[-20:] == [(time, Fate.DETECTED) for _, time, _ in packets[-20:]]


def test_parameter_sets_that_come_once_outlast_a_damaged_first_key_frame(hardware, tmp_path):
    packets = timed_packets(write_clip(tmp_path / "clip.ts", numbered(30, (160, 192))))
    for at in (10, 20):
        data, *rest = packets[at]
        packets[at] = (data[data.index(b"\0\0\1\x65") :], *rest)
    data, *rest = packets[0]
    packets[0] = (data[: data.index(b"\0\0\1\x65") + 4] + 40 * b"\xff", *rest)
    on_gpu, on_cpu = fates_on_each_device(packets)
    assert on_gpu == on_cpu
    assert [fate for _, fate in on_gpu] == 10 * [Fate.DAMAGED] + 20 * [Fate.DETECTED]


def samples_of(frame):
    stream, samples = CudaStream(), np.empty(frame.nbytes, np.uint8)
    stream.wait_for(frame.written)
    stream.copy(samples.ctypes.data, frame.pointer, frame.nbytes)
    stream.synchronize()
    return samples


def refuse(**_):
    raise RuntimeError("no decoder is free")


@pytest.mark.parametrize(
    ("codec", "form", "reason"),
    [
        ("h264", {}, "NVDEC cannot open a 128x96 stream (no decoder is free)"),
        ("h264", {"pixel_format": "yuv444p"}, "progressive 4:2:0"),
        ("vp9", {"codec": "libvpx-vp9"}, "only for H.264 and HEVC"),
    ],
)
def test_what_nvdec_cannot_take_is_decoded_in_software(
    hardware, monkeypatch, capsys, tmp_path, codec, form, reason
):
    monkeypatch.setattr(
        nvdec, "load_library", lambda: SimpleNamespace(**vars(LIBRARY) | {"CreateDecoder": refuse})
    )
    path = write_clip(tmp_path / ("clip.ts" if codec == "h264" else "clip.webm"), 5, **form)
    frames, in_software = decode(packets_of(path), codec=codec)
    assert np.array_equal([picture.content for _, picture in frames], list(frames_of(path)))
    assert in_software and reason in capsys.readouterr().err


def test_without_the_drivers_libraries_it_says_so_once(no_gpu, capsys, tmp_path):
    nvdec.load_library.cache_clear()
    say_why_in_software.cache_clear()
    packets = packets_of(write_clip(tmp_path / "clip.ts", 12))
    for _ in range(2):
        frames, in_software = decode(packets, codec="h264")
        assert (len(frames), in_software) == (12, True)
    assert capsys.readouterr().err.count("decoded in software, since PyNvVideoCodec does not load") == 1
