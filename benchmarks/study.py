"""What the parts of one run share: options, pictures, builds, servers, turns and results."""

import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from string import ascii_uppercase, digits
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from benchmarks.servers import Launch, Served, python_for, run_boxwright, start, stop
from boxwright.cuda.probe import find_gpus
from boxwright.manifest import Device, Layout
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, write_input
from boxwright_tools.measuring.workload import read_pictures
from boxwright_tools.outputs import write_whole
from boxwright_tools.repository import current_folder, open_model, publish

CORES = len(os.sched_getaffinity(0))
SIDE = 640
VEHICLES = "car,truck,bus"
LAYOUTS: tuple[Layout, ...] = ("ensemble", "fused")
# A CPU would take minutes to answer the larger numbers in flight.
_IN_FLIGHT = {"gpu": "1,8,32,128,512", "cpu": "1,8"}
_USUAL_IN_FLIGHT = {"gpu": 32, "cpu": 4}
_SECONDS = {"gpu": 1.5, "cpu": 8.0}
# Of a final measurement's time.
_WARM_UP_SHARE = 0.4
_SEARCH_SHARE = 0.6
_KERNELS_S = 60  # the engines are in the cache by then

Setting = Mapping[str, int]
Trial = Callable[[Setting, float], Measurement]  # takes a setting and seconds
Run = Callable[[], Measurement]
Result = TypeVar("Result")

_input = partial(Option, exists=True, rich_help_panel="Inputs")
_overload = partial(Option, rich_help_panel="overload")
_video = partial(Option, rich_help_panel="video")
_cameras = partial(Option, rich_help_panel="cameras")


@dataclass(frozen=True)
class StudyOptions:
    """Measure the parts that are named, and write results.json, results.md and results.svg."""

    parts: Annotated[list[str], Argument(metavar="PART...")]
    out: Annotated[Path, Option(help="A folder for the results. Those already there are added to.")]
    device: Device = "gpu"
    against: Annotated[Path | None, Option(help="Another checkout, whose layouts race too.")] = None
    in_flight: Annotated[str | None, Option(help="The numbers of requests to race at, as 1,8,32.")] = None
    turns: Annotated[int | None, Option(min=1, help="Runs for each figure. Default: each part's own.")] = None
    seconds: Annotated[float | None, Option(min=0.1, help="For each run. Default: each part's own.")] = None
    duration: Annotated[int, Option(min=1, help="Seconds of overload, and of cameras.")] = 60
    processes: Annotated[int | None, Option(min=1, help="Clients of overload (1).")] = None
    layout: Annotated[Layout | None, Option(help="Only this one in overload, maskrcnn and prompts.")] = None
    ways: Annotated[str | None, Option(help="Only these ways in, as many-1080p,loop-1080p.")] = None
    tile: int = 640

    model: Annotated[Path | None, _input(help="A stock YOLOv8 export with a dynamic batch.")] = None
    images: Annotated[Path | None, _input(help="A folder of JPEGs.")] = None
    annotations: Annotated[Path | None, _input(help="Their COCO instances, to score AP in the race.")] = None
    medium: Annotated[Path | None, _input(help="A larger detector, such as YOLO11m.")] = None
    prompted: Annotated[Path | None, _input(help="A folder with OWL-ViT or OWLv2 and its processor.")] = None
    segmenter: Annotated[Path | None, _input(help="A model with masks.")] = None
    pose: Annotated[Path | None, _input(help="A pose model.")] = None
    classifier: Annotated[Path | None, _input(help="A classifier, which is also the second stage.")] = None
    plates: Annotated[Path | None, _input(help="A detector of number plates.")] = None
    reader: Annotated[Path | None, _input(help="A fast-plate-ocr reader of digits and A to Z.")] = None
    mosaic: Annotated[Path | None, _input(help="A large JPEG, to cut into tiles.")] = None
    sequences: Annotated[Path | None, _input(help="A folder of MOTChallenge sequences.")] = None
    trackers_python: Annotated[Path, _input(help="A Python with the other trackers.")] = Path(sys.executable)
    keep: Annotated[float, Option(min=0, max=1, help="The share of frames that tracking keeps.")] = 1

    size: Annotated[str | None, _overload(help="The network's, as for `build`. Default: 640x640.")] = None
    large: Annotated[bool, _overload(help="Blow each picture up to 12 megapixels and 4 MB.")] = False
    deadline: Annotated[float, _overload(help="Seconds that a client waits.")] = 2
    times_capacity: Annotated[float, _overload(help="The load that is offered.")] = 2
    capacity_in_flight: Annotated[int, _overload(help="For measuring the capacity.")] = 32
    capacity_seconds: Annotated[int, _overload(help="For measuring the capacity.")] = 10

    files: Annotated[int, _video(min=1, help="That are read at once.")] = 16
    frames: Annotated[int, _video(min=10, help="In each file: a clip, played again and again.")] = 6000
    clip_frames: Annotated[int, _video(min=1)] = 300
    b_frames: Annotated[int, _video(help="The most in a row. Cameras seldom send any.")] = 0

    case: Annotated[
        list[str] | None,
        _cameras(help="As 100,hevc or 40,cores=4,seconds=20 or 150,then=100 or files=8. Repeatable."),
    ] = None
    clips: Annotated[Path | None, _cameras(help="A folder that keeps the clips for later runs.")] = None
    clip_height: Annotated[int, _cameras(min=90)] = 1080
    py_spy: Annotated[Path | None, _cameras(exists=True, help="With it, each case ends in profiles.")] = None


