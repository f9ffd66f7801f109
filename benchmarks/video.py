"""How fast a server takes 1080p H.264, beside the bare decoder and an OpenCV loop; and how well we track."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.stream import VideoStream
from PIL import Image, ImageOps

from benchmarks import paced_streams
from benchmarks.servers import CHECKOUT, serving
from benchmarks.study import Study, in_own_process
from boxwright_client import BoxwrightError, Client, Tracker
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.decoding import RawPacket, open_software_codec
from boxwright_client.video.packets import Bitstream
from boxwright_client.video.protocol import VideoParameters

RATE = 30
_PHOTOS_TRIED = 60
_BARE_DECODERS = 64
_DRAWN_ONE_IN = 10
# As a camera sends it: 4 Mbit/s, and a key frame every two seconds.
_ENCODER = {"preset": "veryfast", "b": "4M", "g": "60"}
# The footage is a camera that pans over a mosaic of photographs.
_ACROSS, _DOWN = 3, 2
_MARGIN = 1.15
_FRAMES_A_CIRCUIT = 300


def video(study: Study) -> None:
    options, folder, name = study.options, study.scratch, "ensemble"
    with serving(study.launch(name)) as server, Client(url := server.grpc_url) as client:
        photos = busiest(client, name, study.photos[:_PHOTOS_TRIED])
        clip = _encode(folder / "clip.mp4", photos, options.clip_frames, options.b_frames)
        ways: dict[str, Callable[[], dict[str, Any]]] = {}
        if "video" in options.parts:
            frames, paths = options.frames, [folder / f"{number}.mp4" for number in range(options.files)]
            _looped(clip, paths[0], frames)
            for path in paths[1:]:
                os.link(paths[0], path)
            detect = [
                sys.executable,
                "-m",
                "boxwright_tools",
                "detect",
                name,
                "--url",
                url,
                "--track",
                "--json",
            ]
            drawing = [*detect, "-o", str(folder / "drawn.mp4")]
            drawn = _looped(clip, folder / "short.mp4", frames // _DRAWN_ONE_IN)
            ways["bare-decoder"] = partial(in_own_process, _bare_decoder, clip)
            ways["files"] = partial(_command, detect, paths, frames * len(paths))
            ways["one-file"] = partial(_command, detect, paths[:1], frames)
            ways["drawing"] = partial(_command, drawing, [drawn], frames // _DRAWN_ONE_IN)
            ways["opencv-loop"] = partial(_opencv_loop, client, name, clip)
        if "paced" in options.parts:
            flv = _looped(clip, folder / "live.flv", (options.duration + paced_streams.WARM_UP_S) * RATE)
            ways["paced"] = partial(
                paced_streams.measure, url, name, flv, RATE, options.streams, options.processes or 8
            )
        for way, measure in ways.items():
            entry = f"video-{way}" + (f"-{options.b_frames}-b-frames" if options.b_frames else "")
            with study.attempting(entry), _gpu_memory() as used_mib:
                study.record(entry, **measure(), gpu_mib=max(used_mib, default=None))


def tracking(study: Study) -> None:
    """The other trackers need NumPy 2, so tracking.py runs in a Python of their own."""
    options = study.options
    command = [
        options.trackers_python,
        CHECKOUT / "benchmarks" / "tracking.py",
        options.sequences,
        options.keep,
    ]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT / "clients")}
    for name, figures in json.loads(
        subprocess.check_output(list(map(str, command)), env=environment)
    ).items():
        study.record(
            f"tracking-{name}" + (f"-keeping-{options.keep:g}" if options.keep < 1 else ""), **figures
        )


def busiest(client: Client, model: str, photos: Sequence[Path]) -> list[Path]:
    """Those with the most objects that are large enough to be found at a third of their size."""
    counts = []
    for found in client.detect_many(model, photos, score_threshold=0.6, masks=False):
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1)
        counts.append(int((sides > max(found.image_size) / 12).sum()))
    return [photos[index] for index in np.argsort(counts, kind="stable")[-_ACROSS * _DOWN :]]


def panning(photos: Sequence[Path], frames: int, height: int = 1080, width: int = 1920) -> Iterator[Pixels]:
    cell = round(_MARGIN * width / _ACROSS), round(_MARGIN * height / _DOWN)
    cells = (
        np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), cell)) for path in itertools.cycle(photos)
    )
    mosaic = np.vstack([np.hstack([next(cells) for _ in range(_ACROSS)]) for _ in range(_DOWN)])
    for number in range(frames):
        angle = 2 * math.pi * number / _FRAMES_A_CIRCUIT
        top = round((mosaic.shape[0] - height) * (1 + math.sin(angle)) / 2)
        left = round((mosaic.shape[1] - width) * (1 + math.cos(angle)) / 2)
        yield np.ascontiguousarray(mosaic[top : top + height, left : left + width])


def _encode(path: Path, photos: Sequence[Path], frames: int, b_frames: int) -> Path:
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", RATE, _ENCODER | {"bf": str(b_frames)}, width=1920, height=1080
        )
        assert isinstance(stream, VideoStream)
        for pixels in panning(photos, frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def _looped(clip: Path, path: Path, frames: int) -> Path:
    # An FLV file that states its length is a recording, not a camera.
    options = {"flvflags": "no_duration_filesize+no_sequence_end"} if path.suffix == ".flv" else {}
    with av.open(str(clip)) as source, av.open(str(path), "w", options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [
            (bytes(each), round((each.pts - each.dts) * each.time_base * RATE), each.is_keyframe)
            for each in source.demux(video=0)
            if each.pts is not None and each.dts is not None
        ]
        for number in range(frames):
            data, frames_held, is_key = packets[number % len(packets)]
            packet = RawPacket(data, number + frames_held, is_key).to_av()
            packet.dts, packet.time_base, packet.stream = number, Fraction(1, RATE), stream
            target.mux(packet)
    return path


def _bare_decoder(clip: Path) -> dict[str, Any]:
    """Many NVDEC decoders on one thread, with nothing done to their frames. Or else one of FFmpeg's."""
    with av.open(str(clip)) as container:
        bitstream = Bitstream(container.streams.video[0])
        packets = [bitstream.take(each).to_av() for each in container.demux(video=0) if each.size]
    inputs: list[Any]
    try:
        import PyNvVideoCodec as nvc
    except (ImportError, RuntimeError):
        kind, decoders, inputs = "software", [open_software_codec(VideoParameters("h264")).decode], packets
    else:
        kind, inputs = "nvdec", [nvc.PacketData() for _ in packets]
        codec = nvc.cudaVideoCodec.H264
        decoders = [
            nvc.CreateDecoder(codec=codec, usedevicememory=True).Decode for _ in range(_BARE_DECODERS)
        ]
        for data, packet in zip(inputs, packets, strict=True):
            data.bsl_data, data.bsl = packet.buffer_ptr, packet.size
    for _ in range(2):  # the first pass opens the decoders
        started = time.perf_counter()
        count = sum(len(decode(data)) for data in inputs for decode in decoders)
    return {"kind": kind, "fps": round(count / (time.perf_counter() - started), 1)}


