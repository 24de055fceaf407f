"""The search space of a sweep: validates `over`, and enumerates or samples its candidates."""

import functools
import itertools
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.config import get_base_class, has_effect, list_paths, replace_paths
from voxmill.errors import ParameterError
from voxmill.limits import MAX_CANDIDATES, CandidateCount, Seed
from voxmill.storage.store import digest, to_json_value
from voxmill.validation import (
    convert,
    find_closest_key,
    get_alternatives,
    strip_bounds,
    validate_arguments,
    validate_keys,
)

Over = Mapping[str, Any]
"""Dotted paths in a recipe, each with a list of values or a range: `low`, `high` and `log`."""

# These paths decide which others have an effect, so they are applied first, in this order.
_SELECTOR_PATHS = ("name", "classifier", "features")
_RANGE_KEYS = ("low", "high", "log")
# A random search ends after this many consecutive samples that repeat an earlier candidate.
_MAX_DUPLICATE_SAMPLES = 500


@dataclass(frozen=True)
class Candidate:
    """One recipe of a sweep."""

    number: int
    """Counted from 1, in the order of the grid or of the samples."""
    settings: Mapping[str, Any]
    """The swept values that have an effect on it, by path."""
    recipe: Any

    @property
    def name(self) -> str:
        return f"candidate {self.number}"

    @property
    def label(self) -> str:
        return _format_settings(self.settings) or "the recipe as given"

    @functools.cached_property
    def key(self) -> str:
        return digest(repr(self.recipe))


@dataclass(frozen=True)
class _Range:
    low: float
    high: float
    is_logarithmic: bool

    def sample(self, rng: np.random.Generator) -> float:
        is_integer = isinstance(self.low, int)
        low, high, fraction = self.low, self.high + is_integer, rng.random()
        if self.is_logarithmic:
            value = low * (high / low) ** fraction
        else:
            value = low + (high - low) * fraction
        # Four significant digits can be copied from the ranking into a recipe.
        rounded = math.floor(value) if is_integer else float(f"{value:.4g}")
        return min(max(rounded, self.low), self.high)


type _Axes = Mapping[str, list[Any] | _Range]


@validate_arguments
def candidates(
    recipe: Any, over: Over, random: CandidateCount | None = None, seed: Seed = 0
) -> list[Candidate]:
    """Return the validated recipes of a sweep: the whole grid, or `random` distinct samples.

    A setting without effect on a candidate, such as another classifier's, does not multiply it.
    """
    axes = _parse_axes(over, list_paths(get_base_class(recipe)), allows_ranges=bool(random))
    by_key: dict[str, Candidate] = {}
    duplicate_count = 0
    for settings in _sample_settings(axes, seed) if random else _enumerate_grid(axes):
        candidate = _create_candidate(len(by_key) + 1, recipe, settings)
        is_new = by_key.setdefault(candidate.key, candidate) is candidate
        duplicate_count = 0 if is_new else duplicate_count + 1
        if random and (len(by_key) == random or duplicate_count == _MAX_DUPLICATE_SAMPLES):
            break
    _check_effects(recipe, axes)
    return list(by_key.values())


def format_value(value: Any) -> str:
    """Return a setting's value as a study file would give it."""
    return value if isinstance(value, str) else json.dumps(value, default=to_json_value)


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{path} = {format_value(value)}" for path, value in settings.items())


def _create_candidate(number: int, recipe: Any, settings: Mapping[str, Any]) -> Candidate:
    try:
        selected = _apply_selectors(recipe, settings)
        effective = {path: value for path, value in settings.items() if has_effect(selected, path)}
        remaining = {path: effective[path] for path in effective if path not in _SELECTOR_PATHS}
        return Candidate(number, effective, replace_paths(selected, remaining))
    except ParameterError as error:
        raise ParameterError(f"over: with {_format_settings(settings)}: {error}") from None


