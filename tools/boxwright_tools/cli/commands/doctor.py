from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Port, Repo
from boxwright_tools.console import Finding, out


def command(
    repo: Repo = DEFAULT_REPO,
    host: Annotated[str, typer.Option(help="The address that `serve` will listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Instead, run the GPU's kernels, decoders and a small engine against the CPU, "
            "and print a report to paste into an issue.",
        ),
    ] = False,
    camera: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Instead, log in to this camera once, and check its video. It may hold a ${VARIABLE}.",
        ),
    ] = None,
    ca: Annotated[Path | None, typer.Option(help="For --camera: a PEM certificate to trust.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="For --camera: trust any certificate.")
    ] = False,
) -> None:
    """Check that this machine can serve the repository, and say how to fix what is wrong."""
    if camera is None and (ca or insecure):
        raise typer.BadParameter("--ca and --insecure are for --camera")
    if camera is not None and self_test:
        raise typer.BadParameter("give either --camera or --self-test")
    if camera is not None:
        findings = _camera(camera, ca, insecure)
    elif self_test:
        findings = _self_test()
    else:
        from boxwright_tools.server import diagnostics
        from boxwright_tools.server.settings import ServerSettings

        findings = diagnostics.examine(ServerSettings(repo, host, http_port, grpc_port, metrics_port))
    errors = 0
    for finding in findings:
        out.print(f"{finding.level:<8}{finding.subject}: {finding.text}")
        errors += finding.level == "error"
    if self_test:
        out.print(f"The self-test {'failed' if errors else 'passed'}.")
    raise typer.Exit(int(errors > 0))


def _camera(address: str, ca: Path | None, insecure: bool) -> Iterator[Finding]:
    from boxwright_client.video.sources import expand_variables, parse_source
    from boxwright_tools.detecting.camera_check import examine_camera

    source = parse_source(expand_variables(address), ca, insecure)
    if source.kind != "url":
        raise typer.BadParameter(
            "it takes an address such as rtsp://USER:PASSWORD@HOST/PATH", param_hint="--camera"
        )
    return examine_camera(source)


def _self_test() -> Iterator[Finding]:
    from boxwright_tools.server.diagnostics import describe_machine

    gpus = yield from describe_machine()
    for gpu in gpus:
        from boxwright_tools.server.self_test import try_gpu  # needs CUDA's packages

        for finding in try_gpu(gpu):
            yield finding._replace(subject=f"GPU {gpu.index}, {finding.subject}") if gpus[1:] else finding
