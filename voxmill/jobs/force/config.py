"""The force recipe: which features a recording gets, and which classifier is fitted to them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta

from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.config import Bayes, Forest, Logistic, Ridge
from voxmill.kernels.force import clinical, shape
from voxmill.kernels.force.definitions import FeatureDefinition
from voxmill.kernels.force.signals import Signals
from voxmill.validation import validate_fields

RecipeName = Literal["paper", "auto"]
BLEND = "blend"

# Each is configured by the recipe's field of its name.
_CLASSIFIERS = ("bayes", "logistic", "ridge", "forest")


@dataclass(frozen=True)
class Recipe:
    """The features and the classifier of a force model.

    Parameters
    ----------
    name : {"paper", "auto"}
        "paper" has the clinical features, and "auto" adds shape features.
    tare_s : float
        Take the mean load over this many seconds at the start as zero.
    classifier : {"bayes", "logistic", "ridge", "forest", "blend"}, optional
        The classifier, or a blend of all four. By default bayes for paper, and blend for auto.
    bayes : Bayes
        The settings of naive Bayes.
    logistic : Logistic
        The settings of logistic regression.
    ridge : Ridge
        The settings of kernel ridge regression.
    forest : Forest
        The settings of the extra trees.

    Examples
    --------
    >>> Recipe("auto", tare_s=0.5).effective_classifier
    'blend'
    """

    name: RecipeName = "paper"
    tare_s: Annotated[float, Meta(ge=0, le=86_400)] = 0.0
    classifier: Literal["bayes", "logistic", "ridge", "forest", "blend"] | None = None
    bayes: Bayes = field(default_factory=Bayes)
    logistic: Logistic = field(default_factory=Logistic)
    ridge: Ridge = field(default_factory=Ridge)
    forest: Forest = field(default_factory=Forest)

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def effective_classifier(self) -> str:
        return self.classifier or (BLEND if self.name == "auto" else "bayes")

    @property
    def unused_fields(self) -> list[str]:
        """The settings of the other classifiers, which a sweep does not vary."""
        return [name for name in _CLASSIFIERS if self.effective_classifier not in (name, BLEND)]

    @property
    def features(self) -> tuple[FeatureDefinition, ...]:
        return clinical.FEATURES + (shape.FEATURES if self.name == "auto" else ())

    def compute_features(self, signals: Signals) -> Array:
        """Return the value of each of `features`."""
        values = clinical.compute_clinical_features(signals)
        if self.name == "auto":
            return np.concatenate([values, shape.compute_shape_features(signals)])
        return values

    def reset_classifier(self) -> Self:
        """Return it with the default classifier, so that all classifiers share stored features."""
        return type(self)(self.name, self.tare_s)
