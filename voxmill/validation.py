"""Validation and conversion of values by their type hints.

A hint carries its bounds as `Annotated[int, msgspec.Meta(ge=1, le=100)]` and its choices as a
`Literal`. msgspec checks scalars and lengths. This module adds what it lacks: unions of
dataclasses, tables that update a default, and errors with the parameter, its limit and the value.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec

from voxmill.errors import ParameterError

NAME_KEY = "name"
"""In a table, selects one of several config classes by its name in lower case."""

_SCALARS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_SEQUENCES = (Sequence, Collection, list, tuple)
# As `default`: tables update nothing, and 9 does not become 9.0, which would change store keys.
_VERBATIM = object()


def validate[T](value: T, hint: Any, name: str) -> T:
    """Return `value` with NumPy types made built-in and lists made tuples, if it fits `hint`."""
    result: T = convert(value, hint, name, _VERBATIM)
    return result


def validate_fields(config: Any) -> None:
    """Validate each field of a frozen dataclass. Its `__post_init__` calls this."""
    for name, hint in get_field_hints(config.__class__).items():
        object.__setattr__(config, name, validate(getattr(config, name), hint, name))


def validate_arguments[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to validate arguments whose hints have bounds, choices or configs."""

    @functools.wraps(function)
    def validate_and_call(*args: P.args, **kwargs: P.kwargs) -> T:
        bound, keywords = inspect.signature(function).bind(*args, **kwargs), get_keywords(function)
        extra = {key: value for key, value in bound.kwargs.items() if key not in bound.arguments}
        validate_keys(extra, keywords)
        for arguments in (bound.arguments, extra):
            for name in arguments.keys() & keywords.keys():
                hint, default = keywords[name].annotation, keywords[name].default
                if arguments[name] is not default and _is_constrained(hint):
                    arguments[name] = validate(arguments[name], hint, name)
        return function(*bound.args, **(bound.kwargs | extra))

    return validate_and_call


def validate_choice(value: object, choices: Iterable[object], name: str) -> None:
    """Like a `Literal` hint, for choices that are known only at run time."""
    if value not in (choices := list(choices)):
        raise ParameterError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def validate_keys(keys: Iterable[str], valid_keys: Collection[str], path: str = "") -> None:
    """Refuse an unknown key of the table at `path`, and suggest the closest valid one."""
    for key in keys:
        if key not in valid_keys:
            raise ParameterError(
                f"{join_path(path, key)} is not a known key. "
                f"Did you mean {find_closest_key(key, valid_keys)}? "
                f"The valid keys are {', '.join(valid_keys)}"
            )


def find_closest_key(key: str, valid_keys: Iterable[str]) -> str:
    """Return the valid key that is most similar to a mistyped one."""
    return difflib.get_close_matches(str(key).lower(), list(valid_keys), n=1, cutoff=0)[0]


def convert(value: Any, hint: Any, path: str, default: Any = None) -> Any:
    """Convert a value from TOML to the type `hint`. `path` names it in errors.

    A table becomes a config object, which keeps the values of `default` for the keys that it lacks.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and (classes := get_config_classes(hint)):
        return _convert_table(value, classes, path, default)
    for alternative in get_alternatives(hint):
        base, origin = strip_bounds(alternative), _get_class(alternative)
        with suppress(msgspec.ValidationError):
            if base in _SCALARS or origin is Literal:
                converted = msgspec.convert(value, alternative)
                return value if default is _VERBATIM else converted
            if origin in _SEQUENCES:
                return _convert_sequence(value, alternative, path, default)
            if base is Any or (isinstance(origin, type) and isinstance(value, origin)):
                return value
    raise ParameterError(f"{path} must be {describe_hint(hint)}, got {value!r}")


def describe_hint(hint: Any) -> str:
    """Return the values that `hint` allows, as in "an integer from 1 to 100"."""
    alternatives = [item for item in get_alternatives(hint) if item is not NoneType]
    return " or ".join(dict.fromkeys(map(_describe_alternative, alternatives)))


def join_path(path: str, key: str) -> str:
    """Return the dotted path of `key` in the table at `path`."""
    return f"{path}.{key}" if path else key


def get_alternatives(hint: Any) -> list[Any]:
    """Return the members of a union, or else `hint` alone, with type aliases resolved."""
    if isinstance(hint, TypeAliasType):
        return get_alternatives(hint.__value__)
    if get_origin(hint) in (Union, UnionType):
        return [item for member in get_args(hint) for item in get_alternatives(member)]
    return [hint]


def strip_bounds(hint: Any) -> Any:
    """Return `hint` without its `Annotated` bounds."""
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def get_item_hint(hint: Any) -> Any:
    """Return the hint of the items if `hint` allows a sequence, and otherwise None."""
    for alternative in get_alternatives(hint):
        if _get_class(alternative) in _SEQUENCES:
            return (*get_args(strip_bounds(alternative)), Any)[0]
    return None


def get_config_classes(hint: Any) -> dict[str, Any]:
    """Return the dataclasses in `hint` by name. One without fields stands for its subclasses."""
    return {
        get_config_name(variant): variant
        for cls in get_alternatives(hint)
        if isinstance(cls, type) and dataclasses.is_dataclass(cls)
        for variant in (not dataclasses.fields(cls) and cls.__subclasses__()) or [cls]
    }


def get_config_name(cls: type) -> str:
    """Return the name that selects a config class in a table."""
    return cls.__name__.lower()


@functools.cache
def get_field_hints(cls: Any) -> dict[str, Any]:
    """Return the type hint of each field of a dataclass, with its bounds."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def get_keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function`, with those of `**options: Unpack[...]` expanded."""
    keywords = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            keywords[name] = parameter
            continue
        for options in filter(is_typeddict, get_args(parameter.annotation)):
            for key, hint in options.__annotations__.items():
                keywords[key] = inspect.Parameter(
                    key, parameter.KEYWORD_ONLY, default=None, annotation=hint
                )
    return keywords


