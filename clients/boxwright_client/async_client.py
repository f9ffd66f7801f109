"""The asyncio client. Requests wait on its own threads, so that it shares every line of `Client`'s logic."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from os import PathLike, fsdecode
from typing import TYPE_CHECKING, Literal, TypeVar, overload

from boxwright_client.contract import ParameterKeywords
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.local_files import read_local_file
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
from boxwright_client.wire import ModelDescription, Payload, make_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

Pictures = Iterable[Picture] | AsyncIterable[Picture]

_Loading = asyncio.Future[Payload | InvalidInputError]
_Result = TypeVar("_Result")


class AsyncClient:
    """`Client`, with the same arguments, for asyncio. Cancelling a task cancels its request."""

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
        self._threads = ThreadPoolExecutor(DEFAULT_IN_FLIGHT, thread_name_prefix="boxwright")
        self._sharing = RequestSharing(self._session)
        self._loader = _Loader(self._session)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def describe(self, model: str) -> ModelDescription:
        return await self._run(lambda call: self._session.describe(model, call))

    async def models(self) -> list[ModelDescription]:
        return await self._run(self._session.models)

    async def detect(
        self,
        model: str,
        picture: Picture,
        *,
        masks: bool = True,
        channel_order: ChannelOrder = "rgb",
        **parameters: "Unpack[ParameterKeywords]",
    ) -> Detections:
        query = make_query(model, parameters, masks)
        payload = await self._loader.load(picture, channel_order)
        if isinstance(payload, InvalidInputError):
            raise payload
        return await self._sharing.detect_in_task(query, payload, self._threads)

    @overload
    def detect_many(
        self,
        model: str,
        pictures: Pictures,
        *,
        masks: bool = ...,
        channel_order: ChannelOrder = ...,
        max_in_flight: int = ...,
        return_errors: Literal[False] = ...,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> AsyncGenerator[Detections, None]: ...

    @overload
    def detect_many(
        self,
        model: str,
        pictures: Pictures,
        *,
        masks: bool = ...,
        channel_order: ChannelOrder = ...,
        max_in_flight: int = ...,
        return_errors: bool,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> AsyncGenerator[Outcome, None]: ...

    async def detect_many(
        self,
        model: str,
        pictures: Pictures,
        *,
        masks: bool = True,
        channel_order: ChannelOrder = "rgb",
        max_in_flight: int = DEFAULT_IN_FLIGHT,
        return_errors: bool = False,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> AsyncGenerator[Outcome, None]:
        """As `Client.detect_many`. Answers are given as they come, even while `pictures` is waiting."""
        refuse_single_picture(pictures)
        query = make_query(model, parameters, masks)
        max_batch = (await self.describe(model)).max_batch
        with closing(PictureStream(self._session, query, max_batch, max_in_flight)) as stream:
            async with aclosing(_outcomes(stream, self._loader, pictures, channel_order)) as outcomes:
                async for outcome in outcomes:
                    yield checked(outcome, return_errors)

    async def _run(self, work: Callable[[Call], _Result]) -> _Result:
        call = Call(self._session.timeout_s)
        try:
            return await asyncio.wrap_future(self._threads.submit(work, call))
        except asyncio.CancelledError:
            call.cancel()
            raise


class _Loader:
    """Reads pictures without holding up the event loop, in as few trips to a thread as it can."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._paths: dict[asyncio.AbstractEventLoop, list[tuple[Picture, ChannelOrder, _Loading]]] = {}

    async def load(self, picture: Picture, channel_order: ChannelOrder) -> Payload | InvalidInputError:
        if isinstance(picture, bytes):
            return load_or_refuse(self._session, picture, channel_order)
        if not isinstance(picture, str | PathLike):
            return await asyncio.to_thread(load_or_refuse, self._session, picture, channel_order)
        if data := read_local_file(path := fsdecode(picture), may_wait=False):
            loaded = load_or_refuse(self._session, data, channel_order)
            return loaded._replace(path=path) if isinstance(loaded, Payload) else loaded
        # The trip takes longer than reading a photo, so the tasks that run in this turn of the loop share it.
        loop = asyncio.get_running_loop()
        if loop not in self._paths:
            loop.call_soon(self._read_paths, loop)
        loading: _Loading = loop.create_future()
        self._paths.setdefault(loop, []).append((picture, channel_order, loading))
        return await loading

    def _read_paths(self, loop: asyncio.AbstractEventLoop) -> None:
        paths = self._paths.pop(loop)

        def hand_out(read: "asyncio.Future[list[Payload | InvalidInputError]]") -> None:
            for index, (_, _, loading) in enumerate(paths):
                if loading.cancelled():
                    continue
                if error := read.exception():
                    loading.set_exception(error)
                else:
                    loading.set_result(read.result()[index])

        loop.run_in_executor(
            None, lambda: [load_or_refuse(self._session, path, order) for path, order, _ in paths]
        ).add_done_callback(hand_out)


async def _outcomes(
    stream: PictureStream, loader: _Loader, pictures: Pictures, channel_order: ChannelOrder
) -> AsyncGenerator[Outcome, None]:
    fed, taken = asyncio.Event(), asyncio.Event()

    async def feed() -> None:
        async for picture in pictures if isinstance(pictures, AsyncIterable) else _each(pictures):
            stream.put(await loader.load(picture, channel_order))
            fed.set()
            while not stream.has_room:
                taken.clear()
                await taken.wait()

    feeder = asyncio.create_task(feed())
    feeder.add_done_callback(lambda _: fed.set())
    try:
        while True:
            if stream.oldest is None:
                stream.flush()
            if stream.oldest is not None:
                while not stream.oldest.done() and stream.seconds_left:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(asyncio.wrap_future(stream.oldest), stream.seconds_left)
                if not stream.oldest.done():
                    raise await asyncio.to_thread(stream.give_up)
                for outcome in stream.take():
                    yield outcome
                taken.set()
            elif feeder.done():
                feeder.result()
                return
            else:
                fed.clear()
                await fed.wait()
    finally:
        feeder.cancel()


async def _each(pictures: Iterable[Picture]) -> AsyncGenerator[Picture, None]:
    for picture in pictures:
        yield picture
