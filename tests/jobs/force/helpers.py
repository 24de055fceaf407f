"""Writes small data sets, and reads the outputs of force jobs."""

import csv
import json

import numpy as np
from pyarrow import parquet

from voxmill import force

WRENCH_HEADER = "time,Fx,Fy,Fz,Tx,Ty,Tz"


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def write_rows(path, rows):
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_channels(path, header, *channels):
    np.savetxt(path, np.vstack(channels).T, delimiter=",", header=header)


def write_noise_recordings(directory, count):
    """Return the rows of their data set's table."""
    rng = np.random.default_rng(0)
    for number in range(count):
        wrench = rng.normal(size=(6, 9))
        write_channels(directory / f"{number}.csv", WRENCH_HEADER, np.arange(9) / 50, wrench)
    return [{"file": f"{number}.csv", "label": "ab"[number % 2]} for number in range(count)]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def run_features(inputs, out, *arguments, **options):
    """Return the feature columns by name."""
    table = parquet.read_table(force.features(inputs, out, *arguments, **options).outputs[0])
    return table.drop_columns(["case", "file"]).to_pydict()
