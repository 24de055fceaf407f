"""Functions for tasks, in a module that workers can import."""

import json
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileEntry:
    """A `CacheEntry` in one JSON file."""

    directory: Path
    name: str
    miss_delay_seconds: float = 0

    def read_record(self):
        path = self.directory / f"{self.name}.json"
        if path.exists():
            return json.loads(path.read_text())
        time.sleep(self.miss_delay_seconds)
        return None

    def write_record(self, result, device):
        temporary_path = self.directory / uuid.uuid4().hex
        temporary_path.write_text(json.dumps(result))
        temporary_path.rename(self.directory / f"{self.name}.json")


def log_call(directory, name, seconds, *inputs):
    (directory / f"{name}.{uuid.uuid4().hex}.call").touch()
    time.sleep(seconds)
    return {"inputs": list(inputs)}


def count_calls(directory, name):
    return len(list(directory.glob(f"{name}.*.call")))


def get_interval(seconds, *_):
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


def raise_error(error):
    raise error


def fail_once(marker, error):
    if marker.exists():
        return True
    marker.touch()
    raise error


def wait_for_file(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return True


def exit_on_case(name, case):
    if case.name == name:
        os._exit(1)
    return case.name
