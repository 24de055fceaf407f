"""The report of a force evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np

from voxmill.jobs.folds import describe_holdout
from voxmill.jobs.force import charts
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.dataset import ForceDataset
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.jobs.reporting import Picture, Report, Section, Table
from voxmill.kernels.arrays import Array
from voxmill.storage.force.recordings import Reading
from voxmill.storage.store import Record
from voxmill.storage.tables.cells import is_missing

_MAX_VISIBLE_FEATURES = 15
_MAX_VISIBLE_NOTES = 8
_MAX_VISIBLE_FOLDS = 12
_MAX_TRACES = 12
_HEADLINES = {
    "accuracy": "Test accuracy",
    "train_accuracy": "Training accuracy",
    "majority_accuracy": "Always naming the largest class (majority)",
    "right_jaw": "In the right jaw",
    "right_or_neighbour": "In the right class or a neighbouring one",
    "macro_precision": "Precision, mean of the classes",
    "macro_recall": "Recall, mean of the classes",
    "macro_f1": "F1, mean of the classes",
}


def plan_report(
    planner: Planner,
    dataset: ForceDataset,
    reading: Reading,
    recipe: Recipe,
    metrics: Record,
    predicted: Array,
) -> Steps[Report]:
    """Draw the charts and describe `metrics`. `predicted` starts with each case's class name."""
    repeat_count, test = metrics["validation"]["repeats"], metrics.get("permutation_test")
    caption = "Test predictions" + f", added up over {repeat_count} repeats" * (repeat_count > 1)
    classes = dataset.metadata.classes
    tasks = [Task("draw chart", charts.draw_confusion, metrics["confusion"], classes, caption)]
    if test:
        arguments = test["shuffled_accuracies"], test["accuracy"]
        tasks.append(Task("draw chart", charts.draw_null_distribution, *arguments))
    pictures = yield from planner.compute_all([*tasks, *_plan_traces(dataset, reading, predicted)])
    introduction = "One recording of each class, then some mistakes."
    sections = [
        *_build_caveat_sections(metrics),
        _build_accuracy_section(metrics),
        _build_classes_section(metrics, pictures[0]),
        *([_build_permutation_section(test, pictures[1])] if test else []),
        _build_features_section(recipe, metrics["features_kept"]),
        Section("Traces", [introduction, *pictures[len(tasks) :]]),
    ]
    subject = "Tooth removals" if dataset.has_tooth_labels else "Force recordings"
    return Report(f"{subject}: evaluation", _build_lead(dataset, metrics), sections)


def _plan_traces(dataset: ForceDataset, reading: Reading, predicted: Array) -> list[Task[Picture]]:
    cases, tare_s = dataset.cases, dataset.metadata.recipe.tare_s
    first_of_each_class = np.unique(dataset.labels, return_index=True)[1].tolist()
    misclassified = [index for index, case in enumerate(cases) if predicted[index] != case.label]
    return [
        Task(
            "draw traces",
            charts.draw_traces,
            *(cases[index].source, reading, tare_s, dataset.has_tooth_labels),
            f"{cases[index].name}: {cases[index].label}, predicted as {predicted[index]}",
        )
        for index in list(dict.fromkeys(first_of_each_class + misclassified))[:_MAX_TRACES]
    ]


def _build_lead(dataset: ForceDataset, metrics: Record) -> str:
    has_groups = not any(is_missing(case.group) for case in dataset.cases)
    fold_count, repeat_count = metrics["validation"]["folds"], metrics["validation"]["repeats"]
    return (
        f"{metrics['accuracy']:.1%} of {metrics['recordings']} recordings get the right class, "
        f"against {metrics['majority_accuracy']:.1%} for always naming the largest class. Each was "
        f"classified by a model of the {metrics['recipe']['name']} recipe that "
        f"{describe_holdout('recording', has_groups)}, in stratified {fold_count}-fold validation"
        + (f" with {repeat_count} repeats." if repeat_count > 1 else ".")
    )


def _build_caveat_sections(metrics: Record) -> list[Section]:
    sections = []
    if failures := list(metrics["failures"].items()):
        table = Table(["Case", "Cause"], ["", ""], failures)
        sections.append(Section("Recordings that failed and are left out", [table]))
    if notes := [[note] for note in metrics["notes"]]:
        summary = f"{len(notes)} notes" if len(notes) > _MAX_VISIBLE_NOTES else ""
        sections.append(Section("Notes", [Table(["Note"], [""], notes, summary)]))
    return sections


def _build_accuracy_section(metrics: Record) -> Section:
    headlines = [(text, metrics[name]) for name, text in _HEADLINES.items() if name in metrics]
    if len(metrics["accuracy_by_repeat"]) > 1:
        deviation = np.std(metrics["accuracy_by_repeat"], ddof=1)
        headlines.insert(1, ("Its standard deviation between repeats", deviation))
    folds = Table(
        ["Repeat", "Fold", "Trained on", "Tested on", "Training", "Test", "Features kept", "Model"],
        ["d", "d", "d", "d", ".1%", ".1%", "d", ""],
        [[*list(fold.values())[:-1], " + ".join(fold["model"])] for fold in metrics["folds"]],
        "Every fold" if len(metrics["folds"]) > _MAX_VISIBLE_FOLDS else "",
    )
    return Section("Accuracy", [Table(["Figure", "Value"], ["", ".1%"], headlines), folds])


def _build_classes_section(metrics: Record, chart: Picture) -> Section:
    classes = metrics["classes"]
    scores = Table(
        ["Class", "Recordings", "Precision", "Recall", "F1"],
        ["", "d", ".2f", ".2f", ".2f"],
        [[name, *figures.values()] for name, figures in classes.items()],
    )
    counts = Table(
        ["True \\ predicted", *classes],
        ["", *"d" * len(classes)],
        [[name, *row] for name, row in zip(classes, metrics["confusion"], strict=True)],
        "The confusion matrix as a table",
    )
    return Section("Classes and confusion matrix", [scores, chart, counts])


def _build_permutation_section(test: Record, chart: Picture) -> Section:
    shuffled: Sequence[float] = test["shuffled_accuracies"]
    text = (
        f"With the labels shuffled {len(shuffled)} times and everything fitted again, accuracy was "
        f"{np.mean(shuffled):.1%} on average and {max(shuffled):.1%} at best. The true labels gave "
        f"{test['accuracy']:.1%} in the first repeat: p = {test['p_value']:.3g}, where the least "
        f"that so many shuffles can give is {1 / (len(shuffled) + 1):.3g}."
    )
    return Section("Permutation test", [text, chart])


def _build_features_section(recipe: Recipe, kept_fractions: Mapping[str, float]) -> Section:
    rows = [
        (feature.name, kept_fractions[feature.name], feature.unit, feature.definition)
        for feature in recipe.features
        if feature.name in kept_fractions
    ]
    rows.sort(key=lambda row: -row[1])
    header, formats = ["Feature", "Folds that kept it", "Unit", "Definition"], ["", ".0%", "", ""]
    text = "A fold keeps a feature whose importance, on its training rows, is the mean or more."
    if recipe.effective_classifier != "bayes":
        text += " Only naive Bayes drops the others: the other classifiers give them less weight."
    visible, hidden = rows[:_MAX_VISIBLE_FEATURES], rows[_MAX_VISIBLE_FEATURES:]
    hidden_table = Table(header, formats, hidden, f"The other {len(hidden)}")
    return Section("Features kept", [text, Table(header, formats, visible), hidden_table])
