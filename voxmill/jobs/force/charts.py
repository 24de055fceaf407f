"""The charts of a force report."""

from collections.abc import Sequence

import numpy as np

from voxmill.jobs.force.recordings import read_tooth_signals
from voxmill.jobs.reporting import Picture
from voxmill.jobs.reporting.charts import create_figure, render_figure
from voxmill.kernels.arrays import Array
from voxmill.storage.force.datasets import RecordingSource
from voxmill.storage.force.recordings import Reading

_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_TOOTH_AXES = ("X, buccal", "Y, mesial", "Z, extrusion")


def draw_traces(
    source: RecordingSource, reading: Reading, tare_s: float, is_tooth: bool, caption: str
) -> Picture:
    """Draw a recording's force, torque and movement over time."""
    time_s, wrench, pose_time_s, movement, _ = read_tooth_signals(source, reading, tare_s)
    panels = {"Force, N": (time_s, wrench[:3]), "Torque, N·m": (time_s, wrench[3:])}
    if pose_time_s is not None and movement is not None:
        if movement[:3].any():
            panels["Rotation, °"] = pose_time_s, movement[:3]
        else:
            panels["Displacement, mm"] = pose_time_s, movement[3:]
    figure = create_figure(9, 2.1)
    # A fixed layout halves the time to draw.
    figure.set_layout_engine("none")
    margins = {"left": 0.06, "right": 0.99, "bottom": 0.21, "top": 0.87, "wspace": 0.22}
    for axes, (title, (times, channels)) in zip(
        figure.subplots(1, len(panels), gridspec_kw=margins), panels.items(), strict=True
    ):
        for channel, colour in zip(channels, _COLOURS, strict=True):
            axes.plot(times, channel, color=colour, linewidth=1)
        axes.set_title(title, fontsize=10, y=1)
        axes.set_xlabel("Time, s")
        axes.locator_params(nbins=4)
    legend = list(zip(_TOOTH_AXES if is_tooth else "XYZ", _COLOURS, strict=True))
    return Picture(render_figure(figure, caption).png, caption, legend)


def draw_confusion(counts: Array, classes: Sequence[str], caption: str) -> Picture:
    """Draw a confusion matrix of (true, predicted) counts."""
    size_inches = min(12, 2.6 + 0.42 * len(classes))
    figure = create_figure(size_inches, size_inches)
    axes = figure.subplots()
    fractions = counts / counts.sum(axis=1, keepdims=True)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    # A label is plain text, even if it contains dollar signs.
    ticks = range(len(classes))
    axes.set_xticks(ticks, classes, rotation=40, ha="right", parse_math=False)
    axes.set_yticks(ticks, classes, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True")
    return render_figure(figure, caption)


def draw_null_distribution(shuffled_accuracies: Sequence[float], accuracy: float) -> Picture:
    """Draw the histogram of a permutation test, with the true labels' `accuracy`."""
    figure, caption = create_figure(6, 2.4), "Accuracy by chance"
    axes = figure.subplots()
    axes.hist(shuffled_accuracies, np.linspace(0, 1, 41), color=_COLOURS[0])
    axes.axvline(accuracy, color=_COLOURS[1], linewidth=2)
    axes.set(xlabel="Test accuracy", ylabel="Shuffles")
    legend = [("Shuffled labels", _COLOURS[0]), ("True labels", _COLOURS[1])]
    return Picture(render_figure(figure, caption).png, caption, legend)
