"""3D SIFT, HOG and Gabor on the chest scan: speed on one core, and Gabor's accuracy.

Run as `python -m benchmarks.descriptors [sift] [rotated] [hog] [gabor]`.
"""

import functools
import itertools
import sys

import nibabel
import numpy as np
import scipy.fft
from scipy.signal import fftconvolve

from benchmarks.timing import get_data_directory, measure_core_seconds, report_result
from tests.kernels.references import descriptors as reference
from voxmill.kernels.volume.gabor import Gabor, gabor
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.sift import Sift, sift
from voxmill.kernels.volume.supervoxels import supervoxels

UNIT_SPACING = (1.0, 1.0, 1.0)
# The peers and the reference would take minutes on the whole scan. This has lung, heart and bone.
CROP = np.s_[30:94, 128:384, 128:384]


def load_chest():
    image = nibabel.load(get_data_directory() / "ct/chest/cxr.nii.gz")
    volume = np.ascontiguousarray(image.get_fdata(dtype=np.float32).T)
    spacing = tuple(float(step) for step in image.header.get_zooms()[::-1])
    return volume, spacing, supervoxels(volume, spacing)


def renumber_labels(labels):
    present = np.bincount(labels.ravel()) > 0
    return (np.cumsum(present, dtype=np.int32) - 1)[labels], int(present.sum())


def compute_centres(labels):
    sizes = np.bincount(labels.ravel())
    indices = (
        np.broadcast_to(coordinates, labels.shape)
        for coordinates in np.indices(labels.shape, sparse=True)
    )
    means = [np.bincount(labels.ravel(), coordinates.ravel()) / sizes for coordinates in indices]
    return np.rint(means).astype(np.int32).T


def time_windows(
    name, describe, describe_reference, params, defaults, target, volume, spacing, points
):
    rate = len(points) / measure_core_seconds(
        lambda: describe(volume, UNIT_SPACING, points, params), 2
    )
    report_result(name, rate, "a second", minimum=target)

    # The reference gets a crop, and is not charged for the gradients that it prepares.
    crop, repeated = volume[CROP][:48, :48, :48], np.full((20, 3), 24)
    times = [
        measure_core_seconds(
            functools.partial(describe_reference, crop, UNIT_SPACING, subset, params), 2
        )
        for subset in (repeated, repeated[:0])
    ]
    report_result(
        "  against the NumPy reference", rate * (times[0] - times[1]) / len(repeated), "times"
    )
    seconds = measure_core_seconds(lambda: describe(volume, spacing, points, defaults), 2)
    report_result(
        "  with the defaults, at the scan's own spacing", len(points) / seconds, "a second"
    )


def generate_filters(spacing, params):
    for wavelength, direction in itertools.product(params.wavelengths_mm, params.unit_vectors()):
        yield reference.build_gabor_filter(spacing, wavelength, direction, params).astype(
            np.complex64
        )


def fftconvolve_responses(volume, spacing, params):
    for taps in generate_filters(spacing, params):
        yield fftconvolve(reference.pad_for_filter(volume, taps), taps, mode="valid")


def shared_fft_responses(volume, spacing, params):
    filters = list(generate_filters(spacing, params))
    largest = max(filters, key=np.size)
    padded = reference.pad_for_filter(volume, largest)
    shape = [scipy.fft.next_fast_len(n) for n in padded.shape]
    spectrum = scipy.fft.fftn(padded, shape)
    for taps in filters:
        # One axis at a time, so that most of the zero padding is never transformed.
        product = taps
        for axis, length in enumerate(shape):
            product = scipy.fft.fft(product, length, axis)
        product *= spectrum
        first = (np.array(largest.shape) + taps.shape) // 2 - 1
        valid = tuple(map(slice, first, first + volume.shape))
        yield scipy.fft.ifftn(product, overwrite_x=True)[valid]


def compute_moments(responses, labels):
    regions = labels.ravel().astype(np.intp)
    sizes = np.bincount(regions)
    columns = []
    for response in responses:
        moduli = np.abs(response).ravel()
        means = np.bincount(regions, moduli) / sizes
        columns += [means, np.bincount(regions, moduli * moduli) / sizes - means**2]
    return np.stack(columns, axis=1)


def time_once(function):
    results = []
    return measure_core_seconds(lambda: results.append(function()), 1), results[0]


def time_gabor(volume, spacing, labels, count):
    params = Gabor()
    seconds = measure_core_seconds(lambda: gabor(volume, spacing, labels, count), 2)
    report_result("Gabor, 18 filters, whole scan", seconds, "core-seconds")

    volume, (labels, count) = volume[CROP].copy(), renumber_labels(labels[CROP])
    voxmill_seconds = measure_core_seconds(lambda: gabor(volume, spacing, labels, count))
    report_result(f"Gabor, 18 filters, crop of {volume.shape}", voxmill_seconds, "core-seconds")
    seconds, exact = time_once(lambda: reference.gabor(volume, spacing, labels, count, params))
    report_result("  against the NumPy reference", seconds / voxmill_seconds, "times")
    for name, peer, target in (
        ("scipy.signal.fftconvolve", fftconvolve_responses, 25),
        ("an FFT bank with one forward transform", shared_fft_responses, 2),
    ):
        seconds, peer_moments = time_once(
            functools.partial(compute_moments, peer(volume, spacing, params), labels)
        )
        np.testing.assert_allclose(peer_moments, exact, rtol=1e-2, atol=1e-2)
        report_result(f"  against {name}", seconds / voxmill_seconds, "times", minimum=target)

    errors = np.abs(gabor(volume, spacing, labels, count) - exact) / np.maximum(exact, 1e-9)
    errors = 100 * errors.reshape(count, len(params.wavelengths_mm), -1, 2)
    for index, wavelength in enumerate(params.wavelengths_mm):
        for moment, name in enumerate(("mean", "variance")):
            median, high = np.percentile(errors[:, index, :, moment], (50, 95))
            title = f"  {wavelength:g} mm, {name}: error from the lower resolution"
            report_result(title, median, f"% (median; 95 in 100 are under {high:.2g}%)")


DESCRIPTORS = ("sift", "rotated", "hog", "gabor")


def main(selected=DESCRIPTORS):
    volume, spacing, labels = load_chest()
    labels, count = renumber_labels(labels)
    scan = volume, spacing, compute_centres(labels)
    report_result("Supervoxels, each with one descriptor", count, "")
    if "sift" in selected:
        for cells in (2, 4):
            name = f"SIFT, radius 16 voxels, {cells}³ cells"
            time_windows(name, sift, reference.sift, Sift(16, cells), Sift(), 14_400, *scan)
    if "rotated" in selected:
        name = "Rotated SIFT, radius 16 voxels, 2³ cells"
        params, defaults = Sift(16, upright=False), Sift(upright=False)
        time_windows(name, sift, reference.sift, params, defaults, 3_200, *scan)
    if "hog" in selected:
        name = "HOG, 32-voxel box, 4³ cells of 3³ sub-blocks"
        time_windows(name, hog, reference.hog, Hog(32, 4, 3), Hog(), 32_000, *scan)
    if "gabor" in selected:
        time_gabor(volume, spacing, labels, count)


if __name__ == "__main__":
    main(sys.argv[1:] or DESCRIPTORS)
