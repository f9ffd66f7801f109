"""One run of `boxwright detect`."""

import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from boxwright_client import Client, ModelDescription
from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import WHOLE_PICTURE_TASKS, Parameters
from boxwright_client.drawing import missing_characters
from boxwright_client.errors import RequestTimeoutError, ServerUnavailableError, WrongPortError
from boxwright_client.transport import Query
from boxwright_tools import outputs
from boxwright_tools.console import UsageError, log
from boxwright_tools.detecting import annotated
from boxwright_tools.detecting.blurring import blurred_classes
from boxwright_tools.detecting.dataset.run import DatasetRun, parse_formats
from boxwright_tools.detecting.dataset.samples import DatasetPlan, Format
from boxwright_tools.detecting.inputs import InputSource, find_sources
from boxwright_tools.detecting.pictures import detect_pictures
from boxwright_tools.detecting.records import CocoIds, ResultFormat, RunSettings
from boxwright_tools.detecting.result_writer import Hints, OutputPlan, ResultWriter
from boxwright_tools.detecting.video.roster import Roster, VideoOptions

_RECORD_SUFFIXES = (".json", ".jsonl")
_PLAIN_VIDEO = VideoOptions()
_SERVER_PAUSE_S = 0.5


class RunOutputs(NamedTuple):
    as_json: bool
    path: Path | None
    font: Path | None
    annotations: Path | None
    save: Sequence[str] = ()
    resume: bool = False
    blur: str | None = None

    @property
    def suffix(self) -> str:
        if self.path is None:
            return ""
        return self.path.suffix.lower() or ".jsonl" * outputs.is_stream(self.path)

    @property
    def draws(self) -> bool:
        return self.path is not None and self.suffix not in _RECORD_SUFFIXES and not self.save

    @property
    def has_masks(self) -> bool:
        return self.as_json or self.path is not None

    @property
    def lines_are_printed(self) -> bool:
        """`-o -` is another way to say `--json`."""
        return self.path is not None and self.suffix == ".jsonl" and outputs.is_stdout(self.path)


def run(
    connect: Callable[[], Client],
    model: str,
    words: Sequence[str],
    parameters: Parameters,
    output: RunOutputs,
    video: VideoOptions = _PLAIN_VIDEO,
) -> bool:
    """Whether every input gave its results. Worker processes call `connect` too."""
    with connect() as client:
        sources, problems = find_sources(words)
        for problem in problems:
            log.print(f"error: {problem}")
        if not sources and not video.sources_file:
            return False
        roster = Roster(client, sources, video, Query(model, parameters, output.has_masks), output.draws)
        _check_usage(output, video)
        formats = _dataset_formats(sources, output, roster)
        plan = _plan(sources, output, video)
        _refuse_clashes(sources, roster, plan, output)
        with _signals_as_interrupts(plan.is_live):
            # Asked before any file is opened, so that a wrong name, address or label leaves nothing behind.
            if (description := _await_models(roster, model)) is None:
                return True
            if parameters.classes or not video.sources_file:  # whose cameras may bring their own prompts
                description = description.for_request(parameters)
            settings = _run_settings(description, parameters, output, roster)
            writer = ResultWriter(plan, Hints(description, description.with_own_defaults(parameters)))
            with writer.open_files:
                if problems:
                    writer.note_ending(outputs.Ending.FLAWED)
                if output.path and formats:
                    dataset = DatasetPlan(output.path, formats, description, settings.blurred)
                    DatasetRun(client, settings, dataset, video.max_fps, output.resume).save(sources, writer)
                else:
                    _detect(client, connect, settings, sources, roster, writer)
    return writer.is_whole


def _await_models(roster: Roster, model: str) -> ModelDescription | None:
    """A run with a sources file is a service, so it waits for the server. None if it is ended meanwhile."""
    if not roster.options.sources_file:
        return roster.describe(model)
    with suppress(KeyboardInterrupt):
        for attempt in itertools.count():
            try:
                for name in {model, *filter(None, (camera.model for camera in roster.listed.values()))}:
                    roster.describe(name)
                return roster.describe(model)
            except (ServerUnavailableError, RequestTimeoutError) as error:
                if isinstance(error, WrongPortError):
                    raise
                if not attempt:
                    log.print(f"warning: {error}; waiting for it")
                time.sleep(_SERVER_PAUSE_S)
    return None


@contextmanager
def _signals_as_interrupts(is_live: bool) -> Iterator[None]:
    """So that files are closed. A live run outlasts logrotate's SIGHUP, but not the loss of its terminal."""
    had_terminal = os.isatty(2)

    def hang_up(number: int, frame: object) -> None:
        if not is_live or (had_terminal and not os.isatty(2)):
            signal.raise_signal(signal.SIGTERM)

    with ExitStack() as stack:
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, hang_up))
        yield


