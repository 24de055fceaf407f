"""Suppresses the output of SimpleITK's C libraries, which have no option for that."""

import os
import threading

_STANDARD_ERROR = 2


class _StderrSuppressor:
    """Standard error belongs to the process, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._saved_descriptor = -1

    def __enter__(self) -> None:
        with self._lock:
            if self._active_count == 0:
                self._saved_descriptor = os.dup(_STANDARD_ERROR)
                null_descriptor = os.open(os.devnull, os.O_WRONLY)
                os.dup2(null_descriptor, _STANDARD_ERROR)
                os.close(null_descriptor)
            self._active_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._active_count -= 1
            if self._active_count == 0:
                os.dup2(self._saved_descriptor, _STANDARD_ERROR)
                os.close(self._saved_descriptor)


suppressed_stderr = _StderrSuppressor()
