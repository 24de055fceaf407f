import json
import shutil

import pytest

from benchmarks.processes import run_voxmill
from tests.jobs.study.workspace import STUDY
from voxmill import store, study
from voxmill.cli.main import main
from voxmill.errors import InputError, NothingDoneError
from voxmill.jobs.runner import open_runner
from voxmill.jobs.study.manifests import UNREADABLE, JobManifest, JobSnapshot, take_snapshot
from voxmill.jobs.study.parsing import parse_study


def project_jobs(workspace):
    plan = study.dry_run(
        workspace.study, workspace.out, client=workspace.client, store=workspace.store
    )
    return {job.name: job for job in plan.jobs}


def test_rerun_skips_unchanged_jobs(stable_workspace):
    workspace = stable_workspace
    first = workspace.run()
    report = (workspace.out / "report.html").read_bytes()
    assert workspace.run() == first
    assert {job.state for job in workspace.get_job_statuses().values()} == {"unchanged"}
    assert (workspace.out / "report.html").read_bytes() == report

    (workspace.out / "sounds/features.parquet").unlink()
    workspace.study.write_text(STUDY.replace('"force train"', '"force train"\nrecipe.tare_s = 0.1'))
    workspace.run()
    states = {name: job.state for name, job in workspace.get_job_statuses().items()}
    assert states == {**dict.fromkeys(states, "done"), "organs": "unchanged"}


def test_report_has_parameters_hashes_and_versions(reference):
    jobs = reference.read_metrics()["jobs"]
    assert jobs["classifier"]["parameters"]["seed"] == 0
    assert jobs["sounds"]["parameters"]["mfcc"]["window_ms"] == 50
    assert len(set(jobs["organs"]["inputs"].values())) == 5
    page = (reference.out / "report.html").read_text()
    assert jobs["organs"]["inputs"]["data/model"] in page
    assert jobs["organs"]["versions"]["numpy"] in page
    assert "model_from = &#34;classifier&#34;" in page


def test_failed_job_fails_only_its_dependents(workspace, reference):
    (workspace.directory / "data/removals/dataset.csv").write_text("file,tooth\nmissing.csv,11\n")
    assert list(workspace.run().failures) == ["classifier", "removals"]
    assert "classifier failed" in workspace.get_job_statuses()["removals"].error
    assert workspace.read_outputs().items() <= reference.read_outputs().items()
    assert "2 jobs failed" in (workspace.out / "report.html").read_text()


def test_stale_outputs_of_failed_job_are_flagged(workspace, capsys):
    workspace.study.write_text(STUDY[STUDY.index("[jobs.classifier]") :])
    workspace.run()
    for file in workspace.directory.glob("data/removals/synthetic_*.csv"):
        file.write_text("<b>")
    with pytest.raises(NothingDoneError):
        workspace.run()
    page = (workspace.out / "report.html").read_text()
    assert "2 jobs failed" in page and "<b>" not in page
    classifier, removals = workspace.get_job_statuses().values()
    assert classifier.error.startswith("24 failures left nothing to do")
    assert f"{workspace.out / 'removals'} is from an earlier run" in removals.error
    assert main(["status", str(workspace.out)]) == 1
    assert classifier.error in capsys.readouterr().out


