"""What a device does to decode one video stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from boxwright.pictures import Picture

if TYPE_CHECKING:
    from boxwright_client.video.decoding import Packet


class VideoCodec(ABC):
    """For one thread. Its decoder is freed with it."""

    fallbacks = 0  # the times that a GPU's stream has turned to software

    @abstractmethod
    def decode(self, packet: "Packet | None", /) -> Sequence[Any]:
        """As the client's `Codec`. It raises `RefusalError` for frames past the pixel limit."""

    @abstractmethod
    def picture(self, frame: Any, rotation: int) -> Picture:
        """One of its frames, turned upright. The picture lasts as long as it is kept."""
