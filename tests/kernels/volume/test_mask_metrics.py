import math

import numpy as np
import pytest
import SimpleITK as sitk

from voxmill.kernels.volume.mask_metrics import compare_masks, compute_region_dice
from voxmill.kernels.volume.phantoms import phantom

SPACING = (4.0, 2.0, 3.0)


def compute_itk_distances(source, target):
    def extract_surface(mask):
        image = sitk.GetImageFromArray(mask.astype(np.uint8))
        image.SetSpacing(SPACING[::-1])
        return sitk.BinaryContour(image, fullyConnected=False)

    distance_map = sitk.SignedMaurerDistanceMap(
        extract_surface(target), squaredDistance=False, useImageSpacing=True
    )
    return np.abs(sitk.GetArrayFromImage(distance_map))[
        sitk.GetArrayFromImage(extract_surface(source)) > 0
    ]


@pytest.mark.parametrize("organ", [1, 2, 5])
def test_scores_match_simpleitk(organ):
    first, second = (phantom(seed)[1] == organ for seed in (0, 1))
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(*(sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in (first, second)))
    distances = compute_itk_distances(first, second), compute_itk_distances(second, first)
    expected = (
        overlap.GetDiceCoefficient(),
        max(np.percentile(directed, 95) for directed in distances),
        np.mean(np.concatenate(distances) <= 4.5),
    )
    assert compare_masks(first, second, SPACING, 4.5) == pytest.approx(expected, rel=1e-5)


def test_a_missed_organ_scores_zero_and_has_no_distance():
    mask = np.ones((2, 2, 2), bool)
    dice, distance, extract_surface = compare_masks(mask, ~mask, SPACING, 1)
    assert (dice, extract_surface) == (0, 0)
    assert math.isnan(distance)


def test_region_dice_matches_known_values():
    overlaps = np.array([[8, 2, 0], [1, 5, 0]])
    np.testing.assert_allclose(
        compute_region_dice(overlaps, np.array([0, 1])), [16 / 19, 10 / 13, np.nan]
    )
