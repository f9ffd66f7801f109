from types import SimpleNamespace

import pytest

pytest.importorskip("cuda.bindings")

from boxwright.cuda.decoding import video_pool
from boxwright.cuda.decoding.video_pool import Spares, VideoPool


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(video_pool, "find_gpus", lambda: [SimpleNamespace(memory_bytes=21 * 10**9)])
    return VideoPool(0)


@pytest.mark.parametrize(("size", "kept"), [((64, 64), 32), ((1080, 1920), 32), ((2160, 3840), 8)])
def test_only_so_many_decoders_pile_up(pool, size, kept):
    for kind in range(100):
        assert pool.take_decoder(kind) is None
        pool.keep_decoder(SimpleNamespace(kind=kind, pixel_count=size[0] * size[1]))
    assert [kind for kind in reversed(range(100)) if pool.take_decoder(kind)] == list(
        range(99, 99 - kept, -1)
    )


def test_cameras_that_leave_together_close_no_decoder_at_once(pool):
    for _ in range(100):
        pool.keep_decoder(SimpleNamespace(kind="camera", pixel_count=1920 * 1080))
    assert all(pool.take_decoder("camera") for _ in range(100))


def test_the_oldest_spares_go_a_few_at_a_time():
    spares = Spares()
    for item in "abcd":
        spares.put("kind", item)
    spares.drop_old(seconds=3600, most=2)
    assert spares.items() == list("abcd")
    spares.drop_old(seconds=-1, most=2)
    assert [spares.take("kind") for _ in range(3)] == ["d", "c", None]
