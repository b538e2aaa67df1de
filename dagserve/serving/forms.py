"""Python values as tensors and a form, so that a `Remote` passes and gets just what a local caller would.

The form is JSON. `None`, booleans, numbers, text and lists stand for themselves, and anything else is `{kind: parts}`.
Arrays are the tensors "0", "1" and so on, and byte strings are the items of the tensor "bytes", all in the order in
which the form reads. Nothing can be referred to twice, so a value is never much larger than its message.
"""

import collections
import contextlib
import functools
import itertools
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dagserve.serving.faults import Fault
from dagserve.serving.json_body import parse_object
from dagserve.serving.limits import Limits
from dagserve.serving.tensors import STRINGS, Tensor
from dagserve_ext.wire_tensors import count_elements, datatype_of

EXTENSION = "dagserve_forms"
FORM, PRIORITY = "dagserve_form", "dagserve_priority"
"""Parameters of the protocol. Both are text."""

MAX_DEPTH = 64
_MOST_RECORD_TYPES, _MOST_FIELDS = 64, 255  # Making a named tuple's class is slow.
_BYTES = "bytes"
_ANY_SIZE = Limits(max_json_bytes=2**63)
_PLAIN = frozenset({type(None), bool, int, float, str})
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_LONE_ARRAY = _encode({"values": [{"array": []}]})  # Most calls and results, so they skip the walk.
_COMMON_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))
# Types that are nothing but their bytes, and that the protocol has no name for.
_RAW_DTYPE = re.compile(r"[<>|]([iufcSU][1-9]\d{0,8}|[mM]8(\[([1-9]\d{0,5})?[A-Za-z]{1,2}\])?)", re.ASCII)


def pack(values: Sequence[Any], named: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Tensor]]:
    """Raises a `TypeError` that says what cannot travel."""
    if not named and len(values) == 1 and type(array := values[0]) is np.ndarray and array.dtype in _COMMON_DTYPES:
        return _LONE_ARRAY, {"0": array}
    packer = _Packer()
    content: dict[str, Any] = {"values": packer.all(values, 0)}
    if named:
        content["named"] = dict(zip(named, packer.all(named.values(), 0), strict=True))
    try:
        form = _encode(content)
        form.encode()
    except ValueError as cause:  # A lone surrogate, or an integer of thousands of digits.
        raise TypeError(str(cause)) from None
    if packer.strings:
        packer.tensors[_BYTES] = np.array(packer.strings, STRINGS)
    return form, packer.tensors


