"""Reads the pixels of one DICOM slice, without parsing its header again."""

import math
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.images.payload import TRUNCATED_VOXELS
from voxmill.storage.ct.images.stderr_suppression import suppressed_stderr
from voxmill.storage.ct.images.volume import Rescale
from voxmill.storage.filesystem import read_range

DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"

_SECONDARY_CAPTURE = b"1.2.840.10008.5.1.4.1.1.7"
_MAX_AIR_HU = -900
_MAX_TISSUE_HU = 3071
_UNDECODABLE = "the compressed pixels are damaged, or in an encoding that cannot be read"


def read_deflated_pixels(path: Path) -> bytes:
    """Return the PixelData of a deflated file, which has no random access."""
    from voxmill.storage.ct.images.dicom_headers import open_header

    with open_header(path, ["PixelData"]) as header:
        return bytes(header.PixelData)


@dataclass(frozen=True)
class PixelSource:
    """The location and encoding of one slice's pixels."""

    path: Path
    frame: int
    shape: tuple[int, int]
    stored: np.dtype[Any]
    unused_bits: int
    rescale: Rescale
    padding: tuple[int, int] | None
    """The minimum and maximum stored value of padding pixels."""
    compression: str | None
    """The transfer syntax UID, or None for native pixels."""
    offset: int
    """Of the frame's bytes in the file or, for a deflated file, in its PixelData."""
    byte_count: int

    def read(
        self,
        dtype: np.dtype[Any],
        background: int,
        inflate: Callable[[Path], bytes] = read_deflated_pixels,
    ) -> NDArray[Any]:
        stored = self._read_stored(inflate)
        is_padding = self._find_padding(stored)
        try:
            values = self.rescale.apply(stored, dtype, background)
        except OverflowError as error:
            raise InputError(self.path, str(error)) from None
        if is_padding is not None:
            values[is_padding] = background
        return values

    def _read_stored(self, inflate: Callable[[Path], bytes]) -> NDArray[Any]:
        if self.compression == DEFLATED_SYNTAX:
            content = inflate(self.path)[self.offset : self.offset + self.byte_count]
        else:
            content = read_range(self.path, self.offset, self.byte_count)
        if len(content) < self.byte_count:
            raise InputError(self.path, TRUNCATED_VOXELS)
        if self.compression not in (None, DEFLATED_SYNTAX):
            return self._decode_frame(content)
        stored = np.frombuffer(bytearray(content), self.stored).reshape(self.shape)
        if self.unused_bits:
            # They may hold an overlay. Shifting back also extends the sign.
            stored <<= self.unused_bits
            stored >>= self.unused_bits
        return stored

    def _decode_frame(self, fragments: bytes) -> NDArray[Any]:
        """Decode to stored values with SimpleITK, which has every codec.

        Given the original file, it applies the rescale for some SOP classes only, inverts
        MONOCHROME1 and decodes all frames. So it gets a file with one frame and no such attributes.
        """
        import SimpleITK as sitk

        with tempfile.NamedTemporaryFile(suffix=".dcm") as file:
            file.writelines([self._encode_header(), fragments, _encode_item(0xE0DD)])
            file.flush()
            try:
                with suppressed_stderr:
                    image = sitk.ReadImage(file.name, imageIO="GDCMImageIO")
            except RuntimeError:
                raise InputError(self.path, _UNDECODABLE) from None
        frames = np.asarray(sitk.GetArrayFromImage(image))
        if frames.shape != (1, *self.shape):
            raise InputError(self.path, _UNDECODABLE)
        return frames.reshape(self.shape)

    def _encode_header(self) -> bytes:
        """Return a Secondary Capture file up to the first fragment of its PixelData."""
        meta = _encode_element(0x0002_0002, b"UI", _SECONDARY_CAPTURE)
        meta += _encode_element(0x0002_0010, b"UI", str(self.compression).encode())
        bits_stored = 8 * self.stored.itemsize - self.unused_bits
        description = {
            0x0028_0010: self.shape[0],
            0x0028_0011: self.shape[1],
            0x0028_0100: 8 * self.stored.itemsize,
            0x0028_0101: bits_stored,
            0x0028_0102: bits_stored - 1,
            0x0028_0103: self.stored.kind == "i",
        }
        parts = [
            bytes(128) + b"DICM",
            _encode_element(0x0002_0000, b"UL", struct.pack("<I", len(meta))) + meta,
            _encode_element(0x0008_0016, b"UI", _SECONDARY_CAPTURE),
            _encode_element(0x0028_0002, b"US", struct.pack("<H", 1)),
            _encode_element(0x0028_0004, b"CS", b"MONOCHROME2 "),
            *(_encode_element(tag, b"US", struct.pack("<H", n)) for tag, n in description.items()),
            struct.pack("<HH2sHi", 0x7FE0, 0x0010, b"OB", 0, -1) + _encode_item(0xE000),
        ]
        return b"".join(parts)

    def _find_padding(self, stored: NDArray[Any]) -> NDArray[np.bool_] | None:
        """Return a mask of the padding that could pass for tissue, or None if there is none."""
        if self.padding is None:
            return None
        low, high = self.padding
        limits_hu = self.rescale.map_range(low, high)
        # Unsigned 0 is already the darkest value, also on a scale other than HU.
        if max(limits_hu) <= _MAX_AIR_HU or (high == 0 and self.stored.kind == "u"):
            return None
        mask: NDArray[np.bool_] = (stored >= low) & (stored <= high)
        if min(limits_hu) > _MAX_TISSUE_HU or not mask.any():
            return mask
        from scipy import ndimage

        # Tissue may have the same value, but only padding is connected to the image border.
        components, _ = ndimage.label(np.pad(mask, 1, constant_values=True))
        return np.asarray(components[1:-1, 1:-1] == components[0, 0])


def _encode_element(tag: int, vr: bytes, value: bytes) -> bytes:
    padded = value.ljust(2 * math.ceil(len(value) / 2), b"\0")
    return struct.pack("<HH2sH", tag >> 16, tag & 0xFFFF, vr, len(padded)) + padded


def _encode_item(element: int) -> bytes:
    """Return an empty item (0xE000) or a sequence delimiter (0xE0DD)."""
    return struct.pack("<HHI", 0xFFFE, element, 0)
