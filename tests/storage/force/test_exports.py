"""Recordings as LabVIEW, MATLAB, ROS 2 and PlotJuggler export them."""

import io

import numpy as np
import pytest
from nptdms import ChannelObject, TdmsWriter
from scipy.io import savemat

from tests.storage.force.samples import (
    CHANNELS,
    LBF_N,
    RATE_HZ,
    TIME_S,
    WRENCH,
    assert_matches_sample,
    format_rows,
    read_content,
)
from voxmill.errors import InputError

SI_LABELS = ["Newtons"] * 3 + ["Newton-meters"] * 3
POSITION_M = np.outer([0.01, 0.02, 0.03], TIME_S)


def format_lvm(x_columns="One", separator="\t", mark=".", segment_count=1, **settings):
    labels, interval_s = settings.get("labels", SI_LABELS), settings.get("interval_s", 1 / RATE_HZ)
    rows = [("LabVIEW Measurement", ""), ("Separator", "Tab" if separator == "\t" else "Comma")]
    rows += [("Decimal_Separator", "."), ("X_Columns", x_columns), ("***End_of_Header***", "")]

    def spread(values, filler=""):
        if x_columns != "Multi":
            return [*values, ""]
        return [cell for value in values for cell in (value, filler)]

    for indices in np.array_split(np.arange(len(TIME_S)), segment_count):
        start = indices[0] * settings.get("restarts", False)
        rows += [("", ""), ("Channels", *spread([6, *[""] * 5]))]
        rows += [("Date", *spread(["2024/03/01"] * 6))]
        rows += [("Time", *spread([f"09:00:{TIME_S[indices[0]]:022.19f}"] * 6))]
        rows += [("Y_Unit_Label", *spread(labels)), ("X_Dimension", *spread(["Time"] * 6))]
        rows += [("X0", *spread([f"{(indices[0] - start) * interval_s:E}"] * 6))]
        rows += [("Delta_X", *spread([interval_s] * 6)), ("***End_of_Header***", "")]
        rows += [("X_Value", *spread(CHANNELS, "X_Value")[:-1], "Comment")]
        for index in indices:
            x = "" if x_columns == "No" else f"{(index - start) * interval_s:f}"
            rows.append((x, *spread(WRENCH[:, index], x)[:-1], *["tared"] * int(index == 5)))
    return format_rows(rows, separator).replace(".", mark).replace("\n", "\r\n")


@pytest.mark.parametrize("x_columns", ["One", "No", "Multi"])
@pytest.mark.parametrize(("separator", "mark"), [("\t", "."), ("\t", ","), (",", ".")])
@pytest.mark.parametrize(("segment_count", "restarts"), [(1, False), (3, False), (3, True)])
def test_lvm_layouts(x_columns, separator, mark, segment_count, restarts):
    text = format_lvm(x_columns, separator, mark, segment_count, restarts=restarts)
    assert_matches_sample(read_content(text + "\r\n\r\n", "run.lvm"))


@pytest.mark.parametrize("x_columns", ["One", "No", "Multi"])
def test_lvm_unit_labels_are_applied(x_columns):
    text = format_lvm(x_columns, labels=["Pounds"] * 3 + ["Nmm"] * 3)
    assert_matches_sample(read_content(text), LBF_N, 1e-3)
    with pytest.raises(InputError, match="'Volts' is not a known unit"):
        read_content(format_lvm(x_columns, labels=["Volts"] * 6))


def test_lvm_default_interval_is_not_taken_for_one_second():
    with pytest.raises(InputError, match="time has no unit"):
        read_content(format_lvm(interval_s=1.0))
    assert_matches_sample(read_content(format_lvm(interval_s=1.0), units="time=4 ms"))


@pytest.mark.parametrize("length", range(22, 700, 45))
def test_lvm_truncated_in_its_headers_is_refused(length):
    text = format_lvm()
    with pytest.raises(InputError, match=r"run\.lvm"):
        read_content(text[: min(length, text.index("Comment"))], "run.lvm")


def test_tdms_waveforms():
    file = io.BytesIO()
    with TdmsWriter(file) as writer:
        for block in np.array_split(WRENCH, 2, axis=1):
            writer.write_segment(
                [
                    ChannelObject("Run", name, row, {"unit_string": unit, "wf_increment": 0.004})
                    for name, row, unit in zip(
                        CHANNELS, block, ["kN"] * 3 + ["Nm"] * 3, strict=True
                    )
                ]
            )
    assert_matches_sample(read_content(file.getvalue(), "run.tdms"), 1e3)
    with pytest.raises(InputError, match="truncated TDMS"):
        read_content(file.getvalue()[:-800], "run.tdms")


def format_mat(variables, **options):
    file = io.BytesIO()
    savemat(file, variables, **options)
    return file.getvalue()


VECTORS = {"t": TIME_S, **dict(zip(CHANNELS, WRENCH, strict=True))}


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        (VECTORS, {"do_compression": True, "oned_as": "column"}),
        (VECTORS, {"format": "4"}),
        ({"log": VECTORS, "gains": np.eye(6), "operator": "Ann"}, {}),
        ({"time": TIME_S, "force": WRENCH[:3].T, "torque": WRENCH[3:]}, {}),
        ({"Fs": RATE_HZ, "F": WRENCH[:3].T, "M": WRENCH[3:].T}, {}),
    ],
    ids=["compressed", "version 4", "struct", "matrices", "rate"],
)
def test_mat_layouts(variables, options):
    assert_matches_sample(read_content(format_mat(variables, **options), "run.mat"))


