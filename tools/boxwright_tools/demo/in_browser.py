"""`demo --web`: the demo's model behind the gateway, and a browser on its page."""

import os
import threading
import webbrowser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from boxwright.manifest import Device
from boxwright_tools.console import UsageError
from boxwright_tools.demo import walkthrough
from boxwright_tools.web import http_server
from boxwright_tools.web.settings import DEFAULT_HOST, GatewaySettings, api_key_from_environment


def run_web_demo(images: Sequence[Path], port: int, device: Device | Literal["auto"]) -> None:
    """Until Ctrl-C. A wrong input or a port in use shows before the download."""
    settings = GatewaySettings(api_key_from_environment(), samples=_samples(images))
    query = f"?score_threshold={walkthrough.PARAMETERS.score_threshold}"
    with http_server.listen(DEFAULT_HOST, port) as listener, walkthrough.served_model(device) as (url, _):
        _open_browser(http_server.page_url(listener) + query)
        http_server.serve(listener, partial(http_server.connect, url), settings, query)


def _samples(images: Sequence[Path]) -> tuple[Path, ...]:
    if not images:
        return tuple(walkthrough.sample_photo(name) for name in ("coffee", "chelsea", "astronaut"))
    sources = walkthrough.checked_sources([str(image) for image in images])
    for source in sources:
        if source.kind != "picture":
            raise UsageError(f"the page takes pictures, and {source.name} is a video", flag="--web")
    return tuple(source.path for source in sources)


def _open_browser(url: str) -> None:
    # With no screen, Python would hand the terminal to a text browser.
    if any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")):
        # Some launchers return only when the browser closes.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
