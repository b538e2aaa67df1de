"""The `inputs` and `outputs` of the Open Inference Protocol's JSON, in both directions."""

import itertools
import operator
import reprlib

from dagserve_ext.faults import Fault, Status
from dagserve_ext.wire_arrays import from_json

cimport numpy as cnp

from dagserve_ext.json_writer cimport to_json
from dagserve_ext.pacing cimport pace
from dagserve_ext.wire_tensors cimport count_elements, datatype_of, dtype_of, from_bytes, to_bytes

cnp.import_array()


cpdef int refuse_unsupported(parameters) except -1:
    """For the parameters of a request, an input or an output. Ignoring one of these would give a wrong answer."""
    for name in ("classification", "shared_memory_region", "sequence_id"):
        if parameters.get(name):
            raise Fault(f"the parameter {name!r} is not supported", Status.UNIMPLEMENTED)


cpdef dict named_entries(entries, str key):
    """The list of `inputs` or `outputs`, by name."""
    cdef dict named = {}
    if type(entries) is not list:
        raise Fault(f"{key!r} must be a list")
    for entry in <list>entries:
        name = (<dict>entry).get("name") if type(entry) is dict else None
        if type(name) is not str:
            raise Fault(f"each of {key!r} must be an object with a 'name'")
        if name in named:
            raise Fault(f"{key!r} has {name!r} twice")
        named[name] = entry
        pace(len(named))
    return named


cpdef dict parameters_in(dict entry):
    parameters = entry.get("parameters")
    if parameters is None:
        return {}
    if type(parameters) is not dict:
        raise Fault("'parameters' must be an object")
    refuse_unsupported(parameters)
    return parameters


def read_tensors(dict content, str key, blobs):
    cdef dict entry, tensors = {}
    cdef Py_ssize_t at = 0
    for name, entry in named_entries(content.get(key), key).items():
        pace(len(tensors))
        dtype, shape = dtype_of(name, entry.get("datatype")), entry.get("shape")
        if type(shape) is not list:
            raise Fault(f"{name!r} needs a 'shape', as a list")
        size = parameters_in(entry).get("binary_data_size")
        if (size is None) == ("data" not in entry):
            raise Fault(f"{name!r} needs either 'data' or the parameter 'binary_data_size'")
        if size is None:
            tensors[name] = _shaped(name, count_elements(name, shape), from_json(name, entry["data"], dtype), shape)
        elif type(size) is int and 0 <= size <= len(blobs) - at:
            tensors[name] = from_bytes(name, blobs[at:at + size], dtype, shape)
            at += size
        else:
            raise Fault(
                f"{name!r} has a binary_data_size of {reprlib.repr(size)}, but {len(blobs) - at} bytes are left for it"
            )
    if at != len(blobs):
        raise Fault(f"the body ends in {len(blobs) - at} bytes that belong to no tensor")
    return tensors


cdef object _shaped(str name, count, cnp.ndarray tensor, list shape):
    if cnp.PyArray_SIZE(tensor) != count or (tensor.ndim > 1 and not _is_nested_as((<object>tensor).shape, shape)):
        raise Fault(f"{name!r} has the shape {shape}, but data of shape {list((<object>tensor).shape)}")
    return cnp.PyArray_Reshape(tensor, shape)


cdef bint _is_nested_as(tuple nested, list shape) except -1:
    """Lists may run over several axes, but data of 2 by 3 for a shape of 3 by 2 is a mistake."""
    strides = set(itertools.accumulate(shape, operator.mul, initial=1))
    return 0 in nested or strides.issuperset(itertools.accumulate(nested, operator.mul))


def write_tensor(name, cnp.ndarray tensor, list blobs):
    """The tensor's entry. Its values go there as JSON, or else are added to `blobs`."""
    cdef dict entry = {"name": name, "datatype": datatype_of(name, tensor.descr), "shape": (<object>tensor).shape}
    if blobs is None:
        entry["data"] = to_json(name, cnp.PyArray_Ravel(tensor, cnp.NPY_CORDER))
    else:
        blob = to_bytes(tensor)
        blobs.append(blob)
        entry["parameters"] = {"binary_data_size": len(blob)}
    return entry
