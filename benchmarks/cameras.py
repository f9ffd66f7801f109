"""`detect --sources` and `watch` on RTSP cameras: what is answered, how soon, and at what cost."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import yaml

from benchmarks.camera_rig import CameraRig
from benchmarks.footage import GROUP_FRAMES, RATE, encode, looped, showing
from benchmarks.process_usage import CpuMeter, cores_by_role, pinned, profile
from benchmarks.servers import Served, pss_gib
from benchmarks.study import Study
from benchmarks.summaries import SUMMARY_EVERY_S, Recorder
from benchmarks.video import time_files
from benchmarks.watch_rig import WatchRecorder, alert_zones
from boxwright_client import BoxwrightError, Client
from boxwright_tools.outputs import write_whole

_MODEL = "ensemble"
_USUAL_CASES = (
    "files=16",
    "files=8",
    "files=1",
    "100",
    "100,hevc",
    "100,watch",
    "40,cores=4",
    "150,then=100",
    "200,then=100,settle=20",  # their decoders take 12 s to open
)
_OBJECTS = 19
_B_FRAMES = {"h264": 0, "hevc": 3}
# How long after the extra cameras go nothing may be dropped, and for how long that is then checked.
_RECOVERY_S, _RECOVERED_S = 10, 4
_ALL_CORES = sorted(os.sched_getaffinity(0))
_STOPPING_S = 10
# Files that are slower than this, in frames a second, have hung.
_SLOWEST_FPS, _LOADING_S = {"gpu": 500, "cpu": 1}, 20


class Case(NamedTuple):
    cameras: int = 0
    files: int = 0
    hevc: int = 0
    watch: int = 0  # in place of `detect`
    cores: int = 0  # that the command and its server share, if not all
    then: int = 0  # cameras that stay when the others go
    settle: int = 15
    seconds: int = 60
    frames: int = 0  # in each file

    @property
    def codec(self) -> str:
        return "hevc" if self.hevc else "h264"

    @property
    def name(self) -> str:
        sources = f"files-{self.files}" if self.files else f"cameras-{self.cameras}"
        return (
            sources
            + "-hevc" * self.hevc
            + "-watch" * self.watch
            + (f"-on-{self.cores}-cores" if self.cores else "")
        )


def parse_case(text: str, seconds: int, frames: int) -> Case:
    fields = {"seconds": seconds, "frames": frames}
    for word in text.replace(" ", "").split(","):
        key, _, value = (
            "cameras=" + word if word.isdecimal() else f"{word}=1" if word in ("hevc", "watch") else word
        ).partition("=")
        if key not in Case._fields or not value.isdecimal():
            raise BoxwrightError(
                f"--case {text}: {word!r} is not one of {', '.join(Case._fields)} with a number"
            )
        fields[key] = int(value)
    case = Case(**fields)
    if bool(case.cameras) == bool(case.files) or (case.then and case.then >= case.cameras):
        raise BoxwrightError(f"--case {text}: give cameras or files, and fewer than the cameras as `then`")
    if case.watch and (case.files or case.then):
        raise BoxwrightError(f"--case {text}: `watch` goes with neither `files` nor `then`")
    return case


def cameras(study: Study) -> None:
    options = study.options
    cases = [parse_case(text, options.duration, options.frames) for text in options.case or _USUAL_CASES]
    for case in cases:
        if case.cameras:
            study.keep_serving(())  # or it would start with the last case's decoders open
        for name in (_MODEL, *(study.others([_MODEL]) if case.files else ())):
            entry = name.removesuffix(_MODEL) + case.name
            with study.attempting(entry), pinned(_cores(case.cores)):
                server = _serve(study, name, case.cores)
                folder = _empty_folder(options.out / entry)
                clip = _clip(study, case.codec, server)
                if case.files:
                    study.record(entry, **_files(study, case, server, clip, folder))
                else:
                    _live(study, case, server, clip, folder)


def medium_files(study: Study) -> None:
    """Eight files keep a larger network busy, as cameras would."""
    server, folder = study.server("medium"), _empty_folder(study.options.out / "medium-files")
    case = Case(files=8, frames=study.options.frames)
    figures = _files(study, case, server, _clip(study, case.codec, server), folder)
    study.record("medium-files", images_per_second=figures.get("steady_fps", figures["fps"]), **figures)


def _empty_folder(folder: Path) -> Path:
    """For a case's logs and outputs. `detect` would add to an earlier run's."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _serve(study: Study, name: str, cores: int) -> Served:
    """A server sizes itself by its cores as it starts, so each number of cores has its own."""
    key = f"{name}-on-{cores}-cores" if cores else name
    return study.serve(launches={key: replace(study.launch(name), cores=_cores(cores))})[key]


def _cores(count: int) -> list[int]:
    """The first so many, or all."""
    return _ALL_CORES[: count or None]


