"""The name, unit and definition of a feature."""

from typing import NamedTuple

WRENCH, ORIENTATION, POSITION = "wrench", "orientation", "position"


class FeatureDefinition(NamedTuple):
    name: str
    unit: str
    definition: str
    required_signal: str = WRENCH
    """The signal without which the feature is NaN."""
