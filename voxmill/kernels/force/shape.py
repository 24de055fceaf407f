"""Shape, change and spectral features, the same for each of `SIGNALS`.

Only the level features depend on a sensor's offset. The others are relative to the signal's start
or mean, and windows are fractions of its length, so that they apply to any duration and rate.
"""

import itertools
import math

import numpy as np

from voxmill.kernels.arrays import Array, Double2D, Float2D
from voxmill.kernels.backends.dispatch import cpu_kernel, summing_cpu_kernel
from voxmill.kernels.force.definitions import ORIENTATION, POSITION, WRENCH, FeatureDefinition
from voxmill.kernels.force.signals import (
    Signals,
    UniformSignal,
    bits_to_double,
    compute_cross_products,
    compute_load_norms,
    compute_norms,
    double_to_bits,
    resample_uniformly,
)

SIGNALS = (
    *(FeatureDefinition(f"f{axis}", "N", f"Force along {axis.upper()}") for axis in "xyz"),
    *(FeatureDefinition(f"t{axis}", "N·m", f"Torque about {axis.upper()}") for axis in "xyz"),
    FeatureDefinition("force", "N", "Size of the force"),
    FeatureDefinition("torque", "N·m", "Size of the torque"),
    FeatureDefinition("added_force", "N", "Size of the force's change since the start"),
    FeatureDefinition("added_torque", "N·m", "Size of the torque's change since the start"),
    *(FeatureDefinition(f"r{a}", "°", f"Rotation about {a.upper()}", ORIENTATION) for a in "xyz"),
    FeatureDefinition("distance", "mm", "Distance from the starting position", POSITION),
)
_PART_COUNT = 6
# The start and end windows are the signal's length divided by this.
_WINDOW_DIVISOR = 20
# Octave bands. The first starts at 0 Hz, and the last has no upper edge.
_BAND_COUNT, _FIRST_EDGE_HZ = 9, 0.5
_BAND_EDGES_HZ = (0, *(_FIRST_EDGE_HZ * 2**band for band in range(_BAND_COUNT - 1)), math.inf)
_PAIRS = np.triu_indices(6, 1)

