"""Statistics of the training labels that configure the cascade: organ sizes and symmetry."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.order_statistics import MAX_BOXES
from voxmill.kernels.volume.boxes import Box, Index, to_index
from voxmill.kernels.volume.regions import compute_extents
from voxmill.limits import Positive
from voxmill.validation import validate

CaseStatistics = Mapping[str, Any]

# The maximum number of working voxels in the median bounding box of all organs.
_MAX_WORKING_VOXELS = 2_000_000
# A supervoxel is about this fraction of a typical organ's width, in steps of a factor of root 2.
_SUPERVOXEL_FRACTION = 1 / 4
_DEFAULT_SUPERVOXEL_MM, _MAX_SUPERVOXEL_MM = 7.5, 15.0
_LANDMARK_COUNT = 8
_MIN_CASES = 4
_MIN_SLICES = 3
_SIDES = {"left": "right", "l": "r", "lt": "rt"}
_SIDES |= {right: left for left, right in _SIDES.items()}


def compute_case_statistics(
    classes: Array, spacing_mm: Sequence[float], midline: float
) -> CaseStatistics:
    """Summarise one case for `DatasetStatistics.from_cases`. `midline` is an x in voxels."""
    from scipy.ndimage import label

    organs, by_class = [], compute_extents(classes)
    for organ, (voxels, box) in by_class.items():
        mask = classes[box.slices] == organ
        profiles = [mask.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
        centre = np.add(box.start, [np.arange(len(sums)) @ sums / voxels for sums in profiles])
        component_sizes = np.bincount(label(mask, np.ones((3, 3, 3)))[0][mask])
        organs.append(
            {
                "class": organ,
                "volume_mm3": float(voxels * np.prod(spacing_mm)),
                "centre_mm": ((centre - (0, 0, midline)) * spacing_mm).tolist(),
                "extent_mm": np.multiply(box.shape, spacing_mm).tolist(),
                "largest_piece": float(component_sizes.max() / voxels),
            }
        )
    box_size = Box.from_boxes([box for _, box in by_class.values()]).size if by_class else 0
    return {
        "spacing_mm": list(spacing_mm),
        "box_mm3": float(box_size * np.prod(spacing_mm)),
        "organs": organs,
    }


@dataclass(frozen=True)
class DatasetStatistics:
    """The cascade's configuration. Tuples after `mirrored` are by class, including background."""

    spacing_mm: tuple[float, ...]
    """The target spacing of the working grid, which whole blocks of scan voxels approximate."""
    supervoxel_mm: float
    mirrored: bool
    """Whether a mirrored patient, with partners swapped, is a plausible patient."""
    partners: tuple[int, ...]
    one_piece: tuple[bool, ...]
    scarce: tuple[bool, ...]
    """Whether fewer than `_MIN_CASES` training cases have the organ."""
    volumes_mm3: tuple[float, ...]
    heights_mm: tuple[float, ...]
    landmarks: tuple[tuple[int, ...], ...]
    """The nearest organs, whose predicted centres locate this one."""
    supervoxels_on_working_grid: bool = False
    """Otherwise they are computed on the scan's own grid, as in models that lack this field."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "landmarks", tuple(map(tuple, self.landmarks)))
        validate(self.spacing_mm, tuple[Positive, Positive, Positive], "spacing_mm")
        validate(self.supervoxel_mm, Positive, "supervoxel_mm")
        classes = range(len(self.partners))
        if len(classes) > MAX_BOXES:
            raise ParameterError(
                f"the cascade takes up to {MAX_BOXES - 1} organs, got {classes[-1]}"
            )
        per_class = (self.one_piece, self.scarce, self.volumes_mm3, self.heights_mm, self.landmarks)
        if (
            any(len(column) != len(classes) for column in per_class)
            or [self.partners[partner] for partner in self.partners] != list(classes)
            or len(set(map(len, self.landmarks))) != 1
            or not all(organ in classes for landmarks in self.landmarks for organ in landmarks)
        ):
            raise ValueError("the cascade's statistics are inconsistent")

    @classmethod
    def from_cases(cls, cases: Sequence[CaseStatistics], names: Sequence[str]) -> Self:
        """Aggregate the cases' statistics. `names` are the names of the classes from 1."""

        def tabulate(key: str, *shape: int) -> Any:
            table = np.ma.array(np.zeros((len(cases), len(names) + 1, *shape)), mask=True)
            for row, case in zip(table, cases, strict=True):
                for organ in case["organs"]:
                    row[organ["class"]] = organ[key]
            return table

        volumes, centres = np.ma.median(tabulate("volume_mm3"), axis=0), tabulate("centre_mm", 3)
        spacing = _choose_working_spacing(cases)
        width = np.cbrt(np.ma.median(volumes))
        requested_mm = max(
            min(width * _SUPERVOXEL_FRACTION, _MAX_SUPERVOXEL_MM), 1.5 * spacing.prod() ** (1 / 3)
        )
        step = np.rint(2 * np.log2(requested_mm / _DEFAULT_SUPERVOXEL_MM))
        supervoxel_mm = round(float(_DEFAULT_SUPERVOXEL_MM * 2 ** (step / 2)), 2)

        partners = _pair_by_name(names)
        sizes = np.ma.median(tabulate("extent_mm", 3), axis=0)
        mirrored = partners is not None and _is_symmetric(centres, sizes, partners, supervoxel_mm)
        is_connected = (tabulate("largest_piece") >= 0.9).mean(axis=0) >= 0.75
        return cls(
            tuple(spacing.round(2).tolist()),
            supervoxel_mm,
            mirrored,
            tuple(partners if partners and mirrored else range(len(names) + 1)),
            tuple(is_connected.filled(False).tolist()),
            tuple((tabulate("volume_mm3").count(axis=0) < _MIN_CASES).tolist()),
            tuple(volumes.filled(0).round(1).tolist()),
            tuple(sizes[:, 0].filled(0).round(1).tolist()),
            tuple(_find_nearest(centres, organ) for organ in range(len(names) + 1)),
            supervoxels_on_working_grid=True,
        )

    @property
    def organs(self) -> range:
        return range(1, len(self.partners))

    @property
    def canonical_organs(self) -> list[int]:
        """The organs that have a voxel model. A partner shares that model, in a mirrored view."""
        return [organ for organ in self.organs if self.partners[organ] >= organ]

    def get_canonical_organ(self, organ: int) -> int:
        return min(organ, self.partners[organ])

    def get_views(self, organ: int) -> tuple[bool, ...]:
        """Whether each view is mirrored: never, one of two, or always for the second of a pair."""
        partner = self.partners[organ]
        return (False, True) if self.mirrored and partner == organ else (partner < organ,)

    @property
    def near_mm(self) -> float:
        """The unit of the short offsets: a working voxel."""
        return float(np.prod(self.spacing_mm) ** (1 / 3))

    @property
    def far_mm(self) -> float:
        """The unit of the long offsets, which follows the organs' size."""
        return max(self.supervoxel_mm / 2, self.near_mm)

    def get_min_slices(self, slice_mm: float) -> int:
        """Return the minimum slice count of a scan: one supervoxel, or half the tallest organ."""
        default = max(_MIN_SLICES, int(round(self.supervoxel_mm / slice_mm, 2)))
        return min(default, int(max(self.heights_mm) / 2 / slice_mm))

    def get_block(self, spacing_mm: Sequence[float]) -> Index:
        """Return the number of scan voxels along each axis of one working voxel."""
        return to_index(np.maximum(np.floor(np.divide(self.spacing_mm, spacing_mm) + 0.4), 1))


