"""A container's packets in the protocol's form, which a decoder can start on with no container."""

import av
from av.bitstream import BitStreamFilterContext
from av.video.stream import VideoStream

from boxwright_client.video.decoding import Packet, RawPacket

_START_CODES = (b"\0\0\1", b"\0\0\0\1")


class Bitstream:
    def __init__(self, stream: VideoStream) -> None:
        """It does not use `stream` again, which another thread may close."""
        self.codec = stream.codec_context.codec.canonical_name
        extradata = stream.codec_context.extradata or b""
        is_annex_b = extradata.startswith(_START_CODES)
        # What goes before the first packet. RTSP, for one, sends the parameter sets only as it connects.
        self.header = extradata if is_annex_b else b""
        needs_start_codes = self.codec in ("h264", "hevc") and extradata and not is_annex_b
        self._filter = (
            BitStreamFilterContext(f"{self.codec}_mp4toannexb", stream) if needs_start_codes else None
        )

    def take(self, packet: Packet) -> RawPacket:
        """It empties `packet`."""
        timestamp, is_key = packet.pts or 0, packet.is_keyframe
        try:
            parts = self._filter.filter(packet) if self._filter else [packet]
        except av.FFmpegError:
            parts = []
        return RawPacket(b"".join(map(bytes, parts)), timestamp, is_key)
