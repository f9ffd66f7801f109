"""`detect` on pictures, in order."""

from collections.abc import Sequence
from contextlib import closing

from boxwright_client import Client, InvalidInputError
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import save_picture
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.job import Job
from boxwright_tools.detecting.outlets import Outlets
from boxwright_tools.detecting.results import Result


def detect_pictures(client: Client, job: Job, sources: Sequence[Source], outlets: Outlets) -> bool:
    """Whether all gave their results."""
    paths, all_went_well = (source.path for source in sources), True
    outcomes = client.detect_many(
        job.model, paths, masks=job.masks, return_errors=True, **job.parameters._asdict()
    )
    task = outlets.progress.add_task("", total=len(sources))
    with closing(outcomes):
        for source, outcome in zip(sources, outcomes, strict=True):
            try:
                if isinstance(outcome, InvalidInputError):
                    raise outcome
                outlets.tile_hint.check(source.name, outcome.image_size)
                outlets.write(*job.wording.texts(result := Result(source, outcome)))
                if job.draws:
                    save_picture(result, outlets.targets[source], job.font)
            except InvalidInputError as error:
                log.print(f"error: {source.name}: {error}")
                all_went_well = False
            outlets.progress.advance(task)
    outlets.progress.remove_task(task)
    return all_went_well
