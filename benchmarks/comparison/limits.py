"""The bare engine and the bare decoder."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from boxwright.manifest import read_manifest
from comparison import bare_work
from comparison.builds import folder_of, in_own_process
from comparison.study import REPEATS, Study

_REPLAYS = 40


def limits(study: Study) -> None:
    folder = folder_of(study, "fused")
    batch = read_manifest(folder).serving.max_batch
    picture_sets = {"decoder": study.pictures, "decoder_1080p": study.pictures_1080p}
    for name, rates in in_own_process(_rates, folder, batch, picture_sets).items():
        spread = [round(min(rates), 2), round(max(rates), 2)]
        study.record(name, images_per_second=round(median(rates), 2), spread=spread, setting={"batch": batch})


def _rates(folder: Path, batch: int, picture_sets: dict[str, list[bytes]]) -> dict[str, list[float]]:
    if read_manifest(folder).serving.device == "gpu":
        from boxwright.cuda.timing import time_decoder

        engine = _engine_rates(folder, batch)
        decode: Callable[[Sequence[bytes]], float] = partial(time_decoder, batch=batch)
    else:
        network = bare_work.cpu_network(folder)
        engine = [_cpu_rate(network, picture_sets["decoder"][:batch]) for _ in range(REPEATS)]
        decode = partial(_cpu_rate, bare_work.cpu_decode)
    decoders = {name: [decode(pictures) for _ in range(REPEATS)] for name, pictures in picture_sets.items()}
    return {"engine": engine, **decoders}


def _engine_rates(folder: Path, batch: int) -> list[float]:
    """With as many copies running side by side as the model's hub has."""
    from boxwright.cuda.lanes import SharedNetwork

    manifest = read_manifest(folder)
    copies = [SharedNetwork(manifest, folder, 0) for _ in range(manifest.serving.hub_networks)]
    rates = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        for copy in copies * _REPLAYS:
            copy.network.replay(batch)
        for copy in copies:
            copy.stream.synchronize()
        rates.append(batch * len(copies) * _REPLAYS / (time.perf_counter() - started))
    return rates[1:]  # the first warms up


def _cpu_rate(work: bare_work.Work, pictures: Sequence[bytes]) -> float:
    started = time.perf_counter()
    work(pictures)
    return len(pictures) / (time.perf_counter() - started)
