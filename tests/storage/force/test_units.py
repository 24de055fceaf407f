"""Units, counts and clocks that a recording states outside its header, or not at all."""

import io
import re
import shlex

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from tests.storage.force.samples import (
    CHANNELS,
    LBF_N,
    RATE_HZ,
    TIME_S,
    WRENCH,
    assert_matches_sample,
    format_recording,
    format_rows,
    read_content,
)
from voxmill.errors import InputError, ParameterError
from voxmill.storage.force.recordings import Reading

RECORDING = format_recording()
ALL_INDICES = np.arange(len(TIME_S))
LBF_IN_NM = LBF_N * 0.0254


@pytest.mark.parametrize(
    ("title", "force_factor", "torque_factor"),
    [
        ("Force Units: lbf\nTorque Units: lbf-in", LBF_N, LBF_IN_NM),
        ("Force Units: N,Torque Units: Nmm", 1, 1e-3),
        ("Force units = kN Torque units = kN·m", 1e3, 1e3),
        ('"ForceUnits","kgf"\n"TorqueUnits","kgf-cm"', 9.80665, 9.80665e-2),
        ("# force_unit: lbf (pounds)\n# torque_unit: in lbf", LBF_N, LBF_IN_NM),
        ("Unit of force;daN\nUnit of moment;N cm", 10, 1e-2),
        ("% Forces in lbf in the sensor frame, moments in ft-lb", LBF_N, LBF_N * 0.3048),
        ("All forces are in N in the base frame", 1, 1),
        ("Data in pounds and inch-pounds", LBF_N, LBF_IN_NM),
        ("F/T units: lbf/lbf-in", LBF_N, LBF_IN_NM),
        ("Force and torque units: N/Nmm\nStiffness unit: kN/mm\nScale factor: 420", 1, 1e-3),
        ("Units: s, mN, mN*m", 1e-3, 1e-3),
        ("s,N,N,N,N·mm,N·mm,N·mm", 1, 1e-3),
        ("Force [ozf]; Torque [ozf-in]", LBF_N / 16, LBF_IN_NM / 16),
        ("Kraft in kN, Drehmoment in Nm", 1e3, 1),
        ("Capacity: 50 lbf\nRange (lbf-in): 100\nFilter delay (milliseconds): 5", 1, 1),
        ("Operator: Dan\nSensor: FT 1234\nStart Time: 12:00\nUnit: Mini45", 1, 1),
        ("Calibrated in lbf\nForce Units: N\nTorque Units: Nm", 1, 1),
    ],
)
def test_title_units_are_applied(title, force_factor, torque_factor):
    assert_matches_sample(read_content(f"{title}\n{RECORDING}"), force_factor, torque_factor)


def test_units_in_a_footer_or_a_comment_below_the_header_are_applied():
    line = "# Force units: lbf; torque units: lbf-in\n"
    for text in (RECORDING + line, RECORDING.replace("\n", f"\n{line}", 1)):
        assert_matches_sample(read_content(text), LBF_N, LBF_IN_NM)


def test_parquet_metadata_units_are_applied():
    fields = [pyarrow.field("time", "float64", metadata={"unit": "ms"})]
    fields += [pyarrow.field(name, "float64") for name in CHANNELS]
    schema = pyarrow.schema(fields, {"force_units": "kN", "torque_units": "Nmm"})
    file = io.BytesIO()
    parquet.write_table(pyarrow.table([TIME_S * 1e3, *WRENCH], schema=schema), file)
    assert_matches_sample(read_content(file.getvalue()), 1e3, 1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"Force Units: lbf\n{RECORDING}", "tx has no unit, and fx is not in SI"),
        (RECORDING.replace("Fx", "Fx [lbf]"), "fy has no unit, and fx is not in SI"),
        (f"Force Units: furlongs\n{RECORDING}", "'furlongs' is not a known unit of force"),
        (f"Units: counts\n{RECORDING}", "'counts' is not a known unit of force"),
        (f"Load in kg\n{RECORDING}", "'kg' is not a known unit of force"),
        (f"Converted from lbf to N\n{RECORDING}", "several units of force"),
    ],
    ids=range(6),
)
def test_unusable_units_are_refused_unless_the_option_is_set(text, cause):
    with pytest.raises(InputError, match=f"{cause}.* --units"):
        read_content(text)
    assert_matches_sample(read_content(text, units="force=lbf,torque=Nmm"), LBF_N, 1e-3)


