"""3D SIFT, HOG and Gabor, written plainly in float64 from their definitions."""

import itertools
import math

import numpy as np
from scipy.signal import fftconvolve

from voxmill.kernels.volume.polyhedra import face_axes


def normalise_and_clip(values, clip):
    if not values.any():
        return values
    values = np.minimum(values / np.linalg.norm(values), clip)
    return values / np.linalg.norm(values)


def compute_central_differences(volume, spacing):
    padded = np.pad(volume.astype(np.float64), 1, mode="edge")
    return np.stack(np.gradient(padded, *spacing), axis=-1)[1:-1, 1:-1, 1:-1]


def compute_sift_histograms(gradients, spacing, point, params, cells, rotation):
    """(cells, cells, cells, 32), for a window whose axes are the rows of `rotation`."""
    radius = params.radius_mm
    axes_mm, fractions = [], []
    for step in spacing:
        half = math.ceil(radius / step)
        mm = np.arange(-half, half + 1) * step
        edges = np.linspace(-radius, radius, cells + 1)[:, None]
        overlap = np.minimum(mm + step / 2, edges[1:]) - np.maximum(mm - step / 2, edges[:-1])
        axes_mm.append(mm)
        fractions.append(np.maximum(overlap, 0) / step)
    offsets = np.stack(np.meshgrid(*axes_mm, indexing="ij"), axis=-1)
    voxels = point + np.rint(offsets @ rotation / spacing).astype(int)
    inside = ((voxels >= 0) & (voxels < gradients.shape[:3])).all(axis=-1)
    gz, gy, gx = rotation @ gradients[tuple(voxels[inside].T)].T

    azimuth = np.floor(np.arctan2(gy, gx) / (np.pi / 4)).astype(int) % 8
    elevation = np.floor(np.arctan2(gz, np.hypot(gy, gx)) / (np.pi / 4)).astype(int) + 2
    elevation = np.minimum(elevation, 3)
    lower = (elevation - 2) * np.pi / 4
    solid_angle = np.pi / 4 * (np.sin(lower + np.pi / 4) - np.sin(lower))
    gaussian = np.exp(-(offsets[inside] ** 2).sum(-1) / (2 * (params.sigma_radii * radius) ** 2))
    votes = np.sqrt(gz**2 + gy**2 + gx**2) * gaussian / solid_angle

    out = np.zeros((cells, cells, cells, 32))
    for i, j, k in np.ndindex(cells, cells, cells):
        fraction = fractions[0][i][:, None, None] * fractions[1][j][:, None] * fractions[2][k]
        out[i, j, k] = np.bincount(8 * elevation + azimuth, votes * fraction[inside], 32)
    return out


def compute_peak_rotation(peak):
    """The rotation about z and then y that maps the centre of a bin to the x axis."""
    a, e = (peak % 8 + 0.5) * np.pi / 4, (peak // 8 - 1.5) * np.pi / 4
    about_z = [[1, 0, 0], [0, np.cos(a), -np.sin(a)], [0, np.sin(a), np.cos(a)]]
    about_y = [[np.cos(e), 0, -np.sin(e)], [0, 1, 0], [np.sin(e), 0, np.cos(e)]]
    return np.array(about_y) @ about_z


def sift(volume, spacing, points, params):
    gradients = compute_central_differences(volume, spacing)
    rows = []
    for point in points:
        rotation = np.eye(3)
        if not params.upright:
            rotation = compute_peak_rotation(
                compute_sift_histograms(gradients, spacing, point, params, 1, rotation).argmax()
            )
        histograms = compute_sift_histograms(
            gradients, spacing, point, params, params.cells, rotation
        )
        rows.append(normalise_and_clip(histograms.ravel(), params.clip))
    return np.array(rows)


def compute_hog_votes(gradient, params):
    axes = face_axes(params.solid)
    length = np.linalg.norm(gradient)
    votes = np.zeros(2 * len(axes))
    if length > 0:
        threshold = 5**0.5 / 3 if params.solid == "icosahedron" else 5**-0.5
        votes = np.maximum(np.vstack([axes, -axes]) @ gradient / length - threshold, 0)
        votes *= length / votes.sum()
    return votes.reshape(2, -1).sum(axis=0) if params.half_orientation else votes


def list_hog_sub_blocks(params, step):
    """(cell, first offset, last offset + 1) for each sub-block along one axis."""
    cell_voxels = max(params.size_mm / params.cells / step, 1)
    parts = min(params.sub_blocks, math.floor(cell_voxels))
    count = params.cells * parts
    edges = [math.floor((k - count / 2) * (cell_voxels / parts) + 0.5) for k in range(count + 1)]
    return [(k // parts, edges[k], edges[k + 1]) for k in range(count)]


def hog(volume, spacing, points, params):
    volume = volume.astype(np.float64)
    differences = [
        np.diff(volume, axis=axis, append=volume.take([-1], axis)) / spacing[axis]
        for axis in range(3)
    ]
    gradients = np.stack(differences, axis=-1)
    rows = []
    for point in points:
        histograms = np.zeros((params.cells,) * 3 + (params.bins,))
        for box in itertools.product(*(list_hog_sub_blocks(params, step) for step in spacing)):
            cell, first, stop = np.transpose(box)
            slices = tuple(map(slice, np.maximum(point + first, 0), np.maximum(point + stop, 0)))
            mean = gradients[slices].sum(axis=(0, 1, 2)) / np.prod(stop - first)
            histograms[tuple(cell)] += compute_hog_votes(mean, params)
        rows.append(normalise_and_clip(histograms.ravel(), params.clip))
    return np.array(rows)


def build_gabor_filter(spacing, wavelength, direction, params):
    sigma = params.sigma_wavelengths * wavelength
    radii = [math.ceil(params.radius_sigmas * sigma / step) for step in spacing]
    axes_mm = [np.arange(-r, r + 1) * step for r, step in zip(radii, spacing, strict=True)]
    mm = np.stack(np.meshgrid(*axes_mm, indexing="ij"), axis=-1)
    envelope = np.exp(-(mm**2).sum(axis=-1) / (2 * sigma**2))
    envelope /= envelope.sum()
    wave = np.exp(2j * np.pi * (mm @ direction) / wavelength)
    return envelope * (wave - (envelope * wave).sum())


def pad_for_filter(volume, taps):
    return np.pad(volume, [(n // 2, n // 2) for n in taps.shape], mode="edge")


def gabor_response(volume, spacing, wavelength, direction, params):
    taps = build_gabor_filter(spacing, wavelength, direction, params)
    return fftconvolve(pad_for_filter(volume.astype(np.float64), taps), taps, mode="valid")


def gabor(volume, spacing, labels, count, params):
    """At full resolution, whatever `params.lattice_mm` is."""
    is_labelled = labels >= 0
    regions = labels[is_labelled]
    sizes = np.maximum(np.bincount(regions, minlength=count), 1)
    columns = []
    for wavelength, direction in itertools.product(params.wavelengths_mm, params.unit_vectors()):
        moduli = np.abs(gabor_response(volume, spacing, wavelength, direction, params))[is_labelled]
        means = np.bincount(regions, moduli, count) / sizes
        columns += [means, np.bincount(regions, (moduli - means[regions]) ** 2, count) / sizes]
    return np.stack(columns, axis=1)
