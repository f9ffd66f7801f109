"""Builds DETR into the cache, serves it privately, and draws what it finds."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Literal

from boxwright.manifest import Device
from boxwright_client import Client
from boxwright_client.contract import Parameters
from boxwright_tools.building import BuildOptions
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import plan_targets
from boxwright_tools.detecting.inputs import InputSource, find_sources
from boxwright_tools.detecting.run import RunOutputs, run
from boxwright_tools.private.server import ModelAddress, served_privately

MODEL = "facebook/detr-resnet-50"
NAME = "detr"
# DETR has no NMS, and its weaker queries repeat the stronger ones.
PARAMETERS = Parameters(score_threshold=0.7)


def run_demo(images: Sequence[Path], output: Path, device: Device | Literal["auto"]) -> bool:
    """Whether every picture gave its result."""
    inputs = [str(image) for image in images or [sample_photo("coffee")]]
    # What is wrong with the inputs or the output shows now, rather than after the download.
    targets = list(plan_targets(output, checked_sources(inputs)).values())
    with served_model(device) as (url, _):
        succeeded = run(partial(Client, url), NAME, inputs, PARAMETERS, RunOutputs(False, output, None, None))
    if succeeded:
        log.print(f"Wrote {targets[0] if len(targets) == 1 else output}. To keep this model and serve it:")
        log.print(f"boxwright build {MODEL} --name {NAME} && boxwright serve")
    return succeeded


def checked_sources(inputs: Sequence[str]) -> list[InputSource]:
    sources, problems = find_sources(inputs)
    if problems:
        raise problems[0]
    return sources


def served_model(device: Device | Literal["auto"]) -> AbstractContextManager[ModelAddress]:
    # One process and one batch size start soonest.
    return served_privately(MODEL, BuildOptions(device=device, max_batch=1, instances={"": 1}), NAME)


def sample_photo(name: Literal["coffee", "chelsea", "astronaut"]) -> Path:
    """From scikit-image. All are in the public domain: by Rachel Michetti, Stefan van der Walt and NASA."""
    return Path(str(resources.files("skimage") / "data" / f"{name}.png"))