def _get_class(hint: Any) -> Any:
    base = strip_bounds(hint)
    return get_origin(base) or base


def _is_constrained(hint: Any) -> bool:
    return bool(get_config_classes(hint)) or any(
        get_origin(item) in (Annotated, Literal) or any(map(_is_constrained, get_args(item)))
        for item in get_alternatives(hint)
    )


def _convert_table(
    table: Mapping[str, Any], classes: Mapping[str, Any], path: str, default: Any
) -> Any:
    table, [cls, *other_classes] = dict(table), classes.values()
    if other_classes:
        default_name = default if isinstance(default, str) else get_config_name(type(default))
        name = table.pop(NAME_KEY, default_name if default_name in classes else None)
        validate_choice(name, classes, join_path(path, NAME_KEY))
        cls = classes[name]
    hints = get_field_hints(cls)
    validate_keys(table, [*hints, NAME_KEY] if other_classes else hints, path)
    values = {}
    if default is not _VERBATIM:
        base = default if isinstance(default, cls) else cls()
        values = {key: getattr(base, key) for key in hints}
    for key, value in table.items():
        values[key] = convert(value, hints[key], join_path(path, key), values.get(key, _VERBATIM))
    try:
        return cls(**values)
    except ParameterError as error:
        raise ParameterError(f"{path}: {error}" if path else str(error)) from None


def _convert_sequence(value: Any, hint: Any, path: str, default: Any) -> tuple[Any, ...]:
    item_hint = get_item_hint(hint)
    if isinstance(value, Mapping) and get_config_classes(item_hint):
        # Config objects in a list are addressed by name, as in `features.hog.cells`.
        if default is _VERBATIM:
            value = [{**fields, NAME_KEY: name} for name, fields in value.items()]
        elif default and all(map(dataclasses.is_dataclass, default)):
            items = {get_config_name(type(item)): item for item in default}
            validate_keys(value, items, path)
            return tuple(
                convert(value.get(name, item), type(item), join_path(path, name), item)
                for name, item in items.items()
            )
    if default is _VERBATIM and isinstance(value, Iterable) and not isinstance(value, Mapping):
        value = [value] if isinstance(value, str) else list(value)
    values = msgspec.convert(value, Annotated[tuple, _get_bounds(hint)])
    item_default = default if default is _VERBATIM else None
    return tuple(convert(item, item_hint, path, item_default) for item in values)


def _get_bounds(hint: Any) -> msgspec.Meta:
    hints = get_args(strip_bounds(hint))
    if get_origin(hint) is Annotated:
        bounds: msgspec.Meta = get_args(hint)[1]
        return bounds
    if get_origin(hint) is tuple and ... not in hints:
        return msgspec.Meta(min_length=len(hints), max_length=len(hints))
    return msgspec.Meta()


def _describe_alternative(hint: Any) -> str:
    base, origin, bounds = strip_bounds(hint), _get_class(hint), _get_bounds(hint)
    if origin is Literal:
        choices = list(map(str, get_args(base)))
        return f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0]
    if origin in _SEQUENCES:
        if bounds.max_length is None:
            return "a list"
        lengths = sorted({bounds.min_length or 0, bounds.max_length})
        return f"a list of {' to '.join(map(str, lengths))} values"
    if origin in (Mapping, dict):
        return "a table"
    if isinstance(base, type) and dataclasses.is_dataclass(base):
        return f"a table or an instance of {base.__name__}"
    noun = _SCALARS.get(base, "a string")
    low, high = (_format_bound(bound) for bound in (bounds.ge, bounds.le))
    if low and high:
        return f"{noun} from {low} to {high}"
    limits = {"above": _format_bound(bounds.gt), "of at least": low, "at most": high}
    conditions = [f"{relation} {bound}" for relation, bound in limits.items() if bound]
    return f"{noun} {' and '.join(conditions)}".rstrip()


def _format_bound(bound: float | None) -> str:
    if bound is None:
        return ""
    return f"{bound:,}" if isinstance(bound, int) else f"{bound:,.15g}"
