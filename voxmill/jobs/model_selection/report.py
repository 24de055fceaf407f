"""A sweep's report."""

from collections.abc import Sequence

from voxmill.jobs.cross_validation import AnyPipeline
from voxmill.jobs.model_selection.metrics import SweepResult
from voxmill.jobs.model_selection.space import format_value
from voxmill.jobs.reporting import Picture, Report, Section, Table

_MAX_VISIBLE_ROWS = 15
# With more keys than this, a column for each would not fit the page.
_MAX_KEY_COLUMNS = 4


def build_report(pipeline: AnyPipeline, result: SweepResult, charts: Sequence[Picture]) -> Report:
    """`charts` are those of `plan_charts`."""
    ranking, cases = result.ranking, pipeline.case_noun
    lead = (
        f"Of {len(result.candidates)} candidates, the best has {ranking.winner.label}. "
        f"{ranking.metric.title} on new {cases} should be about "
        f"{ranking.nested_scores[ranking.score]:{ranking.metric.format}}, by nested "
        f"{len(result.folds.outer)}-fold validation on {len(result.case_names)} {cases}. "
        "The winner, trained on all of them, is in the file named model."
    )
    sections = [
        *_build_caveat_sections(result),
        _build_nested_section(result, cases),
        _build_ranking_section(result, charts[0]),
        *([Section("Each setting's effect", charts[1:])] if charts[1:] else []),
    ]
    return Report(f"{pipeline.title}: sweep", lead, sections)


def _build_caveat_sections(result: SweepResult) -> list[Section]:
    sections = []
    if failed := [[item.number, item.label, error] for item, error in result.failed_candidates]:
        table = Table(["Candidate", "Settings", "Cause"], ["d", "", ""], failed)
        sections.append(Section("Candidates that failed", [table]))
    if cases := list(result.failed_cases.items()):
        table = Table(["Case", "Cause"], ["", ""], cases)
        sections.append(Section("Cases that failed and are left out", [table]))
    if notes := [[note] for note in result.notes]:
        summary = f"{len(notes)} notes" if len(notes) > _MAX_VISIBLE_ROWS else ""
        sections.append(Section("Notes", [Table(["Note"], [""], notes, summary)]))
    return sections


def _build_nested_section(result: SweepResult, cases: str) -> Section:
    ranking, folds = result.ranking, result.folds
    score_format, metrics = ranking.metric.format, ranking.metrics
    overall = Table(
        [metric.title for metric in metrics.values()],
        [metric.format for metric in metrics.values()],
        [[ranking.nested_scores[name] for name in metrics]],
    )
    rows = [
        [number, len(fold.train), len(fold.test), selection.candidate.label, *selection[1:]]
        for number, (fold, selection) in enumerate(
            zip(folds.outer, ranking.selections, strict=True), 1
        )
    ]
    header = ["Fold", "Trained on", "Tested on", "Chose", "Inner score", "Test score"]
    text = (
        f"This is the score to report. Each fold chose a candidate by {len(folds.inner[0])}-fold "
        f"validation within its own training {cases}, and that choice was tested on the {cases} "
        "that it held out. So the score is that of the whole search, and not of one candidate."
    )
    by_fold = Table(header, ["d", "d", "d", "", score_format, score_format], rows)
    return Section("Nested validation", [text, overall, by_fold])


def _build_ranking_section(result: SweepResult, chart: Picture) -> Section:
    ranking, metric = result.ranking, result.ranking.metric
    keys = result.keys if len(result.keys) <= _MAX_KEY_COLUMNS else []
    rows = []
    for rank, (candidate, scores, _) in enumerate(ranking.rows, 1):
        settings = candidate.settings
        values = [format_value(settings[key]) if key in settings else None for key in keys]
        cells = values or [candidate.label]
        rows.append([rank, *cells, scores[ranking.score], ranking.count_selections(candidate)])
    columns = keys or ["Settings"]
    header = ["Rank", *columns, f"{metric.title}, optimistic", "Folds that chose it"]
    formats = ["d", *[""] * len(columns), metric.format, "d"]
    visible, hidden = rows[:_MAX_VISIBLE_ROWS], rows[_MAX_VISIBLE_ROWS:]
    tables = [Table(header, formats, visible)]
    if hidden:
        tables.append(Table(header, formats, hidden, f"The other {len(hidden)}"))
    sampling = f"The candidates were drawn with seed {result.seed}. " if result.random else ""
    text = (
        "These scores chose the winner, so the best of them are optimistic: do not report them as "
        f"the model's. {sampling}All candidates had the same {len(result.folds.outer)} folds. "
        f"{'Higher' if metric.higher_is_better else 'Lower'} is better, and of equals the earlier "
        "candidate comes first."
    )
    return Section("Ranking", [text, *tables, chart])
