"""A sweep's charts."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from voxmill.jobs.model_selection.ranking import Ranking
from voxmill.jobs.model_selection.space import format_value
from voxmill.jobs.pipeline import Metric
from voxmill.jobs.plan import Task
from voxmill.jobs.reporting import Picture
from voxmill.jobs.reporting.charts import create_figure, render_figure

_BLUE, _GREY, _ORANGE = "#1f5fa8", "#a9b4c2", "#d9730d"
_MAX_RANKS = 50
_PANELS_PER_CHART = 3
# With more values than this, numbers get a continuous axis.
_MAX_TICKS = 6


def plan_charts(ranking: Ranking) -> list[Task[Picture]]:
    """Return the tasks that draw the ranking, and then the effect of each key that varies."""
    score, metric = ranking.score, ranking.metric
    scores = [row.scores[score] for row in ranking.rows]
    fold_scores = [row.fold_scores for row in ranking.rows[:_MAX_RANKS]]
    arguments = scores[:_MAX_RANKS], fold_scores, ranking.nested_scores[score], metric
    tasks = [Task("draw chart", _draw_ranking, *arguments)]
    effects: dict[str, list[tuple[Any, float]]] = {}
    for row in sorted(ranking.rows, key=lambda row: row.candidate.number):
        for key, value in row.candidate.settings.items():
            effects.setdefault(key, []).append((value, row.scores[score]))
    keys = [key for key in effects if len({format_value(value) for value, _ in effects[key]}) > 1]
    for start in range(0, len(keys), _PANELS_PER_CHART):
        panels = {key: effects[key] for key in keys[start : start + _PANELS_PER_CHART]}
        tasks.append(Task("draw chart", _draw_effects, panels, scores, metric))
    return tasks


def _draw_ranking(
    scores: Sequence[float],
    fold_scores: Sequence[Sequence[float]],
    nested_score: float,
    metric: Metric,
) -> Picture:
    figure = create_figure(8.6, 3.2)
    axes, ranks = figure.subplots(), np.arange(1, len(scores) + 1)
    axes.plot(ranks.repeat(len(fold_scores[0])), np.ravel(fold_scores), ".", color=_GREY)
    axes.plot(ranks, scores, "o", color=_BLUE)
    axes.axhline(nested_score, color=_ORANGE)
    axes.set(xlabel="Rank", ylabel=metric.title, xlim=(0.4, len(scores) + 0.6))
    axes.set_xticks(ranks[:: math.ceil(len(ranks) / 12)])
    _format_score_axis(axes, metric)
    caption = (
        "Where the folds of one candidate differ more than the candidates do, rank says little."
    )
    legend = [("All folds", _BLUE), ("One fold", _GREY), ("Nested score", _ORANGE)]
    return Picture(render_figure(figure, caption).png, caption, legend)


def _draw_effects(
    effects: Mapping[str, Sequence[tuple[Any, float]]], all_scores: Sequence[float], metric: Metric
) -> Picture:
    """Draw a panel for each key, from the value and the score of every candidate that has it.

    The axis covers `all_scores`, so that several charts can be compared.
    """
    figure = create_figure(0.6 + 2.7 * max(len(effects), 1.5), 2.5)
    panels = figure.subplots(1, len(effects), sharey=True, squeeze=False)[0]
    for axes, (key, pairs) in zip(panels, effects.items(), strict=True):
        values, scores = zip(*pairs, strict=True)
        axes.update_datalim([(0, score) for score in all_scores], updatex=False)
        _draw_effect(axes, values, scores, metric)
        axes.set_xlabel(key)
        _format_score_axis(axes, metric)
    panels[0].set_ylabel(textwrap.fill(metric.title, 24))
    caption = f"The ranking's scores, by {', '.join(effects)}."
    legend = [("A candidate", _GREY), ("The best with that value", _BLUE)]
    return Picture(render_figure(figure, caption).png, caption, legend)


def _draw_effect(axes: Any, values: Sequence[Any], scores: Sequence[float], metric: Metric) -> None:
    is_numeric = all(type(value) in (int, float) for value in values)
    names = list(dict.fromkeys(map(format_value, sorted(values) if is_numeric else values)))
    if is_numeric and len(names) > _MAX_TICKS:
        positions = np.array(values, float)
        if 0 < 30 * positions.min() <= positions.max():
            axes.set_xscale("log")
    else:
        positions = np.array([names.index(format_value(value)) for value in values])
        width = max(8, 36 // len(names))
        stripped = [name.translate(dict.fromkeys(map(ord, '"[]{}'))) for name in names]
        labels = [textwrap.fill(name, width, break_long_words=False) for name in stripped]
        axes.set_xticks(range(len(names)), labels, fontsize=9)
        axes.set_xlim(-0.5, len(names) - 0.5)
    select_best = np.fmax.reduce if metric.higher_is_better else np.fmin.reduce
    distinct = np.unique(positions)
    best_scores = [select_best(np.array(scores)[positions == x]) for x in distinct]
    axes.plot(positions, scores, ".", color=_GREY)
    axes.plot(distinct, best_scores, "o", color=_BLUE)


def _format_score_axis(axes: Any, metric: Metric) -> None:
    axes.yaxis.set_major_formatter(lambda value, _: format(value, metric.format))
    axes.grid(alpha=0.3, axis="y")
