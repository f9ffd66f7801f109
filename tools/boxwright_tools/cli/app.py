"""The `boxwright` command. Each module of `commands` is one subcommand, defined by its `command` function.

Those modules import heavy packages inside `command`, so that `--help` is quick and the base install has it.
"""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from boxwright_client.errors import BoxwrightError
from boxwright_tools.cli import commands
from boxwright_tools.console import MultilineError, log, out

_AFTER_DESTRUCTOR_S = 0.01
_EXTRA_BY_MODULE = {
    "server": ("filelock", "matplotlib", "msgspec", "onnx", "onnxruntime", "psutil", "pycocotools"),
    "export": ("onnxscript", "skimage", "timm", "torch", "torchvision", "transformers"),
    "web": ("fastapi", "httptools", "pybase64", "pydantic", "python_multipart", "starlette", "uvicorn"),
    "watch": ("paho", "prometheus_client"),
    "gpu": ("cuda", "nvidia"),
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that takes one value and is given two, Typer would silently drop the first."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](given).items():
            if count > 1 and not (option.multiple or (option.is_flag and not option.secondary_opts)):
                raise typer.BadParameter(f"it is given {count} times, and takes only one value", ctx, option)
        return super().parse_args(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        out.print(f"boxwright {version('boxwright')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Serve object detectors on Triton and TensorRT.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name.replace("_", "-"), cls=_Command)(module.command)
    return app


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that comes during a destructor, and gRPC has one for each request."""
    earlier = sys.unraisablehook

    def repeat_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_AFTER_DESTRUCTOR_S, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            earlier(unraisable)

    sys.unraisablehook = repeat_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = earlier


def main() -> None:
    # Python would look for garbage among all that was imported, which only delays the exit.
    atexit.register(gc.freeze)
    # Labels may be in any script, whatever the locale.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with _keeping_interrupts():
            make_app()(prog_name="boxwright")
    except (BoxwrightError, OSError) as error:
        first, *rest = error.args if isinstance(error, MultilineError) else [error]
        for line in (f"error: {first}", *rest):
            log.print(line)
        sys.exit(1)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in _EXTRA_BY_MODULE.items() if package in modules), None)
        if extra is None:
            raise
        log.print(
            f"error: this needs {package}, from the {extra!r} extra. In a clone: pip install '.[{extra}]'"
        )
        sys.exit(1)