def _detect(
    client: Client,
    connect: Callable[[], Client],
    settings: RunSettings,
    sources: Sequence[InputSource],
    roster: Roster,
    writer: ResultWriter,
) -> None:
    """Pictures and files come in the order given. Live sources never end, so they come last."""
    if not roster.has_video:
        detect_pictures(client, settings, sources, writer)
        return
    # Here, so that pictures alone do not wait for FFmpeg to load.
    from boxwright_tools.detecting.video.coordinator import VideoCoordinator

    finite = [source for source in sources if source.kind != "live"]
    groups = [list(alike) for _, alike in itertools.groupby(finite, lambda source: source.kind)]
    last_files = groups.pop() if groups and groups[-1][0].kind == "video" else []
    with VideoCoordinator(client, connect, settings, roster, writer) as videos:
        for group in groups:
            if group[0].kind == "picture":
                detect_pictures(client, settings, group, writer)
            else:
                videos.run(group)
        videos.run(last_files, [source for source in sources if source.kind == "live"])


def _plan(sources: Sequence[InputSource], output: RunOutputs, video: VideoOptions) -> OutputPlan:
    drawn = output.path if output.draws else None
    return OutputPlan(
        lines=output.path if output.suffix == ".jsonl" and not output.lines_are_printed else None,
        coco_results=output.path if output.suffix == ".json" else None,
        events=video.events,
        summary=video.summary,
        targets=annotated.plan_targets(drawn, sources) if drawn else {},
        folder=drawn,
        # A sources file may gain a camera at any time.
        is_live=bool(video.sources_file) or any(source.kind == "live" for source in sources),
    )


def _run_settings(
    model: ModelDescription, parameters: Parameters, output: RunOutputs, roster: Roster
) -> RunSettings:
    if roster.tracks and model.task in WHOLE_PICTURE_TASKS:
        raise UsageError(f"{model.name} finds no objects to track or count")
    if parameters.classes is not None:
        class_ids(parse_classes(parameters.classes), model.labels)
    for name in roster.listed:
        roster.plan(name)
    written = "".join([*model.labels, *model.second_labels, *roster.place_names])
    if output.draws and not output.blur and (missing := missing_characters(written, output.font)):
        log.print(f"warning: the font lacks {missing[:20]}, which labels use; pass --font FILE")
    coco_ids = CocoIds(output.annotations, model.labels) if output.suffix == ".json" else None
    paths = (output.path, roster.options.events, roster.options.summary)
    result_format = ResultFormat(
        prints_json=output.as_json or output.lines_are_printed,
        records_lines=output.suffix == ".jsonl",
        coco_ids=coco_ids,
        prints_words=not (_is_stdout_discarded() or any(path and outputs.is_stdout(path) for path in paths)),
    )
    blurred = frozenset[int]() if output.blur is None else blurred_classes(output.blur, model, parameters)
    return RunSettings(
        model.name,
        parameters,
        output.has_masks,
        result_format,
        output.draws,
        output.font,
        roster.options.processes,
        blurred,
    )


def _is_stdout_discarded() -> bool:
    return outputs.identity(outputs.STDOUT) == outputs.identity(Path(os.devnull))


def _check_usage(output: RunOutputs, video: VideoOptions) -> None:
    if output.annotations is not None and output.suffix != ".json":
        raise UsageError("--annotations gives the ids of COCO results, so it needs -o FILE.json")
    if output.blur is not None and not (output.draws or output.save):
        raise UsageError("name a picture, a video or a folder to write with -o", "--blur")
    if output.blur is not None and video.sources_file:
        raise UsageError("a camera of --sources may look for other objects, or ignore some", "--blur")
    if video.sources_file and output.path and output.draws and not annotated.is_folder(output.path):
        raise UsageError("each camera of --sources gets its own video, so name a folder", "--output")


def _dataset_formats(sources: Sequence[InputSource], output: RunOutputs, roster: Roster) -> frozenset[Format]:
    if not output.save:
        if output.resume:
            raise UsageError("it carries on a dataset, so it needs --save", "--resume")
        return frozenset()
    formats = parse_formats(output.save)
    if output.path is None or output.suffix in _RECORD_SUFFIXES or output.path.is_file():
        raise UsageError("a dataset is a folder: name one with -o", "--save")
    if roster.options.sources_file or any(source.kind == "live" for source in sources):
        raise UsageError("a camera has no end; record it, and save the recording's frames", "--save")
    if roster.tracks or roster.options.summary:
        raise UsageError("a dataset holds no tracks or counts", "--save")
    return formats


def _refuse_clashes(
    sources: Sequence[InputSource], roster: Roster, plan: OutputPlan, output: RunOutputs
) -> None:
    written = {
        "--output": plan.lines or plan.coco_results,
        "--summary": plan.summary,
        "--events": plan.events,
    }
    if not any(written.values()):
        return
    inputs = [source.path for source in sources if source.kind != "live"]
    inputs += [Path(each.source.address) for each in roster.listed.values() if each.source.kind == "file"]
    others = (
        *inputs,
        roster.options.sources_file,
        output.annotations,
        output.font,
        plan.folder,
        *plan.targets.values(),
    )
    taken = {outputs.identity(path) for path in others if path}
    for flag, path in written.items():
        if path and not (outputs.is_stdout(path) or path.is_char_device()):
            if outputs.identity(path) in taken:
                raise UsageError(f"it would overwrite {path}, which this command reads or writes", flag)
            taken.add(outputs.identity(path))
