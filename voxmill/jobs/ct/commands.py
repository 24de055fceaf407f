"""The public functions of `voxmill.ct`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack

from voxmill.errors import ParameterError
from voxmill.jobs.commands import Evaluate, Features, Predict, Train
from voxmill.jobs.ct.config import (
    FAMILIES,
    Family,
    Intensity,
    Plain,
    Recipe,
    RecipeName,
    resolve_families,
    resolve_recipe,
    source_recipe,
)
from voxmill.jobs.ct.experiments import Experiment
from voxmill.jobs.ct.pipeline import CtPipeline, FeatureConfig
from voxmill.jobs.ct.supervoxel_map import SupervoxelMap
from voxmill.jobs.model_selection.space import Over
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.options import Options, Paths, resolve_paths
from voxmill.jobs.runner import public_command
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.limits import CandidateCount, CaseCount, FoldCount, Seed
from voxmill.storage.filesystem import to_path

ExportFormat = Literal["seg.nrrd", "dicom-seg"]


@public_command
def supervoxels(
    scan: str | Path,
    out: str | Path,
    slic: Slic = Slic(),
    intensity: Intensity = "auto",
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> SupervoxelMap:
    """Compute one scan's supervoxels, and write their ids on the scan's grid.

    Parameters
    ----------
    scan : str or Path
        A NIfTI, NRRD or MHA file, or a DICOM directory.
    out : str or Path
        The .nii.gz or .nii file to write.
    slic : Slic
        The supervoxels.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.supervoxels("scan.nii.gz", "supervoxels.nii.gz", ct.Slic(size_mm=9))  # doctest: +SKIP
    """
    pipeline = CtPipeline(intensity, series, allow_gaps)
    return SupervoxelMap(pipeline, [to_path(scan)], to_path(out), slic, options=options)


@public_command
def features(
    inputs: Paths,
    out: str | Path,
    features: Sequence[str | Family] = tuple(FAMILIES),
    slic: Slic = Slic(),
    intensity: Intensity = "auto",
    csv: bool = False,
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Features:
    """Write a table with the features of each supervoxel inside the body.

    Parameters
    ----------
    inputs : path or sequence of paths
        NIfTI, NRRD or MHA files, DICOM directories, directories of cases, or data set tables.
    out : str or Path
        The directory of features.parquet.
    features : sequence of str or parameter objects
        Some of position, histogram, sift, hog and gabor.
    slic : Slic
        The supervoxels.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    csv : bool
        Write features.csv instead.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.features("scans", "features", ["histogram", ct.Hog()])  # doctest: +SKIP
    """
    pipeline, config = (
        CtPipeline(intensity, series, allow_gaps),
        FeatureConfig(slic, resolve_families(features)),
    )
    return Features(pipeline, resolve_paths(inputs), to_path(out), config, csv, options=options)


@public_command
def train(
    datasets: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe = "cascade",
    intensity: Intensity = "auto",
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Train:
    """Train an organ model on labelled scans.

    Parameters
    ----------
    datasets : path or sequence of paths
        nnU-Net, Decathlon or TotalSegmentator directories, or CSV or .xlsx tables with the columns
        image and labels.
    out : str or Path
        The model file to write.
    recipe : {"cascade", "plain"} or Cascade or Plain
        "plain" is a forest on supervoxels, and "cascade" adds two voxel stages.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.train("Dataset001_Heads", "heads.model")  # doctest: +SKIP
    """
    pipeline, recipe = CtPipeline(intensity, series, allow_gaps), resolve_recipe(recipe)
    return Train(pipeline, resolve_paths(datasets), to_path(out), recipe, options=options)


@public_command
def predict(
    inputs: Paths,
    model: str | Path,
    out: str | Path,
    intensity: Literal["auto", "hu"] = "auto",
    *,
    export: ExportFormat | Sequence[ExportFormat] = (),
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Predict:
    """Label the organs in scans.

    Parameters
    ----------
    inputs : path or sequence of paths
        NIfTI, NRRD or MHA files, DICOM directories, directories of cases, or data set tables.
    model : str or Path
        A model file from `ct train` or `ct sweep`.
    out : str or Path
        The directory of <case>.nii.gz, previews/<case>.png and organs.csv.
    intensity : {"auto", "hu"}
        A model for HU refuses scans that are on another scale, unless this is "hu".
    export : sequence of {"seg.nrrd", "dicom-seg"}
        Also write seg.nrrd for 3D Slicer, or dicom-seg for DICOM scans.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.predict("scans", "heads.model", "organs", export=["seg.nrrd"])  # doctest: +SKIP
    """
    formats = [export] if isinstance(export, str) else export
    pipeline = CtPipeline(intensity, series, allow_gaps, formats)
    return Predict(pipeline, resolve_paths(inputs), to_path(out), to_path(model), options=options)


@public_command
def evaluate(
    datasets: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe = "cascade",
    folds: FoldCount | None = None,
    intensity: Intensity = "auto",
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Evaluate:
    """Cross-validate a recipe by patient.

    Parameters
    ----------
    datasets : path or sequence of paths
        nnU-Net, Decathlon or TotalSegmentator directories, or CSV or .xlsx tables with the columns
        image and labels.
    out : str or Path
        The directory of report.html, metrics.json and predictions/.
    recipe : {"cascade", "plain"} or Cascade or Plain
        "plain" is a forest on supervoxels, and "cascade" adds two voxel stages.
    folds : int, optional
        The number of folds. By default those of splits_final.json, or else 5.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.evaluate("Dataset001_Heads", "evaluation", folds=5)  # doctest: +SKIP
    """
    pipeline, recipe = CtPipeline(intensity, series, allow_gaps), resolve_recipe(recipe)
    return Evaluate(pipeline, resolve_paths(datasets), to_path(out), recipe, folds, options=options)


@public_command
def experiment(
    varied: Literal["features", "patients", "trees"],
    datasets: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe | None = None,
    patients: Sequence[CaseCount] = (1, 3),
    folds: FoldCount | None = None,
    intensity: Intensity = "auto",
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Experiment:
    """Compare features, numbers of patients or numbers of trees, as the source does.

    Parameters
    ----------
    varied : {"features", "patients", "trees"}
        What to vary.
    datasets : path or sequence of paths
        nnU-Net, Decathlon or TotalSegmentator directories, or CSV or .xlsx tables with the columns
        image and labels.
    out : str or Path
        The directory of report.html and metrics.json.
    recipe : {"cascade", "plain"} or Cascade or Plain, optional
        By default the plain recipe of the source. Only "patients" also takes the cascade.
    patients : sequence of int
        The numbers of patients to train on, where those are varied.
    folds : int, optional
        The number of folds. By default those of splits_final.json, or else 5.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.experiment("patients", "Dataset001_Heads", "curve", patients=[1, 3, 9])  # doctest: +SKIP
    """
    if not patients:
        raise ParameterError("patients must list at least one number of patients, got none")
    pipeline = CtPipeline(intensity, series, allow_gaps)
    recipe = resolve_recipe(recipe or source_recipe(varied))
    if varied != "patients" and not isinstance(recipe, Plain):
        raise ParameterError(f"the experiment on {varied} is for the plain recipe")
    arguments = pipeline, resolve_paths(datasets), to_path(out), recipe, folds
    return Experiment(*arguments, varied=varied, patient_counts=patients, options=options)


@public_command
def sweep(
    datasets: Paths,
    out: str | Path,
    over: Over,
    recipe: RecipeName | Recipe = "cascade",
    folds: FoldCount | None = None,
    inner_folds: FoldCount | None = None,
    random: CandidateCount | None = None,
    seed: Seed = 0,
    intensity: Intensity = "auto",
    *,
    series: int | str | None = None,
    allow_gaps: bool = False,
    **options: Unpack[Options],
) -> Sweep:
    """Rank variants of a recipe by mean Dice, and train the best on all cases.

    Parameters
    ----------
    datasets : path or sequence of paths
        nnU-Net, Decathlon or TotalSegmentator directories, or CSV or .xlsx tables with the columns
        image and labels.
    out : str or Path
        The directory of model, ranking.csv, metrics.json and report.html.
    over : mapping
        Dotted paths in the recipe, each with a list of values or, with `random`, a range.
    recipe : {"cascade", "plain"} or Cascade or Plain
        "plain" is a forest on supervoxels, and "cascade" adds two voxel stages.
    folds : int, optional
        The number of folds. By default those of splits_final.json, or else 5.
    inner_folds : int, optional
        The folds that select a candidate within each training set. By default the other folds.
    random : int, optional
        Draw this many candidates, instead of trying every combination.
    seed : int
        The seed of those draws.
    intensity : {"auto", "hu", "normalise"}
        Take values as HU, or normalise each scan. "auto" decides from the values.
    series : int or str, optional
        The series to read from each DICOM directory: its number, UID or description.
    allow_gaps : bool
        Interpolate across missing DICOM slices.

    Examples
    --------
    >>> ct.sweep("Dataset001_Heads", "sweep", {"forest.trees": [16, 32]})  # doctest: +SKIP
    """
    pipeline, recipe = CtPipeline(intensity, series, allow_gaps), resolve_recipe(recipe)
    arguments = recipe, over, folds, inner_folds, random, seed, None
    return Sweep(pipeline, resolve_paths(datasets), to_path(out), *arguments, options=options)
