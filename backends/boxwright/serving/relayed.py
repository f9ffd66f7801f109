"""A fused model's worker that hands its batches to the hub."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from boxwright.hub.process import HubProcess
from boxwright.hub.relay import Relay
from boxwright.hub.sockets import hub_name
from boxwright.manifest import Manifest
from boxwright.pipeline import Pipeline, Rehearsal
from boxwright.serving.fused import fused_replies
from boxwright.serving.intake import Intake
from boxwright.serving.jobs import Job, Reply, Tally
from boxwright.workspace import open_workspace

# A smaller batch means a light load, where the way to the hub and back only adds latency.
_IMAGES_WORTH_RELAYING = 8


class RelayedHandler:
    """The favoured worker starts the hub, and has a workspace of its own for small batches."""

    def __init__(
        self, manifest: Manifest, folder: Path, gpu_index: int, favoured: bool, rehearse: Rehearsal | None
    ) -> None:
        self._limits = manifest.serving.limits
        self._tally = Tally()
        self._hub: HubProcess | None = None
        self._own: Pipeline | None = None
        name = hub_name(folder, gpu_index)
        with ExitStack() as stack:
            self._relay = stack.enter_context(closing(Relay(name)))
            if favoured:
                self._hub = stack.enter_context(closing(HubProcess(name, folder, gpu_index)))
                workspace = open_workspace(manifest, folder, "fused", gpu_index)
                self._own = Pipeline(stack.enter_context(closing(workspace)), rehearse)
                self._hub.wait_until_ready()
            self._resources = stack.pop_all()

    def handle(self, jobs: Sequence[Job]) -> list[Reply]:
        intake = Intake(jobs, self._limits)
        is_light = len(intake.pictures) < _IMAGES_WORTH_RELAYING
        return fused_replies(intake, self._own if self._own and is_light else self._relay, self._tally)

    def warm_up(self) -> None:
        if self._own:
            self._own.warm_up()

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        tally.add(*self._relay.take_totals())
        if self._own:
            tally.add(*self._own.workspace.take_totals())
        return tally

    def has_lost_its_hub(self) -> bool:
        return self._relay.is_cut_off or (self._hub is not None and not self._hub.is_running())

    def is_usable(self) -> bool:
        return self._own is None or self._own.workspace.is_usable()

    def close(self) -> None:
        self._resources.close()
