"""Runs one command, and turns an error into messages and an exit status."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

from voxmill.cli.commands import build_parser
from voxmill.cli.lazy_imports import import_for_inspection
from voxmill.cli.output import ExitStatus, print_json
from voxmill.errors import NothingDoneError, VoxmillError

# `timeout` and other wrappers forward a signal that the process group has already received.
_DUPLICATE_SIGNAL_SECONDS = 1.0
_SHOW_CURSOR = b"\x1b[?25h\n"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because progress bars redirect it to print above themselves.
        print(self.format(record), file=sys.stderr)


class _SignalHandler:
    """Raises `KeyboardInterrupt` once, so cleanup runs undisturbed. A later signal exits."""

    _first_signal_time: float | None = None

    def __call__(self, *_: object) -> None:
        if self._first_signal_time is None:
            self._first_signal_time = time.monotonic()
            raise KeyboardInterrupt
        if time.monotonic() - self._first_signal_time > _DUPLICATE_SIGNAL_SECONDS:
            os.write(2, _SHOW_CURSOR * os.isatty(2))
            os._exit(ExitStatus.INTERRUPTED)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    with import_for_inspection():
        arguments = build_parser().parse_args(argv)
    log = logging.getLogger("voxmill")
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.DEBUG if arguments.debug else logging.INFO)
    # Batch systems end a job with SIGTERM, which needs the same cleanup as Ctrl-C.
    handler = _SignalHandler()
    previous_handlers = {
        number: signal.signal(number, handler)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        return int(arguments.command.run(arguments))
    except Exception as error:
        message = str(error)
        if not isinstance(error, VoxmillError):
            log.debug("Unexpected error", exc_info=True)
            message = f"{type(error).__name__}: {error} (--debug shows the traceback)"
        for line in message.splitlines():
            log.error("voxmill: %s", line)
        if arguments.json:
            failures = error.failures if isinstance(error, NothingDoneError) else {}
            print_json({"outputs": [], "failures": failures, "error": message})
        return ExitStatus.NOTHING_DONE
    except KeyboardInterrupt:
        log.error("voxmill: interrupted. Finished work is kept in the store.")
        return ExitStatus.INTERRUPTED
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
