import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill import ct
from voxmill.errors import InputError
from voxmill.jobs.study.parsing import parse_study, read_study

VALID_STUDY = """title = "Zähne"
[jobs.Organs]
command = "ct train"
datasets = ["new data/tumeurs é", "s3://workspace/scans"]
recipe = { name = "plain", slic.size_mm = 9 }

[jobs.maps]
command = "ct predict"
inputs = "scans"
model_from = "Organs"
"""


def test_values_become_function_arguments(tmp_path):
    train, predict = parse_study(VALID_STUDY, tmp_path / "study.toml").jobs
    assert train.arguments["recipe"] == ct.Plain(slic=ct.Slic(size_mm=9))
    assert list(map(str, train.arguments["datasets"])) == [
        f"{tmp_path}/new data/tumeurs é",
        "s3://workspace/scans",
    ]
    assert predict.resolve_arguments(tmp_path / "out")["model"] == tmp_path / "out/Organs/model"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_STUDY.replace("\n", "\r\n"), "utf-8-sig"),
        (VALID_STUDY, "utf-16"),
        (VALID_STUDY, "cp1252"),
        (VALID_STUDY.replace('"new data/tumeurs é"', "'new data\\tumeurs é'"), "utf-8"),
        (VALID_STUDY.replace('"new data/tumeurs', '"new data\\\\tumeurs'), "utf-8"),
        (VALID_STUDY.replace('command = "ct train"', ' Command  = " CT  Train "'), "utf-8"),
        (VALID_STUDY.replace("size_mm", "Size-MM").replace("[jobs", "\n\n[JOBS"), "utf-8"),
        (VALID_STUDY.replace('"scans"', '" scans "'), "utf-8"),
    ],
)
def test_encodings_and_key_spellings_give_the_same_study(text, encoding, tmp_path):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    read = read_study(tmp_path / "study.toml")
    assert (read.title, read.jobs) == ("Zähne", parse_study(VALID_STUDY, read.path).jobs)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("datasets", "dataset", "jobs.Organs.dataset is not a known key. Did you mean datasets?"),
        ("size_mm", "sise_mm", "recipe.slic.sise_mm is not a known key. Did you mean size_mm?"),
        ("recipe = ", "trees = 5\nrecipe = ", "Did you mean recipe.forest.trees?"),
        ("ct train", "ct trian", "Did you mean ct train?"),
        (
            'command = "ct train"',
            'comand = "ct train"',
            "comand is not a known key. Did you mean command?",
        ),
        ("[jobs.maps]", "[job.maps]", "job is not a known key. Did you mean jobs?"),
        ('from = "Organs"', 'from = "Organ"', "names no job. Did you mean Organs?"),
        ('from = "Organs"', 'from = "maps"', "must name a ct train or sweep job"),
        ('model_from = "Organs"', "", "jobs.maps needs model or model_from"),
        ('"plain"', '"plane"', "recipe.name must be one of cascade, plain, got 'plane'"),
        ("= 9", "= -9", "size_mm must be a number from 0.02 to 500, got -9"),
        ("= 9", '= "9"', "size_mm must be a number from 0.02 to 500, got '9'"),
        ("= 9", "= 7,5", "Numbers take a decimal point"),
        ('inputs = "scans"', 'inputs = "scans"\nintensity = "mri"', "intensity must be one of"),
        ('inputs = "scans"', "inputs = []", "expected at least one path"),
        ("[jobs.maps]", '[jobs."../maps"]', "a job's name takes letters"),
        ("[jobs.maps]", "[jobs.organs]", "given twice"),
        ('"scans"', r'"C:\Users\scans"', r"single quotes: inputs = 'C:\Users\scans'"),
        ('"scans"', r'"scans\new\test"', r"single quotes: 'scans\new\test'"),
        ('"scans"', '"scans\\"', "single quotes: inputs = 'scans\\'"),
        ("inputs = ", "inputs\N{NO-BREAK SPACE}= ", "Replace the no-break space"),
        pytest.param("= 9", "= " + "[" * 20 + "]" * 20, "limit of 16 levels", id="lists"),
        pytest.param("= 9", "= " + "[" * 99_999 + "]" * 99_999, "limit of 16", id="deep lists"),
        pytest.param("size_mm", "a." * 500 + "a", "limit of 16 levels", id="keys"),
        pytest.param("= 9", "= " + "9" * 400, "size_mm must be", id="float overflow"),
        pytest.param("= 9", "= " + "9" * 5000, "is not TOML", id="long integer"),
    ],
)
def test_invalid_study_error_names_the_cause(old, new, message, tmp_path):
    with pytest.raises(InputError, match=rf"study\.toml: .*{re.escape(message)}"):
        parse_study(VALID_STUDY.replace(old, new), tmp_path / "study.toml")


@pytest.mark.parametrize(
    "value",
    [
        r'"one\ntwo"',
        r'"a\tb \"c\" \\d"',
        '"a\N{NO-BREAK SPACE}b"',
        "'say \"a\\b\"'",
        '"""a\\\n b"""',
    ],
)
def test_strings_keep_their_toml_meaning(value, tmp_path):
    (tmp_path / "study.toml").write_text(f"about = {value}\n{VALID_STUDY}", "utf-8")
    assert read_study(tmp_path / "study.toml").about == tomllib.loads(f"a = {value}")["a"]


@given(st.integers(0, len(VALID_STUDY)), st.integers(0, 12), st.text('[]{}="\\.,\n a1', max_size=4))
def test_mutated_file_is_parsed_or_rejected_with_its_path(
    tmp_path_factory, index, deleted_count, inserted
):
    path = tmp_path_factory.getbasetemp() / "study.toml"
    try:
        assert parse_study(
            VALID_STUDY[:index] + inserted + VALID_STUDY[index + deleted_count :], path
        ).jobs
    except InputError as error:
        assert error.path == str(path)