SIGNAL_UNIT = "the signal's"
MEASURES = (
    FeatureDefinition("start", SIGNAL_UNIT, "Mean of the first twentieth"),
    FeatureDefinition("end", SIGNAL_UNIT, "Mean of the last twentieth"),
    FeatureDefinition("mean", SIGNAL_UNIT, "Mean"),
    FeatureDefinition("min", SIGNAL_UNIT, "Lowest value"),
    FeatureDefinition("max", SIGNAL_UNIT, "Highest value"),
    FeatureDefinition("end_shift", SIGNAL_UNIT, "The end less the start"),
    FeatureDefinition("mean_shift", SIGNAL_UNIT, "The mean less the start"),
    FeatureDefinition("min_shift", SIGNAL_UNIT, "The lowest value less the start"),
    FeatureDefinition("max_shift", SIGNAL_UNIT, "The highest value less the start"),
    FeatureDefinition("range", SIGNAL_UNIT, "The highest value less the lowest"),
    FeatureDefinition("deviation", SIGNAL_UNIT, "Standard deviation"),
    FeatureDefinition("skewness", "", "Third standardised moment"),
    FeatureDefinition("kurtosis", "", "Fourth standardised moment"),
    FeatureDefinition("trend", SIGNAL_UNIT, "Rise of the best straight line over the whole length"),
    FeatureDefinition("min_time", "", "When it is lowest, as a share of the length"),
    FeatureDefinition("max_time", "", "When it is highest, as a share of the length"),
    FeatureDefinition("crossings", "", "Share of steps that cross the mean"),
    FeatureDefinition(
        "step_mean", SIGNAL_UNIT, "Mean size of the change from one sample to the next"
    ),
    FeatureDefinition("step_rms", SIGNAL_UNIT, "Root mean square of that change"),
    FeatureDefinition("step_max", SIGNAL_UNIT, "Largest such change"),
    FeatureDefinition("roughness", SIGNAL_UNIT, "Mean size of the second difference"),
    FeatureDefinition("jaggedness", "", "`step_rms` over `deviation`"),
    FeatureDefinition("steepest_rise", SIGNAL_UNIT, "Greatest rise over a twentieth of the length"),
    FeatureDefinition("steepest_fall", SIGNAL_UNIT, "Greatest fall over a twentieth of the length"),
    FeatureDefinition(
        "start_height", "", "Where the start lies, from 0 at the lowest to 1 at the highest"
    ),
    FeatureDefinition("end_height", "", "Where the end lies, on that scale"),
    FeatureDefinition("mean_height", "", "Where the mean lies, on that scale"),
    *(
        feature
        for part in range(1, _PART_COUNT + 1)
        for feature in (
            FeatureDefinition(
                f"part{part}_shift",
                SIGNAL_UNIT,
                f"Mean of part {part} of {_PART_COUNT}, less the start",
            ),
            FeatureDefinition(
                f"part{part}_deviation", SIGNAL_UNIT, f"Standard deviation of part {part}"
            ),
        )
    ),
    FeatureDefinition("median", SIGNAL_UNIT, "Median"),
    FeatureDefinition("low_shift", SIGNAL_UNIT, "The 10th percentile less the start"),
    FeatureDefinition("median_shift", SIGNAL_UNIT, "The median less the start"),
    FeatureDefinition("high_shift", SIGNAL_UNIT, "The 90th percentile less the start"),
    FeatureDefinition("quartile_range", SIGNAL_UNIT, "The 75th percentile less the 25th"),
    *(
        FeatureDefinition(
            f"band_{low:g}hz", SIGNAL_UNIT, f"Root mean square from {low:g} to {high:g} Hz"
        )
        for low, high in itertools.pairwise(_BAND_EDGES_HZ)
    ),
    FeatureDefinition("mean_frequency", "Hz", "Mean frequency, weighted by power"),
    FeatureDefinition(
        "tone_frequency", "Hz", "Frequency at which power times frequency squared is greatest"
    ),
    FeatureDefinition("tone", SIGNAL_UNIT, "Root mean square at that frequency"),
)
_FIRST_PART = [measure.name for measure in MEASURES].index("part1_shift")
_FIRST_QUANTILE = _FIRST_PART + 2 * _PART_COUNT
_FIRST_BAND = _FIRST_QUANTILE + 5
# The root sum of squares of these over three axes is invariant to rotation.
_POOLED = np.flatnonzero([m.name.endswith(("deviation", "rms", "hz")) for m in MEASURES])

FEATURES = (
    *(
        FeatureDefinition(
            f"{signal.name}_{measure.name}",
            signal.unit if measure.unit == SIGNAL_UNIT else measure.unit,
            f"{signal.definition}: {measure.definition[0].lower()}{measure.definition[1:]}",
            signal.required_signal,
        )
        for signal in SIGNALS
        for measure in MEASURES
    ),
    *(
        FeatureDefinition(
            f"{load}_xyz_{MEASURES[index].name}", unit, f"`{MEASURES[index].name}` over all axes"
        )
        for load, unit in (("force", "N"), ("torque", "N·m"))
        for index in _POOLED
    ),
    *(
        FeatureDefinition(
            f"{a.name}_{b.name}_correlation", "", f"Correlation of {a.name} with {b.name}"
        )
        for a, b in itertools.combinations(SIGNALS[:6], 2)
    ),
)
_LOAD_SIGNAL_COUNT = sum(signal.required_signal == WRENCH for signal in SIGNALS)


