"""The rows that `boxwright list` shows, for the models of a repository or of a server."""

from contextlib import closing
from pathlib import Path
from typing import Any

from boxwright_client.contract import WHOLE_PICTURE_TASKS
from boxwright_client.errors import BoxwrightError, ServerError
from boxwright_client.server_urls import open_transport, without_login
from boxwright_client.transport import ModelConfig, Tls
from boxwright_client.wire import describe
from boxwright_tools.server.health_check import loaded_configs, served_name

Row = dict[str, Any]


def server_rows(url: str, tls: Tls | None, timeout_s: float) -> list[Row]:
    with closing(open_transport(url, tls)) as transport:
        try:
            configs = loaded_configs(transport, timeout_s)
        except BoxwrightError as error:
            raise BoxwrightError(
                f"cannot list the models of the server at {without_login(url)}: {error}"
            ) from error
    return [
        _config_row(name, config) for name, config in configs.items() if served_name(name, config) == name
    ]


def repository_rows(repo: Path) -> list[Row]:
    """A damaged model's row has its `name` and an `error`."""
    # A machine that has the client alone can still list a server.
    from boxwright.manifest import read_manifest
    from boxwright_client.grpc_transport import read_model_config
    from boxwright_tools.repository import contents

    rows = []
    for name in contents.list_servable(repo):
        try:
            row = _config_row(name, read_model_config(contents.read_config(repo / name)))
            if versions := contents.list_versions(repo, name):
                manifest = read_manifest(contents.current_folder(repo, name))
                row |= {
                    "versions": versions,
                    "source": manifest.provenance.source,
                    "layout": manifest.serving.layout,
                    "device": manifest.serving.device,
                    "precision": manifest.precision,
                }
        except BoxwrightError as error:
            row = {"name": name, "error": str(error)}
        rows.append(row)
    return rows


def cells(row: Row) -> dict[str, str]:
    """The row as a table's cells, by their headings."""
    if "error" in row:
        return {"Name": row["name"], "Task": "damaged"}
    found = {
        "Name": row["name"],
        "Version": str(row["version"] or ""),
        "Task": ", then ".join([row["task"], *map("{name} ({kind})".format_map, row.get("stages", ()))]),
        "Labels": str(len(row["labels"]) or ""),
        "Size": "x".join(map(str, row["input_size"] or ())),
        "Batch": str(row["max_batch"] or ""),
    }
    if "source" in row:
        found |= {"Serving": "{layout}, {device}, {precision}".format_map(row), "Source": row["source"]}
    return found


def _config_row(name: str, config: ModelConfig) -> Row:
    try:
        model = describe(name, config)
        row: Row = {"task": model.task, "labels": model.labels, "second_labels": model.second_labels}
        row["input_size"] = model.input_size
        if model.stages and model.task not in WHOLE_PICTURE_TASKS:
            row["stages"] = [stage._asdict() for stage in model.stages]
    except ServerError:
        row = {"task": "tensors", "labels": (), "second_labels": (), "input_size": None}
    version = max(map(int, config.versions), default=None)
    return {"name": name, "version": version, **row, "max_batch": config.max_batch, "outputs": config.outputs}
