"""Served rates of pose, a classifier and DETR, each beside what it is held to. Models take turns.

python benchmarks/tasks.py pose yolo11n-pose.onnx --images DIR
python benchmarks/tasks.py classifier yolo26n-cls.onnx yolov8n.onnx --images DIR
python benchmarks/tasks.py detector yolov8n.onnx OTHER_CHECKOUT --images DIR
python benchmarks/tasks.py detr --images DIR --annotations FILE [--source EXPORT.onnx]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer
from comparison.builds import in_own_process
from comparison.servers import Launch, Served, python_for, serving
from comparison.study import REPEATS
from msgspec import structs

from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, TensorSpec, read_manifest
from boxwright_client import Client
from boxwright_client.contract import Thresholds
from boxwright_tools import evaluation, repository
from boxwright_tools.demo import walkthrough
from boxwright_tools.evaluation.served_model import score_served
from boxwright_tools.graphs import editing
from boxwright_tools.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.measuring import sweep
from boxwright_tools.measuring.perf_analyzer import Load, find_perf_analyzer, measure, write_input
from boxwright_tools.measuring.workload import read_pictures
from boxwright_tools.prepared import Prepared

NAME = "model"
Images = Annotated[Path, typer.Option(help="A folder of photographs.")]
app = typer.Typer(add_completion=False)


@dataclass(frozen=True)
class Bench:
    scratch: Path
    device: str
    layout: str
    in_flight: int
    seconds: float

    def build(self, title: str, source: object, python: Path = Path(sys.executable)) -> Launch:
        repo = self.scratch / title
        flags = [f"--name={NAME}", f"--repo={repo}", f"--device={self.device}", f"--layout={self.layout}"]
        command = [str(python), "-m", "boxwright_tools", "build", str(source), *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return Launch(repo, NAME, python)

    def rates(self, servers: Mapping[str, Served], images: Path) -> dict[str, Any]:
        """Each one's median, and the first one's rate as a share of the last one's."""
        pictures = read_pictures(images)
        inputs = write_input(pictures, self.scratch / "input.json")
        loads = {
            title: sweep.long_enough(
                Load(server.grpc_url, NAME, inputs, self.in_flight, self.seconds),
                sweep.probe_rate(server.grpc_url, NAME, pictures[0]),
            )
            for title, server in servers.items()
        }
        rounds = [{title: measure(load) for title, load in loads.items()} for _ in range(REPEATS)]
        runs = {title: [each[title].images_per_second for each in rounds] for title in loads}
        medians = [median(rates) for rates in runs.values()]
        report = {"device": self.device, "layout": self.layout, "in_flight": self.in_flight, "runs": runs}
        share = {"share": round(medians[0] / medians[-1], 3)} if len(runs) > 1 else {}
        return {**report, "images_per_second": dict(zip(runs, medians, strict=True)), **share}

    def compare(self, launches: Mapping[str, Launch], images: Path) -> dict[str, Any]:
        with serving(launches) as servers:
            return self.rates(servers, images)


@app.callback()
def settings(
    context: typer.Context,
    device: Annotated[str, typer.Option(help="cpu rehearses the script.")] = "gpu",
    layout: str = "ensemble",
    in_flight: int = 32,
    seconds: Annotated[float, typer.Option(help="For each run.")] = 5,
) -> None:
    find_perf_analyzer()
    context.obj = Bench(
        Path(context.with_resource(tempfile.TemporaryDirectory())), device, layout, in_flight, seconds
    )


@app.command()
def pose(context: typer.Context, source: Path, images: Images) -> None:
    """Against the same network served as a box detector. The share should be 0.85 or more."""
    bench: Bench = context.obj
    launches = {"pose": bench.build("pose", source), "boxes": Launch(bench.scratch / "boxes", NAME)}
    twin = without_fields(repository.open_model(launches["pose"].repo, NAME))
    repository.publish(launches["boxes"].repo, NAME, twin)
    report = bench.compare(launches, images)
    if bench.device == "gpu":
        report["network_ms"] = {
            title: in_own_process(_batch_ms, each.repo) for title, each in launches.items()
        }
    print(json.dumps(report))


@app.command()
def classifier(context: typer.Context, source: str, detector: Path, images: Images) -> None:
    """Against a detector. For a nano classifier and YOLOv8n, the share should be 1 or more."""
    bench: Bench = context.obj
    launches = {
        "classifier": bench.build("classifier", source),
        "detector": bench.build("detector", detector),
    }
    print(json.dumps(bench.compare(launches, images)))


@app.command()
def detector(context: typer.Context, source: Path, checkout: Path, images: Images) -> None:
    """Against another checkout of Boxwright. The share should be over 0.97."""
    bench: Bench = context.obj
    other = python_for(checkout, bench.scratch / "python")
    launches = {"this": bench.build("this", source), "other": bench.build("other", source, other)}
    print(json.dumps(bench.compare(launches, images)))


@app.command()
def detr(
    context: typer.Context,
    images: Images,
    annotations: Annotated[Path, typer.Option(help="Their COCO annotations.")],
    source: Annotated[str, typer.Option(help="Offline, its export from the cache.")] = walkthrough.MODEL,
) -> None:
    """The AP and the rate of the demo's model."""
    bench: Bench = context.obj
    with serving({"detr": bench.build("detr", source)}) as servers:
        with Client(servers["detr"].grpc_url, timeout_s=3600) as client:
            scores = score_served(client, NAME, images, annotations, Thresholds(evaluation.SCORE_THRESHOLD))
        print(json.dumps({"box": scores["box"], **bench.rates(servers, images)}))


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
    app()
