"""Injects a fault into any Python process with this directory on its path, when it opens a file.

FAULT is "action:part of a path:marker file", and the marker counts how often it was triggered.
"""

import os
import signal
import sys
import time

ACTION, TRIGGER, MARKER = os.environ["FAULT"].split(":")


def _inject_fault(event, args):
    if event != "open" or TRIGGER not in str(args[0]):
        return
    if ACTION.endswith("once") and os.path.exists(MARKER):  # noqa: PTH110
        return
    with open(MARKER, "a") as marker:  # noqa: PTH123
        marker.write("x")
    if ACTION.startswith("stall"):
        time.sleep(300)
    os.kill(os.getpid(), signal.SIGKILL if ACTION.startswith("kill") else signal.SIGSEGV)


sys.addaudithook(_inject_fault)
