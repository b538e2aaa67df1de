"""Pickling an exception so that it arrives as itself."""

from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]


def reduce_exception(error: BaseException) -> Any:
    """Pickle would call a constructor that may take other arguments than it keeps, and give up at any odd attribute."""
    if any(isinstance(getattr(type(error), name), FunctionType) for name in ("__reduce__", "__reduce_ex__")):
        return NotImplemented
    reduced: Any = error.__reduce__()
    state = dict(reduced[2] or {}) if len(reduced) > 2 else {}
    if isinstance(slots := object.__getstate__(error), tuple):
        state |= slots[1]
    arguments = tuple(map(_or_repr, reduced[1]))
    state = {name: _or_repr(value) for name, value in state.items()}
    return _new_exception, (type(error), arguments), state, None, None, _set_attributes


def _or_repr(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(each, BaseException) for each in values):
        return value
    try:
        cloudpickle.dumps(value, 5, buffer_callback=lambda _: None)
    except Exception:
        return repr(value)
    return value


def _new_exception(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error: BaseException = _native(cls, "__new__")(cls, *arguments)
    _native(cls, "__init__")(error, *arguments)
    return error


def _native(cls: type, name: str) -> Any:
    return next(method for base in cls.__mro__ if not isinstance(method := getattr(base, name), FunctionType))


def _set_attributes(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        BaseException.__setattr__(error, name, value)
