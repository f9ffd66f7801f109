"""How a tiled request's time and the server's memory grow with a picture's pixels, up to the limit.

python benchmarks/tile_growth.py yolo mosaic.jpg --repo model_repository
"""

import json
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import typer
from comparison.servers import Launch, Served, serving

from boxwright.manifest import Limits
from boxwright_client import Client
from boxwright_tools.measuring.server_metrics import gpu_memory_mib_of

_SHARES_OF_THE_LIMIT = (0.05, 0.2, 0.5, 1)


def main(
    name: str, large: Path, repo: Path = Path("model_repository"), tile: int = 640, seconds: float = 3
) -> None:
    """The picture is cut or repeated, never resized, so that each size has as many objects to the pixel."""
    pixels = cv2.imread(str(large))
    with serving({name: Launch(repo, name)}) as servers, ThreadPoolExecutor(1) as sender:
        server = servers[name]
        with Client(server.grpc_url, timeout_s=3600) as client:
            tiled = partial(client.detect, name, tile_size=tile, score_threshold=0.3, max_detections=1000)
            tiled(cv2.imencode(".jpg", pixels[:tile, :tile])[1].tobytes())
            before = _memory_mib(server)
            for share in _SHARES_OF_THE_LIMIT:
                side = math.isqrt(round(share * Limits().max_image_pixels))
                repeated = np.tile(pixels, (*(math.ceil(side / own) for own in pixels.shape[:2]), 1))
                jpeg = cv2.imencode(".jpg", repeated[:side, :side])[1].tobytes()
                # Timed apart from the sampling, which slows the server.
                report = {"megapixels": round(side**2 / 1e6), "ms": _median_ms(partial(tiled, jpeg), seconds)}
                sending, samples = sender.submit(_median_ms, partial(tiled, jpeg), seconds), []
                while not sending.done():
                    samples.append(_memory_mib(server))
                sending.result()
                gpu_mib, host_mib = (np.max(samples, axis=0) - before).round().tolist()
                print(json.dumps(report | {"more_gpu_mib": gpu_mib, "more_host_mib": host_mib}), flush=True)


def _memory_mib(server: Served) -> tuple[float, float]:
    """On the GPU, and resident on the host."""
    family = server.family()
    resident = sum(process.memory_info().rss for process in family)
    return gpu_memory_mib_of({process.pid for process in family}), resident / (1 << 20)


def _median_ms(work: Callable[[], object], seconds: float) -> float:
    spans: list[float] = []
    while sum(spans) < seconds:
        started = time.perf_counter()
        work()
        spans.append(time.perf_counter() - started)
    return round(1000 * statistics.median(spans), 1)


if __name__ == "__main__":
    typer.run(main)
