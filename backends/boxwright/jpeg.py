"""Reads a JPEG's header. Pillow would do, but it costs more than decoding the picture on the GPU."""

import struct
from typing import NamedTuple

from boxwright.refusal import RefusalError
from boxwright_client.picture_files import EXIF_PREFIX, exif_orientation

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_EXIF = 0xE1
_ADOBE = 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_HUFFMAN_FRAMES = (0xC0, 0xC1)
_WITHOUT_LENGTH = frozenset({0x00, 0x01, *range(0xD0, 0xDA)})
# Editors write a few hundred at most; the cap keeps a file made of nothing else from stalling a batch.
_MOST_SEGMENTS = 10_000
_MOST_MCU_BLOCKS = 10


class JpegLayout(NamedTuple):
    """What a GPU's decoders must be told. The size is as stored."""

    height: int
    width: int
    orientation: int  # EXIF's, from 1 to 8; 0 where the EXIF data is damaged
    # The kinds of segment in its header, the frame's list of components, and the first scan's header.
    coding: tuple[bytes, bytes, bytes]


class Component(NamedTuple):
    across: int  # its blocks in a minimum coded unit (MCU)
    down: int
    quantiser: int
    dc_table: int
    ac_table: int


def read_jpeg_header(data: bytes) -> tuple[JpegLayout, bool]:
    """Its layout, and whether it is plain enough for a GPU: grey or YCbCr, in one baseline scan."""
    frame_marker, frame = 0, b""
    orientation: int | None = None
    stored_as_rgb = False
    markers = set()
    position = 2
    for _ in range(_MOST_SEGMENTS):
        position = data.find(b"\xff", position)
        if position < 0 or position + 4 > len(data):
            raise RefusalError("truncated", "the JPEG is truncated: it ends inside its header")
        marker = data[position + 1]
        if marker == 0xFF or marker in _WITHOUT_LENGTH:
            position += 1
            continue
        start, position = position + 4, position + 2 + max(2, data[position + 2] << 8 | data[position + 3])
        markers.add(marker)
        if marker == _START_OF_SCAN:
            # Decoders paint the missing part of a cut file grey and report success.
            if not data.endswith(_END_OF_IMAGE) and data.find(_END_OF_IMAGE, position) < 0:
                raise RefusalError("truncated", "the JPEG is truncated: it has no end marker")
            scan = data[start:position]
            height, width, is_plain = _read_frame(frame_marker, frame, scan, stored_as_rgb)
            coding = bytes(sorted(markers)), frame[5:], scan
            return JpegLayout(height, width, 1 if orientation is None else orientation, coding), is_plain
        if marker in _FRAMES and not frame:
            frame_marker, frame = marker, data[start:position]
        elif marker == _EXIF and orientation is None and data.startswith(EXIF_PREFIX, start):
            orientation = exif_orientation(data[start + len(EXIF_PREFIX) : position])
        elif marker == _ADOBE and data.startswith(b"Adobe", start):
            stored_as_rgb |= data[start + 11 : start + 12] == b"\x00"
    raise RefusalError("corrupt", f"the JPEG is corrupt: its header has over {_MOST_SEGMENTS} segments")


def _read_frame(marker: int, frame: bytes, scan: bytes, stored_as_rgb: bool) -> tuple[int, int, bool]:
    if len(frame) < 6:
        raise RefusalError("corrupt", "the JPEG is corrupt: it has no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        raise RefusalError("format", f"the JPEG has {bits} bits a sample; save it with 8")
    if not height or not width:
        raise RefusalError("corrupt", f"the JPEG is corrupt: it gives its size as {width}x{height}")
    is_ycbcr = components == 3 and not stored_as_rgb and frame[6::3] != b"RGB"
    is_one_scan = len(frame) == 6 + 3 * components and len(scan) == 4 + 2 * components
    is_baseline = marker in _SEQUENTIAL_HUFFMAN_FRAMES and is_one_scan
    return height, width, is_baseline and (components == 1 or is_ycbcr)


def read_components(layout: JpegLayout) -> list[Component] | None:
    """A plain file's components. None if its scan names others, or the standard forbids their numbers."""
    _, frame, scan = layout.coding
    count, names = frame[0], frame[1::3]
    if len(set(names)) != count or scan[0] != count or scan[1:-3:2] != names:
        return None
    components = [
        Component(*divmod(sampling, 16), quantiser, *divmod(tables, 16))
        for sampling, quantiser, tables in zip(frame[2::3], frame[3::3], scan[2:-3:2], strict=True)
    ]
    if not all(1 <= each.across <= 4 and 1 <= each.down <= 4 and max(each[2:]) < 4 for each in components):
        return None
    if count == 1:  # alone in a scan, it comes block by block
        return [components[0]._replace(across=1, down=1)]
    return components if sum(each.across * each.down for each in components) <= _MOST_MCU_BLOCKS else None
