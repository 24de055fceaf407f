"""How recordings differ from those that a model was trained on."""

from voxmill.jobs.force.inference import Prediction
from voxmill.jobs.force.model import ModelMetadata

# Beyond this factor, differences between samples are not comparable with those in training.
_RATE_TOLERANCE = 1.25


def describe_differences(prediction: Prediction, model: ModelMetadata) -> list[str]:
    """Return a note on each difference."""
    source, rate_hz = prediction.case.source, prediction.metadata.rate_hz
    min_hz, max_hz = model.lowest_rate_hz / _RATE_TOLERANCE, model.highest_rate_hz * _RATE_TOLERANCE
    differences = []
    if model.all_sided and not source.side:
        differences.append("has no side")
    if model.all_calibrated and not source.calibration:
        differences.append("has no calibration")
    if model.recipe.name == "auto" and not min_hz <= rate_hz <= max_hz:
        differences.append(f"is sampled at {rate_hz:.3g} Hz")
    return [
        f"{source.file}: {difference}, unlike the recordings that the model was trained on"
        for difference in differences
    ]
