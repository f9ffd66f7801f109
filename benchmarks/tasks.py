"""Served rates of pose and of a classifier, each beside what it is held to. All take turns.

python benchmarks/tasks.py yolov8n.onnx --images DIR --pose yolo11n-pose.onnx --classifier yolo26n-cls.onnx
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from comparison.builds import in_own_process
from comparison.servers import Launch, python_for, serving
from msgspec import structs
from turns import rates_in_turns

from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, TensorSpec, read_manifest
from boxwright_tools import repository
from boxwright_tools.graphs import editing
from boxwright_tools.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.measuring import sweep
from boxwright_tools.measuring.perf_analyzer import Load, find_perf_analyzer, write_input
from boxwright_tools.measuring.workload import read_pictures
from boxwright_tools.prepared import Prepared

NAME = "model"
# Each contender, and the one that it is held to.
_PAIRS = {"pose": "pose_as_boxes", "classifier": "detector", "detector": "other_detector"}


def main(
    detector: Path,
    images: Annotated[Path, typer.Option(help="A folder of photographs.")],
    pose: Path | None = None,
    classifier: Path | None = None,
    against: Annotated[Path | None, typer.Option(help="Another checkout, to serve the detector too.")] = None,
    device: Annotated[str, typer.Option(help="cpu rehearses the script.")] = "gpu",
    layout: str = "ensemble",
    in_flight: int = 32,
    seconds: Annotated[float, typer.Option(help="For each run.")] = 2,
    rounds: int = 5,
) -> None:
    find_perf_analyzer()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)

        def build(title: str, source: Path, python: Path = Path(sys.executable)) -> Launch:
            flags = [
                f"--name={NAME}",
                f"--repo={scratch / title}",
                f"--device={device}",
                f"--layout={layout}",
            ]
            command = [str(python), "-m", "boxwright_tools", "build", str(source), *flags]
            subprocess.run(command, check=True, stdout=sys.stderr)
            return Launch(scratch / title, NAME, python)

        with ThreadPoolExecutor() as pool:
            sources = {"detector": detector, "pose": pose, "classifier": classifier}
            builds = {title: pool.submit(build, title, source) for title, source in sources.items() if source}
            if against:
                other = python_for(against, scratch / "python")
                builds["other_detector"] = pool.submit(build, "other_detector", detector, other)
        launches = {title: each.result() for title, each in builds.items()}
        if pose:
            launches["pose_as_boxes"] = twin = Launch(scratch / "pose_as_boxes", NAME)
            repository.publish(twin.repo, NAME, without_fields(repository.open_model(scratch / "pose", NAME)))
        runs = _rates(launches, read_pictures(images), scratch, in_flight, seconds, rounds)
        rates = {title: median(each) for title, each in runs.items()}
        shares = {
            title: round(rates[title] / rates[to], 3)
            for title, to in _PAIRS.items()
            if {title, to} <= rates.keys()
        }
        print(json.dumps({"runs": runs, "images_per_second": rates, "shares": shares}), flush=True)
        if pose and device == "gpu":
            times = {title: in_own_process(_batch_ms, scratch / title) for title in ("pose", "pose_as_boxes")}
            print(json.dumps({"network_ms": times}))


def _rates(
    launches: Mapping[str, Launch],
    pictures: list[bytes],
    scratch: Path,
    in_flight: int,
    seconds: float,
    rounds: int,
) -> dict[str, list[float]]:
    inputs = write_input(pictures, scratch / "input.json")
    with serving(launches) as servers:
        loads = {
            title: sweep.long_enough(
                Load(server.grpc_url, NAME, inputs, in_flight, seconds),
                sweep.probe_rate(server.grpc_url, NAME, pictures[0]),
            )
            for title, server in servers.items()
        }
        return rates_in_turns(loads, rounds)


def without_fields(prepared: Prepared) -> Prepared:
    """The same boxes and scores. The scores still depend on the fields, or their layers would be pruned."""
    ((file, model),) = prepared.graphs.items()
    own = prepared.manifest.detector
    count, width = own.outputs[0].shape
    editing.rename(model, {CANDIDATES: "with_fields"})
    builder = GraphBuilder(model, HEAD)
    boxes, scores, classes, fields = (
        builder.slice("with_fields", 2, *span)
        for span in ((0, 4), (4, 5), (5, 6), (CANDIDATE_COLUMNS, width))
    )
    scores = builder.op("Min", scores, builder.op("Max", builder.reduce_max(fields, 2), 1.0))
    builder.op("Concat", boxes, scores, classes, axis=2, output=CANDIDATES)
    output = TensorSpec(CANDIDATES, "float32", (count, CANDIDATE_COLUMNS))
    editing.replace_all(model.graph.output, [editing.declare(output.name, output.dtype, output.shape)])
    boxes_only = structs.replace(own, fields=(), outputs=(output,))
    return replace(
        prepared, manifest=structs.replace(prepared.manifest, model=boxes_only), graphs={file: model}
    )


def _batch_ms(repo: Path) -> float:
    from boxwright.cuda.timing import time_network  # needs CUDA's packages

    folder = repository.current_folder(repo, NAME)
    manifest = read_manifest(folder)
    return round(1000 * time_network(manifest, folder, [manifest.serving.largest_lane_batch])[0], 3)


if __name__ == "__main__":
    typer.run(main)
