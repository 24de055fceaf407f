"""A study's directory, run in this process or in subprocesses with injected faults."""

import json
import os
import sys
from pathlib import Path

from tests.cluster.processes import PACKAGE, Processes
from voxmill import study

STUDY = """
[jobs.organs]
command = "ct predict"
inputs = "data/phantoms/imagesTr/*.nii.gz"
model = "data/model"

[jobs.sounds]
command = "audio features"
inputs = "data/sessions"

[jobs.classifier]
command = "force train"
datasets = "data/removals"

[jobs.removals]
command = "force predict"
inputs = "data/removals"
model_from = "classifier"
"""


class Workspace(Processes):
    def __init__(self, directory, client):
        super().__init__(directory)
        self.client = client
        self.study, self.out, self.store = (
            directory / "study.toml",
            directory / "out",
            directory / "store",
        )
        self.marker = directory / "triggered"

    def run(self):
        return study.run(self.study, self.out, client=self.client, store=self.store)

    def start_command(self, *arguments, fault=None, wrapper=()):
        """`voxmill run` in the background, by default on a cluster of its own."""
        arguments = arguments or ("--workers", 2)
        command = ["run", self.study, "--out", self.out, "--store", self.store, *arguments]
        program = [*wrapper, sys.executable, "-m", "voxmill"]
        return self.start([*program, *map(str, command)], **self.get_fault_environment(fault))

    def get_fault_environment(self, fault):
        directories = os.pathsep.join(map(str, [Path(__file__).parent / "faults", PACKAGE.parent]))
        return {"FAULT": f"{fault}:{self.marker}", "PYTHONPATH": directories} if fault else {}

    def read_log(self, process):
        return (self.directory / f"process-{self.started.index(process)}.log").read_text()

    def get_job_statuses(self):
        return {job.name: job for job in study.status(self.out).jobs}

    def read_outputs(self):
        """Every file in the jobs' directories."""
        files = [path for path in self.out.glob("[!.]*/**/*") if path.is_file()]
        files = [path for path in files if path.parent.name != ".voxmill"]
        return {str(path.relative_to(self.out)): path.read_bytes() for path in files}

    def read_metrics(self):
        return json.loads((self.out / "metrics.json").read_text())
