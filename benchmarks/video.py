"""How fast a running server takes 1080p H.264, beside the bare decoder and an OpenCV loop.

python benchmarks/video.py yolo --images DIR
"""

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
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import av
import cv2
import footage
import paced_streams
import typer
from av.video.stream import VideoStream
from comparison.builds import in_own_process

from boxwright_client import Client, Tracker
from boxwright_client.video.bitstream import Bitstream
from boxwright_client.video.decoding import RawPacket, open_software_codec
from boxwright_client.video.protocol import VideoParameters
from boxwright_tools.datasets.image_files import list_images

RATE = 30
_PHOTOS_TRIED = 60
_BARE_DECODERS = 64
_DRAWN_ONE_IN = 10
# As a camera sends it: 4 Mbit/s, and a key frame every two seconds.
_ENCODER = {"preset": "veryfast", "b": "4M", "g": "60"}


def main(
    name: str,
    images: Annotated[Path, typer.Option(help="Photographs to make the video from.")],
    url: str = "localhost:8001",
    files: int = 16,
    frames: Annotated[int, typer.Option(help="In each file. It is a clip, played again and again.")] = 6000,
    clip_frames: int = 300,
    b_frames: Annotated[int, typer.Option(help="The most in a row. Cameras seldom send any.")] = 0,
    streams: int = 100,
    seconds: int = 60,
    processes: Annotated[int, typer.Option(help="That read the paced streams.")] = 8,
    only: Annotated[str, typer.Option(help="Some of the parts that it prints, with commas.")] = "",
) -> None:
    with tempfile.TemporaryDirectory() as temporary, Client(url) as client:
        folder = Path(temporary)
        photos = footage.busiest(client, name, list_images(images)[:_PHOTOS_TRIED])
        clip = _encode(folder / "clip.mp4", photos, clip_frames, b_frames)
        paths = [_looped(clip, folder / "0.mp4", frames), *(folder / f"{n}.mp4" for n in range(1, files))]
        for path in paths[1:]:
            os.link(paths[0], path)
        detect = [sys.executable, "-m", "boxwright_tools", "detect", name, "--url", url, "--track", "--json"]
        drawing = [*detect, "-o", str(folder / "drawn.mp4")]
        drawn = _looped(clip, folder / "short.mp4", frames // _DRAWN_ONE_IN)
        flv = _looped(clip, folder / "live.flv", (seconds + paced_streams.WARM_UP_S) * RATE)
        parts: dict[str, Callable[[], dict[str, Any]]] = {
            "bare_decoder": partial(in_own_process, _bare_decoder, clip),
            "files": partial(_command, detect, paths, frames * files),
            "one_file": partial(_command, detect, paths[:1], frames),
            "drawing": partial(_command, drawing, [drawn], frames // _DRAWN_ONE_IN),
            "opencv_loop": partial(_opencv_loop, client, name, clip),
            "paced": partial(paced_streams.measure, url, name, flv, RATE, streams, processes),
        }
        for part in only.split(",") if only else parts:
            with _gpu_memory() as used_mib:
                figures = parts[part]()
            print(json.dumps({part: figures | {"gpu_mib": max(used_mib, default=None)}}), flush=True)


def _encode(path: Path, photos: Sequence[Path], frames: int, b_frames: int) -> Path:
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", RATE, _ENCODER | {"bf": str(b_frames)}, width=1920, height=1080
        )
        assert isinstance(stream, VideoStream)
        for pixels in footage.panning(photos, frames):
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
        raise SystemExit(f"detect gave {len(objects)} frames of {frames}")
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


if __name__ == "__main__":
    typer.run(main)
