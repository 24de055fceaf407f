"""The Makefile's own checks: the compiler for source builds, and the Python 3.12 syntax floor."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_demo_reports_a_missing_compiler_before_installing(tmp_path):
    command = ["make", f"--old-file={tmp_path}/bin/uv", f"VENV={tmp_path}", "CXX=no-c++", "demo"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert "No C++ compiler: no-c++ is not on PATH" in result.stderr
    assert "pip install" not in result.stdout


@pytest.mark.parametrize("directory", ["voxmill", "tests", "benchmarks"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("try:\n    int()\nexcept KeyError, OSError:\n    raise\n", "Python 3.12"),
        ("class Box[T = int]: ...\n", "Python 3.12"),
        ("lazy import json\n", "Python 3.12"),
        ("class Node:\n    def copy(self) -> Node: ...\n", "F821"),
    ],
)
def test_lint_rejects_source_that_python_3_12_cannot_import(directory, source, expected):
    command = [sys.executable, "-m", "ruff", "check", f"--stdin-filename={directory}/example.py"]
    result = subprocess.run(command, cwd=ROOT, input=source, capture_output=True, text=True)
    assert result.returncode == 1
    assert expected in result.stdout
