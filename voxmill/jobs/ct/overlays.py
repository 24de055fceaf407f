"""Draws label maps over their scan: an axial, a coronal and a sagittal plane."""

import colorsys
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxmill.jobs.ct.dataset import Organs, convert_to_classes
from voxmill.jobs.ct.images import LabelMap
from voxmill.jobs.ct.prediction import Prediction
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box, to_index

_WINDOW_HU = (-250, 450)
_MARGIN_MM = 45
_PANEL_PIXELS = 320
_FILL_OPACITY = 0.4
_GOLDEN_HUE_STEP = 0.381966


def create_palette(count: int) -> Array:
    """Return RGB for the background and `count` classes, with neighbours far apart in hue."""
    hues = [
        colorsys.hsv_to_rgb(i * _GOLDEN_HUE_STEP % 1, 0.8, 1 - 0.25 * (i // 8 % 2))
        for i in range(count)
    ]
    return np.asarray(np.rint(np.array([(0, 0, 0), *hues]) * 255), np.uint8)


def create_legend(organs: Organs) -> list[tuple[str, str]]:
    colours = create_palette(len(organs))[1:]
    return [
        (name, f"#{rgb.tobytes().hex()}")
        for name, rgb in zip(organs.values(), colours, strict=True)
    ]


def draw_overlay(
    prediction: Prediction, organs: Organs, reference: LabelMap | None = None
) -> bytes:
    """Return a PNG with the prediction filled and any reference outlined, in radiological view."""
    from PIL import Image

    grid = prediction.scan.grid
    boxes = [organ.box for organ in prediction.organs.values()] or [Box.from_shape(grid.shape)]
    view = Box.from_boxes(boxes).expand(
        np.divide(_MARGIN_MM, grid.spacing_mm).astype(int), grid.shape
    )
    extents_mm = np.multiply(view.shape, grid.spacing_mm)
    pixels = np.maximum(np.rint(extents_mm * _PANEL_PIXELS / extents_mm.max()), 1).astype(int)
    colours = create_palette(len(organs))

    image = Image.new("RGB", (2 * pixels[2] + pixels[1] + 8, max(pixels[:2])))
    left = 0
    for axis in range(3):
        start, stop = list(view.start), list(view.stop)
        start[axis] = _select_plane(boxes, axis)
        stop[axis] = start[axis] + 1
        plane = Box(to_index(start), to_index(stop))
        height, width = np.delete(pixels, axis).tolist()

        def resize_plane(
            values: Array, smooth: bool = False, axis: int = axis, size: Any = (width, height)
        ) -> Array:
            upright = values.squeeze(axis)[:: -1 if axis else 1]
            method = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
            return np.asarray(Image.fromarray(np.ascontiguousarray(upright)).resize(size, method))

        grey = np.interp(
            resize_plane(prediction.scan.read(plane), smooth=True), _WINDOW_HU, (0, 255)
        )
        rgb = np.repeat(grey[..., None], 3, axis=2)
        predicted_classes = resize_plane(
            convert_to_classes(prediction.labels.resample(grid, plane), list(organs))
        )
        rgb += (
            _FILL_OPACITY * (predicted_classes > 0)[..., None] * (colours[predicted_classes] - rgb)
        )
        if reference:
            reference_classes = resize_plane(
                convert_to_classes(reference.resample(grid, plane), list(organs))
            )
            edge = _find_outline(reference_classes)
            rgb[edge] = (colours[reference_classes[edge]] + 255.0) / 2
        image.paste(Image.fromarray(rgb.astype(np.uint8)), (left, (image.height - height) // 2))
        left += width + 4
    png = io.BytesIO()
    image.save(png, "png", compress_level=3)
    return png.getvalue()


def _select_plane(boxes: Sequence[Box], axis: int) -> int:
    """Return the plane that passes nearest to the centres of the most organs."""
    starts, stops = np.array(boxes)[:, :, axis].T
    planes = np.arange(starts.min(), stops.max())[:, None]
    off_centre = (2 * planes + 1 - starts - stops) / (stops - starts)
    return int(planes[np.maximum(1 - off_centre**2, 0).sum(axis=1).argmax(), 0])


def _find_outline(classes: Array) -> Array:
    padded = np.pad(classes, 1, mode="edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray(
        (classes > 0) & np.any([neighbour != classes for neighbour in neighbours], axis=0)
    )