def _apply_selectors(recipe: Any, settings: Mapping[str, Any]) -> Any:
    for path in _SELECTOR_PATHS:
        if path in settings and has_effect(recipe, path):
            recipe = replace_paths(recipe, {path: settings[path]})
    return recipe


def _check_effects(recipe: Any, axes: _Axes) -> None:
    """Refuse a path that changes no candidate, which would look like an insensitive setting."""
    selectors = {path: axes[path] for path in _SELECTOR_PATHS if path in axes}
    recipes = [_apply_selectors(recipe, settings) for settings in _enumerate_grid(selectors)]
    for path in axes:
        if not any(has_effect(selected, path) for selected in recipes):
            valid_paths = list_paths(get_base_class(recipe))
            others = [other for other in _SELECTOR_PATHS if other in valid_paths and other != path]
            raise ParameterError(
                f"over: {path} has no effect on any candidate: "
                f"set or sweep the recipe's {' or '.join(others)}"
            )


def _parse_axes(over: Over, hints: Mapping[str, Any], allows_ranges: bool) -> _Axes:
    if not (isinstance(over, Mapping) and over):
        raise ParameterError(
            'over must list something to vary, such as {"forest.trees": [50, 100]}'
        )
    axes: dict[str, list[Any] | _Range] = {}
    for path, values in _flatten_tables(over):
        if path not in hints:
            # Omitting the start of a path is as common as misspelling it.
            completions = [valid for valid in hints if valid.endswith(f".{path}")]
            closest = completions[0] if completions else find_closest_key(path, hints)
            raise ParameterError(
                f"over: {path} is not a key of the recipe. Did you mean {closest}?"
            )
        if path in axes:
            raise ParameterError(f"over: {path} is given twice")
        if isinstance(values, Mapping):
            if not allows_ranges:
                raise ParameterError(f"over: {path} is a range: list its values, or set random")
            axes[path] = _parse_range(values, hints[path], f"over.{path}")
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            axes[path] = [item.tolist() if hasattr(item, "tolist") else item for item in values]
        else:
            raise ParameterError(f"over: {path} must be a list of values to try, got {values!r}")
    return axes


def _flatten_tables(table: Over, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Restore dotted paths, which TOML parses as nested tables unless they are quoted."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and value.keys().isdisjoint(_RANGE_KEYS):
            yield from _flatten_tables(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _parse_range(table: Mapping[str, Any], hint: Any, path: str) -> _Range:
    validate_keys(table, _RANGE_KEYS, path)
    if not {"low", "high"} <= table.keys():
        raise ParameterError(f"{path}: a range needs both low and high")
    # Without bounds: a range may start at 0 for a positive field. Each sample is validated.
    number_types = {int, float}.intersection(map(strip_bounds, get_alternatives(hint)))
    if not number_types:
        raise ParameterError(f"{path} is not a number, so it takes a list and no range")
    number_type = number_types.pop()
    low, high = (convert(table[key], number_type, f"{path}.{key}") for key in ("low", "high"))
    is_logarithmic = convert(table.get("log", False), bool, f"{path}.log")
    if not (0 if is_logarithmic else -math.inf) < low < high < math.inf:
        order = "0 < low < high" if is_logarithmic else "low < high"
        raise ParameterError(f"{path}: a range needs {order}, got {low!r} and {high!r}")
    return _Range(low, high, is_logarithmic)


def _enumerate_grid(axes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if (size := math.prod(map(len, axes.values()))) > MAX_CANDIDATES:
        raise ParameterError(
            f"over: {size:,} combinations exceed the limit of {MAX_CANDIDATES:,}: "
            "draw fewer with random"
        )
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def _sample_settings(axes: _Axes, seed: int) -> Iterator[dict[str, Any]]:
    """Give each path its own generator, so that neither their order nor `random` alters a value."""
    rngs = {path: np.random.default_rng([seed, zlib.crc32(path.encode())]) for path in axes}
    while True:
        yield {
            path: axis.sample(rngs[path])
            if isinstance(axis, _Range)
            else axis[rngs[path].integers(len(axis))]
            for path, axis in axes.items()
        }
