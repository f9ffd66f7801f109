"""What `detect` is given, and what it writes."""

import json

import av

from tests.clients.scenes import numbered_file


def write_pictures(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(numbered_file(number))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def times_of(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]
