import json
import re

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from voxmill.errors import InputError, ParameterError
from voxmill.storage.force.calibrations import read_calibration
from voxmill.storage.force.recordings import Reading, read_recording

TIME = np.arange(200) / 100
WRENCH = np.random.default_rng(0).normal(0, 5, (6, 200)).round(3)
POSE = np.vstack([np.outer([1, 2, 3], TIME), np.outer([0.5, 0.1, 0.7, -0.5], TIME**0)])
HEADER = "time,Fx,Fy,Fz,Tx,Ty,Tz"


def format_table(header, *rows):
    lines = [",".join(map(repr, line)) for line in np.vstack(rows).T.tolist()]
    return "\n".join([header, *lines] if header else lines) + "\n"


CLEAN = format_table(HEADER, TIME, WRENCH)


@pytest.fixture
def read(tmp_path):
    def read(content, pose=None, **reading):
        (tmp_path / "run.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        (tmp_path / "pose.csv").write_text(pose or "")
        paths = str(tmp_path / "run.csv"), pose and str(tmp_path / "pose.csv")
        return read_recording(*paths, Reading(**reading))

    return read


def assert_matches_recording(recording):
    np.testing.assert_allclose(recording.wrench.time_s, TIME, atol=1e-6)
    np.testing.assert_allclose(recording.wrench.values, WRENCH, rtol=1e-12)
    assert [note for note in recording.notes if "decoded as cp1252" not in note.text] == []


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", "   ").replace("\n", "\n  "),
        CLEAN.replace(",", " ").replace("time", "elapsed time").replace("Fx", "Fx [N]"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",\r\n") + ",,,,,,,\r\n",
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("Tx", "Tx [N·m]").encode("cp1252"),
        "# " + CLEAN,
        "%" + CLEAN,
        "# " + CLEAN.replace(",", " ", 6),
        "Sensor 7\nGains,1,2,3\n\n" + CLEAN.replace("\n0.5,", "\n# a remark\n\n0.5,"),
        CLEAN.replace("Tz\n", "Tz\ns,N,N,N,Nm,Nm,Nm\n"),
        format_table(
            "Elapsed Time,force_x,force_y,force_z,torque_x,torque_y,torque_z", TIME + 9, WRENCH
        ),
        format_table("t,ForceX,ForceY,ForceZ,Mx,My,Mz", TIME, WRENCH),
        format_table("Tz,Ty,Tx,Fz,Fy,Fx,sample,timestamp", WRENCH[::-1], TIME * 100, TIME + 1.7e9),
        format_table("stamp,Fx,Fy,Fz,Tx,Ty,Tz", TIME * 1e9 + 1.7e18, WRENCH),
        format_table(
            "time (ms),Fx [kN],Fy_mN,Fz (lbf),Tx [N·mm],Ty_N_cm,Tz (in-lbf)",
            TIME * 1e3,
            WRENCH / np.c_[[1e3, 1e-3, 4.4482216152605, 1e-3, 1e-2, 4.4482216152605 * 0.0254]],
        ),
        format_table(
            "stamp.sec,stamp.nanosec,Fx,Fy,Fz,Tx,Ty,Tz", TIME // 1, TIME % 1 * 1e9, WRENCH
        ),
        CLEAN + "End of test\n",
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        CLEAN.encode() + bytes(900),
    ],
    ids=range(24),
)
def test_forms_that_loggers_and_spreadsheets_write(read, content):
    assert_matches_recording(read(content))


def test_rostopic_output_is_timed_by_the_header_stamp(read):
    channels = [f"field.wrench.{kind}.{axis}" for kind in ("force", "torque") for axis in "xyz"]
    lines = [
        "%time,field.header.seq,field.header.stamp,field.header.frame_id," + ",".join(channels)
    ]
    for number, row in enumerate(WRENCH.T):
        received, timestamp = 5_000_000_000 + number**2, 2_000_000_000 + number * 10_000_000
        lines.append(",".join(map(str, [received, number, timestamp, "ft_link", *row])))
    assert_matches_recording(read("\n".join(lines)))


def test_clock_times_as_text_and_in_parquet(read, tmp_path):
    timestamps = np.datetime64("2024-03-01T23:59:59") + (TIME * 1e3).round().astype("m8[ms]")
    rows = format_table("", WRENCH).splitlines()
    assert_matches_recording(read("\n".join([HEADER, *map("{},{}".format, timestamps, rows)])))
    columns = dict(zip(HEADER.split(","), [timestamps, *WRENCH], strict=True))
    parquet.write_table(pyarrow.table(columns), tmp_path / "run.parquet")
    assert_matches_recording(read_recording(str(tmp_path / "run.parquet")))


