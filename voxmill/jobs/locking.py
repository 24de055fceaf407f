"""Holds the lock on a job's output, so that two commands never write the same files."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxmill.cluster.connection import Connection
from voxmill.errors import FatalError, InputError
from voxmill.jobs.file_access import access_files
from voxmill.storage.filesystem import remove_file
from voxmill.storage.outputs.locks import LockHolder, OutputLock
from voxmill.storage.outputs.status import read_status
from voxmill.storage.outputs.unrecorded import record_unrecorded_outputs

log = logging.getLogger("voxmill")

_REFRESH_SECONDS = 5
_EXPIRY_SECONDS = 30
_RETRY_SECONDS = 0.02

# A lock file of this process that is not listed here was left behind by a lost cluster.
_active_locks: set[str] = set()


@contextmanager
def lock_output(
    connection: Connection, output: Path, directory: Path, started_at: float | None = None
) -> Iterator[None]:
    """Lock `output`, which is `directory` or a file in it.

    Raise `InputError` if it is locked, or if another command wrote there after `started_at`.
    """
    lock, released = OutputLock(output, directory), threading.Event()
    created_directories = access_files(connection, lock.list_missing_directories)

    def refresh_until_released() -> None:
        while not released.wait(_REFRESH_SECONDS):
            try:
                if not access_files(connection, lock.refresh, is_queued=False):
                    connection.stop(
                        FatalError(f"{output}: another process took over the expired lock")
                    )
                    return
            except Exception:
                # The job encounters the same error, and reports it.
                log.debug("The lock on %s was not refreshed", output, exc_info=True)

    refresher = threading.Thread(target=refresh_until_released, name="voxmill-lock", daemon=True)
    _active_locks.add(lock.path.name)
    try:
        _acquire_lock(connection, lock)
        if started_at and output == directory:
            _require_no_overlap(connection, lock, started_at)
        refresher.start()
        access_files(connection, record_unrecorded_outputs, directory)
        yield
    finally:
        released.set()
        if refresher.is_alive():
            refresher.join()
        _active_locks.remove(lock.path.name)
        # A lock that cannot be released expires.
        with suppress(Exception):
            access_files(connection, lock.release, created_directories, is_queued=False)


def _acquire_lock(connection: Connection, lock: OutputLock) -> None:
    """Of simultaneous contenders, the one whose file sorts first waits for the others to leave."""
    while True:
        try:
            holders = access_files(connection, lock.claim)
        except InputError:
            # Another process may have just removed the empty directory, on releasing its lock.
            holders = access_files(connection, lock.claim)
        live_holders = list(filter(_is_live, holders))
        if not live_holders:
            break
        for holder in live_holders:
            if holder.is_acquired or holder.path.name < lock.path.name:
                raise InputError(
                    lock.output,
                    f"process {holder.driver.pid} on {holder.driver.host} is writing here: "
                    "wait for it, end it with `voxmill stop`, or choose another --out",
                )
        time.sleep(_RETRY_SECONDS)
    access_files(connection, lock.write, True)
    for holder in holders:
        access_files(connection, remove_file, holder.path)


def _require_no_overlap(connection: Connection, lock: OutputLock, started_at: float) -> None:
    """A short job can finish while this command's cluster starts. Only one host's clock is used."""
    status = access_files(connection, read_status, lock.directory)
    if status and status.driver.host == lock.driver.host and status.updated > started_at:
        raise InputError(
            lock.output,
            f"process {status.driver.pid} on {status.driver.host} wrote here while this command "
            "was starting: run it again to replace those results, or choose another --out",
        )


def _is_live(holder: LockHolder) -> bool:
    if holder.driver == holder.driver.from_current_process():
        return holder.path.name in _active_locks
    return holder.age_seconds < _EXPIRY_SECONDS and not holder.driver.has_exited()
