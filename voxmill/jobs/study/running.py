"""Runs a study's jobs side by side in one executor. A job waits only for its `model_from`."""

import logging
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from voxmill.cluster.progress import show_progress
from voxmill.errors import FatalError, NothingDoneError, VoxmillError
from voxmill.jobs.locking import lock_output
from voxmill.jobs.options import Options, Outcome
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.runner import Runner, document_options, log_failures, open_runner
from voxmill.jobs.status_writer import JobMonitor, get_job_bar, write_status_periodically
from voxmill.jobs.study import manifests
from voxmill.jobs.study.parsing import Job, Study, to_study
from voxmill.jobs.study.paths import resolve_study_paths
from voxmill.jobs.study.report import JobResult, remove_study_report, write_study_report
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.status import DONE, FAILED, RUNNING, UNCHANGED
from voxmill.validation import validate_arguments

log = logging.getLogger("voxmill")

# Each job can keep every worker busy, so more would only hold more memory.
MAX_CONCURRENT_JOBS = 6


@document_options
@validate_arguments
def run(study: str | Path | Study, out: str | Path, **options: Unpack[Options]) -> Outcome:
    """Run every job of a study, and write one report.

    A job whose parameters, inputs and outputs are unchanged is skipped. A failed job stops only
    those that use its model. The outcome's failures are named "job" or "job/case".

    Parameters
    ----------
    study : str, Path or Study
        The study file.
    out : str or Path
        The output directory. It gets a directory for each job, report.html and metrics.json.

    Examples
    --------
    >>> from voxmill import study
    >>> study.run("study.toml", "results").failures
    {}
    """
    return open_and_run_study(to_study(study), to_path(out), options)


def open_and_run_study(
    study: Study, directory: Path, options: Options, run_id: str = ""
) -> Outcome:
    """Connect as `options` say, and run `study`. `run_id` identifies the run in its status."""
    reads = study.list_input_paths()
    with open_runner(
        **options | Options(progress=False), reads=reads, writes_in=directory
    ) as runner:
        return run_study(runner, study, directory, options.get("progress", True), run_id)


def run_study(
    runner: Runner, study: Study, directory: Path, progress: bool, run_id: str = ""
) -> Outcome:
    """Run `study` with a runner that has locked `directory`."""
    study = runner.run(runner.planner.query("check study", resolve_study_paths, study, directory))
    monitors = [
        JobMonitor(job.name, str(job.command), runner.planner.create_job_planner())
        for job in study.jobs
    ]
    with (
        write_status_periodically(
            runner.connection, directory, monitors, run_id or uuid.uuid4().hex
        ),
        show_progress(lambda: [get_job_bar(job.get_status()) for job in monitors], progress),
    ):
        study_run = _StudyRun(runner, study, directory, {job.name: job for job in monitors})
        return runner.run(study_run.plan_study())


@dataclass(frozen=True)
class _StudyRun:
    runner: Runner
    study: Study
    directory: Path
    monitors: dict[str, JobMonitor]
    results: dict[str, JobResult] = field(default_factory=dict)
    """Of the jobs that did not fail."""

    def plan_study(self) -> Steps[Outcome]:
        planner, directory = self.runner.planner, self.directory
        yield from self._fork_jobs(model_from="")
        statuses = [monitor.get_status() for monitor in self.monitors.values()]
        report_paths = yield from planner.call(
            "write report", write_study_report, self.study, directory, statuses, self.results
        )
        outputs = {
            name: self.results[name].manifest.outputs if name in self.results else None
            for name in self.monitors
        }
        yield from planner.call("list outputs", manifests.list_earlier_outputs, directory, outputs)
        failures = {}
        for job in statuses:
            if job.error:
                failures[job.name] = f"{job.name}: {job.error}"
            else:
                failures |= {f"{job.name}/{case}": cause for case, cause in job.failures.items()}
        if not self.results:
            raise NothingDoneError(failures)
        paths = [to_path(path) for job_outputs in outputs.values() for path in job_outputs or ()]
        return Outcome(paths + report_paths, dict(sorted(failures.items())), planner.device)

    def _fork_jobs(self, model_from: str) -> Steps[list[None]]:
        jobs = [job for job in self.study.jobs if job.model_from == model_from]
        return self.runner.planner.fork(
            "jobs", jobs, self._plan_with_dependents, MAX_CONCURRENT_JOBS
        )

    def _plan_with_dependents(self, job: Job) -> Steps[None]:
        monitor = self.monitors[job.name]
        try:
            if job.model_from and job.model_from not in self.results:
                raise VoxmillError(f"has no model, since {job.model_from} failed")
            monitor.set_state(RUNNING)
            monitor.set_state((yield from self._plan_job(job, monitor.planner)))
            log.info("%s: %s", job.name, monitor.state)
        except FatalError:
            raise
        except Exception as error:
            log.debug("Job %s failed", job.name, exc_info=True)
            monitor.set_state(FAILED, (yield from self._describe_error(monitor, error)))
            log.warning("Failed: %s: %s", job.name, monitor.error)
        yield from self._fork_jobs(model_from=job.name)

    def _plan_job(self, job: Job, planner: Planner) -> Steps[str]:
        """Run `job` unless it is unchanged, and return its final state."""
        job_directory = self.directory / job.name
        snapshot = yield from manifests.query_snapshot(planner, job, self.directory)
        # Before the job reads its inputs, so that the next run detects a concurrent change.
        hashes = yield from manifests.hash_inputs(planner, snapshot)
        if snapshot.manifest and snapshot.is_unchanged(hashes):
            state = UNCHANGED
            manifest = replace(snapshot.manifest, input_fingerprint=snapshot.input_fingerprint)
            if manifest != snapshot.manifest:
                yield from planner.call(
                    "record job", manifests.write_manifest, job_directory, manifest
                )
        else:
            state, command = DONE, job.create_command(self.directory)
            with lock_output(self.runner.connection, command.out, job_directory):
                yield from planner.query("remove report", remove_study_report, self.directory)
                outcome = yield from command.plan_job(planner)
                log_failures(outcome)
                manifest = yield from planner.call(
                    "record job", manifests.record_run, job_directory, snapshot, hashes, outcome
                )
        self.results[job.name] = JobResult(snapshot.case_count, snapshot.versions, manifest)
        return state

    def _describe_error(self, monitor: JobMonitor, error: Exception) -> Steps[str]:
        message = str(error) if isinstance(error, VoxmillError) else repr(error)
        if isinstance(error, NothingDoneError) and len(error.failures) > 1:
            monitor.planner.failures.update(error.failures)
            first = next(iter(error.failures.values()))
            message = f"{len(error.failures)} failures left nothing to do. The first: {first}"
        job_directory = self.directory / monitor.name
        if (yield from monitor.planner.query("list outputs", manifests.has_outputs, job_directory)):
            message += f" (what is in {job_directory} is from an earlier run, or partial)"
        return message
