"""The parameters of audio training."""

from dataclasses import dataclass

from voxmill.kernels.audio.brushing import Scoring
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.kernels.audio.training import Recogniser
from voxmill.validation import validate_fields


@dataclass(frozen=True)
class Recipe:
    """The features, the recogniser and the score regression of an audio model.

    Parameters
    ----------
    mfcc : Mfcc
        The features of each frame.
    recogniser : Recogniser
        The HMMs of the classes.
    scoring : Scoring
        The regression from recognised brushing to scores.
    lower_rate : bool
        Use the lowest sample rate among the training files, if it is below `mfcc.rate_hz`.

    Examples
    --------
    >>> Recipe(recogniser=Recogniser(states=5)).recogniser.states
    5
    """

    mfcc: Mfcc = Mfcc()
    recogniser: Recogniser = Recogniser()
    scoring: Scoring = Scoring()
    lower_rate: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)
