"""Validators for the values that users give when they declare steps and servers."""

import math
import numbers
import re
from typing import Any

import attrs


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_number(name: str, value: Any) -> None:
    if type(value) is not int and type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN")


def check_token(token: object) -> None:
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise ValueError("a token is ASCII text, not empty and without spaces")


def positive_int(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    check_count(field.name, value, 1)


def non_negative_int(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    check_count(field.name, value, 0)


optional_positive_int = attrs.validators.optional(positive_int)
