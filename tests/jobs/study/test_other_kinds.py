"""A study runs a fourth kind of data, given only its name."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Unpack

from tests.jobs.thermometers import Recipe, ThermometerPipeline
from voxmill import study
from voxmill.cluster.clients import local_cluster
from voxmill.jobs.commands import Predict, Train
from voxmill.jobs.options import Options, Paths, resolve_paths
from voxmill.jobs.runner import public_command

STUDY = """
[jobs.threshold]
command = "fever train"
datasets = "patients"
recipe.offset_celsius = 0.5

[jobs.diagnoses]
command = "fever predict"
inputs = "patients"
model_from = "threshold"
"""


@public_command
def train(datasets: Paths, out: str | Path, recipe: Recipe, **options: Unpack[Options]) -> Train:
    return Train(ThermometerPipeline(), resolve_paths(datasets), Path(out), recipe, options=options)


@public_command
def predict(
    inputs: Paths, model: str | Path, out: str | Path, **options: Unpack[Options]
) -> Predict:
    paths = resolve_paths(inputs)
    return Predict(ThermometerPipeline(), paths, Path(out), Path(model), options=options)


def test_fourth_kind_is_projected_run_and_skipped(tmp_path, monkeypatch):
    module = SimpleNamespace(train=train, predict=predict)
    monkeypatch.setitem(sys.modules, "voxmill.jobs.fever.commands", module)
    monkeypatch.setattr("voxmill.jobs.study.parsing.KINDS", ("fever",))
    for name, celsius in {"fever/a": 40, "healthy/b": 36}.items():
        (tmp_path / "patients" / name).parent.mkdir(parents=True)
        (tmp_path / "patients" / f"{name}.txt").write_text(str(celsius))
    (tmp_path / "study.toml").write_text(STUDY)
    arguments, store = (tmp_path / "study.toml", tmp_path / "out"), tmp_path / "store"

    # The workers are threads of this process, so that they see the module.
    with local_cluster(processes=False, device="cpu") as client:
        trainer, predictor = study.dry_run(*arguments, client=client, store=store).jobs
        assert trainer.needs.tasks == {"fit": 1, "train a model": 1}
        assert (predictor.cases, predictor.waits_for) == (2, "threshold")

        assert not study.run(*arguments, client=client, store=store).failures
        assert (tmp_path / "out/threshold/model").read_text() == "38.5"
        assert all(
            job.unchanged for job in study.dry_run(*arguments, client=client, store=store).jobs
        )
