"""Command-line options, generated from a function's signature and NumPy-style docstring."""

import argparse
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from voxmill.config import list_paths, nest_paths
from voxmill.validation import (
    NAME_KEY,
    convert,
    get_alternatives,
    get_config_classes,
    get_field_hints,
    get_item_hint,
    get_keywords,
    strip_bounds,
)

_REQUIRED = inspect.Parameter.empty
_UNIT_SUFFIXES = ("mm", "ms", "s", "hz", "gb", "days")
_PARAMETERS_SECTION = re.compile(
    r"^(?:Other )?Parameters\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", re.DOTALL | re.MULTILINE
)
_PARAMETER_ENTRY = re.compile(r"^(\w+(?:, \w+)*).*\n((?: +\S.*\n?)+)", re.MULTILINE)


@dataclass(frozen=True)
class Option:
    """A keyword of a function or, if `path` is dotted, a field of a config object in one."""

    path: str
    hint: Any
    description: str
    default: Any = None

    @property
    def name(self) -> str:
        """`recipe.forest.trees` is `--trees`, and `recipe.name` is `--recipe`."""
        return self.path.removesuffix(f".{NAME_KEY}").rpartition(".")[2]

    def add_to(self, parser: argparse.ArgumentParser, is_positional: bool, **settings: Any) -> None:
        """Add it to `parser`. If omitted it is None, so the function's own default applies."""
        flag, description = self.name.replace("_", "-"), self.description.replace("%", "%%")
        if self.hint is bool:
            if self.default:
                flag, description = (
                    f"no-{flag}",
                    f"Do not {description[:1].lower()}{description[1:]}",
                )
            action = "store_false" if self.default else "store_true"
            parser.add_argument(
                f"--{flag}", dest=self.path, action=action, default=None, help=description
            )
            return
        if default := _format_default(self.default):
            description += f" (default: {default})"
        settings = _get_value_settings(self.name, self.hint) | settings | {"help": description}
        if not is_positional:
            required = self.default is _REQUIRED
            parser.add_argument(f"--{flag}", dest=self.path, required=required, **settings)
            return
        if get_item_hint(self.hint):
            nargs = "+" if self.default is _REQUIRED else "*"
            settings |= {
                "nargs": nargs,
                "type": str,
                "metavar": self.name.upper().removesuffix("S"),
            }
        elif "choices" not in settings:
            settings["metavar"] = self.name.upper()
        parser.add_argument(self.path, **settings)


def list_options(function: Callable[..., Any], field_paths: Collection[str]) -> Iterator[Option]:
    """Yield an option for each keyword, or for those of its fields that are in `field_paths`."""
    descriptions = parse_parameters(function)
    for name, keyword in get_keywords(function).items():
        hint, description = keyword.annotation, descriptions.get(name, "")
        if keyword.default is _REQUIRED or not (classes := get_config_classes(hint)):
            yield Option(name, hint, description, keyword.default)
            continue
        paths = list_paths(hint, name)
        if f"{name}.{NAME_KEY}" in paths:
            yield Option(f"{name}.{NAME_KEY}", hint, description, keyword.default)
        for path in field_paths:
            if path in paths:
                yield _get_field_option(path, paths[path], classes)


def build_arguments(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn values by path into keyword arguments. Fields update the keyword's value or default."""
    arguments = {path: value for path, value in values.items() if "." not in path}
    tables = nest_paths({path: value for path, value in values.items() if "." in path})
    keywords = get_keywords(function)
    for name, table in tables.items():
        default = arguments.get(name, keywords[name].default)
        arguments[name] = convert(table, keywords[name].annotation, name, default)
    return arguments


def get_summary(function: Callable[..., Any]) -> str:
    """Return the first paragraph of a docstring."""
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())


def parse_parameters(documented: Any) -> dict[str, str]:
    """Return the first paragraph of each parameter's entry in a NumPy-style docstring."""
    return {
        name: " ".join(description.split())
        for section in _PARAMETERS_SECTION.findall(inspect.getdoc(documented) or "")
        for names, description in _PARAMETER_ENTRY.findall(section)
        for name in names.split(", ")
    }


def _get_field_option(path: str, hint: Any, classes: Mapping[str, Any]) -> Option:
    *parents, name = path.split(".")[1:]
    description, defaults = "", {}
    for class_name, cls in classes.items():
        owner = cls()
        for parent in parents:
            owner = getattr(owner, parent, None)
        if owner is not None and name in get_field_hints(owner.__class__):
            description = parse_parameters(type(owner)).get(name, "")
            defaults[class_name] = getattr(owner, name)
    if len(defaults) == len(classes) and len(values := set(defaults.values())) == 1:
        return Option(path, hint, description, *values)
    by_class = [f"{_format_default(value)} for {key}" for key, value in defaults.items()]
    return Option(path, hint, description, ", ".join(by_class))


def _get_value_settings(name: str, hint: Any) -> dict[str, Any]:
    types = [strip_bounds(alternative) for alternative in get_alternatives(hint)]
    if Path in types:
        return {"metavar": "MODEL" if name == "model" else "FILE"}
    if item_hint := get_item_hint(hint):
        item_settings = _get_value_settings(name, item_hint)
        choices = item_settings.get("choices") or get_config_classes(item_hint)
        return {
            "type": _create_list_parser(item_settings.get("type", str)),
            "metavar": f"{{{','.join(choices)}}},..." if choices else "A,B",
        }
    if str not in types and (int in types or float in types):
        suffix = name.rpartition("_")[2]
        metavar = suffix.upper() if suffix in _UNIT_SUFFIXES else "N"
        return {"type": float if float in types else int, "metavar": metavar}
    choices = [value for item in types if get_origin(item) is Literal for value in get_args(item)]
    return {"choices": choices} if choices else {"metavar": "TEXT"}


def _create_list_parser(parse_item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    # argparse puts the function's name in its error message.
    @functools.wraps(parse_item, updated=())
    def parse_list(text: str) -> list[Any]:
        return [parse_item(item) for item in text.split(",")]

    return parse_list


def _format_default(value: Any) -> str:
    if value is None or value is _REQUIRED:
        return ""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(_format_default, value))
    if isinstance(value, int | float):
        return f"{value:g}"
    return value if isinstance(value, str) else type(value).__name__.lower()
