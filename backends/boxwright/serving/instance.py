"""What Triton tells one instance of one of our models, and which runner is therefore its own."""

import json
import os
import re
from functools import cached_property
from pathlib import Path

from boxwright.manifest import MANIFEST_FILE, Manifest, Stage, read_manifest
from boxwright.runner import sockets
from boxwright.runner.watchdog import Watchdog
from boxwright.wiring import SERVED_NAME_PARAMETER, STAGE_PARAMETER

# Deals a CPU model's instances out among this many runners, as several GPUs would.
RUNNERS_VARIABLE = "BOXWRIGHT_CPU_RUNNERS"


class Instance:
    def __init__(self, args: dict[str, str]) -> None:
        self._args = args
        self._config = json.loads(args["model_config"])
        parameters = self._config["parameters"]
        self.stage: Stage = parameters[STAGE_PARAMETER]["string_value"]
        self.served_name: str = parameters[SERVED_NAME_PARAMETER]["string_value"]
        self.folder = Path(args["model_repository"]) / args["model_version"]
        self.manifest: Manifest = read_manifest(self.folder)
        # A step's folder goes when a newer version is built, so this is read now.
        self._manifest_bytes = (self.folder / MANIFEST_FILE).read_bytes()
        self._server_pid = os.getppid()
        step = re.fullmatch(rf"_?(.+)_v(\d+)_{self.stage}", args["model_name"])
        is_step = step and (self.manifest.serving.layout == "ensemble" or self.stage == "video")
        self._model, self._version = (
            step.groups() if step and is_step else (args["model_name"], args["model_version"])
        )

    @cached_property
    def device(self) -> int:
        if self._args["model_instance_kind"] == "GPU":
            return int(self._args["model_instance_device_id"])
        if self.manifest.serving.device == "gpu":
            return 0
        return self.number % int(os.environ.get(RUNNERS_VARIABLE, 1))

    @property
    def is_first_of_its_device(self) -> bool:
        return self.number == 0

    @property
    def number(self) -> int:
        """Triton names an instance after its group, followed by its number there if the group has several."""
        numbers = self._args["model_instance_name"].removeprefix(self._config["instance_group"][0]["name"])
        return sum(map(int, re.findall(r"\d+", numbers)))

    @property
    def has_flat_outputs(self) -> bool:
        """Format 1's CPU ensembles give the tensors between their steps fixed sides."""
        return bool(self._config["output"][0]["dims"] == [-1])

    def runner_address(self, device: int) -> str:
        return sockets.address_of(
            self._server_pid, f"{self._model}/{self._version}", self._manifest_bytes, device
        )

    def watchdog(self) -> Watchdog:
        # Triton copies each model of a remote repository by itself, so one that has the graphs uses its own.
        own = [self.folder] if self.stage in ("fused", "engine") else []
        return Watchdog(
            self.runner_address(self.device),
            self._model,
            [*own, self.folder.parents[1] / self._model / self._version],
            self.device,
            self._server_pid,
            self.manifest.serving.limits.max_batch_seconds,
        )
