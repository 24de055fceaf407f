"""The manual's examples run, its links lead somewhere, and the docstrings' examples hold."""

import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pytest

import voxmill.kernels
from tests.storage.ct.dicom_writer import write_series
from voxmill import audio, force
from voxmill.cli import commands
from voxmill.cli.main import main
from voxmill.cluster import clients
from voxmill.kernels.volume.phantoms import phantom
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.nifti import write_nifti

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(?:^|^\$ |^\w+=\S+ |&& )voxmill (.*)", re.MULTILINE)
# A block that has any of these is only parsed. tests/gpu runs the one with CuPy.
ELSEWHERE = re.compile(r"--scheduler|s3://|--device gpu|import cupy")


def blocks_of(page):
    return BLOCK.findall((ROOT / page).read_text("utf-8"))


def commands_in(code):
    lines = COMMAND.findall(code.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def runs_here(language, code):
    runnable = language in ("python", "toml") or (language == "sh" and commands_in(code))
    return runnable and not ELSEWHERE.search(code)


def write_scans(directory):
    """Phantoms that are shrunk to a few hundred supervoxels."""
    affine = np.diag([3, 3, 3, 1])[[2, 1, 0, 3]]
    for name in ("scans", "contours", "phantoms/imagesTr", "phantoms/labelsTr"):
        (directory / name).mkdir(parents=True)
    for seed, name in enumerate("ab"):
        scan, labels = phantom(seed, (16, 20, 24), (14, 11, 11))
        for voxels, paths in [
            (scan, [f"scans/{name}", f"phantoms/imagesTr/{name}_0000", "scan"]),
            (np.minimum(labels, 2), [f"contours/{name}", f"phantoms/labelsTr/{name}"]),
        ]:
            grid = Grid(voxels.shape, affine)
            for path in paths:
                write_nifti(directory / f"{path}.nii.gz", grid, voxels.dtype, [voxels])
    write_series(directory / "dicom-folder", scan, affine)
    [table] = [code for language, code in blocks_of("docs/ct.md") if language == "csv"]
    (directory / "patients.csv").write_text(table)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, client):
    """Tiny synthetic files under the names that the examples use, and beside them one store."""
    directory = tmp_path_factory.mktemp("manual") / "files"
    write_scans(directory)
    force.simulate(directory / "extractions", 56)
    shutil.copytree(directory / "extractions", directory / "removals")
    audio.simulate(
        directory / "recordings", 2, 2, 10, client=client, store=directory.parent / "store"
    )
    (directory / "recordings/synthetic.csv").unlink()
    rows = [f"recordings/synthetic-0{n}-1.wav,{n},recordings/synthetic-0{n}-1.txt" for n in (1, 2)]
    (directory / "sessions.csv").write_text("\n".join(["file,user,labels", *rows]))
    return directory


@pytest.mark.parametrize("page", [p for p in PAGES if any(runs_here(*b) for b in blocks_of(p))])
def test_the_examples_run(page, lab, client, tmp_path, monkeypatch, caplog):
    """In order and in one folder, where a TOML block becomes `study.toml`."""
    monkeypatch.chdir(shutil.copytree(lab, tmp_path / "lab"))
    Path("voxmill-store").symlink_to(lab.parent / "store")
    shared = create_autospec(clients.local_cluster, return_value=nullcontext(client))
    for module in (clients, commands):
        monkeypatch.setattr(module, "local_cluster", shared)

    for language, code in (block for block in blocks_of(page) if runs_here(*block)):
        if language == "python":
            with client.as_current():
                exec(compile(code, page, "exec"), {"__name__": "__main__"})
        elif language == "toml":
            Path("study.toml").write_text(code, "utf-8")
            assert main(["run", "study.toml", "--out", "results"]) == 0, code
        else:
            for command in commands_in(code):
                assert main(command) == 0, command
    assert "Failed:" not in caplog.text


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_that_cannot_run_here_parse(page):
    for language, code in (block for block in blocks_of(page) if not runs_here(*block)):
        assert language != "toml", "a study in the manual has to run"
        if language == "python":
            compile(code, page, "exec")
        for command in commands_in(code):
            commands.build_parser().parse_args(command)


def prose_of(path):
    return BLOCK.sub("", path.read_text("utf-8"))


def links_of(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_the_links_resolve(page):
    for target, anchor in links_of(ROOT / page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked] == []


def test_the_kernels_docstring_examples_hold():
    modules = pkgutil.walk_packages(voxmill.kernels.__path__, "voxmill.kernels.")
    names = [module.name for module in modules if "cupy" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)