def test_unit_precedence():
    text = f"Force Units: lbf\nTorque Units: Nmm\n{RECORDING}"
    recording = read_content(text, units="force=kN")
    assert_matches_sample(recording, LBF_N, 1e-3)
    assert "--units leaves as is" in recording.notes[0].text
    in_header = re.sub(r"(F[xyz])", r"\1 [kN]", text)
    assert_matches_sample(read_content(in_header), 1e3, 1e-3)
    assert_matches_sample(read_content(in_header, columns="fx[N]=2,fy[N]=3,fz[N]=4"), 1, 1e-3)


@pytest.mark.parametrize("units", ["force", "mass=kg", "force=ms", "time=s,time=ms", "force=0 N"])
def test_invalid_units_option_is_rejected(units):
    with pytest.raises(ParameterError, match="units"):
        Reading(units=units)


def format_net_ft(wrench, count="1000000.0", rate_hz=RATE_HZ, indices=ALL_INDICES):
    title = f"Start Time: 3/1/24 9:00 AM\nRDT Sample Rate: {rate_hz}\n"
    for quantity, unit in {"Force": "N", "Torque": "N-mm"}.items():
        title += f"{quantity} Units: {unit}\nCounts per Unit {quantity}: {count}\n"
    title += f"Status (hex), RDT Sequence, F/T Sequence, {', '.join(CHANNELS)}, Time\n"
    timestamps = [f"Fri Mar 01 09:00:{int(time_s + 7.6):02} CET 2024" for time_s in TIME_S]
    return title + format_rows(
        ("0x0", i + 1, 28 * i, *wrench[:, i], timestamps[i]) for i in indices
    )


@pytest.mark.parametrize("wrench", [np.rint(WRENCH * 1e6).astype(int), WRENCH], ids=["counts", "N"])
def test_net_ft_export_is_scaled_and_timed_by_its_title(wrench):
    assert_matches_sample(read_content(format_net_ft(wrench)), 1, 1e-3)


def test_net_ft_sequence_numbers_keep_the_time_across_lost_packets():
    indices = np.delete(ALL_INDICES, np.s_[100:110])
    recording = read_content(format_net_ft(WRENCH, indices=indices))
    np.testing.assert_allclose(recording.wrench.time_s, TIME_S[indices], atol=1e-9)


def test_title_rate_that_contradicts_the_stamps_is_refused():
    with pytest.raises(InputError, match=r"7000 Hz contradicts its stamps: give --rate-hz"):
        read_content(format_net_ft(WRENCH, rate_hz=7000))
    assert_matches_sample(read_content(format_net_ft(WRENCH, rate_hz=7000), rate_hz=250), 1, 1e-3)


@pytest.mark.parametrize("wrench", [WRENCH.round(), WRENCH * 1e6 + 0.5], ids=["N", "filtered"])
def test_values_that_could_be_counts_or_units_are_refused(wrench):
    with pytest.raises(InputError, match="could be counts or units") as error:
        read_content(format_net_ft(wrench))
    for_counts = shlex.split(error.value.cause.partition("give --units")[2])[0]
    recording = read_content(format_net_ft(wrench), units=f"{for_counts},torque=Nm")
    np.testing.assert_allclose(recording.wrench.values[:3], wrench[:3] * 1e-6)


@pytest.mark.parametrize("title", ["Scale factor: 0.0001", "Counts per Unit Force: 10000"])
def test_integers_under_an_incomplete_scale_are_refused(title):
    text = f"{title}\n{format_recording(wrench=np.rint(WRENCH * 1e4).astype(int))}"
    with pytest.raises(InputError, match=r"leave their scale open: .* --units"):
        read_content(text)
    assert_matches_sample(read_content(text, units="force=1e-4 N,torque=1e-4 Nm"))


def test_units_option_names_the_unit_of_a_titles_counts():
    title = "Counts per Force: 10000\nCounts per Torque: 10000\n"
    text = title + format_recording(wrench=np.rint(WRENCH * 1e4).astype(int))
    assert_matches_sample(read_content(text, units="force=lbf,torque=Nmm"), LBF_N, 1e-3)