def _clip(study: Study, codec: str, server: Served) -> Path:
    options = study.options
    (folder := options.clips or study.scratch).mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{codec}-{options.clip_height}p.mp4").exists():
        with Client(server.grpc_url) as client:
            photos = showing(_OBJECTS, client, server.model, study.photos)
        frames = GROUP_FRAMES * max(1, options.clip_frames // GROUP_FRAMES)
        encode(path, photos, frames, _B_FRAMES[codec], codec, options.clip_height)
    return path


def _detect(study: Study, server: Served, folder: Path) -> list[str]:
    command = [study.launch(server.model).python, "-m", "boxwright_tools", "detect", server.model]
    return [*map(str, command), f"--url={server.grpc_url}", f"--summary={folder / 'summary.json'}"]


def _files(study: Study, case: Case, server: Served, clip: Path, folder: Path) -> dict[str, Any]:
    """`fps` is from the command's start to its end. `steady_fps` leaves out both, if it ran long enough."""
    total = case.files * case.frames
    timeout_s = _LOADING_S + total / _SLOWEST_FPS[study.options.device]
    with TemporaryDirectory(dir=study.scratch) as scratch, Recorder(folder) as recorder:
        paths = looped(clip, Path(scratch) / "file.mp4", case.frames, case.files)
        figures: dict[str, Any] = time_files(_detect(study, server, folder), paths, total, timeout_s)
    progress = [(each.written, each.frames) for each in recorder.summaries]
    if len(midway := [(written, frames) for written, frames in progress if 0 < frames < total]) > 1:
        seconds, frames = np.subtract(midway[-1], midway[0])
        figures["steady_fps"] = round(frames / seconds, 1)
    return figures


def _live(study: Study, case: Case, server: Served, clip: Path, folder: Path) -> None:
    height, sources = study.options.clip_height, folder / "cameras.yaml"
    with ExitStack() as stack:
        with pinned(_ALL_CORES[case.cores :] or _ALL_CORES):
            rig = stack.enter_context(CameraRig(clip, case.cameras, folder))
            recorder = stack.enter_context(
                WatchRecorder(folder, study.scratch) if case.watch else Recorder(folder)
            )
        listed = _sources(rig, case.cameras, height)
        if isinstance(recorder, WatchRecorder):
            for camera, zones in zip(listed.values(), _alert_zones(study, case, server, clip), strict=True):
                camera["zones"] |= zones
            _write(sources, recorder.settings(server.model, listed))
            command = [
                sys.executable,
                "-m",
                "boxwright_tools",
                "watch",
                str(sources),
                f"--url={server.grpc_url}",
            ]
            command += recorder.client.flags
        else:
            _write(sources, listed)
            command = [
                *_detect(study, server, folder),
                f"--sources={sources}",
                f"--events={folder / 'events.jsonl'}",
            ]
        started, process = time.time(), stack.enter_context(_running(command, folder / "detect.log"))
        start, end = started + case.settle, started + case.settle + case.seconds
        _wait_until(start, process)
        meters = CpuMeter(process.pid), CpuMeter(server.process.pid)
        _wait_until(end, process)
        own_cores, server_cores = (meter.cores() for meter in meters)
        figures: dict[str, Any] = {
            "cores": round(sum(own_cores.values()), 2),
            "host_gib": pss_gib(own_cores),
            "server_cores": round(sum(server_cores.values()), 2),
            "server": server.memory(),
            # As when other processes hold the GPU's channels. The other figures then say nothing of NVDEC.
            "decoded_in_software": any("decoded in software" in line for line in server.log),
            "cores_by_role": cores_by_role(own_cores | server_cores),
            **rig.lateness(start, end),
        }
        _wait_until(end + SUMMARY_EVERY_S / 2, process)
        figures = recorder.answers(start, end, case.cameras) | figures
        if (figures["p99_ms"] or 0) < 1000 * GROUP_FRAMES / RATE:  # longer ages would wrap round
            figures |= recorder.crossing_ages(start, end, rig)
        files = study.results.get(Case(files=16, hevc=case.hevc, cores=case.cores).name, {})
        if capacity := max(files.get("fps", 0), files.get("steady_fps", 0)):
            figures["of_16_files"] = round(figures["fps"] / capacity, 3)
        study.record(case.name, **figures)
        if study.options.py_spy:
            profile(study.options.py_spy, own_cores | server_cores, folder)
        if case.then:
            _write(sources, _sources(rig, case.then, height))
            start = time.time() + _RECOVERY_S
            _wait_until(start + _RECOVERED_S + SUMMARY_EVERY_S / 2, process)
            study.record(case.name, then=recorder.answers(start, start + _RECOVERED_S, case.then))
        study.say(f"frames a second, by the seconds since the start: {recorder.rates(started)}")
        rig.check()


def _alert_zones(study: Study, case: Case, server: Served, clip: Path) -> list[dict[str, Any]]:
    options = study.options
    with Client(server.grpc_url) as client, TemporaryDirectory(dir=study.scratch) as scratch:
        return alert_zones(
            client, server.model, clip, options.clip_frames, options.clip_height, case.cameras, Path(scratch)
        )


def _sources(rig: CameraRig, count: int, height: int) -> dict[str, Any]:
    def scaled(*at_1080p: int) -> list[int]:
        return [number * height // 1080 for number in at_1080p]

    return {
        str(number): {
            "url": rig.url_of(number),
            "lines": {"door": scaled(960, 0, 960, 1080)},
            "zones": {"bay": scaled(200, 400, 900, 400, 900, 1000, 200, 1000)},
        }
        for number in range(count)
    }


def _write(path: Path, settings: dict[str, Any]) -> None:
    write_whole(path, yaml.safe_dump(settings, sort_keys=False).encode())


@contextmanager
def _running(command: Sequence[str], log_path: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOPPING_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until(moment: float, process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired):
        status = process.wait(max(0, moment - time.time()))
        raise BoxwrightError(f"detect ended with status {status}: see its detect.log")
