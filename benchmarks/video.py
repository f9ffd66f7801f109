"""How fast a server takes 1080p H.264, beside the bare decoder and an OpenCV loop; and how well we track."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2

from benchmarks.footage import RATE, busiest, encode, looped
from benchmarks.servers import CHECKOUT, serving
from benchmarks.study import Study, in_own_process
from boxwright_client import BoxwrightError, Client, Tracker
from boxwright_client.video.decoding import open_software_codec
from boxwright_client.video.packets import Bitstream
from boxwright_client.video.protocol import VideoParameters

_BARE_DECODERS = 64
_DRAWN_ONE_IN = 10


def video(study: Study) -> None:
    options, folder, name = study.options, study.scratch, "ensemble"
    with serving(study.launch(name)) as server, Client(url := server.grpc_url) as client:
        photos = busiest(client, name, study.photos)
        clip = encode(folder / "clip.mp4", photos, options.clip_frames, options.b_frames)
        frames, drawn_frames = options.frames, options.frames // _DRAWN_ONE_IN
        paths = looped(clip, folder / "long.mp4", frames, options.files)
        drawn = looped(clip, folder / "short.mp4", drawn_frames)
        detect = [sys.executable, "-m", "boxwright_tools", "detect", name, "--url", url]
        ways: dict[str, Callable[[], dict[str, Any]]] = {
            "bare-decoder": partial(in_own_process, _bare_decoder, clip),
            "files": partial(time_files, detect, paths, frames * len(paths)),
            "one-file": partial(time_files, detect, paths[:1], frames),
            "drawing": partial(time_files, [*detect, "-o", str(folder / "drawn.mp4")], drawn, drawn_frames),
            "opencv-loop": partial(_opencv_loop, client, name, clip),
        }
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


def time_files(
    detect: Sequence[str], paths: Sequence[Path], frames: int, timeout_s: float | None = None
) -> dict[str, float]:
    """From its start to its end, so with the time that it takes to load."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        command = [*detect, "--track", "--json", *map(str, paths)]
        subprocess.run(command, stdout=output, check=True, timeout=timeout_s)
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
