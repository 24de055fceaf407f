import io
import json
import zipfile

import numpy as np
import pytest

from voxmill import audio, ct, force
from voxmill.errors import InputError
from voxmill.jobs import models
from voxmill.jobs.audio.model import AudioModel
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.force.model import ForceModel

SMALL = audio.Recipe(recogniser=audio.Recogniser(mixtures=1, iterations=1, adaptation_passes=0))


@pytest.fixture(params=["force", "audio", "ct"])
def trained(request, phantoms, tmp_path, options):
    """A model's class and its file's bytes."""
    path = tmp_path / "model"
    if request.param == "force":
        force.train(force.simulate(tmp_path, 8), path, **options)
        return ForceModel, path.read_bytes()
    if request.param == "audio":
        audio.train(audio.simulate(tmp_path, 2, 2, 5, **options).outputs, path, SMALL, **options)
        return AudioModel, path.read_bytes()
    ct.train(phantoms, path, ct.Plain(features=["position"], forest=ct.Forest(trees=2)), **options)
    return OrganModel, path.read_bytes()


def changed_members(content, rng):
    """Archives with sound checksums, in each of which one member is missing or cut."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    description = json.loads(members["model.json"])
    changes = [("model.json", json.dumps({**description, key: []})) for key in ("format", "kind")]
    for name in ["model.json", *rng.choice(list(members), 5)]:
        changes += [(name, None), (name, members[name][:-8])]
    for name, new in changes:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for member, value in {**members, name: new}.items():
                if value is not None:
                    archive.writestr(member, value)
        yield packed.getvalue()


def test_a_damaged_model_is_refused(trained):
    (model, whole), rng = trained, np.random.default_rng(0)
    for content in [b"", whole[:100], whole[:-1], *changed_members(whole, rng)]:
        with pytest.raises(InputError, match=r"^name: "):
            model.from_bytes(content, "name")
    refused = 0
    for at in rng.integers(len(whole), size=30):
        content = bytearray(whole)
        content[at] ^= 1 << rng.integers(8)
        try:
            # Some bits, such as those of a member's date, mean nothing.
            assert model.from_bytes(bytes(content), "name").to_bytes() == whole
        except InputError:
            refused += 1
    assert refused > 15


def test_a_damaged_copy_in_the_store_is_replaced(phantoms, tmp_path, threaded_client):
    options = {"client": threaded_client, "store": tmp_path / "store"}
    recipe = ct.Plain(features=["position"], forest=ct.Forest(trees=2))
    [model] = ct.train(phantoms, tmp_path / "model", recipe, **options).outputs
    first, second, *_ = sorted(phantoms.glob("imagesTr/*.nii.gz"))
    ct.predict(first, model, tmp_path / "out", **options)
    [copy] = options["store"].glob("given-models/*/model.npz")
    copy.write_bytes(bytes(copy.stat().st_size))
    # As in a new worker process.
    models._load_cached.cache_clear()
    assert not ct.predict(second, model, tmp_path / "out", **options).failures
    assert copy.read_bytes() == model.read_bytes()