def _command(command: Sequence[str], paths: Sequence[Path], frames: int) -> dict[str, float]:
    """From its start to its end, so with the time that it takes to load."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        subprocess.run([*command, *map(str, paths)], stdout=output, check=True)
        elapsed = time.perf_counter() - started
        output.seek(0)
        objects = [line.count(b'"score"') for line in output]
    if len(objects) != frames:
        raise BoxwrightError(f"detect gave {len(objects)} frames of {frames}")
    return {"fps": round(frames / elapsed, 1), "objects_a_frame": round(sum(objects) / frames, 1)}


def _opencv_loop(client: Client, name: str, clip: Path) -> dict[str, float]:
    capture, tracker, count = cv2.VideoCapture(str(clip)), Tracker(RATE), 0
    started = time.perf_counter()
    while (read := capture.read())[0]:
        json.dumps(tracker.update(client.detect(name, read[1], channel_order="bgr")).to_dicts())
        count += 1
    return {"fps": round(count / (time.perf_counter() - started), 1)}


@contextmanager
def _gpu_memory() -> Iterator[list[int]]:
    """All that is in use on the first GPU, once a second. Nothing without one."""
    samples: list[int] = []
    is_done = threading.Event()

    def sample() -> None:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        while shutil.which(query[0]) and not is_done.wait(1):
            samples.append(int(subprocess.check_output(query)))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        is_done.set()
