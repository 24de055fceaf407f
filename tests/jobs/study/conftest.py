import shutil
import time

import pytest

from tests.jobs.study.workspace import STUDY, Workspace
from voxmill import audio, ct, force, study
from voxmill.jobs.ct.phantom_files import write_phantom


@pytest.fixture(scope="session")
def reference(client, tmp_path_factory):
    """A study of all three kinds on synthetic data, with the outputs of a clean run."""
    directory = tmp_path_factory.mktemp("reference")
    options = {"client": client, "store": directory / "store"}
    for seed in range(4):
        write_phantom(directory / "data/phantoms", seed)
    recipe = ct.Plain(forest=ct.Forest(trees=4))
    ct.train(directory / "data/phantoms", directory / "data/model", recipe, **options)
    audio.simulate(directory / "data/sessions", sessions=4, users=2, seconds=30, **options)
    force.simulate(directory / "data/removals", 24)
    (directory / "study.toml").write_text(STUDY)
    assert not study.run(directory / "study.toml", directory / "out", **options).failures
    return Workspace(directory, client)


@pytest.fixture
def workspace(reference, client, tmp_path):
    """A copy of the study and its data, that has not run."""
    shutil.copytree(reference.directory / "data", tmp_path / "data")
    shutil.copy(reference.study, tmp_path)
    with Workspace(tmp_path, client) as copy:
        yield copy


@pytest.fixture
def stable_workspace(workspace):
    """A file's fingerprint is trusted only once it is two seconds old."""
    time.sleep(2.1)
    return workspace
