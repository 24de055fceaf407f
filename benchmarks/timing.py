"""What the benchmarks share: finding the data, timing, and printing a result with its target."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path


def get_data_directory() -> Path:
    if "VOXMILL_TEST_DATA" not in os.environ:
        sys.exit("Set VOXMILL_TEST_DATA to the directory of real data.")
    return Path(os.environ["VOXMILL_TEST_DATA"]).resolve()


def measure_core_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """The least processor time, over all threads, that `work` takes."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def report_result(
    title: str, value: float, unit: str, minimum: float = 0, maximum: float = 0
) -> None:
    verdict = ""
    if minimum:
        verdict = f"target {minimum:,g} or more: {'met' if value >= minimum else 'MISSED'}"
    if maximum:
        verdict = f"target {maximum:,g} or less: {'met' if value <= maximum else 'MISSED'}"
    text = f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    print(f"{title:<62}{text:>10} {unit:<14}{verdict}".rstrip(), flush=True)
