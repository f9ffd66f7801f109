"""The synchronous client."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Literal, overload

from boxwright_client.contract import ParameterKeywords
from boxwright_client.detections import Detections
from boxwright_client.picture_inputs import ChannelOrder, Picture, refuse_single_picture
from boxwright_client.picture_stream import (
    DEFAULT_IN_FLIGHT,
    Outcome,
    PictureStream,
    checked,
    load_or_refuse,
)
from boxwright_client.session import DEFAULT_TIMEOUT_S, Session
from boxwright_client.shared_requests import RequestSharing
from boxwright_client.transport import Call, Tls
from boxwright_client.wire import ModelDescription, make_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from boxwright_client.video.cameras import Cameras
    from boxwright_client.video.multiplexer import Multiplexer
    from boxwright_client.video.run import OnEvent, OnProblem, VideoRun


class Client:
    """A connection to one server or balancer. Threads may share it, and their calls then share requests.

    `url` is HOST:PORT for gRPC, or starts with grpcs://, http:// or https://. It defaults to the variable
    BOXWRIGHT_URL, or else localhost:8001. `timeout_s` bounds each request, with its `retries`. By default a
    request is tried for about 3.5 s or, once its model has answered, until the timeout. So is one that an
    overloaded model refuses, unless `retry_overload` is off. `shared_memory` sends arrays through /dev/shm,
    to a server that allows it and cannot see this process, as in another container.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retries: int | None = None,
        tls: Tls | None = None,
        shared_memory: bool = False,
        retry_overload: bool = True,
    ) -> None:
        self._session = Session(url, timeout_s, retries, tls, shared_memory, retry_overload)
        self._sharing = RequestSharing(self._session)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()

    def describe(self, model: str) -> ModelDescription:
        return self._session.describe(model, self._call())

    def models(self) -> list[ModelDescription]:
        """The served models that take pictures, sorted by name."""
        return self._session.models(self._call())

    def detect(
        self,
        model: str,
        picture: Picture,
        *,
        masks: bool = True,
        channel_order: ChannelOrder = "rgb",
        **parameters: "Unpack[ParameterKeywords]",
    ) -> Detections:
        """`picture` is a path, a file's bytes, an open file, a PIL image, or a uint8 array or tensor.

        `parameters` are the request's, such as `score_threshold=0.4`; `contract.Parameters` describes each.
        `classes` may also be `["person", "car"]`, or `{"person": None, "car": 0.6}` to give one label its
        own score threshold.
        """
        query = make_query(model, parameters, masks)
        return self._sharing.detect(query, self._session.load(picture, channel_order))

    @overload
    def detect_many(
        self,
        model: str,
        pictures: Iterable[Picture],
        *,
        masks: bool = ...,
        channel_order: ChannelOrder = ...,
        max_in_flight: int = ...,
        return_errors: Literal[False] = ...,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> Generator[Detections, None, None]: ...

    @overload
    def detect_many(
        self,
        model: str,
        pictures: Iterable[Picture],
        *,
        masks: bool = ...,
        channel_order: ChannelOrder = ...,
        max_in_flight: int = ...,
        return_errors: bool,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> Generator[Outcome, None, None]: ...

    def detect_many(
        self,
        model: str,
        pictures: Iterable[Picture],
        *,
        masks: bool = True,
        channel_order: ChannelOrder = "rgb",
        max_in_flight: int = DEFAULT_IN_FLIGHT,
        return_errors: bool = False,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> Generator[Outcome, None, None]:
        """One result for each picture, in order. `pictures` is read as needed and may be endless.

        A bad picture raises `InvalidInputError` in its turn or, with `return_errors`, yields it.
        The timeout is for a server that answers none of the pictures under way.
        """
        refuse_single_picture(pictures)
        query = make_query(model, parameters, masks)
        max_batch = self.describe(model).max_batch
        with closing(PictureStream(self._session, query, max_batch, max_in_flight)) as stream:
            for outcome in _outcomes(stream, self._session, pictures, channel_order):
                yield checked(outcome, return_errors)

    def detect_video(
        self,
        model: str,
        sources: "Cameras",
        *,
        track: bool = False,
        max_fps: float | None = None,
        pixels: bool = False,
        on_problem: "OnProblem | None" = None,
        on_event: "OnEvent | None" = None,
        masks: bool = True,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> "VideoRun":
        """The frames of a file, URL, webcam number or `Camera`, or of a list or named mapping of them.

        A file gives every frame. A live source drops frames to stay current, and is opened again when it
        fails. `on_problem(name, error)` hears of that, of damage, and of a source that ends in failure.
        Without it, such an end raises in its turn, and so does a camera that cannot be opened at first.
        `on_event` gets each `CameraEvent`, before the frame at which it became known.
        """
        # Here, so that those who send only pictures do not wait for FFmpeg to load.
        from boxwright_client.video.cameras import CameraDefaults, checked_rate, name_cameras
        from boxwright_client.video.run import VideoRun

        defaults = CameraDefaults(
            make_query(model, parameters, masks),
            checked_rate(max_fps),
            track=track,
            appearances=on_event is not None,
            pixels=pixels,
            waits=on_problem is not None,
        )
        cameras = name_cameras(sources)
        self.describe(model)  # a wrong name or address raises now, even with no source yet
        return VideoRun(self.open_streams(), self.describe, cameras, defaults, on_problem, on_event)

    def open_streams(self) -> "Multiplexer":
        """The layer under `detect_video`, for the commands' workers. It is not public."""
        from boxwright_client.video.multiplexer import Multiplexer

        return Multiplexer(self._session)

    def _call(self) -> Call:
        return Call(self._session.timeout_s, cancellable=False)


def _outcomes(
    stream: PictureStream, session: Session, pictures: Iterable[Picture], channel_order: ChannelOrder
) -> Generator[Outcome, None, None]:
    source, failure = iter(pictures), None
    while True:
        try:
            picture = next(source)
        except StopIteration:
            break
        except Exception as error:  # raised in its turn, so that no earlier answer is lost
            failure = error
            break
        stream.put(load_or_refuse(session, picture, channel_order))
        while stream.oldest and (stream.oldest.done() or not stream.has_room or not stream.seconds_left):
            yield from stream.take()
    stream.flush()
    while stream.oldest:
        yield from stream.take()
    if failure is not None:
        raise failure
