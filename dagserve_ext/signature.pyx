"""Checking and casting a call's arguments against a model's inputs, whatever the engine."""

from collections.abc import Mapping

import numpy as np

from dagserve_ext.errors import InputError

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from dagserve_ext.narrowing cimport narrow_doubles

cnp.import_array()

cdef enum:
    FREE = -1  # An axis of any length, or a shape of any rank.
    MAX_RANK = 64


cdef str describe(dtype, shape):
    kind = "strings" if dtype.kind in "OSUT" else dtype.name
    return f"{kind} of any shape" if shape is None else f"{kind} of shape {shape}"


cdef bint is_integral(dtype):
    return dtype.kind in "biu" or np.can_cast(dtype, np.int64)


cdef object changed_by_cast(source, cast):
    """Which values a cast changed. Rounding one float to another is no change; losing its magnitude is."""
    if is_integral(cast.dtype):
        return (cast if cast.dtype.kind in "biu" else cast.astype(np.int64)) != source
    changed = np.isfinite(cast) != np.isfinite(source)
    if source.dtype.kind in "iu":
        changed |= cast.real.astype(source.dtype) != source
    return changed


class AnyShape(dict):
    """Inputs by name, whose shapes are the engine's to judge."""


cdef class Input:
    """One input's spec, in a form that is quick to check."""

    cdef str name
    cdef object spec
    cdef cnp.dtype dtype
    cdef bint holds_strings
    cdef int rank
    cdef Py_ssize_t dims[MAX_RANK]

    def __init__(self, str name, spec):
        self.name = name
        self.spec = spec
        self.dtype = spec.dtype
        self.holds_strings = spec.dtype.kind == "O"
        self.rank = FREE if spec.shape is None else len(spec.shape)
        for axis, length in enumerate((spec.shape or ())[:MAX_RANK]):
            self.dims[axis] = FREE if length is None else length

    cdef bint fits(self, cnp.ndarray array) noexcept:
        cdef int axis
        if self.rank == FREE:
            return True
        if array.ndim != self.rank:
            return False
        for axis in range(self.rank):
            if self.dims[axis] != FREE and self.dims[axis] != array.shape[axis]:
                return False
        return True

    cdef cnp.ndarray accept(self, value, bint any_shape=False):
        cdef cnp.ndarray array
        if self.holds_strings:
            array = self.to_strings(value)
        elif type(value) is cnp.ndarray and (<cnp.ndarray>value).descr is self.dtype and cnp.PyArray_ISCARRAY_RO(value):
            array = <cnp.ndarray>value
        else:
            array = self.to_numbers(value)
        if any_shape or self.fits(array):
            return array
        if isinstance(value, list) and not value and self.rank > 1 and None not in self.spec.shape[1:]:
            return self.accept(array.reshape((0, *self.spec.shape[1:])))  # No rows, which a list cannot shape.
        raise self.refusal(f"shape {(<object>array).shape}")

    cdef object refusal(self, str came):
        return InputError(f"input {self.name!r} expects {describe(self.spec.dtype, self.spec.shape)}, but got {came}")

    cdef object to_array(self, value, dtype):
        if isinstance(value, cnp.ndarray) and type(value) is not cnp.ndarray and np.ma.is_masked(value):
            raise self.refusal("an array with masked values")
        try:
            return np.asarray(value, dtype)
        except (ValueError, TypeError, OverflowError, RuntimeError) as cause:
            raise self.refusal(f"a {type(value).__name__} that makes no array: {cause}") from None

    cdef cnp.ndarray to_strings(self, value):
        if isinstance(value, bytearray):
            value = bytes(value)
        source = self.to_array(value, object)  # Never by way of dtype S or U, which drop trailing NULs.
        items = source.ravel().tolist()
        if source is value and cnp.PyArray_ISCARRAY_RO(source) and all([type(item) is bytes for item in items]):
            return source
        strings = np.empty(len(items), object)
        for index, item in enumerate(items):
            if isinstance(item, str):
                try:
                    strings[index] = item.encode()
                except UnicodeEncodeError as cause:
                    raise self.refusal(f"text that is not Unicode: {cause}") from None
            elif isinstance(item, bytes):
                strings[index] = bytes(memoryview(item))
            else:
                raise self.refusal(f"a value of type {type(item).__name__}")
        return strings.reshape(source.shape)

    cdef int refuse_text(self, value, int depth) except -1:
        """NumPy would make every item as long as the longest, which a small request can turn into gigabytes."""
        if isinstance(value, (str, bytes)):
            raise self.refusal("strings")
        if isinstance(value, (list, tuple)):
            if depth == MAX_RANK:
                raise self.refusal(f"lists nested over {MAX_RANK} deep")
            for item in value:
                if type(item) is not float and type(item) is not int:
                    self.refuse_text(item, depth + 1)

    cdef cnp.ndarray to_numbers(self, value):
        self.refuse_text(value, 0)
        source = self.to_array(value, None)
        if source.dtype.kind == "O" and source.size:
            items = source.tolist()
            self.refuse_text(items, 0)
            source = self.to_array(items, None)
        if source.dtype == self.dtype:
            return source if cnp.PyArray_ISCARRAY_RO(source) else source.astype(self.dtype, order="C")
        if not source.size:
            return np.empty(source.shape, self.dtype)
        if self.dtype.type_num == cnp.NPY_FLOAT32 and source.dtype == np.float64 and cnp.PyArray_ISCARRAY_RO(source):
            floats = narrow_doubles(source)
            if floats is not None:
                return floats
        if source.dtype.kind == "O":
            raise self.refusal(f"a {type(value).__name__} that is not made of machine numbers")
        if not np.can_cast(source.dtype, np.clongdouble):
            raise self.refusal(describe(source.dtype, source.shape))
        if source.dtype.kind == "f" and is_integral(self.dtype) and isinstance(value, (list, tuple)):
            self.require_unchanged(np.asarray(value, object), np.asarray(value, object) != source.astype(object))
        return self.cast(source)

    cdef cnp.ndarray cast(self, source):
        if source.dtype.kind == "c" and self.dtype.kind != b"c":
            self.require_unchanged(source, source.imag != 0)
            source = source.real
        with np.errstate(all="ignore"):
            if source.dtype.isbuiltin == 2:  # bfloat16 and its kin, which compare only with some of NumPy's own types.
                source = source.astype(np.float64)
            cast = source.astype(self.dtype, order="C")
            if not (source.dtype.itemsize < self.dtype.itemsize and np.can_cast(source.dtype, self.dtype)):
                self.require_unchanged(source, changed_by_cast(source, cast))
        return cast

    cdef require_unchanged(self, source, changed):
        if changed.any():
            raise self.refusal(f"{source.dtype.name} with the value {source[changed][0]}, which a cast would change")