def unpack(form: object, tensors: Mapping[str, Tensor], limits: Limits = _ANY_SIZE) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `pack`, for a form that nobody vouches for."""
    if form == _LONE_ARRAY and "0" in tensors:
        return [tensors["0"]], {}
    try:
        if not isinstance(form, str):
            raise TypeError("it must be text")
        unpacker, content = _Unpacker(dict(tensors)), parse_object(form.encode(), limits)
        values, named = unpacker.all(content["values"]), content.get("named", {})
        return values, dict(zip(named, unpacker.all(list(named.values())), strict=True))
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as cause:
        raise Fault(f"the parameter {FORM!r} does not describe its tensors: {cause!r}") from None


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.strings: list[bytes] = []

    def all(self, values: Iterable[Any], depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise TypeError(f"a value is nested over {MAX_DEPTH} deep, or holds itself")
        return [value if type(value) in _PLAIN else self._one(value, depth + 1) for value in values]

    def _one(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray):
            return self._array(value, depth)
        if isinstance(value, np.generic):
            return {"scalar": [self._array(np.asarray(value), depth)]}
        if isinstance(value, list):
            return self.all(value, depth)
        if isinstance(value, Mapping):
            return {"dict": self.all([*_as_keys(value), *value.values()], depth)}
        if isinstance(value, tuple):
            if hasattr(value, "_fields"):
                return {"record": self.all([type(value).__name__, *value._fields, *value], depth)}
            return {"tuple": self.all(value, depth)}
        if isinstance(value, set | frozenset):
            return {"set" if isinstance(value, set) else "frozenset": self.all(_as_keys(value), depth)}
        if isinstance(value, bytes | bytearray):
            self.strings.append(bytes(value))
            return {"bytes" if isinstance(value, bytes) else "bytearray": []}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, int | float | str):
            return value  # Such as a member of an IntEnum, which equals the plain value that is written for it.
        raise TypeError(
            f"a {type(value).__name__} cannot travel; use arrays, numbers, strings, bytes and None, "
            f"in lists, tuples, sets and dicts"
        )

    def _array(self, array: Tensor, depth: int) -> Any:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError("a masked array cannot travel; send its data and its mask")
            array = np.asarray(array)
        dtype = array.dtype
        if dtype.kind in "OT" and not hasattr(dtype, "na_object"):
            parts = [list(array.shape), *self.all(array.ravel().tolist(), depth)]
            return {"objects" if dtype.kind == "O" else "texts": parts}
        name = str(len(self.tensors))
        with contextlib.suppress(Fault):
            datatype_of(name, dtype)
            self.tensors[name] = array
            return {"array": []}
        if not _RAW_DTYPE.fullmatch(dtype.str) or dtype.isbuiltin == 2:
            raise TypeError(f"an array of dtype {dtype} cannot travel")
        self.tensors[name] = array.ravel().view(np.uint8)
        return {"raw": [dtype.str, list(array.shape)]}


class _Unpacker:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        strings = tensors.pop(_BYTES, None)
        self._strings = [] if strings is None else strings.ravel().tolist()[::-1]
        self._tensors, self._numbers = tensors, itertools.count()
        self._record_types: set[type] = set()

    def all(self, forms: Any) -> list[Any]:
        if type(forms) is not list:
            raise TypeError("parts go in a list")
        return [form if type(form) in _PLAIN else self._one(form) for form in forms]

    def _one(self, form: Any) -> Any:
        if type(form) is list:
            return self.all(form)
        ((kind, parts),) = form.items()
        parts = self.all(parts)
        match kind, parts:
            case "array", []:
                return self._next_tensor()
            case "tuple", _:
                return tuple(parts)
            case "dict", _:
                half = len(parts) // 2
                return dict(zip(_as_keys(parts[:half]), parts[half:], strict=True))
            case "bytes" | "bytearray", [] if type(self._strings[-1]) is bytes:
                return self._strings.pop() if kind == "bytes" else bytearray(self._strings.pop())
            case "scalar", [np.ndarray(ndim=0) as array]:
                return array[()]
            case "objects" | "texts", [list(shape), *items] if count_elements(kind, shape) == len(items):
                array = np.fromiter(items, STRINGS, len(items)).reshape(shape)
                if kind == "objects":
                    return array
                if all(type(item) is str for item in items):
                    return array.astype("T")
            case "raw", [str(dtype), list(shape)] if _RAW_DTYPE.fullmatch(dtype):
                count_elements(kind, shape)
                data = self._next_tensor().ravel()
                if dtype[1] != "U" or data.view(f"{dtype[0]}u4").max(initial=0) <= sys.maxunicode:
                    return data.view(dtype).reshape(shape)
            case "record", [str(name), *rest] if len(rest) <= 2 * _MOST_FIELDS:
                half = len(rest) // 2
                return self._record_type(name, *rest[:half])(*rest[half:])
            case "set" | "frozenset", _:
                return (set if kind == "set" else frozenset)(_as_keys(parts))
            case "complex", [float(real), float(imaginary)]:
                return complex(real, imaginary)
        raise ValueError(f"{kind[:40]!r} is unknown, or has the wrong parts")

    def _next_tensor(self) -> Tensor:
        tensor = self._tensors.pop(str(next(self._numbers)))
        if tensor.dtype is STRINGS:
            raise TypeError("an array holds numbers")
        return tensor

    def _record_type(self, *names: Any) -> Any:
        if not all(type(name) is str and len(name) < 256 for name in names):
            raise ValueError("a named tuple's names are short texts")
        self._record_types.add(found := _named_tuple(*names))
        if len(self._record_types) > _MOST_RECORD_TYPES:
            raise ValueError(f"there are over {_MOST_RECORD_TYPES} kinds of named tuple")
        return found


@functools.lru_cache(4 * _MOST_RECORD_TYPES)
def _named_tuple(name: str, *fields: str) -> type:
    return collections.namedtuple(name if name.isidentifier() else "Record", fields, rename=True)


def _as_keys(keys: Iterable[Any]) -> Iterable[Any]:
    """Tuples and long integers can be picked so that all have one hash, and a dict of those takes hours to build."""
    for key in keys:
        if type(key) is not str and not _is_simple(key):
            raise TypeError(
                f"a dict's keys and a set's members must be strings, bytes, None or numbers of up to 64 bits "
                f"to travel, but one is a {type(key).__name__}"
            )
    return keys


def _is_simple(key: Any) -> bool:
    if isinstance(key, int):
        return key.bit_length() <= 64
    return key is None or isinstance(key, str | bytes | float | np.integer | np.floating | np.bool_)