@pytest.mark.parametrize(
    ("content", "reading", "expected_option"),
    [
        (format_table("Fx,Fy,Fz,Tx,Ty,Tz", WRENCH), {"rate_hz": 100}, "--rate-hz"),
        (
            format_table("", TIME, TIME, WRENCH),
            {"columns": "time,-,fx,fy,fz,tx,ty,tz"},
            "--columns",
        ),
        (CLEAN.replace("Fy", "Load 2"), {"columns": "fy=load 2"}, "no fy .* --columns"),
        (format_table(HEADER + ",b.Fx", TIME, WRENCH, TIME), {"columns": "fx=2"}, "Fx and b.Fx"),
        (
            format_table(HEADER, TIME * 1e3 + 1.7e12, WRENCH),
            {"columns": "time[ms]=time"},
            "its unit",
        ),
        (CLEAN.replace("Fx", "Fx [V]"), {"columns": "fx[N]=Fx"}, "'V' is not a known unit"),
        (format_table(HEADER + ",z", TIME, WRENCH, TIME), {"pose": False}, "no x, y .* --no-pose"),
        (format_table(HEADER, 45352.5 + TIME / 86400, WRENCH), {"columns": "time[days]=1"}, "date"),
    ],
    ids=range(8),
)
def test_missing_information_names_the_option(tmp_path, content, reading, expected_option):
    path = tmp_path / "run.txt"
    path.write_text(content)
    with pytest.raises(InputError, match=rf"run\.txt: .*{expected_option}"):
        read_recording(str(path))
    assert_matches_recording(read_recording(str(path), "", Reading(**reading)))


def test_a_numbered_quaternion_needs_its_order(read):
    pose = format_table(
        "time,x [mm],y [mm],z [mm],q0,q1,q2,q3", TIME, POSE[:3] * 1e3, POSE[[4, 5, 6, 3]]
    )
    with pytest.raises(InputError, match=r"pose\.csv: q0 to q3 .* --quaternion"):
        read(CLEAN, pose)
    np.testing.assert_allclose(read(CLEAN, pose, quaternion="xyzw").pose.values, POSE)


def test_a_pose_at_another_rate_in_one_file_or_two(read):
    two = read(CLEAN, format_table("# timestamp tx ty tz qw qx qy qz", TIME[::5], POSE[:, ::5]))
    sparse = np.where(np.arange(200) % 5, np.nan, POSE)
    one = read(format_table(HEADER + ",x,y,z,qw,qx,qy,qz", TIME, WRENCH, sparse).replace("nan", ""))
    for recording in (one, two):
        np.testing.assert_array_equal(recording.wrench.values, WRENCH)
        np.testing.assert_array_equal(recording.pose.time_s, TIME[::5])
        np.testing.assert_array_equal(recording.pose.values, POSE[:, ::5])


def replace_values(array, where, value):
    array = array.copy()
    array[where] = value
    return array


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "contains no table of numbers"),
        (HEADER + "\n", "has 0 samples"),
        (CLEAN.replace("\n0.5,", "\nhalf,"), "row 52: 'half' under time is not a number"),
        (CLEAN[:-20], r"row 201: \d cells for 7 columns"),
        (
            format_table(HEADER, replace_values(TIME, 50, 0.2), WRENCH),
            "row 52: time runs backwards by 0.29 s",
        ),
        (format_table(HEADER, TIME + (TIME > 0.505), WRENCH), "row 52: no force .* for 1.01 s"),
        (
            format_table(HEADER, TIME, replace_values(WRENCH, np.s_[1, 51:150], np.nan)),
            "row 52: no force",
        ),
        (
            format_table(HEADER, TIME, replace_values(WRENCH, np.s_[1, 100:], np.nan)),
            "row 101: no force",
        ),
        (format_table(HEADER, TIME, replace_values(WRENCH, 2, np.nan)), "only 0 rows .* fz"),
        (format_table(HEADER, 0 * TIME, WRENCH), "its time is constant"),
        (
            format_table(
                HEADER + ",qw,qx,qy,qz", TIME, WRENCH, replace_values(POSE[3:], np.s_[:, 9], 0)
            ),
            "row 11",
        ),
        (b"PAR1 and no more", "a damaged Parquet file"),
        (HEADER.replace(",", ";") + "\n0;512;1,162;0;0;0;0" * 3, "the comma in 1,162 could"),
    ],
    ids=range(13),
)
def test_errors_name_the_file_and_the_row(read, content, cause):
    with pytest.raises(InputError, match=rf"run\.csv: {cause}"):
        read(content)


