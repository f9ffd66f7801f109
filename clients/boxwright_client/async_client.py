"""The asyncio client. Requests wait on its own threads, so that it shares every line of `Client`'s logic."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, Literal, TypeVar, overload

from boxwright_client.contract import ParameterKeywords
from boxwright_client.detections import Detections
from boxwright_client.picture_stream import (
    DEFAULT_IN_FLIGHT,
    Outcome,
    PictureStream,
    checked,
    load_or_refuse,
    refuse_single_picture,
)
from boxwright_client.session import DEFAULT_TIMEOUT_S, DEFAULT_URL, Session
from boxwright_client.transport import Call, Tls
from boxwright_client.wire import ChannelOrder, ModelDescription, Picture, load_payload, make_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

Pictures = Iterable[Picture] | AsyncIterable[Picture]

_Result = TypeVar("_Result")


class AsyncClient:
    """`Client`, with the same arguments, for asyncio. Cancelling a task cancels its request."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retries: int | None = None,
        tls: Tls | None = None,
        shared_memory: bool = False,
        retry_overload: bool = True,
    ) -> None:
        self._session = Session(url, timeout_s, retries, tls, shared_memory, retry_overload)
        self._threads = ThreadPoolExecutor(DEFAULT_IN_FLIGHT, thread_name_prefix="boxwright")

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
        return await self._run(
            lambda call: self._session.detect(query, [load_payload(picture, channel_order)], call)[0]
        )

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
            async with aclosing(_outcomes(stream, pictures, channel_order)) as outcomes:
                async for outcome in outcomes:
                    yield checked(outcome, return_errors)

    async def _run(self, work: Callable[[Call], _Result]) -> _Result:
        call = Call(self._session.timeout_s)
        try:
            return await asyncio.wrap_future(self._threads.submit(work, call))
        except asyncio.CancelledError:
            call.cancel()
            raise


async def _outcomes(
    stream: PictureStream, pictures: Pictures, channel_order: ChannelOrder
) -> AsyncGenerator[Outcome, None]:
    fed, taken = asyncio.Event(), asyncio.Event()

    async def feed() -> None:
        async for picture in pictures if isinstance(pictures, AsyncIterable) else _each(pictures):
            stream.put(await asyncio.to_thread(load_or_refuse, picture, channel_order))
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
