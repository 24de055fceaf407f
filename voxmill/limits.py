"""Shared type hints with bounds, and other limits. docs/limits.md lists them all.

They reject values that would exhaust memory, disk or time, and are far above any useful value.
"""

import math
import os
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from voxmill.errors import ParameterError

MAX_CANDIDATES = 100_000

Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]

Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
FoldCount = Annotated[int, Meta(ge=2, le=10_000)]
RepeatCount = Annotated[int, Meta(ge=1, le=1_000)]
PermutationCount = Annotated[int, Meta(ge=0, le=100_000)]
CaseCount = Annotated[int, Meta(ge=1, le=100_000)]
CandidateCount = Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)]
JobCount = Annotated[int, Meta(ge=1, le=1_000)]
IterationCount = Annotated[int, Meta(ge=1, le=1_000)]
TreeCount = Annotated[int, Meta(ge=1, le=10_000)]
RowCount = Annotated[int, Meta(ge=1, le=10_000_000)]
WorkerCount = Annotated[int, Meta(ge=1, le=max(32, 4 * (os.cpu_count() or 1)))]

CellCount = Annotated[int, Meta(ge=1, le=8)]
WidthMm = Annotated[float, Meta(ge=0.02, le=500)]
RadiusMm = Annotated[float, Meta(ge=0.02, le=250)]
WavelengthsMm = Annotated[tuple[RadiusMm, ...], Meta(min_length=1, max_length=16)]
RateHz = Annotated[float, Meta(ge=0.001, le=1e7)]

ChunkShape = tuple[Count, Count, Count]
Device = Literal["auto", "cpu", "gpu"]

# The number of tasks and of stored files is inversely proportional to a chunk's voxel count.
MIN_CHUNK_VOXELS = 4_096

MAX_STUDY_CHARACTERS = 4_000_000
MAX_STUDY_DEPTH = 16

# A scan is split into at most max(MIN_SUPERVOXEL_LIMIT, voxels / MIN_SUPERVOXEL_VOXELS).
MIN_SUPERVOXEL_LIMIT = 1 << 18
MIN_SUPERVOXEL_VOXELS = 8
# From this size up there is no such limit, since a coarse scan has few voxels in each.
UNLIMITED_SUPERVOXEL_MM = 5


def check_supervoxel_count(
    scan: object, shape: Sequence[int], spacing_mm: Sequence[float], size_mm: float
) -> None:
    """Refuse a `size_mm` that would give `scan` nearly as many supervoxels as voxels."""
    limit = max(MIN_SUPERVOXEL_LIMIT, math.prod(shape) // MIN_SUPERVOXEL_VOXELS)
    count = math.prod(
        min(length, length * spacing / size_mm)
        for length, spacing in zip(shape, spacing_mm, strict=True)
    )
    if count > limit and size_mm < UNLIMITED_SUPERVOXEL_MM:
        raise ParameterError(
            f"{scan}: size_mm {size_mm:g} gives {count:,.0f} supervoxels, and the limit for this "
            f"scan is {limit:,} ({MIN_SUPERVOXEL_VOXELS} voxels each): raise --size-mm"
        )