def test_one_rate_is_not_taken_for_files_of_different_lengths(read):
    files = format_table(HEADER[5:], WRENCH[:, ::5]), format_table("x,y,z", POSE[:3])
    with pytest.raises(InputError, match=r"pose\.csv: .* --pose-rate-hz"):
        read(*files, rate_hz=20)
    assert read(*files, rate_hz=20, pose_rate_hz=100).pose.time_s[-1] == pytest.approx(1.95)


def test_a_pose_on_another_clock_is_refused(read):
    with pytest.raises(InputError, match=r"pose\.csv: .* share a clock"):
        read(CLEAN, format_table("time,x,y,z", TIME + 1000, POSE[:3]))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (
            format_table(HEADER, TIME, replace_values(WRENCH, np.s_[0, 7:9], np.nan)),
            "2 of 200 rows .* sample 8",
        ),
        (format_table(HEADER, TIME, replace_values(WRENCH, np.s_[0, 7], 9.9e37)), "1 of 200 rows"),
        (
            format_table(HEADER, replace_values(TIME, 50, 0.489), WRENCH),
            "1 timestamps decrease by up to 1 ms",
        ),
        (format_table(HEADER, TIME + 0.1 * (TIME > 1), WRENCH), "gaps of up to 0.11 s"),
        (
            format_table(HEADER + ",roll,pitch,yaw", TIME, WRENCH, POSE[:3]),
            "roll, pitch, yaw are not read",
        ),
        (CLEAN.replace("\n0.5,", "\n#DIV/0!,"), "1 of 200 rows"),
    ],
    ids=range(6),
)
def test_minor_defects_are_repaired_with_a_note(read, content, note):
    recording = read(content)
    assert np.isfinite(recording.wrench.values).all()
    assert (np.diff(recording.wrench.time_s) >= 0).all()
    assert len(recording.notes) == 1
    assert re.search(rf"run\.csv: {note}", str(recording.notes[0]))


def test_empty_row_counts_as_a_sample_without_a_time_column(read):
    content = format_table(HEADER[5:], replace_values(WRENCH, np.s_[:, 7], np.nan)).replace(
        "nan", ""
    )
    np.testing.assert_allclose(read(content, rate_hz=100).wrench.time_s, np.delete(TIME, 7))


def test_damage_never_gives_a_traceback_or_a_value_that_is_not_finite(read):
    content = format_table(HEADER + ",x,y,z,qw,qx,qy,qz", TIME[:6], WRENCH[:, :6], POSE[:, :6])
    fragments = st.text('\n\r\t ,;"#%[(-.0:exé\0', max_size=5)

    @given(
        st.lists(st.tuples(st.integers(0, len(content)), st.integers(0, 30), fragments), max_size=3)
    )
    def check(edits):
        text = content
        for offset, deleted_count, insertion in edits:
            text = text[:offset] + insertion + text[offset + deleted_count :]
        try:
            assert np.isfinite(read(text).wrench.values).all()
        except InputError as error:
            assert error.path.endswith("run.csv")

    check()


@pytest.mark.parametrize("reading", [{"columns": "time,fq"}, {"columns": "fx,Fx"}, {"rate_hz": 0}])
def test_invalid_options_are_refused(reading):
    with pytest.raises(ParameterError):
        Reading(**reading)


def test_real_trials_match_numpy(data):
    for path in sorted((data / "force" / "contour-peg").glob("*/*_1.dat")):
        recording = read_recording(str(path), "", Reading(quaternion="wxyz"))
        expected = np.loadtxt(path, skiprows=1).T
        np.testing.assert_array_equal(recording.wrench.values, expected[8:])
        np.testing.assert_array_equal(recording.pose.values, expected[1:8])
        np.testing.assert_allclose(recording.wrench.time_s, expected[0] - expected[0, 0])


def test_a_real_handover_in_two_files_without_time(data):
    directory = data / "force" / "handover"
    paths = str(directory / "Wrench_giver_saved.csv"), str(directory / "baton_pose_saved.csv")
    recording = read_recording(*paths, Reading(rate_hz=120, quaternion="wxyz"))
    for stream, path in zip(recording[:2], paths, strict=True):
        np.testing.assert_array_equal(stream.values.T, np.loadtxt(path, delimiter=",", skiprows=1))
        assert stream.time_s[-1] == pytest.approx(800 / 120)


