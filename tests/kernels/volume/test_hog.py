import numpy as np
import pytest

from tests.kernels.references import descriptors as reference
from voxmill.errors import ParameterError
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.polyhedra import face_axes

SHAPE = (13, 21, 30)
SPACING = (2.5, 0.9, 0.7)
MIDDLE = np.array([[10, 10, 10]])


@pytest.mark.parametrize("intensities", [(-3000, 65535), (0, 1), (60_000, 60_001)])
@pytest.mark.parametrize(
    "params",
    [
        Hog(),
        Hog(13, cells=4, sub_blocks=2, clip=0.05),
        Hog(9, cells=3, solid="dodecahedron"),
        Hog(11, cells=1, half_orientation=True),
        Hog(1),
    ],
)
def test_matches_the_reference(params, intensities):
    rng = np.random.default_rng(0)
    volume = rng.uniform(*intensities, SHAPE).astype(np.float32)
    points = np.vstack([rng.integers(0, SHAPE, (3, 3)), (0, 0, 0), (12, 20, 29)])
    expected = reference.hog(volume, SPACING, points, params)
    np.testing.assert_allclose(hog(volume, SPACING, points, params), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("solid", "faces", "neighbours", "cosine"),
    [("icosahedron", 20, 3, 5**0.5 / 3), ("dodecahedron", 12, 5, 5**-0.5)],
)
def test_the_solids_are_regular(solid, faces, neighbours, cosine):
    normals = np.vstack([face_axes(solid), -face_axes(solid)])
    closest = -np.sort(-normals @ normals.T)[:, : neighbours + 1]
    np.testing.assert_allclose(closest, [[1] + [cosine] * neighbours] * faces)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.5, 2)])
@pytest.mark.parametrize("solid", ["icosahedron", "dodecahedron"])
def test_a_ramp_along_a_normal_in_mm_votes_for_that_face_alone(solid, spacing):
    for face, normal in enumerate(np.vstack([face_axes(solid), -face_axes(solid)])):
        ramp = np.tensordot(normal * spacing, np.indices((21, 21, 21)), 1)
        cells = hog(ramp, spacing, MIDDLE, Hog(8, solid=solid)).reshape(8, -1)
        expected = np.zeros_like(cells)
        expected[:, face] = 8**-0.5
        np.testing.assert_allclose(cells, expected, atol=1e-5)


@pytest.mark.parametrize("half", [False, True])
def test_a_plane_wave_has_opposite_faces_on_each_side_of_its_crest(half):
    wave = np.broadcast_to(np.cos((np.arange(21) - 10) * np.pi / 8), (21, 21, 21))
    params = Hog(12, half_orientation=half)
    rising, falling = hog(wave, (1, 1, 1), MIDDLE, params).reshape(4, 2, -1)[0]
    assert rising.any()
    np.testing.assert_allclose(falling, np.roll(rising, 10), atol=1e-6)
    assert rising @ falling > 0 if half else rising @ falling == 0


def test_a_wave_that_fits_the_sub_blocks_averages_out():
    wave = np.broadcast_to(np.arange(21) % 2, (21, 21, 21))
    assert not hog(wave, (1, 1, 1), MIDDLE, Hog(12)).any()


def test_intensities_that_would_overflow_are_rejected():
    with pytest.raises(ParameterError, match=r"expected intensities within .* got 1e\+12"):
        hog(np.full((21, 21, 21), -1e12), SPACING, MIDDLE)


@pytest.mark.parametrize("bad", [{"size_mm": 0}, {"sub_blocks": 0}, {"solid": "cube"}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(ParameterError, match=next(iter(bad))):
        Hog(**bad)
