import random
from contextlib import closing

from boxwright.pictures import Picture
from boxwright.runner import shared_memory
from boxwright.runner.messages import Job
from boxwright.runner.shared_memory import PictureReader, PictureWriter
from boxwright_client.contract import Parameters

PINNED = 8192


def test_pictures_stay_whole_until_released_in_any_order_and_none_is_partly_pinned(monkeypatch):
    monkeypatch.setattr(shared_memory, "PINNED_BYTES", PINNED)
    chance, held, places = random.Random(0), [], []
    with closing(PictureWriter()) as writer:
        reader = PictureReader(writer.file)
        for _ in range(500):
            pictures = [
                Picture(chance.randbytes(chance.randint(1, 2000)), 1) for _ in range(chance.randint(1, 3))
            ]
            jobs = [Job(b"", "fused", Parameters()) for _ in pictures]
            writer.write(jobs, pictures)
            held += zip(jobs, pictures, strict=True)
            places += [(job.picture.start, job.picture.stop) for job in jobs]
            writer.release_spare_memory()
            chance.shuffle(held)
            while len(held) > chance.randint(0, 12):
                job, picture = held.pop()
                assert reader.read(job.picture) == picture
                reader.release(job.picture)
    assert not [place for place in places if place[0] < PINNED < place[1]]
    assert PINNED < max(stop for _, stop in places) < 10 * PINNED