def test_a_calibration_as_json_or_as_a_matrix(tmp_path):
    expected_rotation = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    (tmp_path / "a").write_text(
        json.dumps({"rotation": expected_rotation, "tooth_to_sensor_mm": [100, 0, 0]})
    )
    (tmp_path / "b").write_text("0 -1 0 0\n1 0 0 0.1\n0 0 1 0\n0 0 0 1\n")
    for name in "ab":
        for rotation, offset_m in read_calibration(str(tmp_path / name)):
            np.testing.assert_allclose(rotation, expected_rotation)
            np.testing.assert_allclose(offset_m, [0.1, 0, 0])


@given(
    st.lists(st.integers(-2999, 2999), min_size=3, max_size=3),
    st.sampled_from([(" ", "."), (",", "."), (", ", "."), (";", ","), ("\t", ","), (" ", ",")]),
    st.sampled_from(["{:g}", '"{:.3f}"', "{:.6e}"]),
    st.sampled_from(["", "Sensor 7, in m\n\n", "# 4 by 4\n"]),
)
def test_a_matrix_in_any_locale(tmp_path_factory, offset_mm, marks, format_string, title):
    matrix, path = np.eye(4), tmp_path_factory.getbasetemp() / "matrix.txt"
    matrix[:3, 3] = np.divide(offset_mm, 1000)
    lines = [
        marks[0].join(format_string.format(v).replace(".", marks[1]) for v in row) for row in matrix
    ]
    path.write_text(title + "\n".join(lines))
    assert read_calibration(str(path)).wrench.offset_m.tolist() == matrix[:3, 3].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        '{"offset": [0, 0, 1]}',
        '{"rotation": [[2,0,0],[0,1,0],[0,0,1]]}',
        "1 2",
        '{"pose": 3}',
        '{"tooth_to_sensor_m": [0, 0, 120]}',
    ],
)
def test_invalid_calibration_is_refused(tmp_path, text):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=r"c\.json: not a calibration"):
        read_calibration(str(tmp_path / "c.json"))


@pytest.mark.parametrize(
    "content",
    [
        format_table(
            "t in ms,Fx in N,Fy in N,Fz in N,Tx in Nm,Ty in N m,Tz in Nm", TIME * 1e3, WRENCH
        ),
        format_table("stamp/nanosec,stamp/sec" + HEADER[4:], TIME % 1 * 1e9, TIME // 1, WRENCH),
        format_table("Sec,NanoSec" + HEADER[4:], TIME // 1, TIME % 1 * 1e9, WRENCH),
        format_table(HEADER + ",status\n# ms,N,N,N,Nm,Nm,Nm,", TIME * 1e3, WRENCH, TIME),
        format_table(HEADER + ",acc\n# ms,N,N,N,Nm,Nm,Nm,m/s2", TIME * 1e3, WRENCH, TIME),
        "# The axes x y z are the flange's\n# Sensor 7\n" + CLEAN,
        format_table("n," + HEADER, TIME, TIME, WRENCH).replace(
            "\n0.5,", "\n#0,0.5,9,9,9,9,9,9\n0.5,"
        ),
    ],
    ids=["in", "nanoseconds first", "capitals", "blank unit", "digit", "remark", "row left out"],
)
def test_headers_and_comments_that_could_mislead(read, content):
    assert_matches_recording(read(content))


@pytest.mark.parametrize("name", ["time", "time.1", "pose_time", "t_pose"])
def test_two_time_columns_need_a_mapping(read, name):
    content = format_table(f"{HEADER},{name},x,y,z", TIME, WRENCH, TIME * 2, POSE[:3])
    with pytest.raises(InputError, match="--pose-columns time=8"):
        read(content)
    recording = read(content, content, columns="time=1", pose_columns="time=8")
    np.testing.assert_array_equal(recording.pose.time_s, TIME[:100] * 2)
    np.testing.assert_array_equal(read(content, columns="time=1").pose.time_s, TIME)


def test_numbered_joints_do_not_displace_a_named_quaternion(read):
    pose = format_table("time,x,y,z,qw,qx,qy,qz,q1,q2,q3,q4", TIME, POSE, WRENCH[:4])
    np.testing.assert_array_equal(read(CLEAN, pose).pose.values, POSE)


def test_clock_times_as_text_in_parquet(tmp_path):
    timestamps = [f"2024-03-01T12:00:{second:05.2f}" for second in TIME]
    columns = dict(zip(HEADER.split(","), [timestamps, *WRENCH], strict=True))
    parquet.write_table(pyarrow.table(columns), tmp_path / "run.parquet")
    assert_matches_recording(read_recording(str(tmp_path / "run.parquet")))
