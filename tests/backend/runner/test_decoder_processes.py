import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import psutil
import pytest

from boxwright.manifest import Limits
from boxwright.pictures import admit, decode
from boxwright.runner.decoder_processes import DecoderProcesses
from tests.support.processes import is_gone
from tests.support.waiting import wait_until


def picture(suffix, height=40, *flags):
    pixels = np.random.default_rng(height).integers(0, 256, (height, 56, 3), np.uint8)
    return admit(cv2.imencode(suffix, pixels, flags)[1].tobytes(), Limits())


@pytest.fixture(scope="module")
def decoders():
    decoders = DecoderProcesses(most_seconds=120)
    yield decoders
    decoders.end_idle()
    decoders._orders.close()
    decoders._parent.wait()


def children(decoders):
    return [each for each in psutil.Process(decoders._parent.pid).children() if not is_gone(each)]


def test_threads_at_once_each_get_their_own_files_pixels(decoders):
    files = [
        picture(suffix, height) for suffix in (".png", ".webp", ".bmp", ".tiff") for height in (90, 7, 33)
    ]
    files.append(picture(".jpg", 40, cv2.IMWRITE_JPEG_PROGRESSIVE, 1))
    with ThreadPoolExecutor(3) as threads:
        decoded = list(threads.map(decoders.decode, files, [True] * len(files)))
    assert all(np.array_equal(pixels, decode(file)) for pixels, file in zip(decoded, files, strict=True))
    assert 1 <= len(children(decoders)) <= 3
    assert all(each.nice() > os.nice(0) or each.nice() == 19 for each in children(decoders))
    decoders.end_idle()
    wait_until(lambda: not children(decoders))


def test_a_damaged_file_is_refused_and_a_process_that_is_not_kept_ends(decoders):
    whole = picture(".bmp")
    assert (
        decoders.decode(whole._replace(content=whole.content[:-999]), keep_process=False).cause == "corrupt"
    )
    wait_until(lambda: not children(decoders))


def test_only_one_file_fails_when_the_processes_are_killed(decoders):
    file = picture(".png")
    decoders.decode(file, keep_process=True)
    (process,) = children(decoders)
    process.kill()
    decoders._parent.kill()
    decoders._parent.wait()
    with pytest.raises((EOFError, OSError)):
        decoders.decode(file, keep_process=True)
    assert np.array_equal(decoders.decode(file, keep_process=False), decode(file))


def test_none_outlives_a_runner_that_is_killed():
    script = (
        "from tests.backend.runner.test_decoder_processes import DecoderProcesses, picture\n"
        "(decoders := DecoderProcesses(120)).decode(picture('.png'), True); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as runner:
        runner.stdout.readline()
        family = psutil.Process(runner.pid).children(recursive=True)
        runner.kill()
    assert len(family) == 2
    wait_until(lambda: all(map(is_gone, family)))
