"""Charts for reports. They use Matplotlib's figures directly, which is thread-safe."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from voxmill.jobs.reporting.page import Picture


def create_figure(width_inches: float = 7.0, height_inches: float = 3.4) -> Any:
    """Return an empty Matplotlib figure."""
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), dpi=110, layout="constrained")


def render_figure(figure: Any, caption: str) -> Picture:
    """Return `figure` as a PNG picture."""
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return Picture(png.getvalue(), caption)


def draw_line_chart(
    x: Sequence[float], lines: Mapping[str, Sequence[float]], x_label: str, caption: str
) -> Picture:
    """Draw a panel for each of `lines`, over the same `x`."""
    figure = create_figure(4.4 * len(lines))
    for axes, (name, y) in zip(
        figure.subplots(1, len(lines), squeeze=False)[0], lines.items(), strict=True
    ):
        axes.plot(x, y, marker="o" if len(x) < 20 else None)
        axes.set(xlabel=x_label, ylabel=name)
        axes.grid(alpha=0.3)
    return render_figure(figure, caption)
