"""Packing code and values for another process."""

import collections
import contextlib
import functools
import importlib
import io
import operator
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

from dagserve.errors import Error
from dagserve.graph.rebinding import watch_names
from dagserve.runtime.workers.exceptions import reduce_exception
from dagserve_ext.bindings import Bindings
from dagserve_ext.caller import Caller

_SMALL_BYTES = 64 << 10  # Larger arrays stay beside the pickle, where an executor can send them without a copy.
_ALIGNMENT = 16

# A class that has been copied to the other side is afterwards sent as a key.
_classes: "weakref.WeakValueDictionary[bytes, type]" = weakref.WeakValueDictionary()
_keys: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()
_originals: "weakref.WeakSet[type]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_originals.clear)


class Parcel(NamedTuple):
    pickled: bytes
    buffers: Sequence[NDArray[np.uint8]]

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)

    def detached(self) -> "Parcel":
        """The same, sharing no memory with what was packed."""
        return Parcel(self.pickled, [buffer.copy() for buffer in self.buffers])


class Contents(NamedTuple):
    value: Any
    classes: list[type]
    """Those that came as copies."""
    steps: list[Any]
    """Likewise, outermost first."""


class Code(NamedTuple):
    """A function, class or step, with all that it reads."""

    parcel: Parcel
    classes: frozenset[type]
    bindings: Bindings
    """They change when a name is rebound whose value was copied."""
    main_by_name: bool
    has_steps: bool


def pack(value: Any, known: Collection[type] = (), main_by_name: bool = False) -> Parcel:
    """`known` are the classes that the other side has. `main_by_name` takes its `__main__` to be like this one."""
    return _Pickler(known, main_by_name).pack(value)


def pack_code(code: Any, main_by_name: bool = False) -> Code:
    """What `__main__` defines is copied, since a worker may lack it or have an older one. Failing that, it is named."""
    pickler = _CodePickler(code, main_by_name)
    try:
        parcel = pickler.pack(code).detached()
    except Exception as error:
        if main_by_name:
            raise
        pickler = _CodePickler(code, True, f"it cannot be copied there: {error}")
        parcel = pickler.pack(code).detached()
    bindings = Bindings(others=[watch_names(function)() for function in pickler.functions])
    return Code(parcel, frozenset(pickler.classes), bindings, pickler.main_by_name, bool(pickler.steps))


def unpack(parcel: Parcel, known: Collection[type] = (), *, own_classes: bool = False) -> Contents:
    """With `own_classes`, classes that come as copies are new ones, which no later parcel changes.

    A parcel that refers to those finds them in `known`.
    """
    buffers = [buffer.copy() if buffer.ctypes.data % _ALIGNMENT else buffer for buffer in parcel.buffers]
    unpickler = _Unpickler(io.BytesIO(parcel.pickled), buffers=buffers)
    unpickler.known, unpickler.own_classes = known, own_classes
    value, classes, steps = unpickler.load()
    for cls, key in classes.items():
        _keys[cls] = key
        if not own_classes:
            _classes[key] = cls
    return Contents(value, list(classes), steps)


