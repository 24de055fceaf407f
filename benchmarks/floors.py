"""The least that any program has to do: `floors.py ct|audio|force LIST` parses the listed files.

`floors.py dask` starts Dask's default local cluster and runs one task on it.
"""

import sys
from pathlib import Path


def parse_scan(path: Path) -> None:
    if path.is_dir():
        import SimpleITK as sitk

        sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)))
    else:
        import nibabel

        nibabel.load(path).dataobj.get_unscaled()


def parse_audio(path: Path) -> None:
    import av

    with av.open(path) as container:
        for frame in container.decode(audio=0):
            frame.to_ndarray()


def parse_recording(path: Path) -> None:
    from pyarrow import csv

    delimiter = " " if path.suffix == ".dat" else ","
    csv.read_csv(path, parse_options=csv.ParseOptions(delimiter=delimiter))


def start_cluster() -> None:
    from distributed import Client

    with Client(host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        client.submit(int).result()


if __name__ == "__main__":
    if sys.argv[1] == "dask":
        start_cluster()
    else:
        parse = {"ct": parse_scan, "audio": parse_audio, "force": parse_recording}[sys.argv[1]]
        for line in Path(sys.argv[2]).read_text().splitlines():
            parse(Path(line))
