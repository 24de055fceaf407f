"""The commands that a study can run: the public functions, with their keywords as its keys."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from voxmill.jobs.commands import Command
from voxmill.jobs.options import Options
from voxmill.validation import get_keywords, validate_arguments

KINDS = ("ct", "audio", "force")
"""The packages in `voxmill.jobs` that have a pipeline."""

MODEL_FILE = "model"

# These commands write one file, and the others a directory.
_OUTPUT_FILES = {"supervoxels": "supervoxels.nii.gz", "train": MODEL_FILE}


@dataclass(frozen=True)
class CommandName:
    """Identifies a public function, such as "ct train"."""

    kind: str
    verb: str

    def __str__(self) -> str:
        return f"{self.kind} {self.verb}"

    @property
    def writes_model(self) -> bool:
        return self.verb in ("train", "sweep")

    def get_output_path(self, directory: Path) -> Path:
        """Return the `out` of a job that writes to `directory`."""
        return directory / _OUTPUT_FILES[self.verb] if self.verb in _OUTPUT_FILES else directory

    def get_keywords(self) -> dict[str, inspect.Parameter]:
        """Return the function's parameters, except `out` and the options, which the study sets."""
        keywords = get_keywords(find_functions(self.kind)[self.verb])
        excluded = "out", *Options.__annotations__
        return {name: parameter for name, parameter in keywords.items() if name not in excluded}

    def create_command(self, **arguments: Any) -> Command:
        """Validate `arguments`, and return the command without running it."""
        return validate_arguments(find_functions(self.kind)[self.verb])(**arguments)


def find_functions(kind: str) -> dict[str, Callable[..., Command]]:
    """Import one kind, and return its public functions that build a command, by verb."""
    functions = {}
    for verb, value in vars(import_module(f"voxmill.jobs.{kind}.commands")).items():
        if inspect.isfunction(value) and (function := inspect.unwrap(value)) is not value:
            result_type = function.__annotations__.get("return")
            if isinstance(result_type, type) and issubclass(result_type, Command):
                functions[verb] = function
    return functions
