"""Parameters of the classifiers in `classifiers`.

`cache_key` holds the fields that determine the expensive part of a fit. Configurations with equal
keys reuse that part.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from voxmill.limits import Count, Positive, PositiveFraction, TreeCount
from voxmill.validation import validate_fields


@dataclass(frozen=True)
class Bayes:
    """Parameters of Gaussian naive Bayes on features selected by a logistic regression.

    Parameters
    ----------
    threshold : float
        Minimum importance of a selected feature, as a multiple of the mean. 0 selects all.
    c : float
        Inverse L2 penalty of the logistic regression that gives the importances.
    variance_floor : float
        Constant added to each class's variance of each standardised feature.

    Examples
    --------
    >>> Bayes(threshold=0.5)
    Bayes(threshold=0.5, c=1.0, variance_floor=1e-09)
    """

    threshold: Annotated[float, Meta(ge=0, le=1_000)] = 1.0
    c: Positive = 1.0
    variance_floor: Positive = 1e-9

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def cache_key(self) -> Hashable:
        return self.c


@dataclass(frozen=True)
class Logistic:
    """Parameters of logistic regression on rank-transformed features.

    Parameters
    ----------
    c : float
        Inverse strength of the L2 penalty.

    Examples
    --------
    >>> Logistic(c=0.1)
    Logistic(c=0.1)
    """

    c: Positive = 1.0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def cache_key(self) -> Hashable:
        return self.c


@dataclass(frozen=True)
class Ridge:
    """Parameters of kernel ridge classification with a Gaussian kernel.

    Parameters
    ----------
    penalty : float
        Strength of the L2 penalty.
    width : float
        Squared width of the kernel, as a multiple of the mean squared distance between rows.

    Examples
    --------
    >>> Ridge(penalty=1.0)
    Ridge(penalty=1.0, width=1.0)
    """

    penalty: Positive = 0.1
    width: Positive = 1.0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def cache_key(self) -> Hashable:
        return self.width


@dataclass(frozen=True)
class Forest:
    """Parameters of the extremely randomised trees that classify force recordings.

    Parameters
    ----------
    trees : int
        Number of trees.
    min_leaf_rows : int
        Minimum number of training rows in a leaf.
    feature_share : float, optional
        Fraction of the features that are candidates at each split. By default, twice the square
        root of the feature count.

    Examples
    --------
    >>> Forest(trees=500)
    Forest(trees=500, min_leaf_rows=1, feature_share=None)
    """

    trees: TreeCount = 200
    min_leaf_rows: Count = 1
    feature_share: PositiveFraction | None = None

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def cache_key(self) -> Hashable:
        return self.min_leaf_rows, self.feature_share


ClassifierConfig = Bayes | Logistic | Ridge | Forest
