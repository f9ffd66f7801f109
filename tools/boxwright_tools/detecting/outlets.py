"""Where a run's results go, and what becomes of those files when it ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from boxwright_client import BoxwrightError
from boxwright_tools import outputs
from boxwright_tools.console import log, progress_bar, write_stdout
from boxwright_tools.detecting.hints import Hints
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.outputs import Appender, Draft, Ending, Recording

_Write = Callable[[str], None]


class OutputPlan(NamedTuple):
    """A run's outputs, which have been checked against each other and its inputs."""

    lines: Path | None  # a line of JSON for each picture or frame
    coco_results: Path | None
    events: Path | None
    summary: Path | None
    targets: dict[InputSource, Path]  # of annotated pictures and videos
    folder: Path | None  # for the videos of a sources file's cameras
    is_live: bool  # it has no end, so it adds to what earlier runs wrote


class Outlets:
    """Results are written as they come, so that memory stays flat."""

    def __init__(self, plan: OutputPlan, hints: Hints) -> None:
        self.plan, self.hints = plan, hints
        self.has_results = False
        self._ending = Ending.WHOLE
        self._logs: list[Appender] = []
        with ExitStack() as stack:
            self._record = stack.enter_context(
                self._list(plan.coco_results) if plan.coco_results else self._lines(plan.lines)
            )
            self.note_events = stack.enter_context(self._lines(plan.events))
            self._summary = plan.summary
            if plan.summary and plan.is_live:
                outputs.check_writable(plan.summary)
            elif plan.summary:
                self._summary = stack.enter_context(self._written(Draft(plan.summary)))
            self.progress = stack.enter_context(progress_bar())
            self.open_files = stack.pop_all()

    @property
    def went_well(self) -> bool:
        return self._ending == Ending.WHOLE

    def fall_short(self, ending: Ending) -> None:
        self._ending = min(self._ending, ending)

    def write(self, printed: str, recorded: str) -> None:
        self._record(recorded)
        write_stdout(printed)

    def save_summary(self, text: str, is_last: bool) -> None:
        if self._summary and (is_last or not outputs.is_stream(self._summary)):
            outputs.write_whole(self._summary, text.encode(), name=self.plan.summary)

    def follow_rotation(self) -> None:
        """A log that has been moved away gets its successor now, rather than with its next line."""
        for appender in self._logs:
            appender.write(b"")

    @contextmanager
    def _lines(self, path: Path | None) -> Iterator[_Write]:
        if path is None:
            yield lambda text: None
            return
        with ExitStack() as stack:
            if self.plan.is_live:
                self._logs.append(appender := stack.enter_context(Appender(path, is_log=True)))
            else:
                file = stack.enter_context(self._written(Draft(path)))
                appender = stack.enter_context(Appender(file, name=path))
            yield lambda text: appender.write(text.encode()) if text else None

    @contextmanager
    def _list(self, path: Path) -> Iterator[_Write]:
        """Each item starts with a comma. The list is closed however the run ends."""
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

        with self._written(output) as file, Appender(file, name=output.name) as appender:
            appender.write(b"[")
            try:
                yield write
            except BaseException:
                with suppress(BoxwrightError):  # the first failure is the one to report
                    appender.write(b"\n]\n")
                raise
            appender.write(b"\n]\n")

    @contextmanager
    def _written(self, output: Draft | Recording) -> Iterator[Path]:
        try:
            yield output.file
        except BaseException:
            self.fall_short(Ending.STOPPED)
            raise
        finally:
            if notice := output.finish(self._ending if self.has_results else Ending.NOTHING):
                log.print(f"warning: {notice}")
