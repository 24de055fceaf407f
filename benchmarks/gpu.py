"""The CT engine on a GPU, for a scan that is already there: python -m benchmarks.gpu [MODEL]

MODEL is a file that `ct train` wrote from data/ct/head-neck. By default one is trained.
"""

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.heads import load_cascade, make_large_head
from benchmarks.timing import report_result
from voxmill.cluster.devices import list_local_gpus
from voxmill.kernels.arrays import Array, get_array_module, get_device_module, to_device, to_host
from voxmill.kernels.cascade.engine import segment_volume
from voxmill.kernels.cascade.model import CascadeModel
from voxmill.kernels.volume.gabor import Gabor, gabor
from voxmill.kernels.volume.hog import hog
from voxmill.kernels.volume.regions import histogram, position
from voxmill.kernels.volume.sift import sift
from voxmill.kernels.volume.supervoxels import supervoxels

_PROFILE_ROWS = 8


def list_families(
    scan: Array, spacing: Sequence[float], regions: Array
) -> dict[str, Callable[[], Array]]:
    """What computes each family of features, for every supervoxel."""
    count = int(regions.max()) + 1
    offsets = to_host(position(regions, count, spacing))[:, :3] / spacing
    points = np.rint(offsets + (np.array(scan.shape) - 1) / 2).astype(np.int32)
    return {
        "position": lambda: position(regions, count, spacing),
        "histogram": lambda: histogram(scan, regions, count),
        "SIFT": lambda: sift(scan, spacing, points),
        "HOG": lambda: hog(scan, spacing, points),
        "Gabor": lambda: gabor(scan, spacing, regions, count),
    }


def compute_features(scan: Array, spacing: Sequence[float], regions: Array) -> Array:
    families = list_families(scan, spacing, regions).values()
    return get_array_module(scan).hstack([compute() for compute in families])


def build_gabor_taps(spacing: Sequence[float]) -> list[Array]:
    """The default bank as whole 3D filters, which is how a convolution takes it."""
    bank, filters = Gabor(), []
    for wavelength, direction in itertools.product(bank.wavelengths_mm, bank.unit_vectors()):
        sigma = bank.sigma_wavelengths * wavelength
        radii = [math.ceil(bank.radius_sigmas * sigma / step) for step in spacing]
        axes = np.ix_(*(np.arange(-r, r + 1) * s for r, s in zip(radii, spacing, strict=True)))
        envelope = np.exp(-0.5 * sum(axis**2 for axis in axes) / sigma**2)
        projection = sum(axis * part for axis, part in zip(axes, direction, strict=True))
        wave = np.exp(2j * np.pi * projection / wavelength)
        envelope /= envelope.sum()
        filters.append((envelope * (wave - (envelope * wave).sum())).astype(np.complex64))
    return filters


def measure_ms(function: Callable[[], object], repeats: int) -> float:
    """The median time, after one run that compiles."""
    synchronise, times = get_device_module("gpu").cuda.runtime.deviceSynchronize, []
    for _ in range(1 + repeats):
        synchronise()
        start = time.perf_counter()
        function()
        synchronise()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times[1:]))


def show_profile(function: Callable[[], object]) -> None:
    """Each kernel's time when it runs alone, from launch to completion."""
    from voxmill.kernels.backends import cupy_backend

    synchronise, launch, seconds = (
        get_device_module("gpu").cuda.runtime.deviceSynchronize,
        cupy_backend.launch_kernel,
        Counter(),
    )

    def launch_timed(kernel, *args):
        synchronise()
        start = time.perf_counter()
        launch(kernel, *args)
        synchronise()
        seconds[kernel.function.__name__] += time.perf_counter() - start

    cupy_backend.launch_kernel = launch_timed
    try:
        function()
    finally:
        cupy_backend.launch_kernel = launch
    slowest = ", ".join(f"{name} {1000 * s:.1f}" for name, s in seconds.most_common(_PROFILE_ROWS))
    print(f"  kernels take {1000 * seconds.total():.1f} ms: {slowest}", flush=True)


def compare(
    volume: Array,
    spacing: Sequence[float],
    model: CascadeModel,
    convolve: Callable[..., Array],
    repeats: int = 5,
) -> None:
    def report(title: str, function: Callable[[], object], maximum: float = 0) -> float:
        milliseconds = measure_ms(function, repeats)
        report_result(title, milliseconds, "ms", maximum=maximum)
        show_profile(function)
        return milliseconds

    scan, gpu_model = to_device(volume, "gpu"), model.to_device("gpu")
    report_result(
        "Copy bandwidth, read plus written",
        2e-6 * scan.nbytes / measure_ms(scan.copy, repeats),
        "GB/s",
    )

    milliseconds = report(
        "Device array to labels", lambda: segment_volume(scan, spacing, gpu_model), maximum=250
    )
    expected = segment_volume(volume, spacing, model)
    cpu_ms = measure_ms(lambda: segment_volume(volume, spacing, model), 1)
    report_result("  against one core of the CPU", cpu_ms / milliseconds, "times faster")
    report_result("  organs found", len(expected.extents), f"of {len(model.statistics.organs)}")
    changed = np.count_nonzero(
        to_host(segment_volume(scan, spacing, gpu_model).labels) != expected.labels
    )
    report_result("  voxels whose label is not the CPU's", changed, "")

    scan = scan.astype(np.float32)
    report("Supervoxels on the scan's grid", lambda: supervoxels(scan, spacing), maximum=25)
    regions = supervoxels(scan, spacing) - 1
    report_result("  their number", int(regions.max()) + 1, "")
    report("All features", lambda: compute_features(scan, spacing, regions), maximum=250)
    by_family = {
        name: report(f"Only {name}", function)
        for name, function in list_families(scan, spacing, regions).items()
    }
    taps = [to_device(filters, "gpu") for filters in build_gabor_taps(spacing)]
    peer = measure_ms(lambda: [abs(convolve(scan, filters, "same")).shape for filters in taps], 1)
    report_result("The same bank's moduli by cupyx.scipy.signal.fftconvolve", peer, "ms")
    report_result("  Gabor against that", peer / by_family["Gabor"], "times faster", minimum=10)


def main() -> None:
    list_local_gpus("gpu")
    from cupy.cuda import runtime
    from cupyx.scipy.signal import fftconvolve

    volume, spacing = make_large_head()
    print(
        runtime.getDeviceProperties(runtime.getDevice())["name"].decode(),
        "on",
        volume.shape,
        "voxels",
    )
    compare(volume, spacing, load_cascade(*map(Path, sys.argv[1:])), fftconvolve)


if __name__ == "__main__":
    main()
