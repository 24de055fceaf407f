"""The cascade's tasks.

In training, a case runs the earlier stages again for each new one. That costs little, and between
stages the cluster holds nothing but a bounded number of rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.ct.examples import Example, Organs
from voxmill.jobs.ct.measuring import Measured
from voxmill.jobs.ct.recipe import OrganModel
from voxmill.jobs.ct.scenes import classes_in_scene, load_scene
from voxmill.jobs.gpu_tasks import falling_back
from voxmill.jobs.models import StoredModel
from voxmill.kernels.cascade import stages
from voxmill.kernels.cascade.clouds import Clouds
from voxmill.kernels.cascade.decision import Decision, decide
from voxmill.kernels.cascade.layout import Layout
from voxmill.kernels.cascade.scene import Scene, SupervoxelFeatures, widths
from voxmill.kernels.cascade.stages import Folded, VoxelModel
from voxmill.kernels.cascade.voxel_features import REACH, Appearance, VoxelFeatures
from voxmill.kernels.cascade.voxel_models import Fit, VoxelRows, fit_extent, fit_outline, fit_whole
from voxmill.kernels.learning.boosting import Boosting
from voxmill.kernels.learning.forests import Rows
from voxmill.kernels.learning.trees import Trees
from voxmill.kernels.volume.blocks import Box
from voxmill.parameters import from_json
from voxmill.storage.arrays import StoredArray
from voxmill.storage.store import Record

SUPERVOXELS = "supervoxels"
VOXEL_STAGES = ("first voxel stage", "second voxel stage")
# At each stage, how an organ's ensembles are fitted, by how their names end.
_EXTENT = "/extent"
FITS: dict[str, dict[str, Fit]] = {
    VOXEL_STAGES[0]: {"": fit_whole},
    VOXEL_STAGES[1]: {"": fit_outline, _EXTENT: fit_extent},
}
# How many inner folds give each stage's out-of-fold predictions. The last stage needs none.
FOLDS = {SUPERVOXELS: 4, VOXEL_STAGES[0]: 2, VOXEL_STAGES[1]: 1}
# In working voxels, how much further off a stage's input is on new patients than in training.
_DOUBT = dict(zip(VOXEL_STAGES, (0.5, 0.0), strict=True))
# Shares of an organ's usual peak at the supervoxel stage.
_FAINTEST, _CLEAR = 0.15, 0.6
# What the voxel stages must reach for a faint organ. Older models are bolder.
_SURE, _SURE_WITHOUT_EXTENTS = 0.8, 0.9

RowsByLeader = dict[int, list[VoxelRows]]


@dataclass(frozen=True)
class Lesson:
    """A training case."""

    example: Example
    organs: Organs
    measured: Measured
    overlaps: StoredArray
    folds: Mapping[str, int]
    """For each stage, the inner fold that does not learn from this case."""
    seed: tuple[int, int]

    def rng(self, stage: str) -> np.random.Generator:
        return np.random.default_rng([*self.seed, *stage.encode()])

    @property
    def name(self) -> str:
        return self.example.name


@dataclass(frozen=True)
class Fitted:
    """The stages that have been fitted so far."""

    layout: Layout
    folds: Mapping[str, int]
    trees: Mapping[str, Trees]

    @classmethod
    def of(cls, stored: StoredModel[OrganModel]) -> "Fitted":
        model = stored.load()
        return cls(layout_of(model.head.learnt), model.head.learnt["folds"], model.trees)

    @property
    def has_extents(self) -> bool:
        """Models of version 0.1.0 have none, and their second voxel stage sees less far."""
        return any(name.endswith(_EXTENT) for name in self.trees)

    def on(self, device: str) -> "Fitted":
        return replace(self, trees={name: trees.on(device) for name, trees in self.trees.items()})

    def forest(self, fold: int | None = None) -> Folded:
        return Folded(self.trees[SUPERVOXELS], self.folds[SUPERVOXELS], fold)

    def voxel_models(self, stage: str, fold: int | None = None) -> dict[int, VoxelModel]:
        def folded(leader: int, part: str) -> Folded | None:
            trees = self.trees.get(f"{stage}/{leader}{part}")
            return Folded(trees, self.folds[stage], fold) if trees else None

        return {
            leader: VoxelModel(outline, folded(leader, _EXTENT))
            for leader in self.layout.leaders
            if (outline := folded(leader, ""))
        }


def layout_of(learnt: Record) -> Layout:
    return from_json(Layout, learnt["layout"])


@falling_back
def sample_supervoxels(device: str, lesson: Lesson, layout: Layout, count: int) -> Rows:
    scene = load_scene(lesson.measured, layout)
    if not scene.body.any():
        raise InputError(lesson.example.scan.path, "shows no body to learn from: it is all air")
    layers = lesson.measured.layers()
    overlaps = np.concatenate(
        [lesson.overlaps.read(e.slices)[scene.body[e.slices]] for e in layers]
    )
    known, rng = lesson.example.known(lesson.organs), lesson.rng(SUPERVOXELS)
    return stages.supervoxel_rows(
        scene, _supervoxel_features(device, scene, layout), layout, overlaps, known, count, rng
    )


def supervoxel_widths(lesson: Lesson, layout: Layout) -> dict[str, int]:
    return widths(
        _supervoxel_features("cpu", load_scene(lesson.measured, layout), layout)(slice(1), (False,))
    )


@falling_back
def sample_voxels(
    device: str, lesson: Lesson, fitted: Fitted, stage: str, count: int
) -> RowsByLeader:
    layout, fitted = fitted.layout, fitted.on(device)
    scene = load_scene(lesson.measured, layout)
    classes = classes_in_scene(lesson.example, lesson.organs, scene)
    features = _supervoxel_features(device, scene, layout)
    forest = fitted.forest(lesson.folds[SUPERVOXELS])
    clouds = stages.classify_supervoxels(scene, features, layout, forest, layout.organs)
    # An organ that the other folds never saw has to be found by trees that saw this case.
    if lost := sorted(set(np.flatnonzero(np.bincount(classes.ravel())).tolist()) - {0, *clouds}):
        clouds |= stages.classify_supervoxels(
            scene, features, layout, replace(forest, fold=None), lost
        )
    if not clouds:
        return {}
    first = VOXEL_STAGES[0]
    appearance = _appearance(device, scene, layout, clouds)
    if stage != first:
        voxels = VoxelFeatures(scene, appearance, clouds)
        models = fitted.voxel_models(first, lesson.folds[first])
        if not (clouds := stages.classify_voxels(scene, voxels, clouds, layout, models)):
            return {}
    voxels = VoxelFeatures(scene, appearance, clouds)
    known, rng = lesson.example.known(lesson.organs), lesson.rng(stage)
    return stages.voxel_rows(voxels, clouds, layout, classes, known, count, rng, _DOUBT[stage])


def voxel_widths(cases: Sequence[RowsByLeader]) -> dict[int, dict[str, int]]:
    """The feature families of each leader that has anything to learn from."""
    found = {
        k: rows.widths
        for case in cases
        for k, parts in case.items()
        for rows in parts
        if rows.inside.any()
    }
    return dict(sorted(found.items()))


def usual_peaks(cases: Sequence[RowsByLeader], fitted: Fitted) -> list[float]:
    """For each class, the supervoxel probability that it usually reaches where it is present."""
    usual = []
    for organ in range(len(fitted.layout.partners)):
        parts = [rows for case in cases for rows in case.get(fitted.layout.leader_of(organ), [])]
        peaks = [rows.peak for rows in parts if rows.inside.any()]
        usual.append(round(float(np.median(peaks or [1])), 4))
    return usual


def fit_voxels(
    cases: Sequence[RowsByLeader],
    leader: int,
    fit: Fit,
    used: Sequence[bool],
    params: Boosting,
    seed: int,
) -> Trees:
    chosen = [
        rows for case, use in zip(cases, used, strict=True) if use for rows in case.get(leader, [])
    ]
    if not any(rows.inside.any() for rows in chosen):
        chosen = [rows for case in cases for rows in case.get(leader, [])]
    return fit(chosen, params, seed)


@falling_back
def find_organs(device: str, scene: Scene, model: StoredModel[OrganModel]) -> Clouds:
    fitted = Fitted.of(model).on(device)
    layout = fitted.layout
    features = _supervoxel_features(device, scene, layout)
    clouds = stages.classify_supervoxels(scene, features, layout, fitted.forest(), layout.organs)
    return _reaching(clouds, model, _FAINTEST)


@falling_back
def refine_organs(
    device: str,
    scene: Scene,
    model: StoredModel[OrganModel],
    stage: str,
    found: list[Clouds],
    part: int,
    parts: int,
) -> Clouds:
    """One voxel stage, for a share of the organs."""
    fitted, clouds = Fitted.of(model).on(device), _merged(found)
    by_size = sorted(clouds, key=lambda organ: -clouds[organ].candidates.sum())
    # Dealt back and forth, so that the shares are about equal.
    turns = itertools.cycle([*range(parts), *reversed(range(parts))])
    own = {organ: clouds[organ] for organ in by_size if next(turns) == part}
    if not own:
        return {}
    appearance = _appearance(device, scene, fitted.layout, clouds)
    wide = stage == VOXEL_STAGES[0] or fitted.has_extents
    features = VoxelFeatures(scene, appearance, clouds, wide)
    return stages.classify_voxels(scene, features, own, fitted.layout, fitted.voxel_models(stage))


def conclude(
    scene: Scene, model: StoredModel[OrganModel], first: list[Clouds], last: list[Clouds]
) -> Decision:
    """The voxel stages have only seen organs that are there, and make something of any hint.

    So an organ that the supervoxels show faintly is kept only if those stages are sure of it.
    """
    fitted = Fitted.of(model)
    clear = _reaching(_merged(first), model, _CLEAR)
    sure = _SURE if fitted.has_extents else _SURE_WITHOUT_EXTENTS
    kept = {
        k: cloud
        for k, cloud in _merged(last).items()
        if k in clear or fitted.layout.scarce[k] or cloud.shares.max() >= sure
    }
    return decide(scene, fitted.layout, kept)


def _reaching(clouds: Clouds, model: StoredModel[OrganModel], share: float) -> Clouds:
    usual = model.load().head.learnt["usual_peaks"]
    return {k: cloud for k, cloud in clouds.items() if cloud.shares.max() >= share * usual[k]}


def _merged(found: list[Clouds]) -> Clouds:
    return dict(sorted((item for part in found for item in part.items()), key=lambda item: item[0]))


def _supervoxel_features(device: str, scene: Scene, layout: Layout) -> SupervoxelFeatures:
    return SupervoxelFeatures(scene, layout, scene.image.on(device))


def _appearance(device: str, scene: Scene, layout: Layout, clouds: Clouds) -> Appearance:
    reach = np.ceil(REACH * layout.far_mm / scene.image.spacing_mm).astype(int)
    box = Box.holding([cloud.box for cloud in clouds.values()]).grown(reach, scene.regions.shape)
    return Appearance(scene.part(box).on(device), layout)
