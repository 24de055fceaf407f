"""Detects inputs that differ from a model's training data."""

from collections.abc import Sequence

from voxmill.jobs.audio.features import StoredRecording


def check_sample_rates(recordings: Sequence[StoredRecording], model_rate_hz: int) -> list[str]:
    """Return a note if any recording has a lower sample rate than the model."""
    names = [recording.name for recording in recordings if recording.file_rate_hz < model_rate_hz]
    if not names:
        return []
    return [
        f"{len(names)} recording(s), such as {names[0]}, have a lower sample rate than the model's "
        f"{model_rate_hz} Hz, which can reduce accuracy. Train with --rate-hz for them."
    ]
