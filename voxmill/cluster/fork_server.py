"""Prepares the process that local workers are forked from. Nothing else may import it."""

import gc
import importlib
import os
import signal
import sys
from contextlib import suppress

from voxmill.cluster.client import PRELOAD_VARIABLE

# Ctrl-C reaches every process of a terminal's job. The client handles it, and stops the workers.
signal.signal(signal.SIGINT, signal.SIG_IGN)
# Imports leave no garbage, and collections would take a fifth of their time.
gc.disable()
# zarr tries to import it, though only GPU workers need it.
sys.modules["cupy"] = None  # type: ignore[assignment]
for module in os.environ.pop(PRELOAD_VARIABLE, "").split():
    # The task that needs it will encounter the same error, and report it.
    with suppress(Exception):
        importlib.import_module(module)
del sys.modules["cupy"]
# Otherwise each worker's first collection would walk, and so copy, all that was imported.
gc.freeze()
gc.enable()
