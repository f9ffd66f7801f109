"""An engine as a model of Triton's own TensorRT backend, with nothing of Boxwright in its path."""

import shutil
from pathlib import Path

from tritonclient.grpc import model_config_pb2 as schema

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.tensors.engine_file import PLAN_FILE, read_engine_file
from boxwright_tools.building.tensors.engine_ports import EnginePorts, read_ports
from boxwright_tools.console import log
from boxwright_tools.repository import check_name, configs
from boxwright_tools.repository.contents import read_config
from boxwright_tools.repository.names import CONFIG_FILE

PLATFORM = "tensorrt_plan"


def publish_native(path: Path, repo: Path, name: str, max_batch: int | None = None) -> int:
    """Add the engine as the current version of a `tensorrt_plan` model, and return that version."""
    check_name(name)
    file = read_engine_file(path)
    version = _next_version(repo / name)
    config = native_config(name, _ports_if_readable(file.plan), file.metadata, max_batch)
    config.version_policy.specific.versions.append(version)
    _write(repo / name, version, file.plan, configs.render(config))
    log.print(f"{name} needs a Triton with the TensorRT backend, such as NVIDIA's container; pip's has none")
    return version


def native_config(
    name: str, ports: EnginePorts | None, metadata: dict[str, str], max_batch: int | None
) -> configs.ModelConfig:
    """Without `ports`, Triton reads the tensors and any unset batch limit from the engine as it loads it."""
    config = schema.ModelConfig(name=name, platform=PLATFORM, max_batch_size=max_batch or 0)
    config.instance_group.add(kind="KIND_GPU", count=1)
    if ports:
        if max_batch and max_batch > ports.max_batch:
            raise BoxwrightError(f"--max-batch is {max_batch}, but the engine's limit is {ports.max_batch}")
        config.max_batch_size = (max_batch or ports.max_batch) if ports.batched else 0
        for field, specs in zip(
            (config.input, config.output), ports.signature.as_served(ports.batched), strict=True
        ):
            for spec in specs:
                field.add(**configs.port(spec, ports.batched))
    if config.max_batch_size > 1:
        config.dynamic_batching.SetInParent()
    if metadata:
        config.parameters[configs.METADATA_PARAMETER].string_value = repr(metadata)
    return config


def _ports_if_readable(plan: Path) -> EnginePorts | None:
    try:
        return read_ports(plan)
    except BoxwrightError as error:
        log.print(f"the config leaves the tensors for Triton to fill in, because: {error}")
        return None


def _next_version(home: Path) -> int:
    entries = [path.name for path in home.glob("*")]
    if entries and not (CONFIG_FILE in entries and read_config(home).platform == PLATFORM):
        raise BoxwrightError(f"{home} holds something other than a {PLATFORM} model: choose another name")
    return 1 + max((int(entry) for entry in entries if entry.isdecimal()), default=0)


def _write(home: Path, version: int, plan: Path, config: bytes) -> None:
    first = not (home / CONFIG_FILE).exists()
    folder = home / str(version)
    folder.mkdir(parents=True)
    try:
        shutil.copyfile(plan, folder / PLAN_FILE)
        (folder / CONFIG_FILE).write_bytes(config)
        # The config names its version, so this rename is what switches to the new one.
        (folder / CONFIG_FILE).replace(home / CONFIG_FILE)
    except BaseException:
        shutil.rmtree(home if first else folder, ignore_errors=True)
        raise