def test_outputs_of_removed_and_changed_jobs_are_listed(workspace):
    workspace.study.write_text(STUDY[STUDY.index("[jobs.classifier]") :])
    workspace.run()
    assert not (workspace.out / "earlier-outputs.csv").exists()
    workspace.study.write_text(
        '[jobs.classifier]\ncommand = "force features"\ninputs = "data/removals"'
    )
    workspace.run()
    rows = (workspace.out / "earlier-outputs.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ['"classifier/model"', '"removals/"']


def test_study_outputs_are_never_inputs(workspace):
    workspace.study.write_text(
        STUDY.replace('model_from = "classifier"', 'model = "out/classifier/model"')
    )
    with pytest.raises(InputError, match='use model_from = "classifier"'):
        workspace.run()
    workspace.study.write_text(STUDY.replace('"data/sessions"', '"data/../out"'))
    with pytest.raises(InputError, match="contains --out"):
        workspace.run()

    workspace.study.write_text('[jobs.sounds]\ncommand = "audio features"\ninputs = "**/*.wav"')
    (workspace.out / "sounds").mkdir(parents=True)
    for stray_name in ("out/sounds/a.wav", "data/._a.wav"):
        (workspace.directory / stray_name).write_text("no sound")
    assert project_jobs(workspace)["sounds"].cases == 4


def test_missing_path_is_rejected_before_any_job(workspace):
    workspace.study.write_text(STUDY.replace("data/model", "data/modle"))
    with pytest.raises(InputError, match=r"jobs\.organs\.model: .*modle does not exist"):
        workspace.run()
    assert not workspace.out.exists()


def test_dry_run_reports_cached_results_and_writes_nothing(workspace):
    projections = project_jobs(workspace)
    assert not workspace.out.exists() and not workspace.store.exists()
    assert [job.cases for job in projections.values()] == [4, 4, 24, 24]
    assert projections["organs"].needs.tasks["ct supervoxels"] == 4

    workspace.run()
    assert all(job.unchanged for job in project_jobs(workspace).values())
    projected = sum(job.needs.disk_bytes for job in projections.values())
    used_bytes = sum(stage.bytes for stage in store.usage(workspace.store).values())
    assert used_bytes < projected < 5 * used_bytes

    workspace.out = workspace.directory / "elsewhere"
    store.prune(workspace.store, stages=["organ-maps", "force-models"])
    before = store.usage(workspace.store).keys()
    projections = project_jobs(workspace)
    assert projections["organs"].stored.items() >= {"scans": [4, 4], "organ-maps": [0, 4]}.items()
    assert projections["classifier"].stored["force-features"][0] > 0
    assert not workspace.out.exists() and store.usage(workspace.store).keys() == before


def test_dry_run_counts_stored_recordings_and_reports_failures(workspace):
    workspace.study.write_text(STUDY[STUDY.index("[jobs.sounds]") :])
    workspace.run()
    shutil.move(workspace.store, workspace.directory / "away")
    assert all(job.unchanged for job in project_jobs(workspace).values())
    assert not workspace.store.exists()

    shutil.move(workspace.directory / "away", workspace.store)
    shutil.rmtree(next(workspace.store.glob("audio-features/*")))
    workspace.out, before = workspace.directory / "elsewhere", sorted(workspace.store.rglob("*"))
    projections = project_jobs(workspace)
    assert projections["sounds"].stored == {"audio-features": [3, 4]}
    assert projections["classifier"].stored["force-models"] == [1, 1]
    assert projections["removals"].waits_for == "classifier"
    assert sorted(workspace.store.rglob("*")) == before

    (workspace.out / "classifier").mkdir(parents=True)
    (workspace.out / "classifier/model").write_text("notes")
    workspace.study.write_text(STUDY.replace('"data/sessions"', '["data/sessions", "missing.wav"]'))
    projections = project_jobs(workspace)
    assert ["missing.wav" in cause for cause in projections["sounds"].failures] == [True]
    assert "would be overwritten" in projections["classifier"].error
    assert "classifier would fail" in projections["removals"].error


def test_projected_memory_is_near_measured_peak(workspace):
    plan = study.dry_run(
        workspace.study, workspace.out, client=workspace.client, store=workspace.store
    )
    cluster_arguments = [
        "--out",
        workspace.out,
        "--store",
        workspace.store,
        "--workers",
        plan.threads,
        "--device",
        "cpu",
    ]
    assert (
        0.8
        < plan.memory_bytes
        / (run_voxmill("run", workspace.study, *cluster_arguments).gigabytes * 1e9)
        < 1.6
    )


def test_single_command_writes_status(workspace, capsys, scheduler_address):
    cluster_arguments = ["--scheduler", scheduler_address, "--store", str(workspace.store)]
    inputs = [str(workspace.directory / "data/sessions"), str(workspace.directory / "missing.wav")]
    assert (
        main(["audio", "features", *inputs, "--out", str(workspace.out), *cluster_arguments]) == 1
    )
    capsys.readouterr()
    assert main(["status", str(workspace.out), "--json"]) == 1
    (job,) = json.loads(capsys.readouterr().out)["jobs"]
    assert (job["command"], list(job["failures"])) == ("audio features", ["missing"])
    assert main(["status", str(workspace.directory)]) == 2


def test_changed_dicom_slice_is_detected(workspace, data):
    shutil.copytree(
        data / "ct/formats/gantry-tilt",
        workspace.directory / "series",
        copy_function=shutil.copyfile,
    )
    workspace.study.write_text('[jobs.cut]\ncommand = "ct supervoxels"\nscan = "series"')
    workspace.run()
    assert project_jobs(workspace)["cut"].unchanged
    max(workspace.directory.glob("series/*.dcm")).unlink()
    assert not project_jobs(workspace)["cut"].unchanged


def test_sweep_key_order_changes_job_key(workspace):
    def compute_key(*over):
        text = '[jobs.a]\ncommand = "force sweep"\ndatasets = ["data/removals"]\n' + "\n".join(over)
        return take_snapshot(parse_study(text, workspace.study).jobs[0], workspace.out, "cpu").key

    tare, c = "over.tare_s = [0, 0.1]", "over.bayes.c = [1, 2]"
    assert compute_key(tare, c) == compute_key(tare, c) != compute_key(c, tare)


def test_unreadable_input_is_never_unchanged():
    def is_unchanged(content_hash):
        manifest = JobManifest("", None, {"scan": content_hash}, "cpu", [], {})
        return JobSnapshot("", 1, {}, [], 0, None, manifest).is_unchanged({"scan": content_hash})

    assert is_unchanged("5e" * 16) and not is_unchanged(UNREADABLE)


def test_job_whose_directory_is_locked_fails_alone(workspace, options):
    workspace.study.write_text(STUDY[STUDY.index("[jobs.sounds]") :])
    with open_runner(**options, writes_in=workspace.out / "sounds"):
        failures = workspace.run().failures
    assert list(failures) == ["sounds"]
    assert "is writing here" in failures["sounds"]
    assert not list(workspace.out.rglob("lock-*"))


def test_dry_run_does_not_report_a_corrupt_stored_model_as_a_failure(workspace):
    workspace.study.write_text(STUDY[STUDY.index("[jobs.classifier]") :])
    workspace.run()
    next(workspace.store.glob("force-models/*/model.npz")).write_bytes(b"")
    workspace.out = workspace.directory / "elsewhere"
    classifier = project_jobs(workspace)["classifier"]
    assert not (classifier.error or classifier.failures)