def compute_shape_features(signals: Signals) -> Array:
    """Return the values of `FEATURES`. Without a pose, the movement features are NaN."""
    wrench, step_s = resample_uniformly(signals.time_s, signals.wrench, len(signals.time_s))
    loads, products = np.empty((_LOAD_SIGNAL_COUNT, wrench.shape[1])), np.empty((6, 6))
    loads[:6] = wrench
    compute_load_norms(loads, _get_window_length(wrench))
    table = np.full((len(SIGNALS), len(MEASURES)), np.nan)
    _compute_statistics(UniformSignal(loads, step_s), table[:_LOAD_SIGNAL_COUNT])
    if smooth := signals.smooth_movement:
        movement = np.concatenate([smooth.values[:3], compute_norms(smooth.values[3:])])
        _compute_statistics(UniformSignal(movement, smooth.step_s), table[_LOAD_SIGNAL_COUNT:])
    compute_cross_products(wrench, table[:6, 2].copy(), products)
    norms = np.sqrt(products.diagonal()) + 1e-30
    correlations = products[_PAIRS] / (norms[_PAIRS[0]] * norms[_PAIRS[1]])
    pooled = compute_norms(table[:6].take(_POOLED, axis=1))
    return np.concatenate([table.ravel(), pooled.ravel(), correlations])


