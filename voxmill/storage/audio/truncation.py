"""Detects a truncated audio file, which FFmpeg decodes as far as it goes without an error.

A streaming recorder cannot seek back to write a length. Such a file declares none, and passes.
"""

import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

# Some writers include the header in the data length.
_TOLERANCE_BYTES = 256
_MAX_CHUNK_COUNT = 100_000
_MAX_OGG_PAGE_BYTES = 27 + 255 + 255 * 255
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
# In kbit/s, of layer III in MPEG 1 and in its later versions.
_MP3_BIT_RATES = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


def count_missing_bytes(file: BinaryIO) -> int:
    """Return the number of bytes between the file's end and the end that its container declares."""
    size, start = file.seek(0, os.SEEK_END), _read_at(file, 0, 64)
    if start.startswith(b"OggS"):
        return _count_missing_page_bytes(
            _read_at(file, max(0, size - _MAX_OGG_PAGE_BYTES), _MAX_OGG_PAGE_BYTES)
        )
    missing = _read_declared_end(file, start) - size
    return missing if missing > _TOLERANCE_BYTES else 0


def exceeds_declared_length(file: BinaryIO) -> bool:
    """Whether a WAV has data beyond its declared length, as after a crash of its recorder."""
    start = _read_at(file, 0, 12)
    if start[:4] + start[8:] != b"RIFFWAVE" or not (end := _read_declared_end(file, start)):
        return False
    rest = _read_at(file, end, 16 * _TOLERANCE_BYTES)
    is_chunk_or_tag = re.match(rb"\0?(ID3|TAG|\0{16}|[\w ]{4}...\0)", rest, re.DOTALL)
    return len(rest) == 16 * _TOLERANCE_BYTES and not is_chunk_or_tag


def is_rf64(file: BinaryIO) -> bool:
    """Whether this is RF64, the 64-bit WAV, for which FFmpeg reports the declared duration."""
    return _read_at(file, 0, 4) == b"RF64"


def is_partial_frame(frame: bytes, rate_hz: int) -> bool:
    """Whether an MP3 or ADTS frame is shorter than its header declares."""
    bits = int.from_bytes(frame[:6].ljust(6, b"\0"))
    if bits >> 32 & 0xFFF6 == 0xFFF0:
        return len(frame) < (bits >> 5 & 0x1FFF)
    if bits >> 32 & 0xFFE6 == 0xFFE2:
        is_first_version = bool(bits >> 35 & 1)
        bit_rate = 1000 * _MP3_BIT_RATES[is_first_version][bits >> 28 & 15]
        return len(frame) < (144 if is_first_version else 72) * bit_rate // rate_hz
    return False


def _read_declared_end(file: BinaryIO, start: bytes) -> int:
    """Return the end offset that the container declares, or 0 if it declares none."""
    signature = start[:4] + start[8:12]
    if signature == b"RIFFWAVE":
        return _find_chunk_end(b"data", _iterate_chunks(file, 12, "<4sI", 2))
    if signature in (b"FORMAIFF", b"FORMAIFC"):
        return _find_chunk_end(b"SSND", _iterate_chunks(file, 12, ">4sI", 2))
    if signature == b"RIFFAVI ":
        return _find_chunk_end(b"RIFF", _iterate_chunks(file, 0, "<4sI", 2))
    if start.startswith(b"caff"):
        return _find_chunk_end(b"data", _iterate_chunks(file, 8, ">4sq", 1))
    if start[4:8] == b"ftyp":
        return _find_last_box_end(file)
    if start.startswith(_MATROSKA) and (segment_header := start.partition(_SEGMENT)[2]):
        width = max(1, 9 - segment_header[0].bit_length())
        unknown_length = (1 << 7 * width) - 1
        length = int.from_bytes(segment_header[:width]) & unknown_length
        return 0 if length == unknown_length else len(start) - len(segment_header) + width + length
    return _read_mp3_size(file, start)


def _read_mp3_size(file: BinaryIO, start: bytes) -> int:
    """Return the size in the first frame. Encoders differ on whether it includes the ID3 tag."""
    tag_size = 10 + sum(byte << 7 * index for index, byte in enumerate(start[9:5:-1]))
    frame = _read_at(file, tag_size if start.startswith(b"ID3") else 0, 64)
    header = rb"\xff.{12,37}(?:(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}|VBRI.{6})(.{4})"
    declared = re.match(header, frame, re.DOTALL)
    return int.from_bytes(declared[1]) if declared else 0


def _iterate_chunks(
    file: BinaryIO, offset: int, header_format: str, alignment: int
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, data offset and length of each chunk."""
    header_size = struct.calcsize(header_format)
    for _ in range(_MAX_CHUNK_COUNT):
        if len(fields := _read_at(file, offset, header_size)) < header_size:
            return
        name, length = struct.unpack(header_format, fields)
        yield name, offset + header_size, length
        if not 0 <= length < 2**40:
            return
        offset += header_size + length + -length % alignment


def _find_chunk_end(chunk_name: bytes, chunks: Iterator[tuple[bytes, int, int]]) -> int:
    start, length = next((rest for name, *rest in chunks if name == chunk_name), [0, 0])
    # For "not known", SoX, arecord, GStreamer and FFmpeg write 0, or nearly 2 or 4 GiB.
    is_unknown = (
        length <= 0 or 0x7F00_0000 <= length <= 0x8000_1000 or 0xFFFF_0000 <= length < 2**32
    )
    return 0 if is_unknown else start + length


def _find_last_box_end(file: BinaryIO) -> int:
    """Return the end of the last media or index box. Phones append proprietary data after it."""
    offset = end = 0
    for _ in range(_MAX_CHUNK_COUNT):
        fields = _read_at(file, offset, 16)
        length = int.from_bytes(fields[:4])
        length = int.from_bytes(fields[8:]) if length == 1 else length
        if len(fields) < 8 or not 8 <= length < 2**40:
            break
        offset += length
        end = offset if fields[4:8] in (b"mdat", b"moof", b"moov") else end
    return end


def _count_missing_page_bytes(tail: bytes) -> int:
    """Recorders often omit the end-of-stream flag, but they do complete their last page."""
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if not page.startswith(b"OggS"):
        return 0
    segments = page[26] if len(page) > 26 else 0
    return max(0, 27 + segments + sum(page[27 : 27 + segments]) - len(page))


def _read_at(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)
