"""Errors whose message is all that a user needs: they are shown without a traceback."""

_MIN_GROUP_SIZE = 6


class VoxmillError(Exception):
    """A job cannot continue, for a reason that the user can fix."""


class InputError(VoxmillError):
    """A file cannot be used."""

    def __init__(self, path: object, cause: str) -> None:
        # Both go to the base class so that the error can be unpickled on the client.
        super().__init__(str(path), cause)
        self.path = str(path)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class ParameterError(VoxmillError, ValueError):
    """A parameter is unknown, or its value is invalid."""


class DamagedResultError(VoxmillError):
    """A stored result has lost data. It is no longer marked finished, so a retry rebuilds it."""


class FatalError(VoxmillError):
    """The whole job must stop, for a reason that is specific to no case."""


class ClusterLostError(FatalError):
    def __str__(self) -> str:
        return "the scheduler was lost. Finished work is in the store: run the command again"


class StoppedError(FatalError):
    def __str__(self) -> str:
        return "stopped by `voxmill stop`. Finished work is in the store: run the command again"


class CrashError(VoxmillError):
    """A task kills every process that runs it, as by a segmentation fault or lack of memory."""


class DeviceMemoryError(VoxmillError):
    """A task does not fit in its GPU's memory, even after all caches were freed."""


class NothingDoneError(VoxmillError):
    """Every case of a job failed."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(failures)
        self.failures = dict(sorted(failures.items()))

    def __str__(self) -> str:
        return "\n".join(format_failures(self.failures))


def format_failures(failures: dict[str, str]) -> list[str]:
    """Return each failed case's message, or one message for a cause that many cases share."""
    by_cause: dict[str, list[str]] = {}
    for name, message in failures.items():
        by_cause.setdefault(message.partition(": ")[2] or message, []).append(name)
    lines = []
    for first, *others in by_cause.values():
        if 1 + len(others) < _MIN_GROUP_SIZE:
            lines += [failures[name] for name in (first, *others)]
        else:
            lines.append(f"{failures[first]} (and the same for {', '.join(others)})")
    return lines