def _get_window_length(values: Array) -> int:
    return max(1, int(values.shape[1]) // _WINDOW_DIVISOR)


def _compute_statistics(signals: UniformSignal, table: Array) -> None:
    from scipy import fft

    count = signals.values.shape[1]
    shifted = np.empty(signals.values.shape, np.float32)
    padded = np.zeros((len(table), fft.next_fast_len(count, real=True)), np.float32)
    _compute_time_statistics(
        signals.values, _get_window_length(signals.values), table, shifted, padded
    )

    shifted.sort(axis=1)
    _compute_quantiles(shifted, table)
    spectra = fft.rfft(padded).view(np.float32)
    length = padded.shape[1]
    _compute_spectral_statistics(
        spectra, 1 / (length * signals.step_s), 2 / (length * count), table
    )


@cpu_kernel
def _compute_quantiles(sorted_values: Float2D, table: Double2D) -> None:
    last = sorted_values.shape[1] - 1
    for row in range(sorted_values.shape[0]):
        x, out, column = sorted_values[row], table[row], _FIRST_QUANTILE
        out[column + 1], out[column + 2] = x[round(0.1 * last)], x[round(0.5 * last)]
        out[column], out[column + 3] = out[0] + out[column + 2], x[round(0.9 * last)]
        out[column + 4] = x[round(0.75 * last)] - x[round(0.25 * last)]


@summing_cpu_kernel
def _compute_time_statistics(
    values: Double2D, window: int, table: Double2D, shifted: Float2D, detrended: Float2D
) -> None:
    """Fill the time-domain columns, `shifted` (minus the start) and `detrended` (by the ends)."""
    count = values.shape[1]
    for row in range(values.shape[0]):
        x, out = values[row], table[row]
        start = end = 0.0
        for i in range(window):
            start += x[i] - x[0]
            end += x[count - 1 - i] - x[0]
        start, end = x[0] + start / window, x[0] + end / window

        total, origin = 0.0, x[0]
        ramp = (x[-1] - origin) / (count - 1)
        for i in range(count):
            detrended[row, i] = x[i] - origin - ramp * np.int32(i)
        for i in range(count):
            shifted[row, i] = x[i] - start
        above = below = 0
        for i in range(count):
            total += x[i] - start
            above, below = (
                max(above, double_to_bits(x[i] - start)),
                max(below, double_to_bits(start - x[i])),
            )
        mean = start + total / count
        # Compare in float32, so that equal extrema stay equal after float64 rounding.
        low, high = np.float32(-bits_to_double(below)), np.float32(bits_to_double(above))
        min_index = max_index = count - 1
        for i in range(count):
            min_index = min(min_index, i if shifted[row, i] <= low else count)
            max_index = min(max_index, i if shifted[row, i] >= high else count)

        second = third = fourth = slope = 0.0
        for i in range(count):
            residual = x[i] - mean
            second += residual * residual
            third += residual * residual * residual
            fourth += residual * residual * residual * residual
            slope += residual * (np.int32(i) - (count - 1) / 2)
        deviation = math.sqrt(second / count)
        inverse = 1 / deviation if deviation else 0.0

        steps = squares = second_differences = 0.0
        crossings = steepest = rising = falling = 0
        for i in range(count - 1):
            step = x[i + 1] - x[i]
            steps += abs(step)
            squares += step * step
            steepest = max(steepest, double_to_bits(abs(step)))
            crossings += (x[i + 1] - mean) * (x[i] - mean) < 0
        for i in range(count - 2):
            second_differences += abs((x[i + 2] - x[i + 1]) - (x[i + 1] - x[i]))
        for i in range(count - window):
            change = x[np.uintp(i + window)] - x[i]
            rising, falling = (
                max(rising, double_to_bits(change)),
                max(falling, double_to_bits(-change)),
            )
        largest, rise, fall = (
            bits_to_double(steepest),
            bits_to_double(rising),
            bits_to_double(falling),
        )

        step_rms = math.sqrt(squares / (count - 1))
        out[0], out[1], out[2], out[3], out[4] = start, end, mean, x[min_index], x[max_index]
        for level in range(1, 5):
            out[4 + level] = out[level] - start
        out[9], out[10] = x[max_index] - x[min_index], deviation
        out[11] = third / count * inverse * inverse * inverse
        out[12] = fourth / count * inverse * inverse * inverse * inverse
        out[13] = 12 * slope / count / (count + 1)
        out[14], out[15] = min_index / (count - 1), max_index / (count - 1)
        out[16], out[17] = crossings / (count - 1), steps / (count - 1)
        out[18], out[19], out[20] = step_rms, largest, second_differences / (count - 2)
        out[21], out[22], out[23] = step_rms * inverse, rise, fall
        for level in range(3):
            out[24 + level] = (out[level] - x[min_index]) / out[9] if out[9] else 0.0

        for part in range(_PART_COUNT):
            first = part * count // _PART_COUNT
            size = max(1, (part + 1) * count // _PART_COUNT - first)
            total = squares = 0.0
            for i in range(size):
                residual = x[np.uintp(first + i)] - x[first]
                total += residual
                squares += residual * residual
            out[_FIRST_PART + 2 * part] = x[first] - start + total / size
            out[_FIRST_PART + 2 * part + 1] = math.sqrt(
                max(0.0, squares - total * total / size) / size
            )


@cpu_kernel
def _compute_spectral_statistics(
    spectra: Float2D, bin_hz: float, scale: float, table: Double2D
) -> None:
    """`spectra` holds real and imaginary parts in turn. The constant term is left out."""
    for row in range(spectra.shape[0]):
        total = moment = max_weighted_power = 0.0
        frequency_bin, tone, edge_hz = 1, 0, _FIRST_EDGE_HZ
        for band in range(_BAND_COUNT):
            in_band = 0.0
            while 2 * frequency_bin < spectra.shape[1] and (
                frequency_bin * bin_hz < edge_hz or band == _BAND_COUNT - 1
            ):
                real, imaginary = (
                    float(spectra[row, 2 * frequency_bin]),
                    float(spectra[row, 2 * frequency_bin + 1]),
                )
                power = real * real + imaginary * imaginary
                in_band += power
                moment += power * frequency_bin
                # Weighting by frequency squared separates an oscillation from the slow load.
                if power * frequency_bin * frequency_bin > max_weighted_power:
                    tone, max_weighted_power = frequency_bin, power * frequency_bin * frequency_bin
                frequency_bin += 1
            table[row, _FIRST_BAND + band] = math.sqrt(in_band * scale)
            total += in_band
            edge_hz *= 2
        table[row, _FIRST_BAND + _BAND_COUNT] = bin_hz * moment / total if total else 0.0
        table[row, _FIRST_BAND + _BAND_COUNT + 1] = bin_hz * tone
        table[row, _FIRST_BAND + _BAND_COUNT + 2] = math.sqrt(max_weighted_power * scale) / max(
            tone, 1
        )
