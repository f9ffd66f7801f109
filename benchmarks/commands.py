"""`detect` and `eval` as ways in. Each is timed from the command's start to its end, as a user waits."""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks import footage
from benchmarks.servers import Served
from benchmarks.study import Study
from boxwright_client import Client
from boxwright_client.errors import BoxwrightError

# A CPU would take minutes over the larger numbers.
_PHOTOS = {"gpu": 3000, "cpu": 64}
_FRAMES = {"gpu": 900, "cpu": 30}


def drawn_pictures(study: Study, server: Served) -> dict[str, Any]:
    folder, count = _folder(study), _PHOTOS[study.options.device]
    figures, _ = _timed(server, count, "detect", folder, "-o", drawn := study.scratch / "drawn")
    if (written := len(list(drawn.iterdir()))) != count:
        raise BoxwrightError(f"detect wrote {written} of {count} pictures")
    shutil.rmtree(drawn)
    return figures


def scored_boxes(study: Study, server: Served) -> dict[str, Any]:
    dataset = "--images", _folder(study), "--annotations", _annotations(study)
    figures, printed = _timed(server, _PHOTOS[study.options.device], "eval", *dataset, "--json")
    report = json.loads(printed)
    return figures | {f"{kind}_ap": round(report[kind]["ap"], 4) for kind in ("box", "mask") if report[kind]}


def scored_masks(study: Study, _: Served) -> dict[str, Any]:
    if not study.options.segmenter:
        raise BoxwrightError("this way needs --segmenter")
    study.build("segmenter")
    return scored_boxes(study, study.server("segmenter"))


def drawn_video(study: Study, server: Served) -> dict[str, Any]:
    count = _FRAMES[study.options.device]
    with Client(server.grpc_url) as client:
        photos = footage.busiest(client, server.model, study.photos)
    clip = footage.encode(study.scratch / "clip.mp4", photos, min(count, footage.GROUP_FRAMES), b_frames=0)
    (video,) = footage.looped(clip, study.scratch / "video.mp4", count)
    return _timed(server, count, "detect", video, "--track", "-o", study.scratch / "drawn.mp4")[0]


def _folder(study: Study) -> Path:
    """Copies of the photos, again and again."""
    if not (folder := study.scratch / "photos").exists():
        folder.mkdir()
        for number, photo in zip(range(_PHOTOS[study.options.device]), cycle(study.photos)):
            shutil.copyfile(photo, folder / f"{number}.jpg")
    return folder


def _annotations(study: Study) -> Path:
    if not study.options.annotations:
        raise BoxwrightError("this way needs --annotations")
    given = json.loads(study.options.annotations.read_bytes())
    by_name, by_image = {image["file_name"]: image for image in given["images"]}, defaultdict(list)
    for each in given["annotations"]:
        by_image[each["image_id"]].append(each)
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    for number, photo in zip(range(_PHOTOS[study.options.device]), cycle(study.photos)):
        images.append(by_name[photo.name] | {"id": number, "file_name": f"{number}.jpg"})
        for each in by_image[by_name[photo.name]["id"]]:
            objects.append(each | {"id": len(objects) + 1, "image_id": number})
    path = study.scratch / "annotations.json"
    path.write_text(json.dumps(given | {"images": images, "annotations": objects}))
    return path


def _timed(server: Served, count: int, command: str, *words: object) -> tuple[dict[str, Any], str]:
    """Its figures, and what it printed."""
    line = [sys.executable, "-m", "boxwright_tools", command, server.model, f"--url={server.grpc_url}"]
    cpu_s, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    done = subprocess.run([*line, *map(str, words)], capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        raise BoxwrightError(f"{command} failed: {done.stderr}")
    return {
        "images_per_second": round(count / seconds, 1),
        "seconds": round(seconds, 2),
        "own_cpu_seconds": round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_s, 2),
    }, done.stdout
