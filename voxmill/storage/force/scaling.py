"""Chooses each channel's factor to s, N, N·m or m.

In order of precedence: a unit in `--columns`, in the header, in a title, in `--units`. A channel
with none is in SI units, unless the file contradicts that.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.force import units
from voxmill.storage.force.channels import QUANTITIES, Column
from voxmill.storage.force.titles import TitleMetadata
from voxmill.storage.notes import add_note

Values = NDArray[np.float64]

OVERLOAD = 1e12
"""Instruments mark an overload with a number above this, such as 9.9e37."""

_SI_UNITS = {"force": "N", "torque": "Nm", "position": "m"}
# Beyond these, in SI units, values without a unit in their own header are counts or millimetres.
_MAX_PLAUSIBLE = {"force": 1e5, "torque": 1e5, "position": 10.0}
# A peak below this many units is under any sensor's noise, so its integers are not counts.
_MIN_PEAK_FROM_COUNTS = 1e-3


@dataclass(frozen=True)
class Scaler:
    path: str
    columns: Mapping[str, Column]
    metadata: TitleMetadata
    option_units: Mapping[str, units.OptionUnit]
    """From `--units`, by quantity."""

    @functools.cached_property
    def _states_no_unit(self) -> bool:
        in_header = any(column.unit for name, column in self.columns.items() if name != "time")
        in_titles = self.metadata.units or self.metadata.counts_per_unit
        return not (in_header or in_titles or self.option_units)

    def get_time_factor(self) -> float | None:
        """Return None if nothing states the unit."""
        return self._get_factor("time", "time")

    def scale(self, values: Values, channels: tuple[str, ...]) -> None:
        """Convert in place the (3, samples) `values` of one quantity's `channels`."""
        quantity = QUANTITIES[channels[0]]
        if self._states_no_unit:
            self._require_plausible(quantity, values, [1.0])
            return
        stated_factors = [self._get_factor(quantity, channel) for channel in channels]
        if None in stated_factors:
            self._require_si_default(quantity, channels, stated_factors)
        factors = [factor or 1.0 for factor in stated_factors]
        columns = [self.columns[channel] for channel in channels]
        is_overridden = any(column.is_unit_from_option for column in columns)
        if self.metadata.counts_per_unit.get(quantity, 1) != 1 and not is_overridden:
            factors = self._apply_counts(quantity, values, factors)
        elif not all(column.unit for column in columns):
            factors = self._require_plausible(quantity, values, factors)
        if factors != [1.0] * len(factors):
            values *= np.c_[factors]

    def _get_factor(self, quantity: str, channel: str) -> float | None:
        column, option_unit = self.columns[channel], self.option_units.get(quantity)
        from_option = option_unit.factor if option_unit else None
        stated = [column.unit] if column.unit else self.metadata.units.get(quantity, [])
        factor = units.get_factor(quantity, stated[0]) if len(stated) == 1 else None
        if factor is not None:
            if from_option not in (None, factor) and quantity not in self.metadata.counts_per_unit:
                add_note(self.path, f"its {quantity} is in {stated[0]}, which --units leaves as is")
            return factor
        if stated and from_option is None:
            cause = f"{stated[0][:40]!r} is not a known unit of {quantity}"
            if len(stated) > 1:
                cause = f"its titles state several units of {quantity} ({', '.join(stated)})"
            is_counts = quantity in _SI_UNITS and "count" in stated[0].casefold()
            example = f"1e-6 {_SI_UNITS[quantity]}" if is_counts else units.EXAMPLES[quantity]
            raise self._make_error(cause, quantity, example)
        return from_option

    def _require_si_default(
        self, quantity: str, channels: tuple[str, ...], factors: list[float | None]
    ) -> None:
        """Refuse a channel without a unit if a related channel is not in SI units."""
        related = dict(zip(channels, factors, strict=True))
        if quantity == "torque":
            related["fx"] = self._get_factor("force", "fx")
        for other, factor in related.items():
            if factor not in (None, 1.0):
                cause = (
                    f"{channels[factors.index(None)]} has no unit, and {other} is not in SI units"
                )
                raise self._make_error(cause, quantity, _SI_UNITS[quantity])

    def _apply_counts(self, quantity: str, values: Values, factors: list[float]) -> list[float]:
        """ATI's software writes the same title above counts and above converted values."""
        count = self.metadata.counts_per_unit[quantity]
        magnitudes = abs(values[abs(values) < OVERLOAD])
        peak = magnitudes.max(initial=0)
        is_integral = bool((magnitudes == magnitudes.round()).all())
        if peak == 0:
            return factors
        if is_integral and peak / count >= _MIN_PEAK_FROM_COUNTS:
            option_unit = self.option_units.get(quantity)
            is_count_size = option_unit == (factors[0], True)
            return factors if is_count_size else [factor / count for factor in factors]
        if not is_integral and (peak < count or np.isnan(count)):
            return self._require_plausible(quantity, values, factors)
        if quantity in self.option_units:
            return [self.option_units[quantity].factor] * len(factors)
        unit = _SI_UNITS[quantity]
        if np.isnan(count):
            cause = f"its {quantity} values are integers, and its titles leave their scale open"
            raise self._make_error(cause, quantity, f"1e-6 {unit}")
        raise InputError(
            self.path,
            f"its title gives {count:g} counts per unit of {quantity}, and values up to {peak:g} "
            f"could be counts or units: give --units '{quantity}={factors[0] / count:.9g} {unit}' "
            f"for counts, or --units '{quantity}={factors[0]:.9g} {unit}'",
        )

    def _require_plausible(
        self, quantity: str, values: Values, factors: list[float]
    ) -> list[float]:
        limit = _MAX_PLAUSIBLE[quantity] / max(factors)
        # Both tests fail on NaN and overloads, and cost less than masking those.
        if np.vdot(values, values) <= limit**2 or -limit <= values.min() <= values.max() <= limit:
            return factors
        peak = abs(values).max(where=abs(values) < OVERLOAD, initial=0)
        if peak <= limit:
            return factors
        if quantity in self.option_units:
            return [self.option_units[quantity].factor] * len(factors)
        cause = f"a {quantity} of {peak * max(factors):g} {_SI_UNITS[quantity]} is implausible"
        example = "mm" if quantity == "position" else f"1e-6 {_SI_UNITS[quantity]}"
        raise self._make_error(cause, quantity, example)

    def _make_error(self, cause: str, quantity: str, example: str) -> InputError:
        return InputError(
            self.path, f"{cause}: give its unit, as in --units '{quantity}={example}'"
        )