def is_importable(value: Any) -> bool:
    """Whether a worker finds `value` under its own name."""
    module = getattr(value, "__module__", None) or "__main__"
    copied = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return _holder_of_name(value) is value and not any(f"{module}.".startswith(f"{each}.") for each in copied)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, known: Collection[type], main_by_name: bool, why_by_name: str = "the pool has an initializer"
    ) -> None:
        self._file = io.BytesIO()
        self._buffers: list[NDArray[np.uint8]] = []
        super().__init__(self._file, 5, functools.partial(_keep_if_small, self._buffers))
        self._known, self.main_by_name, self._why_by_name = known, main_by_name, why_by_name
        self.classes: dict[type, bytes] = {}
        self.functions: list[FunctionType] = []
        self.steps: list[Any] = []

    def pack(self, value: Any) -> Parcel:
        self.dump((value, self.classes, self.steps))  # The last two have filled up by the time they are reached.
        return Parcel(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        if value is np.ndarray:
            return NotImplemented
        if isinstance(value, BaseException):
            return reduce_exception(value)
        if isinstance(value, CodeType):  # cloudpickle leaves out the file, which tracebacks need.
            return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        if isinstance(value, type) and value in self._known:
            return _known_class, (_keys[value],)
        holder = _holder_of_name(value)
        is_decorated = isinstance(holder, Caller) and getattr(holder, "__wrapped__", None) is value
        if is_decorated and is_importable(holder):
            return _undecorate, (value.__module__, value.__qualname__)
        if self.main_by_name and value.__module__ == "__main__" and (is_decorated or holder is value):
            return _from_main, (value.__qualname__, _codes_of(value), is_decorated, self._why_by_name)
        if holder is value and value.__module__.partition(".")[0] in ("numpy", "builtins", "dagserve"):
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if isinstance(value, type):
            if value not in _keys:
                _originals.add(value)
            self.classes[value] = key = _keys.setdefault(value, os.urandom(16))
            _classes[key] = value
        else:
            self.functions.append(value)
        return reduced


class _CodePickler(_Pickler):
    """Steps go in the same pickle, so that what they share here they share there."""

    def __init__(self, root: Any, main_by_name: bool, *why_by_name: str) -> None:
        super().__init__((), main_by_name, *why_by_name)
        self._root = root

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Caller) or (value is not self._root and is_importable(value)):
            return super().reducer_override(value)
        self.steps.append(value)
        return value._reduce_to_copy()  # type: ignore[attr-defined]


class _Unpickler(pickle.Unpickler):
    """cloudpickle overwrites a class whenever a copy of it comes, and so cuts its methods off from their globals."""

    known: Collection[type]
    own_classes: bool

    def find_class(self, module: str, name: str) -> Any:
        found, known = super().find_class(module, name), self.known
        if found is _known_class:
            return collections.ChainMap({_keys[cls]: cls for cls in known}, _classes).__getitem__
        if module != "cloudpickle.cloudpickle":
            return found
        if name == "_class_setstate":
            return lambda cls, state: cls if cls in _originals else found(cls, state)
        if name in ("_make_skeleton_class", "_make_skeleton_enum") and self.own_classes:
            return lambda *arguments: found(*arguments[:-2], None, arguments[-1])  # Without the id that it tracks.
        return found


def _reduce_array(array: NDArray[Any]) -> Any:
    """For a small array, NumPy's own way costs more than all the rest of a call."""
    if array.dtype.isbuiltin != 1 or array.dtype.kind not in "biufc" or not array.flags.c_contiguous or not array.size:
        return NotImplemented
    return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array.data))


def _keep_if_small(buffers: list[NDArray[np.uint8]], buffer: pickle.PickleBuffer) -> bool:
    memory = buffer.raw()
    if memory.nbytes > _SMALL_BYTES:
        buffers.append(np.frombuffer(memory, np.uint8))
    return memory.nbytes <= _SMALL_BYTES


def _holder_of_name(value: Any) -> Any:
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except (AttributeError, KeyError):
        return None


def _in_file(file: str, build: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return build(*arguments).replace(co_filename=file)


def _known_class(key: bytes) -> type:
    return _classes[key]


def _undecorate(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module)).__wrapped__


def _codes_of(definition: Any) -> list[CodeType]:
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    return [member.__code__ for member in members if isinstance(member, FunctionType)]


def _from_main(name: str, codes: list[CodeType], is_decorated: bool, why_by_name: str) -> Any:
    with contextlib.suppress(AttributeError):
        found = operator.attrgetter(name + ".__wrapped__" * is_decorated)(sys.modules["__main__"])
        if _codes_of(found) == codes:
            return found
    raise Error(
        f"{name!r} was sent by name, as {why_by_name}; but the worker's __main__ lacks it or has another version. "
        "Move it to a module, or build what cannot be pickled in the __init__ of a class op"
    )
