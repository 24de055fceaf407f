"""What `commands` runs each command on. The real files are ones that no code was tuned to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import force_data
from benchmarks.audio import join_digits
from benchmarks.timing import get_data_directory
from voxmill import force
from voxmill.kernels.synthetic.tooth_brushing import RATE_HZ, simulate_session
from voxmill.storage.audio.audio_files import write_wav

RECORDINGS = 2_000
_DISTINCT = 40


@dataclass(frozen=True)
class Input:
    title: str
    path: Path
    files: Sequence[Path]
    """What the floor parses."""
    small: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)
    """That every command needs in order to read it."""


@dataclass(frozen=True)
class Call:
    command: str
    input: Input
    keywords: dict[str, Any] = field(default_factory=dict)
    model_from: "Call | None" = None


def list_ct_calls(directory: Path) -> Iterator[Call]:
    data = get_data_directory() / "ct"
    scan, labels = (data / f"abdomen-small/example_{name}.nii.gz" for name in ("ct_sm", "seg"))
    series, contours = data / "lung-dicom/ct", data / "lung-dicom/rtstruct/1-1.dcm"
    heads = data / "head-neck-partial"
    abdomen = Input("abdomen", scan, [scan], small=True)
    lung = Input("lung", series, [series])

    def write_dataset(title: str, pairs: Sequence[tuple[Path, Path]], small: bool = False) -> Input:
        rows = [(*pair, "") for pair in pairs]
        table = _write_table(directory / f"{title}.csv", "image,labels,not_contoured", rows)
        files = [path for pair in pairs for path in pair if path.suffix != ".dcm"]
        return Input(title, table, files, small)

    pairs = [(path, heads / "labels" / path.name) for path in sorted(heads.glob("images/*"))]
    train = Call("ct train", write_dataset("lung", [(series, contours)]))
    plain = {"recipe": "plain"}
    for command in ("ct supervoxels", "ct features"):
        yield from (Call(command, source) for source in (abdomen, lung))
    yield from (
        Call("ct train", write_dataset("abdomen", [(scan, labels)], small=True), plain),
        train,
    )
    yield from (Call("ct predict", source, model_from=train) for source in (abdomen, lung))
    yield Call("ct predict", lung, {"export": ["seg.nrrd", "dicom-seg"]}, train)
    yield Call(
        "ct evaluate", write_dataset("2 heads", pairs[:2], small=True), {"folds": 2, **plain}
    )
    yield Call("ct evaluate", write_dataset("15 heads", pairs), {"folds": 2, **plain})


def list_audio_calls(directory: Path) -> Iterator[Call]:
    memos = get_data_directory() / "audio/phone"
    phone = Input("2 memos", memos, sorted(memos.glob("*.m4a")), small=True)
    hour = write_long_recording(directory, hours=1)

    def write_digits(title: str, takes: int, small: bool = False) -> Input:
        (directory / title).mkdir()
        table = join_digits(
            get_data_directory() / "audio/digits", directory / title, range(takes), 10
        )
        return Input(title, table, sorted(table.parent.glob("*.wav")), small)

    few, all_digits = write_digits("120 digits", 2, small=True), write_digits("1,200 digits", 20)
    train = Call("audio train", few)
    yield from (Call("audio features", source) for source in (phone, hour))
    yield from (train, Call("audio train", all_digits))
    yield from (Call("audio predict", source, model_from=train) for source in (phone, hour))
    yield from (Call("audio evaluate", source, {"folds": 2}) for source in (few, all_digits))


def list_force_calls(directory: Path) -> Iterator[Call]:
    files = sorted((get_data_directory() / "force/contour-peg").glob("*/*.dat"))
    table = _write_table(
        directory / "pegs.csv", "file,label", ((path, path.parent.name) for path in files)
    )
    inputs = [
        Input("24 trials", table, files, True, {"quaternion": "wxyz"}),
        write_removals(directory),
    ]
    trainings = [Call("force train", source) for source in inputs]
    yield from (Call("force features", source) for source in inputs)
    yield from trainings
    yield from (Call("force predict", source.input, model_from=source) for source in trainings)
    yield from (Call("force evaluate", source) for source in inputs)


@cache
def write_long_recording(directory: Path, hours: int) -> Input:
    """One synthetic session, over and over."""
    path = directory / f"{hours}-hours.wav"
    write_wav(
        path, np.resize(simulate_session(user=20, take=0).samples, hours * 3600 * RATE_HZ), RATE_HZ
    )
    return Input(f"{hours} h", path, [path])


def write_removals(directory: Path, count: int = RECORDINGS) -> Input:
    """Hard links to a few synthetic recordings, so that all stay in the page cache."""
    source = force.simulate(directory / f"{count}-removals", _DISTINCT)
    table, files = force_data.replicate_dataset(source, count, "tooth")
    return Input(f"{count:,} removals", table, files)


def _write_table(path: Path, header: str, rows: Iterable[Iterable[object]]) -> Path:
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path
