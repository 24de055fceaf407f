"""Times a whole command, and watches the resident memory of all its processes."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    core_seconds: float
    """Over all processes, each as it was last seen."""


def run_python(*arguments: object, **environment: object) -> Cost:
    """Run Python with these arguments in an empty directory, and so with an empty store."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, *map(str, arguments)]
    with TemporaryDirectory() as directory, TemporaryFile() as stderr:
        start, peak, cpu_seconds = time.perf_counter(), 0, {}
        process = psutil.Popen(
            command, cwd=directory, env=variables, stdout=subprocess.DEVNULL, stderr=stderr
        )
        for poll_count in itertools.count():
            # Finding the children reads every process of the machine, which would slow the command.
            if poll_count % 3 == 0:
                members = [process, *process.children(recursive=True)]
            resident = 0
            for member in members:
                with suppress(psutil.Error):
                    resident += member.memory_info().rss
                    cpu_seconds[member.pid] = sum(member.cpu_times()[:2])
            peak = max(peak, resident)
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.05)
                break
        seconds = time.perf_counter() - start
        if status:
            stderr.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read().decode()}")
    return Cost(seconds, peak / 1e9, sum(cpu_seconds.values()))


def select_best(costs: Iterable[Cost]) -> Cost:
    """The least times and the most memory."""
    seconds, gigabytes, core_seconds = zip(*costs, strict=True)
    return Cost(min(seconds), max(gigabytes), min(core_seconds))


def run_voxmill(*arguments: object, repeats: int = 1, **environment: object) -> Cost:
    return select_best(
        run_python("-m", "voxmill", *arguments, **environment) for _ in range(repeats)
    )


def run_simpleitk_script(dicom: Path) -> Cost:
    return run_python(Path(__file__).with_name("simpleitk_peer.py"), dicom, "out.nii.gz")