def test_mat_matrix_needs_columns_and_takes_unit_variables():
    content = format_mat({"data": np.vstack([TIME_S, WRENCH]).T, "units": "lbf, Nmm"})
    with pytest.raises(InputError, match="--columns"):
        read_content(content, "run.mat")
    recording = read_content(content, "run.mat", columns="time,fx,fy,fz,tx,ty,tz")
    assert_matches_sample(recording, LBF_N, 1e-3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "version 7.3 .*save -v7"),
        (format_mat(VECTORS, do_compression=True)[:-900], "MAT-file that is damaged"),
        (format_mat({"name": "Ann"}), "without numeric vectors"),
        (b"\x89MCAP0\r\n", "MCAP file: export"),
        (b"header:\n  stamp:\n    sec: 1\n", "YAML.* --csv"),
    ],
    ids=range(5),
)
def test_unsupported_content_names_its_format(content, cause):
    with pytest.raises(InputError, match=cause):
        read_content(content, "run.dat")


def format_echo(values, start_s, frame="tool0"):
    timestamps = np.rint(TIME_S * 1e9).astype(int) + 600_000_000
    rows = zip(timestamps // 10**9 + start_s, timestamps % 10**9, values.T, strict=True)
    return format_rows((sec, nanosec, frame, *row) for sec, nanosec, row in rows)


@pytest.mark.parametrize("frame", ["tool0", ""])
def test_ros2_echo_wrench_and_pose(frame):
    pose = np.vstack([POSITION_M, np.outer([0, 0.6, 0, 0.8], TIME_S**0)])
    texts = [format_echo(values, 1_750_000_000, frame) for values in (WRENCH, pose)]
    recording = read_content(texts[0].replace("\n", ",\n"), pose=texts[1])
    assert_matches_sample(recording)
    np.testing.assert_allclose(recording.pose.values, pose[[0, 1, 2, 6, 3, 4, 5]])


def test_ros2_echo_in_simulated_time_names_its_columns():
    text, columns = format_echo(WRENCH, 12), "sec,nanosec,-,fx,fy,fz,tx,ty,tz"
    with pytest.raises(InputError, match=f"--columns {columns}"):
        read_content(text)
    assert_matches_sample(read_content(text, columns=columns))
    with pytest.raises(InputError, match="--columns nanosec="):
        read_content(text, columns="time,-,-,fx,fy,fz,tx,ty,tz", max_gap_s=2)


def format_plotjuggler(stamp_fields, unstamped=()):
    """Three topics at different rates. Pose messages arrive 0.2 s after their stamps."""
    wrench_fields = [f"wrench/{kind}/{axis}" for kind in ("force", "torque") for axis in "xyz"]
    topics = {
        "/arm/joints": (["elbow/effort"], WRENCH[:1], 7, 0.001),
        "/ft": (wrench_fields, WRENCH, 1, 0),
        "/ft/tracker": ([f"pose/position/{axis}" for axis in "xyz"], POSITION_M, 5, 0.2),
    }
    messages = []
    for topic, (fields, values, stride, latency_s) in topics.items():
        for time_s, row in zip(TIME_S[::stride], values.T[::stride], strict=True):
            message = dict(zip(fields, row, strict=True))
            nanoseconds = round(time_s * 1e9) + 1_750_000_000 * 10**9
            parts = divmod(nanoseconds, 10**9) if len(stamp_fields) > 1 else [nanoseconds / 1e9]
            if topic not in unstamped:
                message |= dict(zip(stamp_fields, parts, strict=True))
            named = {f"{topic}/{field}": value for field, value in message.items()}
            messages.append({"__time": 1_750_000_000 + time_s + latency_s, **named})
    header = ["__time", *sorted({name for message in messages for name in message} - {"__time"})]
    messages.sort(key=lambda message: message["__time"])
    return format_rows([header, *([row.get(name, "") for name in header] for row in messages)])


@pytest.mark.parametrize("fields", [["header/stamp"], ["header/stamp/sec", "header/stamp/nanosec"]])
def test_plotjuggler_topics_are_timed_by_their_own_stamps(fields):
    recording = read_content(format_plotjuggler(fields))
    assert_matches_sample(recording)
    np.testing.assert_allclose(recording.pose.time_s, TIME_S[::5], atol=1e-6)
    np.testing.assert_array_equal(recording.pose.values[:3], POSITION_M[:, ::5])
    assert recording.notes == []


@pytest.mark.parametrize(
    ("unstamped", "columns"), [(["/ft"], ""), (["/ft/tracker"], ""), ([], "time=__time")]
)
def test_plotjuggler_topics_share_the_receive_time_otherwise(unstamped, columns):
    recording = read_content(format_plotjuggler(["header/stamp"], unstamped), columns=columns)
    assert_matches_sample(recording)
    assert recording.pose.time_s[0] == pytest.approx(0.2)
