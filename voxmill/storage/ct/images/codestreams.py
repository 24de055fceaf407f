"""The size that a JPEG, JPEG-LS or JPEG 2000 stream declares, which a decoder allocates."""

import struct

_JPEG_START, _JPEG_2000_START = b"\xff\xd8", b"\xff\x4f\xff\x51"
_JP2_BOX = b"\0\0\0\x0cjP"
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def read_declared_pixel_count(fragment: bytes) -> int:
    """Return 0 unless `fragment` declares a size, which only the first of a frame does."""
    if fragment.startswith((_JPEG_2000_START, _JP2_BOX)):
        sizes = fragment.partition(_JPEG_2000_START)[2][4:20].ljust(16, b"\0")
        right, bottom, left, top = struct.unpack(">4I", sizes)
        return int((right - left) * (bottom - top))
    offset = len(_JPEG_START)
    while fragment.startswith(_JPEG_START) and offset + 9 <= len(fragment):
        marker, length, rows, columns = struct.unpack_from(">xBHxHH", fragment, offset)
        if marker in _FRAME_MARKERS:
            return int(rows * columns)
        # A marker may be padded with further 0xFF.
        offset += 1 if marker == 0xFF else 2 + length
    return 0
