"""For each kind of data: its commands, and which config fields are options."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from voxmill.errors import ParameterError

_LEARNING_VERBS = ("train", "evaluate", "experiment", "sweep")
_NUMBA_PRELOAD = "voxmill.jobs.preload"
_ZARR_PRELOAD = "voxmill.storage.store.zarr_io"


class Kind:
    """A kind's command line. The base class has no config options."""

    summary: ClassVar[str] = ""
    verbs: ClassVar[Sequence[str]] = ("features", "train", "predict", "evaluate")
    field_paths: ClassVar[Sequence[str]] = ()
    """The config fields that are options, in each function that has them."""
    rules: ClassVar[Mapping[str, str]] = {}
    """What `apply_rules` does, by the path of the option, for `--help`."""
    preload: ClassVar[Sequence[str]] = ()
    """Modules that its tasks import on first use."""
    learning_preload: ClassVar[Sequence[str]] = ()

    def get_paths(self, verb: str) -> Sequence[str]:
        """Return the `field_paths` that have an effect on `verb`."""
        return self.field_paths

    def apply_rules(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values`, by path, with those that the given options imply."""
        return values


class _Ct(Kind):
    summary = "Organs in CT volumes."
    verbs = ("supervoxels", *Kind.verbs, "experiment")
    field_paths = (
        "slic.size_mm",
        "recipe.slic.size_mm",
        "recipe.features",
        "recipe.forest.trees",
        "recipe.forest.seed",
    )
    rules: ClassVar = {"recipe.features": "--features implies --recipe plain."}
    preload = (_NUMBA_PRELOAD, _ZARR_PRELOAD, "nibabel")
    learning_preload = ("scipy.ndimage",)

    def apply_rules(self, values: dict[str, Any]) -> dict[str, Any]:
        if "recipe.features" in values and values.setdefault("recipe.name", "plain") != "plain":
            raise ParameterError("--features is for --recipe plain: the cascade has its own")
        if "varied" not in values:
            return values
        if "patients" in values and values["varied"] != "patients":
            raise ParameterError("--patients is for the experiment on patients")
        from voxmill.jobs.ct import source_recipe

        return values | {"recipe": source_recipe(values["varied"])}


class _Audio(Kind):
    summary = "Tooth brushing, or other classes, from sound."
    field_paths = (
        "mfcc.rate_hz",
        "mfcc.window_ms",
        "mfcc.hop_ms",
        "recipe.mfcc.rate_hz",
        "recipe.mfcc.window_ms",
        "recipe.mfcc.hop_ms",
        "recipe.recogniser.states",
        "recipe.recogniser.event_states",
        "recipe.recogniser.mixtures",
        "recipe.recogniser.iterations",
        "recipe.recogniser.switch_penalty",
        "recipe.recogniser.adaptation_passes",
        "recipe.scoring.inner_folds",
    )
    rules: ClassVar = {
        "mfcc.hop_ms": "--hop-ms defaults to half of --window-ms.",
        "recipe.mfcc.hop_ms": "--hop-ms defaults to half of --window-ms.",
        "recipe.mfcc.rate_hz": "Without --rate-hz, a file of a lower rate lowers the default.",
    }
    preload = ("av", "scipy.fft", _NUMBA_PRELOAD)
    learning_preload = ("voxmill.kernels.audio.gmmhmm", "sklearn.svm")

    def apply_rules(self, values: dict[str, Any]) -> dict[str, Any]:
        for prefix in ("mfcc", "recipe.mfcc"):
            if f"{prefix}.window_ms" in values:
                values.setdefault(f"{prefix}.hop_ms", values[f"{prefix}.window_ms"] / 2)
        if "recipe.mfcc.rate_hz" in values:
            values["recipe.lower_rate"] = False
        return values


class _Force(Kind):
    summary = "Tooth removals and other force, torque and movement recordings."
    field_paths = (
        "recipe.tare_s",
        "recipe.classifier",
        "reading.columns",
        "reading.pose_columns",
        "reading.units",
        "reading.decimal_mark",
        "reading.tooth_numbering",
        "reading.rate_hz",
        "reading.pose_rate_hz",
        "reading.quaternion",
        "reading.max_gap_s",
        "reading.pose",
    )
    preload = ("scipy.fft", "pyarrow.parquet", _NUMBA_PRELOAD, _ZARR_PRELOAD)
    learning_preload = ("sklearn.linear_model", "sklearn.tree")

    def get_paths(self, verb: str) -> Sequence[str]:
        unused = "recipe.classifier" if verb == "features" else None
        return [path for path in self.field_paths if path != unused]


KINDS = {"ct": _Ct(), "audio": _Audio(), "force": _Force()}


def get_preload(kind: str, verb: str) -> list[str]:
    """Return the modules that a command's local workers import once, before they are forked."""
    modules = [f"voxmill.jobs.{kind}", *KINDS[kind].preload]
    if (kind, verb) == ("audio", "features"):
        modules.remove(_NUMBA_PRELOAD)
    return [*modules, *(KINDS[kind].learning_preload if verb in _LEARNING_VERBS else ())]