class Study:
    def __init__(self, options: StudyOptions, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.on_gpu = options.device == "gpu"
        self.seconds = options.seconds or _SECONDS[options.device]
        self.turns = options.turns or 3
        numbers = (options.in_flight or _IN_FLIGHT[options.device]).split(",")
        if not all(number.strip().isdecimal() and int(number) for number in numbers):
            raise BoxwrightError(f"--in-flight takes numbers such as 1,8,32, not {options.in_flight!r}")
        self.loads = sorted(set(map(int, numbers)))
        self.usual_load = _USUAL_IN_FLIGHT[options.device]
        self.layouts = (options.layout,) if options.layout else LAYOUTS
        self.other_python = options.against and python_for(options.against, scratch / "other")
        self.failed: list[str] = []
        options.out.mkdir(parents=True, exist_ok=True)
        self._results_file = saved = options.out / "results.json"
        self.results: dict[str, Any] = json.loads(saved.read_bytes()) if saved.exists() else {}
        self.recorded_at: dict[str, float] = {}
        self._built: set[str] = set()
        self._servers: dict[str, Served] = {}
        self._started = time.monotonic()

    def path(self, option: str) -> Path:
        """An input that the part is listed as needing."""
        path: Path = getattr(self.options, option)
        return path

    @cached_property
    def photos(self) -> list[Path]:
        return list_images(self.path("images"))

    @cached_property
    def pictures(self) -> list[bytes]:
        return read_pictures(self.path("images"))

    @cached_property
    def input_file(self) -> Path:
        return write_input(self.pictures, self.scratch / "input.json")

    def say(self, text: str) -> None:
        log.print(f"[{time.monotonic() - self._started:4.0f} s] {text}")

    @contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Note a failure and go on, because the other figures are still worth having."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.say(f"{name} failed")
            self.failed.append(name)

    def record(self, name: str, **figures: Any) -> None:
        """Add to an entry of the results. They are saved at once, so that a run cut short loses nothing."""
        self.results.setdefault(name, {}).update(figures)
        self.recorded_at[name] = time.monotonic()
        write_whole(self._results_file, f"{json.dumps(self.results, indent=1)}\n".encode())
        shown = {key: value for key, value in figures.items() if key not in ("search", "runs")}
        self.say(f"{name}: {json.dumps(shown)}")

    def record_setup(self) -> None:
        """Figures from different machines or inputs must not meet in one report."""
        gpus = find_gpus() if self.on_gpu else []
        if self.on_gpu and len(gpus) != 1:
            raise BoxwrightError(
                "this needs one GPU: choose it with CUDA_VISIBLE_DEVICES, or give --device cpu"
            )
        setup: dict[str, object] = {"device": gpus[0].name if gpus else "CPU", "cores": CORES}
        if self.options.model:
            setup["model"] = self.options.model.name
        if self.options.images:
            setup["images"] = len(self.pictures)
            setup["mean kB"] = round(sum(map(len, self.pictures)) / len(self.pictures) / 1000)
        earlier = self.results.get("setup", {})
        if earlier | setup != setup | earlier:
            raise BoxwrightError(f"{self._results_file} is of another setup, {earlier}: change --out")
        self.record("setup", **setup)

    def others(self, names: Iterable[str]) -> list[str]:
        """The same models from the other checkout, if there is one."""
        return [f"other-{name}" for name in names if self.other_python]

    def build(self, *names: str) -> None:
        """Build, side by side, those that are not built yet. Each gets a repository of its own."""
        with ThreadPoolExecutor(len(names) or 1) as pool:
            builds = {name: pool.submit(self._build, name) for name in set(names) - self._built}
        self._built |= set(builds)
        for name, build in builds.items():
            with self.attempting(f"building {name}"):
                build.result()
                self.say(f"built {name}")

    def _build(self, name: str) -> None:
        options, launch = self.options, self.launch(name)
        detector, bare = [options.model], [f"--size={SIDE}x{SIDE}", "--max-batch=32"]
        sized = [options.model, f"--size={options.size}"]
        recipes: dict[str, list[Any]] = {
            **{layout: [*detector, f"--layout={layout}"] for layout in LAYOUTS},
            **{f"sized-{layout}": [*sized, f"--layout={layout}"] for layout in LAYOUTS},
            "batch-32": [*detector, *bare],
            "medium": [options.medium],
            "prompted": [options.prompted, f"--layout={self.layouts[0]}"],
            "medium-batch-32": [options.medium, *bare],
            "segmenter": [options.segmenter],
            "jetson": [*detector, "--target=jetson"],
            "two-stages": [*detector, "--then", options.classifier],
            "plates": [options.plates],
            "reader": [options.reader, f"--alphabet={digits}{ascii_uppercase}_", "--blank=_"],
            "chain": [
                *detector,
                f"--then=plate={self.scratch}/plates/plates@{VEHICLES}",
                f"--then=number={self.scratch}/reader/reader@plate",
            ],
            "pose": [options.pose],
            "classifier": [options.classifier],
        }
        words = recipes[name.removeprefix("cpu-").removeprefix("other-")]
        device = "cpu" if name.startswith("cpu-") else options.device
        run_boxwright(launch, "build", *map(str, words), f"--device={device}", f"--name={name}")
        if device == "gpu":
            run_boxwright(launch, "engine")  # fills the caches

    def launch(self, name: str) -> Launch:
        python = self.other_python if name.startswith("other-") else None
        return Launch(self.scratch / name, name, python or Path(sys.executable))

    def folder_of(self, name: str) -> Path:
        return current_folder(self.scratch / name, name)

    def launch_together(self, builds: Mapping[str, str]) -> Launch:
        """One repository of several models. `builds` has the build that each model is a copy of."""
        repo = self.scratch / "+".join(builds)
        for name, build in builds.items():
            publish(repo, name, open_model(self.scratch / build, build))
        return Launch(repo, next(iter(builds)))

    def serve(self, *names: str, launches: Mapping[str, Launch] | None = None) -> dict[str, Served]:
        """The shared servers of these builds, and of further launches. One that cannot start is left out."""
        wanted = {name: self.launch(name) for name in names} | dict(launches or {})
        new = start({name: launch for name, launch in wanted.items() if name not in self._servers})
        self._servers |= new
        for name, server in new.items():
            with self.attempting(f"serving {name}"):
                server.wait_until_ready()
                if self.on_gpu and not (name.startswith(("other-", "cpu-")) or wanted[name].triton_args):
                    _wait_for_kernels(server)
        return {name: self._servers[name] for name in wanted if self._servers[name].is_ready}

    def server(self, name: str) -> Served:
        self.serve(name)
        self._servers[name].wait_until_ready()
        return self._servers[name]

    def keep_serving(self, names: Collection[str]) -> None:
        """Stop every other shared server."""
        stop([self._servers.pop(name) for name in list(self._servers) if name not in names])

    def load(self, server: Served, in_flight: int, seconds: float | None = None) -> Load:
        return Load(server.grpc_url, server.model, self.input_file, in_flight, seconds or self.seconds)

    def in_turns(
        self, entries: Mapping[str, Load | Run], turns: int | None = None, back_and_forth: bool = False
    ) -> None:
        """Record fresh runs of each. They take turns, so that a change in the host's speed falls on all."""
        runs: dict[str, list[Measurement]] = {name: [] for name in entries}
        for turn in range(self.options.turns or turns or self.turns):
            for name in reversed(runs) if back_and_forth and turn % 2 else runs:
                with self.attempting(name):
                    if len(runs[name]) == turn:  # one that has failed is not tried again
                        entry = entries[name]
                        runs[name].append(measure(entry) if isinstance(entry, Load) else entry())
                        self._record_runs(name, runs[name])

    def _record_runs(self, name: str, runs: Sequence[Measurement]) -> None:
        rates = [run.images_per_second for run in runs]
        medians = {
            figure: round(median(getattr(run, figure) for run in runs), 2)
            for figure in ("images_per_second", "p50_ms", "p99_ms", "mean_batch")
        }
        self.record(name, **medians, spread=spread(rates), runs=[asdict(run) for run in runs])

    def search(self, name: str, axes: Mapping[str, Sequence[int]], trial: Trial) -> Setting:
        """Start in the middle of every axis, then take the best value of each in turn.

        The last axis is the load. The others choose a model, and each model has a run to warm up first.
        """
        choices = {axis: sorted({max(1, value) for value in values}) for axis, values in axes.items()}
        best = {axis: values[len(values) // 2] for axis, values in choices.items()}
        rates: dict[tuple[int, ...], float] = {}

        def rate(setting: dict[str, int]) -> float:
            key = tuple(setting.values())
            if key not in rates:
                if all(key[:-1] != earlier[:-1] for earlier in rates):
                    self._rate_or_zero(trial, setting, _WARM_UP_SHARE)
                rates[key] = self._rate_or_zero(trial, setting, _SEARCH_SHARE)
                self.say(f"  {name} {setting}: {rates[key]:,.1f} images/s")
            return rates[key]

        for axis, values in choices.items():
            if len(values) > 1:
                best = max(({**best, axis: value} for value in values), key=rate)
        if rates and not any(rates.values()):  # a later run would take the saved setting for the best
            raise BoxwrightError(f"no setting of {name} could be measured")
        tried = [{**dict(zip(axes, key, strict=True)), "images_per_second": rates[key]} for key in rates]
        self.record(name, setting=best, search=tried)
        return best

    def _rate_or_zero(self, trial: Trial, setting: Setting, share: float) -> float:
        try:
            return trial(setting, share * self.seconds).images_per_second
        except BoxwrightError as error:  # one setting may need more than the machine has
            self.say(f"  {error}")
            return 0


def _wait_for_kernels(server: Served) -> None:
    """A model of ours serves before it has its quickest kernels."""
    deadline = time.monotonic() + _KERNELS_S
    while not any(line.endswith("has all its kernels\n") for line in server.log):
        if time.monotonic() > deadline:
            raise BoxwrightError(f"{server.model} never had all its kernels:\n{''.join(server.log)}")
        time.sleep(0.1)


def spread(rates: Sequence[float]) -> list[float]:
    return [round(min(rates), 2), round(max(rates), 2)]


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Keeps CUDA out of this process, whose context would share the GPU with every later measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
