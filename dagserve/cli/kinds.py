"""The kinds of value that settings have."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Kind:
    """The values of a setting, as TOML holds them. `parse` makes one from a flag's text."""

    metavar: str
    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] = str
    is_path: bool = False

    def from_flag(self, text: str) -> Any:
        with contextlib.suppress(ValueError):
            if self.accepts(value := self.parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {self.expected}")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _is_texts(value: Any) -> bool:
    return _is_text(value) or (isinstance(value, list) and all(map(_is_text, value)))


def _is_whole(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_count(value: Any) -> bool:
    return _is_whole(value) and 0 < value < 2**63


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_table_of(test: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, dict) and all(key and test(item) for key, item in value.items())


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if any(table[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return table


def _names(text: str) -> dict[str, str]:
    parts = [item.rpartition("=") for item in _items(text)]
    return _table([(alias.strip() or name.removesuffix(":0"), name.strip()) for alias, _, name in parts])


def _labels(text: str) -> dict[str, int]:
    parts = [item.rpartition("=") for item in _items(text)]
    return _table([(label.strip(), int(number)) for label, _, number in parts])


def _interval(text: str) -> bool | float:
    return text.lower() == "true" if text.lower() in ("true", "false") else float(text)


def _policy(text: str) -> Any:
    return text if text == "all" else list(map(int, _items(text))) if "," in text else int(text)


def one_of(*choices: str) -> Kind:
    return Kind("|".join(choices), f"one of {', '.join(choices)}", lambda value: value in choices, str.lower)


TEXT = Kind("NAME", "text", _is_text)
TEXTS = Kind("NAME,...", "text or a list of texts", _is_texts, _items)
PATH = Kind("FILE", "a path", _is_text, os.path.expanduser, is_path=True)
PATHS = Kind("FILE", "a path or a list of paths", _is_texts, lambda text: [os.path.expanduser(text)], is_path=True)
SWITCH = Kind("", "true or false", lambda value: type(value) is bool)
PORT = Kind("PORT", "a number from 0 to 65535", lambda value: _is_whole(value) and value < 2**16, int)
WHOLE = Kind("N", "a whole number from 0 up", lambda value: _is_whole(value) and value < 2**63, int)
COUNT = Kind("N", "a whole number from 1 up", _is_count, int)
SECONDS = Kind("SECONDS", "a number of seconds from 0 up", _is_seconds, float)
DURATION = Kind("SECONDS", "a number of seconds above 0", lambda value: _is_seconds(value) and value > 0, float)
INTERVAL = Kind("SECONDS", "seconds, true or false", lambda value: type(value) is bool or _is_seconds(value), _interval)
TOLERANCE = Kind("NUMBER", "a number from 0 up", lambda value: value >= 0, float)
VERSION = Kind("N|LABEL", "a number or a label", lambda value: _is_whole(value) or _is_text(value))
NAMES = Kind(
    "[ALIAS=]NAME,...",
    "one or more names, or a table of them by distinct aliases",
    lambda value: bool(value) and (_is_texts(value) or _is_table_of(_is_text, value)),
    _names,
)
LABELS = Kind("LABEL=N,...", "versions by label, as in stable=2", lambda value: _is_table_of(_is_whole, value), _labels)
POLICY = Kind(
    "N|all|N,...",
    'a count, "all" or a list of versions',
    lambda value: value == "all" or _is_count(value) or (isinstance(value, list) and all(map(_is_whole, value))),
    _policy,
)
