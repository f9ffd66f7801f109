from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.console import log, out

_MILLION = 1_000_000


def command(
    name: Annotated[str, typer.Argument(help="The model.")],
    repo: Annotated[Path, typer.Option(help="The model repository.")] = Path("model_repository"),
    max_image_mb: Annotated[int | None, typer.Option(min=1, help="The largest image file.")] = None,
    max_megapixels: Annotated[int | None, typer.Option(min=1, help="The largest picture.")] = None,
    decode_budget_mb: Annotated[
        int | None, typer.Option(min=1, help="Decoded pictures that a worker holds at once.")
    ] = None,
    max_batch_seconds: Annotated[
        int | None, typer.Option(min=1, help="A worker that takes longer over a batch is replaced.")
    ] = None,
    max_queue: Annotated[
        int | None,
        typer.Option(min=0, max=2**32 - 1, help="Refuse requests beyond this many waiting; 0: never."),
    ] = None,
) -> None:
    """Show a model's limits, or add a version with others."""
    import dataclasses

    from msgspec.structs import replace

    from boxwright.manifest import read_manifest
    from boxwright_tools.repository import current_folder, open_model, publish

    manifest = read_manifest(current_folder(repo, name))
    old = manifest.serving.limits
    limits = replace(
        old,
        max_image_bytes=max_image_mb * _MILLION if max_image_mb else old.max_image_bytes,
        max_image_pixels=max_megapixels * _MILLION if max_megapixels else old.max_image_pixels,
        decode_budget_bytes=decode_budget_mb * _MILLION if decode_budget_mb else old.decode_budget_bytes,
        max_batch_seconds=max_batch_seconds or old.max_batch_seconds,
    )
    queue = manifest.serving.max_queue if max_queue is None else max_queue
    serving = replace(manifest.serving, limits=limits, max_queue=queue)
    if serving != manifest.serving:
        changed = dataclasses.replace(open_model(repo, name), manifest=replace(manifest, serving=serving))
        log.print(f"{name} is now at version {publish(repo, name, changed)}")
    out.print(f"--max-image-mb {limits.max_image_bytes / _MILLION:g}")
    out.print(f"--max-megapixels {limits.max_image_pixels / _MILLION:g}")
    out.print(f"--decode-budget-mb {limits.decode_budget_bytes / _MILLION:g}")
    out.print(f"--max-batch-seconds {limits.max_batch_seconds}")
    out.print(f"--max-queue {serving.max_queue}")
