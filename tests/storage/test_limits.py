"""Small files that declare huge content are refused within a memory limit."""

import io
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow
from pyarrow import parquet

from voxmill.storage.audio.audio_files import write_wav

LIMITED_SCRIPT = """
import json, resource, sys
from pathlib import Path
import av, openpyxl, psutil, pyarrow.parquet
from voxmill.errors import InputError
from voxmill.storage.audio.label_tracks import read_labels
from voxmill.storage.audio.audio_files import read_audio
from voxmill.storage.force.recordings import read_recording
from voxmill.storage.model_files import unpack_model
from voxmill.storage.tables.reader import read_table

readers = {
    "table": lambda path: read_table(path, ["file"]),
    "labels": read_labels,
    "log": lambda path: read_recording(str(path)),
    "sound": lambda path: list(read_audio(path, 16_000)),
    "model": lambda path: unpack_model(path.read_bytes(), path, "force", lambda *_: None),
}
pyarrow.set_memory_pool(pyarrow.system_memory_pool())
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * 2**20,) * 2)
causes = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        readers[path.name.partition("-")[0]](path)
    except InputError as error:
        causes[path.name] = error.cause
print(json.dumps(causes))
"""


def write_archive(path, members, declared_size=None):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        if declared_size:
            archive.filelist[-1].file_size = declared_size


def write_files(directory):
    for name in ("table-long.csv", "log-long.csv"):
        with (directory / name).open("wb") as file:
            file.truncate(2**28 + 1)
    (directory / "table-rows.csv").write_text("file\n" + "a\n" * 2**21)
    (directory / "labels-rows.txt").write_text("0 1 a\n" * (2**20 + 1))
    write_archive(directory / "table-packed.xlsx", {"xl/sharedStrings.xml": "<sst/>"}, 2**31)
    workbook_file = openpyxl.Workbook()
    for row in range(1, 3000):
        workbook_file.active.cell(row, 16_384, "far")
    workbook_file.save(directory / "table-far.xlsx")

    names = ["time", "Fx", "Fy", "Fz", "Tx", "Ty", "Tz"]
    null_table = pyarrow.table(dict.fromkeys(names, pyarrow.nulls(2**23 + 1)))
    parquet.write_table(null_table, directory / "log-rows.parquet")

    for name, rate_hz in (("sound-slow.wav", 1), ("sound-long.wav", 8000)):
        write_wav(directory / name, np.zeros(50_000, np.int16), rate_hz)
    with (directory / "sound-long.wav").open("r+b") as file:
        file.seek(40)
        file.write(struct.pack("<I", 25 * 3600 * 16_000))
        file.truncate(44 + 25 * 3600 * 16_000)

    description = {"model.json": json.dumps({"format": 1, "kind": "force"})}
    array = io.BytesIO()
    array_header = {"descr": "<f8", "fortran_order": False, "shape": (2**30,)}
    np.lib.format.write_array_header_1_0(array, array_header)
    write_archive(directory / "model-shape", {**description, "a.npy": array.getvalue()})
    write_archive(directory / "model-packed", {**description, "a.npy": array.getvalue()}, 2**33)


def test_under_a_memory_cap(tmp_path):
    write_files(tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", LIMITED_SCRIPT, tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    causes = json.loads(process.stdout)
    expected = {
        "table-long.csv": "limit of 268,435,456 bytes",
        "log-long.csv": "limit of 268,435,456 bytes",
        "table-rows.csv": "more than 1,048,576 rows",
        "labels-rows.txt": "more than 1,048,576 rows",
        "table-packed.xlsx": "unpacks to more than",
        "table-far.xlsx": "more than 4,194,304 cells",
        "log-rows.parquet": "more than 8,388,608 rows",
        "sound-slow.wav": "the sample rate is 1 Hz",
        "sound-long.wav": "limit of 24 hours",
        "model-shape": "does not have the shape that it declares",
        "model-packed": "unpacks to more than",
    }
    assert causes.keys() == expected.keys()
    for name, cause in expected.items():
        assert cause in causes[name]