cdef class Binder:
    """Turns a call's arguments into one checked, C-contiguous array per input. An array that fits is not copied."""

    cdef tuple inputs

    def __init__(self, inputs):
        self.inputs = tuple([Input(name, spec) for name, spec in inputs.items()])

    def __call__(self, /, *args, **kwargs):
        return self.packed(args, kwargs)

    def packed(self, tuple args, dict kwargs):
        """The same for arguments as the scheduler holds them, with None for no `kwargs`."""
        cdef Py_ssize_t index, count = len(self.inputs)
        cdef Input wanted
        cdef bint is_mapping = len(args) == 1 and type(args[0]) is not cnp.ndarray and isinstance(args[0], (dict, Mapping))
        if len(args) == 1 and count == 1 and not is_mapping and not kwargs:
            array = (<Input>self.inputs[0]).accept(args[0])
            return args if array is args[0] else (array,)
        cdef dict named = kwargs or {}
        cdef bint any_shape = is_mapping and type(args[0]) is AnyShape
        if is_mapping:
            if kwargs and (twice := kwargs.keys() & args[0].keys()):
                raise InputError(f"input {twice.pop()!r} was given twice")
            named = {**args[0], **named}
        elif args:
            raise InputError(
                f"got {len(args)} argument(s) by position and {len(named)} by name; pass inputs by name, "
                f"as one dict, or by position if there is only one. {self.listing()}"
            )
        if len(named) != count:
            raise self.wrong_names(named)
        arrays = PyTuple_New(count)
        for index in range(count):
            wanted = <Input>self.inputs[index]
            if wanted.name not in named:
                raise self.wrong_names(named)
            array = wanted.accept(named[wanted.name], any_shape)
            Py_INCREF(array)
            PyTuple_SET_ITEM(arrays, index, array)
        return arrays

    def has_misshapen(self, dict named):
        """Whether an array among `named` would be refused for its shape."""
        cdef Input wanted
        for wanted in self.inputs:
            value = named.get(wanted.name)
            if isinstance(value, cnp.ndarray) and not wanted.fits(<cnp.ndarray>value):
                return True
        return False

    cdef str listing(self):
        cdef Input wanted
        listed = [f"{wanted.name!r} ({describe(wanted.spec.dtype, wanted.spec.shape)})" for wanted in self.inputs]
        return f"The model takes {', '.join(listed) or 'no inputs'}"

    cdef object wrong_names(self, dict named):
        names = [(<Input>wanted).name for wanted in self.inputs]
        faults = [f"unknown input {name!r}" for name in named if name not in names]
        faults += [f"missing input {name!r}" for name in names if name not in named]
        return InputError(f"{', '.join(faults)}. {self.listing()}")
