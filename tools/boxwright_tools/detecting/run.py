"""One run of `boxwright detect`."""

import itertools
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from boxwright_client import Client, ModelDescription
from boxwright_client.contract import Parameters
from boxwright_client.drawing import missing_characters
from boxwright_tools.console import log
from boxwright_tools.console.progress import progress_bar
from boxwright_tools.detecting import annotated
from boxwright_tools.detecting.hints import TileHint
from boxwright_tools.detecting.inputs import Source, find_sources
from boxwright_tools.detecting.job import Job
from boxwright_tools.detecting.outlets import Outlets
from boxwright_tools.detecting.pictures import detect_pictures
from boxwright_tools.detecting.records import CocoIds, Wording, records_file
from boxwright_tools.detecting.usage_error import UsageError
from boxwright_tools.detecting.video.cameras import VideoOptions
from boxwright_tools.detecting.video.roster import Roster

_RECORD_SUFFIXES = (".json", ".jsonl")
_PLAIN_VIDEO = VideoOptions()


class Output(NamedTuple):
    as_json: bool
    path: Path | None
    font: Path | None
    annotations: Path | None

    @property
    def suffix(self) -> str:
        return "" if self.path is None else self.path.suffix.lower()

    @property
    def draws(self) -> bool:
        return self.path is not None and self.suffix not in _RECORD_SUFFIXES


def run(
    client: Client,
    model: str,
    words: Sequence[str],
    parameters: Parameters,
    output: Output,
    video: VideoOptions = _PLAIN_VIDEO,
) -> bool:
    """Whether every input gave its results."""
    sources, problems = find_sources(words)
    for problem in problems:
        log.print(f"error: {problem}")
    if not sources and not video.sources_file:
        return False
    roster = Roster(sources, video)
    _check_usage(output, video)
    targets = annotated.plan_targets(output.path, sources) if output.path and output.draws else {}
    read = [*sources, *(camera.source for camera in roster.listed.values())]
    _refuse_clashes(read, list(targets.values()), output, video)
    # Asked before any file is opened, so that a wrong name or address costs no earlier result.
    description = client.describe(model)
    job = _job(description, parameters, output, roster)
    with ExitStack() as stack:
        # Files that are not closed cannot be read.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        outlets = Outlets(
            stack.enter_context(records_file(None if job.draws else output.path, output.suffix == ".json")),
            stack.enter_context(records_file(video.events)),
            targets,
            output.path if job.draws else None,
            TileHint(description, parameters.tile_size),
            stack.enter_context(progress_bar()),
        )
        return _detect(client, job, sources, roster, outlets) and not problems


def _detect(client: Client, job: Job, sources: Sequence[Source], roster: Roster, outlets: Outlets) -> bool:
    """Pictures and files come in the order given. Live sources never end, so they come last."""
    if not roster.has_video:
        return detect_pictures(client, job, sources, outlets)
    # Here, so that pictures alone do not wait for FFmpeg to load.
    from boxwright_tools.detecting.video.watching import watching

    finite, went_well = [source for source in sources if source.kind != "live"], []
    groups = [list(alike) for _, alike in itertools.groupby(finite, lambda source: source.kind)]
    last_files = groups.pop() if groups and groups[-1][0].kind == "video" else []
    with watching(client, job, roster, outlets) as videos:
        for group in groups:
            is_pictures = group[0].kind == "picture"
            went_well.append(
                detect_pictures(client, job, group, outlets) if is_pictures else videos.watch(group)
            )
        went_well.append(videos.watch(last_files, with_live=True))
    return all(went_well)


def _job(model: ModelDescription, parameters: Parameters, output: Output, roster: Roster) -> Job:
    if roster.tracks and model.task == "classify":
        raise UsageError(f"{model.name} is a classifier: it finds no objects to track or count")
    written = "".join([*model.labels, *model.second_labels, *roster.place_names])
    if output.draws and (missing := missing_characters(written, output.font)):
        log.print(f"warning: the font lacks {missing[:20]}, which labels use; pass --font FILE")
    coco_ids = CocoIds(output.annotations, model.labels) if output.suffix == ".json" else None
    wording = Wording(output.as_json, output.suffix == ".jsonl", coco_ids)
    masks = output.as_json or output.path is not None
    return Job(
        model.name,
        parameters,
        masks,
        roster.tracks,
        roster.options.max_fps,
        wording,
        output.draws,
        output.font,
    )


def _check_usage(output: Output, video: VideoOptions) -> None:
    if output.annotations is not None and output.suffix != ".json":
        raise UsageError("--annotations gives the ids of COCO results, so it needs -o FILE.json")
    if output.annotations and output.path and output.annotations.resolve() == output.path.resolve():
        raise UsageError("the results would overwrite the annotations; choose another -o")
    if video.sources_file and output.path and output.draws and not annotated.is_folder(output.path):
        raise UsageError("each camera of --sources gets its own video, so name a folder", "--output")


def _refuse_clashes(read: Sequence[Source], targets: list[Path], output: Output, video: VideoOptions) -> None:
    written = {
        "--output": None if output.draws else output.path,
        "--summary": video.summary,
        "--events": video.events,
    }
    if not any(written.values()):
        return
    paths = [source.path for source in read if source.kind != "live"]
    taken = {path.resolve() for path in (*paths, *targets, video.sources_file, output.annotations) if path}
    for flag, path in written.items():
        if path and not path.is_char_device():
            if path.resolve() in taken:
                raise UsageError(f"it would overwrite {path}, which this command reads or writes", flag)
            taken.add(path.resolve())
