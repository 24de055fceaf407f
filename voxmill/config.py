"""Config objects, which are frozen dataclasses with typed fields, as JSON and by dotted path."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

from voxmill.errors import ParameterError
from voxmill.validation import (
    NAME_KEY,
    convert,
    get_config_classes,
    get_config_name,
    get_field_hints,
    get_item_hint,
    join_path,
    validate,
)


def to_json(config: Any) -> dict[str, Any]:
    """Return the fields of `config`. A list of config objects becomes a table of them by name."""
    fields = {}
    for name, hint in get_field_hints(config.__class__).items():
        fields[name] = value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            fields[name] = to_json(value)
        elif get_config_classes(get_item_hint(hint)):
            fields[name] = {get_config_name(type(item)): to_json(item) for item in value}
    return fields


def from_json[T](cls: type[T], fields: Mapping[str, Any]) -> T:
    """Invert `to_json`. If `cls` is a base class, `fields["name"]` selects the subclass."""
    return cast(T, validate(fields, cls, get_config_name(cls)))


def replace_paths[T](config: T, values: Mapping[str, Any], path: str = "") -> T:
    """Return a copy of `config` with new values at dotted paths, such as "forest.trees".

    The path "name" selects a sibling class, which starts from its own defaults.
    """
    result: T = convert(nest_paths(values, path), get_base_class(config), path, config)
    return result


def nest_paths(values: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Turn dotted paths into nested tables."""
    root: dict[str, Any] = {}
    for dotted_key, value in sorted(values.items()):
        *parents, key = dotted_key.split(".")
        table = root
        for parent in parents:
            if not isinstance(table.setdefault(parent, {}), Mapping):
                raise ParameterError(f"{join_path(path, dotted_key)} is also set by {parent}")
            table[parent] = dict(table[parent])
            table = table[parent]
        table[key] = value
    return root


def get_base_class(config: Any) -> Any:
    """Return the topmost dataclass that `config` is an instance of."""
    return [cls for cls in type(config).__mro__ if dataclasses.is_dataclass(cls)][-1]


def list_paths(hint: Any, path: str = "") -> dict[str, Any]:
    """Return the type hint of every dotted path in the config classes that `hint` allows."""
    classes = get_config_classes(hint)
    paths: dict[str, Any] = {join_path(path, NAME_KEY): str} if len(classes) > 1 else {}
    for cls in classes.values():
        for name, field_hint in get_field_hints(cls).items():
            paths[field_path := join_path(path, name)] = field_hint
            paths |= list_paths(field_hint, field_path)
            for item_name, item_class in get_config_classes(get_item_hint(field_hint)).items():
                paths |= list_paths(item_class, join_path(field_path, item_name))
    return paths


def has_effect(config: Any, path: str) -> bool:
    """Return whether `config` uses the value at `path`, which may be a sibling class's.

    A class lists any fields that its other settings disable in `unused_fields`.
    """
    name, *subpath = path.split(".")
    if name == NAME_KEY:
        return True
    hints = get_field_hints(config.__class__)
    if name not in hints or name in getattr(config, "unused_fields", ()):
        return False
    if subpath and get_item_hint(hints[name]):
        return any(get_config_name(type(item)) == subpath[0] for item in getattr(config, name))
    return True
