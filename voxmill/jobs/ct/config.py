"""The recipes by which an organ model is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from voxmill.errors import ParameterError
from voxmill.kernels.estimators.boosting import Boosting
from voxmill.kernels.estimators.forests import Forest
from voxmill.kernels.volume.gabor import Gabor
from voxmill.kernels.volume.hog import Hog
from voxmill.kernels.volume.regions import Histogram, Position
from voxmill.kernels.volume.sift import Sift
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.limits import RowCount
from voxmill.validation import validate_choice, validate_fields

Family = Position | Histogram | Sift | Hog | Gabor
FAMILIES: dict[str, type[Family]] = {
    "position": Position,
    "histogram": Histogram,
    "sift": Sift,
    "hog": Hog,
    "gabor": Gabor,
}
Intensity = Literal["auto", "hu", "normalise"]
RecipeName = Literal["cascade", "plain"]


def get_family_name(family: Family) -> str:
    """Return the key of `family` in `FAMILIES`."""
    return type(family).__name__.lower()


def resolve_families(features: Sequence[str | Family]) -> tuple[Family, ...]:
    """Return parameter objects in the order of `FAMILIES`. A name stands for the defaults."""
    families: dict[str, Family] = {}
    for family in [features] if isinstance(features, str) else features:
        name = family.strip().lower() if isinstance(family, str) else get_family_name(family)
        validate_choice(name, FAMILIES, "features")
        if name in families:
            raise ParameterError(f"features lists {name} twice")
        families[name] = FAMILIES[name]() if isinstance(family, str) else family
    if not families:
        raise ParameterError(f"features must list at least one of {', '.join(FAMILIES)}")
    return tuple(families[name] for name in FAMILIES if name in families)


@dataclass(frozen=True)
class Recipe:
    """Either `Cascade` or `Plain`."""

    name: ClassVar[str]


@dataclass(frozen=True)
class Cascade(Recipe):
    """The default recipe: a supervoxel forest, then two boosted voxel stages for each organ.

    Parameters
    ----------
    slic : Slic, optional
        The supervoxels. By default their size follows that of the organs.
    forest : Forest
        The supervoxel stage. Its `seed` seeds every stage.
    first_voxel_stage, second_voxel_stage : Boosting
        Each organ's models at the voxel stages.
    supervoxel_rows : int
        How many supervoxels the forest learns from, however many cases there are.
    voxel_rows : int
        How many voxels each organ's model learns from at each voxel stage.

    Examples
    --------
    >>> Cascade(voxel_rows=10_000).voxel_rows
    10000
    """

    name = "cascade"
    slic: Slic | None = None
    forest: Forest = Forest(trees=32, min_leaf_rows=4, extra_trees=True, feature_share=0.15)
    first_voxel_stage: Boosting = Boosting(trees=60, learning_rate=0.2, feature_share=0.2)
    second_voxel_stage: Boosting = Boosting(trees=150, learning_rate=0.1, feature_share=0.12)
    supervoxel_rows: RowCount = 100_000
    voxel_rows: RowCount = 40_000

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True)
class Plain(Recipe):
    """The source's recipe: one random forest that labels each supervoxel from its own features.

    Parameters
    ----------
    slic : Slic
        The supervoxels.
    features : sequence of str or parameter objects
        Some of "position", "histogram", "sift", "hog" and "gabor".
    forest : Forest
        The classifier.
    max_rows : int
        How many supervoxels the forest learns from.

    Examples
    --------
    >>> len(Plain(features=["histogram", "hog"]).features)
    2
    """

    name = "plain"
    slic: Slic = Slic()
    features: Sequence[str | Family] = ("position", "histogram")
    forest: Forest = Forest()
    max_rows: RowCount = 40_000

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", resolve_families(self.features))
        validate_fields(self)


RECIPES: dict[str, type[Cascade | Plain]] = {kind.name: kind for kind in (Cascade, Plain)}


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    """Return `recipe`, or the defaults of the recipe of that name."""
    if isinstance(recipe, Recipe):
        return recipe
    validate_choice(recipe, RECIPES, "recipe")
    return RECIPES[recipe]()


def source_recipe(varied: str) -> Plain:
    """Return the source's forest on position and histogram.

    Parameters
    ----------
    varied : {"features", "patients", "trees"}
        The experiment. That on "trees" has 150 trees, and the others 100.

    Examples
    --------
    >>> source_recipe("trees").forest.trees
    150
    """
    return Plain(forest=Forest(trees=150 if varied == "trees" else 100))
