"""A large scan in which a head-and-neck model finds its organs, and that model. For timing only."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import ndimage

from benchmarks.timing import get_data_directory
from voxmill import ct
from voxmill.jobs.ct.model import OrganModel
from voxmill.kernels.cascade.model import CascadeModel
from voxmill.storage.ct.geometry import Orientation
from voxmill.storage.ct.images.readers import open_volume

SHAPE, SPACING_MM = (300, 512, 512), (1.05, 0.7, 0.7)
_NOISE_HU = 12


def make_large_head(patient: int = 0) -> tuple[np.ndarray, tuple[float, float, float]]:
    """A patient of head-neck, interpolated to 512 x 512 x 300 with synthetic noise, as int16."""
    source = open_volume(
        sorted((get_data_directory() / "ct/head-neck/imagesTr").iterdir())[patient]
    )
    orientation = Orientation.from_grid(source.grid)
    volume = orientation.to_canonical(next(source.read_slabs([0, source.grid.shape[0]]))).astype(
        np.float32
    )
    centre = [
        (side.start + side.stop - 1) / 2
        for side in ndimage.find_objects(np.uint8(volume > -500))[0]
    ]
    for axis, step in enumerate(np.divide(SPACING_MM, orientation.grid.spacing_mm)):
        positions = centre[axis] + (np.arange(SHAPE[axis]) - SHAPE[axis] / 2) * step
        fractions, below = np.modf(positions.clip(0, volume.shape[axis] - 1.001))
        lower, upper = (volume.take(below.astype(int) + i, axis) for i in (0, 1))
        upper -= lower
        upper *= fractions.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        volume = np.add(lower, upper, out=lower)
    volume += _NOISE_HU * np.random.default_rng(patient).standard_normal(SHAPE, np.float32)
    return np.rint(volume).astype(np.int16), SPACING_MM


def load_cascade(path: Path | None = None) -> CascadeModel:
    """The model in a file, or by default one that is trained on head-neck now."""
    with TemporaryDirectory() as directory:
        if path is None:
            path = Path(directory, "model")
            ct.train(get_data_directory() / "ct/head-neck", path, store=Path(directory, "store"))
        return OrganModel.from_bytes(path.read_bytes(), path).to_cascade()
