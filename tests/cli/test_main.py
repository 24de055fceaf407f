import json
import subprocess
import sys

import pytest

from tests.jobs.files import compute_dice, read_image, write_image
from voxmill.cli.main import main
from voxmill.jobs.audio.model import METHODS
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.kernels.audio.brushing import ARCHITECTURES
from voxmill.kernels.volume.phantoms import phantom


@pytest.fixture
def voxmill(scheduler_address, tmp_path, monkeypatch, capsys):
    """Runs a command against the shared scheduler. Returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        status = main([*command.split(), "--scheduler", scheduler_address])
        return status, *capsys.readouterr()

    return run_command


def test_train_and_predict_with_one_truncated_scan(voxmill, tmp_path):
    write_phantom(tmp_path / "set", 0)
    status, output, messages = voxmill(
        "ct train set --out model --features position,histogram --trees 9"
    )
    assert (status, output) == (0, f"{tmp_path / 'model'}\n")
    assert messages.startswith("Dashboard: http://127.0.0.1:")

    write_image(tmp_path / "good.nii.gz", phantom(9)[0])
    (tmp_path / "truncated.nii.gz").write_bytes((tmp_path / "good.nii.gz").read_bytes()[:5000])
    status, output, messages = voxmill(
        "ct predict truncated.nii.gz good.nii.gz --model model --out out --json"
    )
    assert (status, list(json.loads(output)["failures"])) == (1, ["truncated"])
    assert messages.count("truncated.nii.gz") == 1
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["good.nii.gz"]
    assert compute_dice(read_image("out/good.nii.gz"), phantom(9)[1], 3) > 0.9


def test_shared_failure_cause_is_printed_once(voxmill, tmp_path):
    for name in "abcdef":
        (tmp_path / f"{name}.nii").touch()
    status, _, messages = voxmill("ct features . --out out")
    assert status == 2
    assert messages.endswith("a.nii: the file is empty (and the same for b, c, d, e, f)\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ct supervoxels missing.nii --out a.nii", "missing.nii: no such file"),
        ("ct supervoxels notes.txt --out a.png", "must end in .nii.gz or .nii"),
        ("ct supervoxels notes.txt --out a.nii --size-mm -1", "size_mm must be a number from 0.02"),
        ("ct supervoxels notes.txt --out notes.txt/a.nii", "is not a writable directory"),
        ("ct supervoxels notes.txt --out a.nii --store notes.txt", "cannot be used as a store"),
        ("ct features notes.txt --out a --features sift,surf", "must be one of position"),
        ("ct train . --out model", "not a data set"),
        ("ct predict notes.txt --model notes.txt --out a", "not a voxmill model"),
        ("ct predict notes.txt --model nowhere --out a", "nowhere: no such file"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_2(command, cause, voxmill, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    status, output, messages = voxmill(command)
    (message,) = [line for line in messages.splitlines() if not line.startswith("Dashboard")]
    assert (status, output) == (2, "")
    assert cause in message


def test_demo_runs_on_its_own_cluster_and_writes_overlays(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "voxmill", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1] == str(tmp_path / "demo-output/report.html")
    assert "Traceback" not in process.stderr
    page = (tmp_path / "demo-output/report.html").read_text()
    assert "synthetic" in page
    assert page.count("data:image/png") >= 3

    jobs = json.loads((tmp_path / "demo-output/metrics.json").read_text())["jobs"]
    assert jobs["organs"]["metrics"]["mean_dice"] > 0.6
    recognition = jobs["brushing"]["metrics"]["recognition"]["HMM-7"]
    assert recognition["commonest_class_percent"] < recognition["frames_right_percent"] < 70
    ratios = jobs["brushing"]["metrics"]["error_ratio_percent"]
    assert {name: tuple(ratios[name]) for name in ratios} == dict.fromkeys(ARCHITECTURES, METHODS)
    assert ratios["IOxFB"]["SHMM-100"] < ratios["IOxFB"]["Avg"]
    assert jobs["new-removals"]["cases"] == 8
