"""One run of `boxwright detect`."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from boxwright_client import Client, InvalidInputError
from boxwright_client.contract import Parameters
from boxwright_client.drawing import missing_characters
from boxwright_tools.console import log
from boxwright_tools.console.progress import progress_bar
from boxwright_tools.detecting import annotated, records
from boxwright_tools.detecting.inputs import Source, find_sources
from boxwright_tools.detecting.results import Detecting, Failure, Result
from boxwright_tools.detecting.usage_error import UsageError

_RECORD_SUFFIXES = (".json", ".jsonl")


class Output(NamedTuple):
    as_json: bool
    path: Path | None
    font: Path | None
    annotations: Path | None

    @property
    def suffix(self) -> str:
        return "" if self.path is None else self.path.suffix.lower()


def run(client: Client, model: str, words: Sequence[str], parameters: Parameters, output: Output) -> bool:
    """Whether every input gave its results."""
    sources, problems = find_sources(words)
    for problem in problems:
        log.print(f"error: {problem}")
    if not sources:
        return False
    _check_usage(sources, output)
    draws = output.path is not None and output.suffix not in _RECORD_SUFFIXES
    targets = annotated.plan_targets(output.path, sources) if output.path and draws else {}
    # Asked before any file is opened, so that a wrong name or address costs no earlier result.
    labels = client.model_info(model).labels
    masks = output.as_json or output.path is not None
    with (
        _writer(output, targets, labels) as write,
        progress_bar() as progress,
        closing(Detecting(client, model, parameters, masks, progress).results(sources)) as results,
    ):
        failures = _report(results, write, output.as_json, live=sources[-1].kind == "live")
    return not problems and not failures


def _check_usage(sources: Sequence[Source], output: Output) -> None:
    if any(source.kind == "live" for source in sources[:-1]):
        raise UsageError("a camera or stream never ends: give it last, and one to a command")
    if output.annotations is not None and output.suffix != ".json":
        raise UsageError("--annotations gives the ids of COCO results, so it needs -o FILE.json")
    if output.annotations and output.path and output.annotations.resolve() == output.path.resolve():
        raise UsageError("the results would overwrite the annotations; choose another -o")


@contextmanager
def _writer(output: Output, targets: dict[Source, Path], labels: Sequence[str]) -> Iterator[records.Writer]:
    if output.path is None:
        yield lambda result: None
    elif targets:
        if missing := missing_characters("".join(labels), output.font):
            log.print(f"warning: the font lacks {missing[:20]}, which labels use; pass --font FILE")
        with closing(annotated.AnnotatedFiles(targets, output.font)) as files:
            yield files.write
    else:
        output.path.parent.mkdir(parents=True, exist_ok=True)
        with (
            records.json_lines_file(output.path)
            if output.suffix == ".jsonl"
            else records.coco_file(output.path, records.CocoIds(output.annotations, labels))
        ) as write:
            yield write


def _report(results: Iterable[Result | Failure], write: records.Writer, as_json: bool, live: bool) -> int:
    """Print and write each result, and count the failures. Ctrl-C is how a live source ends."""
    failures = 0
    # A video that is not closed cannot be played.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for result in results:
            try:
                if isinstance(result, Failure):
                    raise result.error
                print(records.json_line(result) if as_json else records.summary_line(result), flush=True)
                write(result)
            except InvalidInputError as error:
                log.print(f"error: {result.source.name}: {error}")
                failures += 1
    except KeyboardInterrupt:
        if not live:
            raise
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return failures
