"""`Tracker` beside other trackers on MOTChallenge sequences: accuracy, and CPU time for each frame.

The `tracking` part runs this file in the Python that `--trackers-python` names, which needs:

    pip install trackers==2.6.1 trackeval==1.3.0 lap orjson

Each sequence is a folder with det.txt, gt.txt and seqinfo.ini. Every tracker has its default settings.
The arguments are the folder, the share of frames to keep and, optionally, the score that a box must pass to
be shown. Trackers are given the weaker boxes too, but only those shown are evaluated.
"""

import configparser
import contextlib
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import supervision
import trackers
import trackeval
from numpy.typing import NDArray

from boxwright_client import Detections, Tracker

OURS = "boxwright"
PEERS: dict[str, Callable[[], Any]] = {
    "SORT": trackers.SORTTracker,
    "ByteTrack": trackers.ByteTrackTracker,
    "BoT-SORT": functools.partial(trackers.BoTSORTTracker, enable_cmc=False),
    "OC-SORT": trackers.OCSORTTracker,
    "C-BIoU": trackers.CBIoUTracker,
}
# The trackers take turns of this many frames, so that a busy machine slows them alike.
TURN = 50


class MotSequence(NamedTuple):
    name: str
    frames: list[Detections]
    times: list[float | None]
    truth: NDArray[np.float64]  # the rows of gt.txt, for the frames that are kept


def read_sequence(folder: Path, keep: float) -> MotSequence:
    """With all frames kept, no tracker is told the time or the frame rate. Otherwise each gets the times."""
    parser = configparser.ConfigParser()
    parser.read(folder / "seqinfo.ini")
    about = parser["Sequence"]
    numbers = 1 + np.flatnonzero(np.random.default_rng(0).random(int(about["seqLength"])) < keep)
    found, truth = (np.loadtxt(folder / name, delimiter=",") for name in ("det.txt", "gt.txt"))
    found[:, 4:6] += found[:, 2:4]
    frames, size = [], (int(about["imHeight"]), int(about["imWidth"]))
    for number in numbers:
        rows = found[found[:, 0] == number].astype(np.float32)
        classes = np.zeros(len(rows), np.int32)
        frames.append(
            Detections(rows[:, 2:6].copy(), rows[:, 6].copy(), classes, ["person"] * len(rows), size)
        )
    truth = truth[np.isin(truth[:, 0], numbers)]
    truth[:, 0] = 1 + np.searchsorted(numbers, truth[:, 0])
    times = [None if keep == 1 else number / float(about["frameRate"]) for number in numbers.tolist()]
    return MotSequence(folder.name, frames, times, truth)


def track(sequence: MotSequence, shown_score: float, seconds: dict[str, float]) -> dict[str, list[str]]:
    """Each tracker's rows of results. Its time in `update` is added to `seconds`."""
    running = {OURS: Tracker(), **{name: make() for name, make in PEERS.items()}}
    rows: dict[str, list[str]] = {name: [] for name in running}
    for start in range(0, len(sequence.frames), TURN):
        for name, tracker in running.items():
            for index, frame in enumerate(sequence.frames[start : start + TURN], start):
                given: Any = frame
                if name != OURS:
                    given = supervision.Detections(frame.boxes, None, frame.scores, frame.class_ids)
                timing = {"time" if name == OURS else "timestamp": sequence.times[index]}
                started = time.thread_time()
                tracked = tracker.update(given, **timing)
                seconds[name] += time.thread_time() - started
                boxes, scores, ids = (
                    (tracked.boxes, tracked.scores, tracked.track_ids - 1)
                    if name == OURS
                    else (tracked.xyxy, tracked.confidence, tracked.tracker_id)
                )
                rows[name] += [
                    f"{index + 1},{track_id + 1},{x1},{y1},{x2 - x1},{y2 - y1},1,-1,-1,-1\n"
                    for (x1, y1, x2, y2), score, track_id in zip(boxes, scores, ids, strict=True)
                    if track_id >= 0 and score > shown_score
                ]
    return rows


def evaluate(sequence: MotSequence, rows: list[str], metrics: list[Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "gt.txt"), sequence.truth, "%g", ",")
        Path(folder, f"{sequence.name}.txt").write_text("".join(rows))
        config = {
            "GT_FOLDER": folder,
            "GT_LOC_FORMAT": "{gt_folder}/gt.txt",
            "TRACKERS_FOLDER": folder,
            "TRACKERS_TO_EVAL": ["."],
            "TRACKER_SUB_FOLDER": "",
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": {sequence.name: len(sequence.frames)},
            "BENCHMARK": "MOT17" if sequence.name.startswith("MOT17") else "MOT15",
            "PRINT_CONFIG": False,
        }
        dataset = trackeval.datasets.MotChallenge2DBox(config)
        data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data(".", sequence.name), "pedestrian")
    return [metric.eval_sequence(data) for metric in metrics]


def figures(hota: dict[str, Any], identity: dict[str, Any], clear: dict[str, Any]) -> dict[str, float]:
    shares = {"HOTA": hota["HOTA"].mean(), "IDF1": identity["IDF1"], "MOTA": clear["MOTA"]}
    return {name: round(100 * share, 1) for name, share in shares.items()} | {"switches": int(clear["IDSW"])}


def compare(folder: Path, keep: float, shown_score: float = 0.0) -> dict[str, dict[str, Any]]:
    """Each tracker's figures. `folder` is a sequence, or holds several."""
    sequences = [read_sequence(path.parent, keep) for path in sorted(folder.rglob("det.txt"))]
    if not sequences:
        raise SystemExit(f"{folder} holds no det.txt")
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.Identity(), trackeval.metrics.CLEAR()]
    seconds = dict.fromkeys([OURS, *PEERS], 0.0)
    rows = [track(sequence, shown_score, seconds) for sequence in sequences]
    frames, report = sum(len(sequence.frames) for sequence in sequences), {}
    for name, spent in seconds.items():
        results = {
            each.name: evaluate(each, tracked[name], metrics)
            for each, tracked in zip(sequences, rows, strict=True)
        }
        results["combined"] = [
            metric.combine_sequences(dict(enumerate(column)))
            for metric, column in zip(metrics, zip(*results.values(), strict=True), strict=True)
        ]
        scores = {title: figures(*result) for title, result in results.items()}
        report[name] = {"cpu_us_a_frame": round(1e6 * spent / frames), **scores}
    return report


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # TrackEval prints its settings
        compared = compare(Path(sys.argv[1]), *map(float, sys.argv[2:]))
    print(json.dumps(compared))
