"""`detect` on pictures, in order."""

from collections.abc import Sequence
from contextlib import closing

from boxwright_client import Client, InvalidInputError
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import save_picture
from boxwright_tools.detecting.hints import warn_of_further_pages
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.outlets import Outlets
from boxwright_tools.detecting.records import PictureResult, RunSettings
from boxwright_tools.outputs import Ending


def detect_pictures(
    client: Client, job: RunSettings, sources: Sequence[InputSource], outlets: Outlets
) -> None:
    paths, done = (source.path for source in sources), 0
    outcomes = client.detect_many(
        job.model, paths, masks=job.masks, return_errors=True, **job.parameters.to_wire()
    )
    task = outlets.progress.add_task("", total=len(sources))
    try:
        with closing(outcomes):
            for source, outcome in zip(sources, outcomes, strict=True):
                try:
                    if isinstance(outcome, InvalidInputError):
                        raise outcome
                    _give(PictureResult(source, outcome), job, outlets)
                except InvalidInputError as error:
                    log.print(f"error: {source.name}: {error}")
                    outlets.fall_short(Ending.FLAWED)
                done += 1
                outlets.progress.advance(task)
    except KeyboardInterrupt:
        log.print(f"stopped after {done:,} of {len(sources):,} pictures")
        raise
    outlets.progress.remove_task(task)


def _give(result: PictureResult, job: RunSettings, outlets: Outlets) -> None:
    source = result.source
    outlets.hints.check_size(source.name, result.found.image_size)
    texts = job.wording.texts(result)
    outlets.has_results = True
    outlets.write(*texts)
    warn_of_further_pages(source)
    if result.found.capped:
        outlets.hints.note_capped(source.name)
    if job.draws:
        save_picture(result, outlets.plan.targets[source], job.font)