def test_counts_or_millimetres_without_any_unit_are_refused():
    text = format_recording(wrench=WRENCH * 1e6)
    with pytest.raises(InputError, match=r"force of 5\.5e\+07 N is implausible.* --units"):
        read_content(text)
    assert_matches_sample(read_content(text, units="force=1e-6 N,torque=1e-6 Nm"))
    pose = format_recording(wrench=WRENCH[:3] + 400, header=("time", *"xyz"))
    with pytest.raises(InputError, match=r"pose\.csv: a position .* --units 'position=mm'"):
        read_content(RECORDING, pose=pose)
    position_m = read_content(RECORDING, pose=pose, units="position=mm").pose.values[:3]
    np.testing.assert_allclose(position_m, WRENCH[:3] / 1e3 + 0.4)


@pytest.mark.parametrize(("unit", "factor"), [("ms", 1e3), ("us", 1e6), ("ns", 1e9)])
def test_time_without_a_unit_is_refused_unless_something_states_it(unit, factor):
    text = format_recording(np.rint(TIME_S * factor).astype(int))
    with pytest.raises(InputError, match=r"time has no unit.* --units time=ms"):
        read_content(text)
    assert_matches_sample(read_content(text, units=f"time={unit}"))
    for title in (f"Time unit: {unit}", f"# time in {unit}", "Sampling rate: 0.25 kHz"):
        assert_matches_sample(read_content(f"{title}\n{text}"))


@pytest.mark.parametrize("step", [1, 0.5, 1 / 7, 1 / 250 / 86_400])
def test_sample_counters_and_fractions_of_a_day_are_not_seconds(step):
    with pytest.raises(InputError, match="time has no unit"):
        read_content(format_recording(np.arange(len(TIME_S)) * step))


@pytest.mark.parametrize("rate_hz", [2, 5, 8])
def test_short_slow_recording_is_in_seconds(rate_hz):
    time_s = np.arange(100) / rate_hz
    recording = read_content(format_recording(time_s, WRENCH[:, :100]))
    np.testing.assert_allclose(recording.wrench.time_s, time_s)
    assert f"read as seconds: a rate of {rate_hz} Hz" in recording.notes[0].text


@pytest.mark.parametrize("title", ["Values are raw counts", "ADC counts", "Units: US customary"])
def test_title_without_a_usable_unit_is_refused(title):
    with pytest.raises(InputError, match=r"not a known unit of force: .*--units"):
        read_content(f"{title}\n{RECORDING}")


def test_abbreviated_counts_per_unit_are_applied():
    counts = format_recording(wrench=np.rint(WRENCH * 1e4).astype(int))
    assert_matches_sample(read_content(f"CPF=10000\nCPT=10000\n{counts}"))


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("seconds", range(5)),
        ("time", [f"12:00:0{second}" for second in range(5)]),
        ("time", np.arange(5) + 1.7e9 + 0.5),
    ],
)
def test_slow_recording_with_an_evident_unit_is_read(name, time):
    recording = read_content(format_recording(time, WRENCH[:, :5], (name, *CHANNELS)))
    assert recording.wrench.time_s.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "title", ["Sample rate: 250", "Sampling Frequency (Hz),250", "# fs = 250 Hz", "dt: 4 ms"]
)
def test_title_rate_times_a_file_without_stamps(title):
    assert_matches_sample(read_content(f"{title}\n{format_recording(None, header=CHANNELS)}"))


@pytest.mark.parametrize("resolution_s", [1, 0.1])
def test_coarse_stamps_need_a_rate_and_are_never_bridged(resolution_s):
    text = format_recording(np.floor(TIME_S / resolution_s + 0.3) * resolution_s)
    with pytest.raises(InputError, match=r"resolution of .* --rate-hz"):
        read_content(text, max_gap_s=2)
    assert_matches_sample(read_content(text, rate_hz=RATE_HZ))


def test_point_that_could_group_thousands_is_refused():
    text = format_rows(
        [("t [ms]", *CHANNELS), *((t, 512, "1.162", 0, 0, 0, 0) for t in "123")], ";"
    )
    with pytest.raises(InputError, match=r"point in 1\.162 .* --decimal-mark"):
        read_content(text)
    assert read_content(text, decimal_mark="comma").wrench.values[1, 0] == 1162
    assert read_content(text, decimal_mark="point").wrench.values[1, 0] == 1.162
    assert read_content(text.replace(";", ",")).wrench.values[1, 0] == 1.162
