"""The kernels of the separable Gabor filters. Rows hold (x, real or imaginary, channel).

A CPU adds one tap to a whole row at a time, which keeps the tap in registers. A GPU thread adds all
the taps of one node and channel, which keeps the sum in registers. Both add them in the same order.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Float1D, Float2D, Float3D
from voxmill.kernels.backends.dispatch import cpu_kernel, gpu_kernel, kernel
from voxmill.kernels.backends.simd import (
    SIMD_WIDTH,
    simd_broadcast,
    simd_load,
    simd_max,
    simd_sqrt,
    simd_store,
)
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    helper,
    multiply_add,
)

# A response under this fraction of the local intensity is float32 rounding, and counts as zero.
_ROUNDING = 1e-6
# The CPU filters this many nodes of a row at a time, so that their running sums stay in cache.
_CHUNK_NODES = 128


@helper
def _load_complex(row: Any, offset: Any, channels: Any) -> Any:
    return simd_load(row, offset), simd_load(row, offset + channels)


@helper
def _store_complex(row: Any, offset: Any, channels: Any, real: Any, imaginary: Any) -> None:
    simd_store(row, offset, real)
    simd_store(row, offset + channels, imaginary)


@helper
def _add_real_pair(real: Any, imaginary: Any, cosine: Any, sine: Any, a: Any, b: Any) -> Any:
    """Add `tap * a + conj(tap) * b` to a sum, where `tap = cosine + i sine`."""
    return multiply_add(cosine, a + b, real), multiply_add(sine, a - b, imaginary)


@helper
def _add_complex_pair(
    real: Any, imaginary: Any, cosine: Any, sine: Any, plane: Any, a: Any, b: Any, channels: Any
) -> Any:
    """As `_add_real_pair`, for the complex samples at the offsets `a` and `b` of `plane`."""
    real_a, imaginary_a = _load_complex(plane, a, channels)
    real_b, imaginary_b = _load_complex(plane, b, channels)
    real = multiply_add(cosine, real_a + real_b, real)
    imaginary = multiply_add(cosine, imaginary_a + imaginary_b, imaginary)
    return (
        multiply_add(sine, imaginary_b - imaginary_a, real),
        multiply_add(sine, real_a - real_b, imaginary),
    )


@cpu_kernel
def filter_real(samples: Float3D, z0: int, y0: int, x0: int, taps: Float2D, out: Float3D) -> None:
    """Convolve along z. `out` begins at node (z0, y0, x0) of `samples`."""
    node_floats = taps.shape[1]
    channels, width = node_floats // 2, out.shape[2] // node_floats
    for item in range(out.shape[0] * out.shape[1]):
        plane, y = divmod(item, out.shape[1])
        z, row = z0 + plane, out[plane, y]
        centre = samples[z, y0 + y]
        for channel in range(0, channels, SIMD_WIDTH):
            cosine = simd_load(taps[0], channel)
            for x in range(width):
                real, imaginary = (
                    cosine * simd_broadcast(centre[np.uintp(x0 + x)]),
                    simd_broadcast(np.float32(0)),
                )
                _store_complex(row, x * node_floats + channel, channels, real, imaginary)
            for distance in range(1, taps.shape[0]):
                cosine, sine = _load_complex(taps[distance], channel, channels)
                below, above = samples[z - distance, y0 + y], samples[z + distance, y0 + y]
                for x in range(width):
                    offset = x * node_floats + channel
                    a, b = (
                        simd_broadcast(below[np.uintp(x0 + x)]),
                        simd_broadcast(above[np.uintp(x0 + x)]),
                    )
                    real, imaginary = _load_complex(row, offset, channels)
                    real, imaginary = _add_real_pair(real, imaginary, cosine, sine, a, b)
                    _store_complex(row, offset, channels, real, imaginary)


@gpu_kernel
def filter_real_by_node(
    samples: Float3D, z0: int, y0: int, x0: int, taps: Float2D, out: Float3D
) -> None:
    """The GPU's `filter_real`. The channel count must be a power of two."""
    height, channels = np.int32(out.shape[1]), np.int32(taps.shape[1]) >> 1
    for item in range(BLOCK_INDEX, np.int32(out.shape[0]) * height, BLOCK_COUNT):
        plane = item // height
        z, y = z0 + plane, y0 + item - plane * height
        row = out[plane, y - y0]
        for element in range(
            THREAD_INDEX * SIMD_WIDTH, np.int32(out.shape[2]) >> 1, BLOCK_SIZE * SIMD_WIDTH
        ):
            x, channel = x0 + element // channels, element & (channels - 1)
            real = simd_load(taps[0], channel) * simd_broadcast(samples[z, y, x])
            imaginary = simd_broadcast(np.float32(0))
            for distance in range(1, np.int32(taps.shape[0])):
                cosine, sine = _load_complex(taps[distance], channel, channels)
                a, b = (
                    simd_broadcast(samples[z - distance, y, x]),
                    simd_broadcast(samples[z + distance, y, x]),
                )
                real, imaginary = _add_real_pair(real, imaginary, cosine, sine, a, b)
            _store_complex(row, 2 * element - channel, channels, real, imaginary)