def _choose_working_spacing(cases: Sequence[CaseStatistics]) -> Array:
    """Return the median spacing, with its finest axes coarsened to `_MAX_WORKING_VOXELS`."""
    median_spacing = np.median([case["spacing_mm"] for case in cases], axis=0)
    box_mm3 = np.median([case["box_mm3"] for case in cases])
    blocks = np.ones(3)
    while box_mm3 / np.prod(median_spacing * blocks) > _MAX_WORKING_VOXELS:
        blocks[np.isclose(median_spacing * blocks, (median_spacing * blocks).min(), rtol=0.01)] += 1
    return np.asarray(median_spacing * blocks)


def _pair_by_name(names: Sequence[str]) -> list[int] | None:
    """Return each class's contralateral class, or itself. None if a lateral name has no match."""
    tokenised = [
        tuple(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)))
        for name in names
    ]
    partners = [0]
    for organ, tokens in enumerate(tokenised, 1):
        mirrored_tokens = tuple(_SIDES.get(word, word) for word in tokens)
        if mirrored_tokens != tokens and (
            tokenised.count(mirrored_tokens),
            tokenised.count(tokens),
        ) != (1, 1):
            return None
        partners.append(
            organ if mirrored_tokens == tokens else tokenised.index(mirrored_tokens) + 1
        )
    return partners


def _is_symmetric(centres: Any, sizes: Any, partners: list[int], tolerance_mm: float) -> bool:
    """Whether each organ lies, on average, where its partner's mirror image does."""
    distances = np.abs((centres - centres[:, partners] * (1, 1, -1)).mean(axis=0))
    return bool((distances <= np.maximum(0.4 * sizes, 2 * tolerance_mm)).filled(True).all())


def _find_nearest(centres: Any, organ: int) -> tuple[int, ...]:
    distances = np.ma.sqrt(((centres[:, 1:] - centres[:, organ, None]) ** 2).sum(axis=2)).mean(
        axis=0
    )
    return tuple(
        sorted((np.argsort(distances.filled(np.inf), kind="stable")[:_LANDMARK_COUNT] + 1).tolist())
    )
