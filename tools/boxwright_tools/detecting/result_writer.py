"""Where a run's results and hints go, and what becomes of its files when it ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from boxwright_client import BoxwrightError, ModelDescription
from boxwright_client.contract import WHOLE_PICTURE_TASKS, Parameters
from boxwright_tools import outputs
from boxwright_tools.console import log, naming_failures, progress_bar, write_stdout
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.outputs import Appender, Draft, Ending, Recording

_MOST_SHRINKING = 4
_Write = Callable[[str], None]


class Hints:
    """Notes on stderr when a run's parameters do not suit its pictures. Each is given once."""

    def __init__(self, model: ModelDescription, parameters: Parameters) -> None:
        self._input_size = (
            None if parameters.tile_size or model.task in WHOLE_PICTURE_TASKS else model.input_size
        )
        remedies = ["a higher --max-detections"] * ("max_detections" in parameters.chosen)
        remedies += ["smaller tiles" if parameters.tile_size else "--tile PIXELS"]
        self._cap_advice: str | None = (
            f"try {', or '.join(remedies)}, or ask for fewer with --classes or --score"
        )
        if "text" in (model.task, *(stage.kind for stage in model.stages)):
            for_text = "if a line of text is too long for the reader, build that with a wider --size"
            self._cap_advice = for_text if model.task == "text" else f"{self._cap_advice}; {for_text}"
        if parameters.score_threshold < (least := model.least_score):
            self._cap_advice = (
                f"the model's own NMS drops what scores under {least:g}, "
                f"so export it with a lower threshold, or pass --score {least:g}"
            )

    def check_size(self, name: str, image_size: tuple[int, int]) -> None:
        if self._input_size is None:
            return
        (height, width), (input_height, input_width) = image_size, self._input_size
        if (shrinking := max(height / input_height, width / input_width)) > _MOST_SHRINKING:
            log.print(
                f"note: {name} is {width}x{height}, so it is shrunk {shrinking:.1f} times to fit the"
                f" network's {input_width}x{input_height}; to find small objects,"
                f" try --tile {max(self._input_size)}"
            )
            self._input_size = None

    def note_capped(self, name: str) -> None:
        if self._cap_advice:
            log.print(f"warning: {name}: the answer is capped, so objects may be missing; {self._cap_advice}")
            self._cap_advice = None


class OutputPlan(NamedTuple):
    """A run's outputs, which have been checked against each other and its inputs."""

    lines: Path | None  # a line of JSON for each picture or frame
    coco_results: Path | None
    events: Path | None
    summary: Path | None
    targets: dict[InputSource, Path]  # of annotated pictures and videos
    folder: Path | None  # for the videos of a sources file's cameras
    is_live: bool  # it has no end, so it adds to what earlier runs wrote


class ResultWriter:
    """Results are written as they come, so that memory stays flat."""

    def __init__(self, plan: OutputPlan, hints: Hints) -> None:
        self.plan, self.hints = plan, hints
        self.has_results = False
        self._ending = Ending.WHOLE
        self._logs: list[Appender] = []
        with ExitStack() as stack:
            self._record = stack.enter_context(
                self._json_list(plan.coco_results) if plan.coco_results else self._line_file(plan.lines)
            )
            self.note_events = stack.enter_context(self._line_file(plan.events))
            self._summary = plan.summary
            self.has_earlier_summary = False
            if plan.summary and plan.is_live:
                outputs.check_writable(plan.summary)
                self.has_earlier_summary = not outputs.is_stream(plan.summary) and plan.summary.exists()
            elif plan.summary:
                self._summary = stack.enter_context(self._finishing(Draft(plan.summary)))
            self.progress = stack.enter_context(progress_bar())
            self.open_files = stack.pop_all()

    @property
    def is_whole(self) -> bool:
        return self._ending == Ending.WHOLE

    def note_ending(self, ending: Ending) -> None:
        """The worst one that is noted decides what becomes of the files."""
        self._ending = min(self._ending, ending)

    def write(self, printed: str, recorded: str) -> None:
        self._record(recorded)
        write_stdout(printed)

    def save_summary(self, text: str, is_last: bool) -> None:
        if self._summary and self.has_earlier_summary:
            self._keep_earlier_summary(self._summary)
        if self._summary and (is_last or not outputs.is_stream(self._summary)):
            outputs.write_whole(self._summary, text.encode(), name=self.plan.summary)

    def follow_rotation(self) -> None:
        """If a log has been rotated away, starts the new file now rather than with its next line."""
        for appender in self._logs:
            appender.write(b"")

    def _keep_earlier_summary(self, path: Path) -> None:
        """A live run's counts cannot be made again, so they are copied before this run's take their place."""
        with naming_failures(path), suppress(FileNotFoundError):
            if counts := path.read_bytes():
                outputs.write_whole(copy := Recording(path).file, counts)
                log.print(f"note: the earlier run's counts are now in {copy}")
        self.has_earlier_summary = False

    @contextmanager
    def _line_file(self, path: Path | None) -> Iterator[_Write]:
        if path is None:
            yield lambda text: None
            return
        with ExitStack() as stack:
            if self.plan.is_live:
                self._logs.append(appender := stack.enter_context(Appender(path, is_log=True)))
            else:
                file = stack.enter_context(self._finishing(Draft(path)))
                appender = stack.enter_context(Appender(file, name=path))
            yield lambda text: appender.write(text.encode()) if text else None

    @contextmanager
    def _json_list(self, path: Path) -> Iterator[_Write]:
        """Writes a JSON list, from items that each start with a comma. It is closed however the run ends."""
        output = Recording(path) if self.plan.is_live else Draft(path)
        is_first, notice = True, output.notice if isinstance(output, Recording) else None

        def write(items: str) -> None:
            nonlocal is_first, notice
            if notice and self.has_results:
                log.print(f"note: {notice}")
                notice = None
            if items:
                appender.write((items.removeprefix(",") if is_first else items).encode())
                is_first = False

        with self._finishing(output) as file, Appender(file, name=output.name) as appender:
            appender.write(b"[")
            try:
                yield write
            except BaseException:
                with suppress(BoxwrightError):  # the first failure is the one to report
                    appender.write(b"\n]\n")
                raise
            appender.write(b"\n]\n")

    @contextmanager
    def _finishing(self, output: Draft | Recording) -> Iterator[Path]:
        try:
            yield output.file
        except BaseException:
            self.note_ending(Ending.STOPPED)
            raise
        finally:
            if notice := output.finish(self._ending if self.has_results else Ending.NOTHING):
                log.print(f"warning: {notice}")