@cpu_kernel
def filter_complex(source: Float2D, pitch: int, stride: int, taps: Float2D, out: Float3D) -> None:
    """Convolve flat planes, whose rows are `pitch` floats apart, at every `stride` floats."""
    node_floats = taps.shape[1]
    channels, width = node_floats // 2, out.shape[2] // node_floats
    for z in range(out.shape[0]):
        plane = source[z]
        for item in range((width + _CHUNK_NODES - 1) // _CHUNK_NODES * out.shape[1]):
            chunk, y = divmod(item, out.shape[1])
            first, stop = chunk * _CHUNK_NODES, min((chunk + 1) * _CHUNK_NODES, width)
            row, centre = out[z, y], y * pitch + (taps.shape[0] - 1) * stride
            for channel in range(0, channels, SIMD_WIDTH):
                cosine = simd_load(taps[0], channel)
                for x in range(first, stop):
                    offset = x * node_floats + channel
                    real, imaginary = _load_complex(plane, centre + offset, channels)
                    _store_complex(row, offset, channels, cosine * real, cosine * imaginary)
                for distance in range(1, taps.shape[0]):
                    cosine, sine = _load_complex(taps[distance], channel, channels)
                    before, after = centre - distance * stride, centre + distance * stride
                    for x in range(first, stop):
                        offset = x * node_floats + channel
                        a, b = before + offset, after + offset
                        real, imaginary = _load_complex(row, offset, channels)
                        real, imaginary = _add_complex_pair(
                            real, imaginary, cosine, sine, plane, a, b, channels
                        )
                        _store_complex(row, offset, channels, real, imaginary)


@gpu_kernel
def filter_complex_by_node(
    source: Float2D, pitch: int, stride: int, taps: Float2D, out: Float3D
) -> None:
    """The GPU's `filter_complex`. The channel count must be a power of two."""
    height, channels = np.int32(out.shape[1]), np.int32(taps.shape[1]) >> 1
    tap_count = np.int32(taps.shape[0])
    for item in range(BLOCK_INDEX, np.int32(out.shape[0]) * height, BLOCK_COUNT):
        z = item // height
        y = item - z * height
        plane, row = source[z], out[z, y]
        for element in range(
            THREAD_INDEX * SIMD_WIDTH, np.int32(out.shape[2]) >> 1, BLOCK_SIZE * SIMD_WIDTH
        ):
            channel = element & (channels - 1)
            offset = 2 * element - channel
            centre = y * pitch + (tap_count - 1) * stride + offset
            cosine = simd_load(taps[0], channel)
            real, imaginary = _load_complex(plane, centre, channels)
            real, imaginary = cosine * real, cosine * imaginary
            for distance in range(1, tap_count):
                cosine, sine = _load_complex(taps[distance], channel, channels)
                a, b = centre - distance * stride, centre + distance * stride
                real, imaginary = _add_complex_pair(
                    real, imaginary, cosine, sine, plane, a, b, channels
                )
            _store_complex(row, offset, channels, real, imaginary)


@kernel
def compute_zero_mean_moduli(
    responses: Float2D, means: Float1D, envelope_channel: int, out: Float2D
) -> None:
    channels = np.int32(means.shape[0])
    for item in range(BLOCK_INDEX, out.shape[0], BLOCK_COUNT):
        response, row = responses[item], out[item]
        for element in range(
            THREAD_INDEX * SIMD_WIDTH, np.int32(out.shape[1]), BLOCK_SIZE * SIMD_WIDTH
        ):
            channel = element & (channels - 1)
            node = 2 * (element - channel)
            intensity = simd_broadcast(response[np.uintp(node + envelope_channel)])
            floor = intensity * simd_broadcast(np.float32(_ROUNDING))
            real = simd_load(response, node + channel) - simd_load(means, channel) * intensity
            imaginary = simd_load(response, node + channels + channel)
            power = real * real + imaginary * imaginary - floor * floor
            simd_store(row, element, simd_sqrt(simd_max(power, simd_broadcast(np.float32(0)))))
