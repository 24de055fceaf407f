from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.storage.case_names import get_stem, make_unique_names


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("x/a_0000.nii.gz x/b.1.NII x/c.d x/e/f/..", "a b.1 c.d e"),
        ("p1/ct.nii p2/ct.nii p2/other.nii", "p1_ct p2_ct other"),
        ("a/s/ct.nii b/s/ct.nii b/t/CT.nii", "a_s_ct b_s_ct t_CT"),
        ("x/a.nii.gz x/a.nii x/a_2.nii", "a_3 a a_2"),
        ("x/a.nii x/a.nii.gz y/a.nii", "x_a x_a_2 y_a"),
        ("x/nul.nii x/a:b.nii", "_nul a_b"),
    ],
)
def test_names(paths, expected):
    paths = [Path("/data", path) for path in paths.split()]
    preferred_names = [get_stem(path, (".nii.gz", ".nii")) for path in paths]
    assert make_unique_names(preferred_names, paths) == expected.split()


preferred_names = st.text("aA_2./\\\0", max_size=3) | st.sampled_from(["é" * 300, "é", "e\u0301"])
paths = st.lists(st.sampled_from("aAb"), max_size=3).map(lambda parts: Path("/", *parts))


@given(st.lists(st.tuples(preferred_names, paths), max_size=12))
def test_names_are_valid_and_distinct_ignoring_case(cases):
    names = make_unique_names(
        [preferred_name for preferred_name, _ in cases], [path for _, path in cases]
    )
    assert len({name.lower().replace("e\u0301", "é") for name in names}) == len(cases)
    for name in names:
        assert 0 < len(name.encode()) < 200
        assert not name.startswith(".")
        assert not set(name) & set("/\\\0")
