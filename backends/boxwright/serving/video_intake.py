"""Reads and checks a request to the video model."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from boxwright.manifest import Detector, Limits
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Job, PacketRun
from boxwright.serving.requests import Request, parameters_reader
from boxwright_client import contract
from boxwright_client.errors import InvalidInputError
from boxwright_client.video import protocol
from boxwright_client.video.protocol import VideoParameters, parse_video_parameters

_INPUTS = (protocol.PACKETS, protocol.PACKET_TIMES, protocol.KEY_FRAMES)


class Place(NamedTuple):
    """A request's, in one of Triton's sequences."""

    sequence: int | str
    starts: bool
    ends: bool


class VideoIntake:
    def __init__(self, detector: Detector, limits: Limits) -> None:
        self._limits = limits
        self._read_parameters = lru_cache(maxsize=1024)(
            partial(_read_parameters, parameters_reader(detector))
        )

    def read(self, number: int, request: Request, place: Place) -> PacketRun:
        parameters, video = self._read_parameters(request.parameters)
        if place.starts and not video.codec:
            codecs = ", ".join(protocol.CODECS)
            raise RefusalError("parameter", f"a stream starts with the parameter codec: one of {codecs}")
        shapes = [list(request.inputs[name].shape) for name in _INPUTS]
        if any(shape != shapes[0] for shape in shapes) or shapes[0][1] > protocol.MOST_PACKETS:
            raise RefusalError(
                "tensor",
                f"{', '.join(_INPUTS)} must have one shape, of at most {protocol.MOST_PACKETS} packets: "
                f"got {shapes}",
            )
        packets, times, keys = (request.inputs[name].ravel().tolist() for name in _INPUTS)
        if (nbytes := sum(map(len, packets))) > (limit := self._limits.max_image_bytes):
            raise RefusalError("too_large", f"the packets have {nbytes:,} bytes, and the limit is {limit:,}")
        job = Job(b"", "fused", parameters, contract.DET_MASKS in request.outputs)
        return PacketRun(number, *place, video, job, packets, times, keys)


def _read_parameters(
    read_others: Callable[[str], contract.Parameters], text: str
) -> tuple[contract.Parameters, VideoParameters]:
    try:
        given = json.loads(text)
        own = parse_video_parameters(given)
    except InvalidInputError as error:
        raise RefusalError("parameter", str(error)) from None
    except ValueError:
        raise RefusalError("parameter", "a parameter is NaN or infinite") from None
    others = {name: value for name, value in given.items() if name not in VideoParameters._fields}
    return read_others(json.dumps(others)), own
