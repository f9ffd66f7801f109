"""`detect` on pictures, in order."""

from collections.abc import Sequence
from contextlib import closing

from boxwright_client import BoxwrightError, Client, InvalidInputError
from boxwright_client.picture_files import count_pages
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import PictureJob, save_picture
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.picture_pool import in_processes
from boxwright_tools.detecting.records import PictureResult, RunSettings
from boxwright_tools.detecting.result_writer import ResultWriter
from boxwright_tools.outputs import Ending


def detect_pictures(
    client: Client, settings: RunSettings, sources: Sequence[InputSource], writer: ResultWriter
) -> None:
    paths, done = (str(source.location) for source in sources), 0
    outcomes = client.detect_many(
        settings.model, paths, masks=settings.masks, return_errors=True, **settings.parameters.to_wire()
    )
    jobs = (
        PictureJob(source, outcome, writer.plan.targets.get(source), settings.font, settings.blurred)
        for source, outcome in zip(sources, outcomes, strict=True)
    )
    saved = in_processes(save_picture, jobs, len(sources) * settings.draws, settings.processes)
    task = writer.progress.add_task("", total=len(sources))
    try:
        with closing(outcomes), closing(saved):
            for job, failure in saved:
                try:
                    if not isinstance(job.found, InvalidInputError):
                        write_result(PictureResult(job.source, job.found), settings, writer)
                except InvalidInputError as error:
                    failure = error
                if failure:
                    report_failure(job.source, failure, writer)
                done += 1
                writer.progress.advance(task)
    except KeyboardInterrupt:
        log.print(f"stopped after {done:,} of {len(sources):,} pictures")
        raise
    writer.progress.remove_task(task)


def report_failure(source: InputSource, error: BoxwrightError, writer: ResultWriter) -> None:
    """A bad input is passed over, and any other failure ends the run."""
    if not isinstance(error, InvalidInputError):
        raise error
    log.print(f"error: {source.name}: {error}")
    writer.note_ending(Ending.FLAWED)


def write_result(result: PictureResult, settings: RunSettings, writer: ResultWriter) -> None:
    source = result.source
    writer.hints.check_size(source.name, result.found.image_size)
    texts = settings.result_format.texts(result)
    writer.has_results = True
    writer.write(*texts)
    if not _warn_of_further_pages(source) and result.found.capped:
        writer.hints.note_capped(source.name)


def _warn_of_further_pages(source: InputSource) -> bool:
    """Whether there are any, for which the answer is marked as capped."""
    # Opening each JPEG again would slow a run of thousands a second, and a pipe cannot be read twice.
    is_jpeg = source.name.lower().endswith((".jpg", ".jpeg"))
    if is_jpeg or source.kind != "picture" or not source.path.is_file():
        return False
    if (pages := count_pages(source.path)) > 1:
        log.print(
            f"warning: {source.name}: only the first of its {pages} pages is read; "
            "save each page as a file of its own"
        )
    return pages > 1
