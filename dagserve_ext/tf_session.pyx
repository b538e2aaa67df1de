"""TensorFlow sessions, and calls that run them on NumPy arrays without the GIL.

Inputs are copied into TensorFlow's memory, since a graph may keep an input (in a variable) or hand it back (Identity).
An output is copied out too, unless it is large and nothing else in TensorFlow refers to it.
"""

from dagserve_ext.errors import Closed, Error, InputError

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AsStringAndSize, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from dagserve_ext cimport tf_library as tf
from dagserve_ext.tf_library cimport Buffer, Port, begin, check, count_unlocked, end
from dagserve_ext.tf_threading cimport ALONE, ON_POOLS, Choice, Chooser

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    cnp.ndarray new_array "PyArray_NewFromDescr"(
        void* subtype, void* dtype, int rank, cnp.npy_intp* dims, void* strides, void* data, int flags, void* parent
    )

cdef enum:
    TF_STRING = 7
    STRING_BYTES = 24  # sizeof(TF_TString)
    MAX_RANK = 64  # NumPy's limit.
    LARGE_BYTES = 1 << 18  # From here on, a copy takes long enough to avoid it, or to release the GIL for it.


@cython.final
cdef class Session:
    """A graph and its variables, from a serialised GraphDef and ConfigProto. Any number of threads may run it."""

    cdef void* graph
    cdef void* session
    cdef int users
    cdef bint closed

    def __init__(self, bytes graph_def, bytes config):
        cdef Buffer buffer = Buffer(graph_def, len(graph_def), NULL)
        cdef void* status = begin()
        cdef void* import_options = tf.TF_NewImportGraphDefOptions()
        cdef void* options = tf.TF_NewSessionOptions()
        tf.has_threads = True
        try:
            self.graph = tf.TF_NewGraph()
            with nogil:
                count_unlocked(1)
                tf.TF_GraphImportGraphDef(self.graph, &buffer, import_options, status)
                count_unlocked(-1)
            check(status)
            tf.TF_SetConfig(options, config, len(config), status)
            check(status)
            with nogil:
                count_unlocked(1)
                self.session = tf.TF_NewSession(self.graph, options, status)
                count_unlocked(-1)
            check(status)
        finally:
            tf.TF_DeleteSessionOptions(options)
            tf.TF_DeleteImportGraphDefOptions(import_options)
            end(status)

    def __dealloc__(self):
        self.release()

    def close(self):
        """Free the graph and its weights, as soon as no call is running."""
        self.closed = True
        if self.users == 0:
            self.release()

    cdef void release(self) noexcept:
        cdef void* graph = self.graph
        cdef void* session = self.session
        self.graph = self.session = NULL
        if graph == NULL or tf.lost_threads:
            return
        with nogil:
            count_unlocked(1)
            status = tf.TF_NewStatus()
            if session != NULL:
                tf.TF_CloseSession(session, status)
                tf.TF_DeleteSession(session, status)
            tf.TF_DeleteGraph(graph)
            tf.TF_DeleteStatus(status)
            count_unlocked(-1)

    cdef void* operation(self, str name) except NULL:
        if self.closed:
            raise Closed("the model is closed")
        cdef void* found = tf.TF_GraphOperationByName(self.graph, name.encode())
        if found == NULL:
            raise Error(f"the graph has no operation {name!r}")
        return found

    cdef Port port(self, tensor) except *:
        name, index = tensor
        cdef void* operation = self.operation(name)
        outputs = tf.TF_OperationNumOutputs(operation)
        if not 0 <= index < outputs:
            raise Error(f"there is no tensor {name}:{index}; {name!r} has {outputs} outputs")
        return Port(operation, index)

    def data_type(self, tensor):
        """The DataType number of an (operation, index) pair. A reference counts as the type that it refers to."""
        return tf.TF_OperationOutputType(self.port(tensor)) % 100

    def shape(self, tensor):
        """The inferred shape of an (operation, index) pair, with None for what is unknown."""
        cdef Port port = self.port(tensor)
        cdef int64_t dims[MAX_RANK]
        cdef void* status = begin()
        try:
            rank = tf.TF_GraphGetTensorNumDims(self.graph, port, status)
            if not 0 <= rank <= MAX_RANK:
                return None
            tf.TF_GraphGetTensorShape(self.graph, port, dims, rank, status)
            check(status)
            return tuple([None if dims[axis] < 0 else dims[axis] for axis in range(rank)])
        finally:
            end(status)


cdef void free_strings(char* strings, size_t length, void* tensor) noexcept nogil:
    cdef size_t index
    for index in range(length // STRING_BYTES):
        tf.TF_StringDealloc(strings + index * STRING_BYTES)
    tf.TF_DeleteTensor(tensor)


cdef void copy_bytes(char* target, const char* source, size_t length) noexcept:
    if length >= LARGE_BYTES:
        with nogil:
            memcpy(target, source, length)
    elif length:
        memcpy(target, source, length)


cdef int to_tensor(cnp.ndarray array, int data_type, void** tensor) except -1:
    cdef int64_t dims[MAX_RANK]
    cdef Py_ssize_t index, size, count = cnp.PyArray_SIZE(array)
    cdef size_t length = count * (STRING_BYTES if data_type == TF_STRING else cnp.PyArray_ITEMSIZE(array))
    cdef char* text
    for index in range(array.ndim):
        dims[index] = array.shape[index]
    cdef void* storage = tf.TF_AllocateTensor(data_type, dims, array.ndim, length)
    cdef char* data = NULL if storage == NULL else tf.TF_TensorData(storage)
    tensor[0] = storage
    if storage == NULL or (length and data == NULL):
        raise Error(f"TensorFlow could not allocate {length} bytes for an input")
    if data_type != TF_STRING:
        copy_bytes(data, array.data, length)
    elif count:
        # TensorFlow frees only the block of a tensor made this way, so a second tensor over it frees the strings.
        for index in range(count):
            tf.TF_StringInit(data + index * STRING_BYTES)
        tensor[0] = tf.TF_NewTensor(TF_STRING, dims, array.ndim, data, length, <void*>free_strings, storage)
        for index, item in enumerate(array.flat):
            PyBytes_AsStringAndSize(item, &text, &size)
            tf.TF_StringCopy(data + index * STRING_BYTES, text, size)
    return 0


cdef void free_capsule(object capsule) noexcept:
    if not tf.lost_threads:
        tf.TF_DeleteTensor(PyCapsule_GetPointer(capsule, NULL))


cdef cnp.ndarray to_array(void** tensor, cnp.dtype dtype):
    """Take a tensor's values, and the tensor itself (leaving NULL) if the array is to live in its memory."""
    cdef cnp.npy_intp dims[MAX_RANK]
    cdef int axis, rank = tf.TF_NumDims(tensor[0])
    cdef size_t length = tf.TF_TensorByteSize(tensor[0])
    cdef char* data = tf.TF_TensorData(tensor[0])
    cdef Py_ssize_t index
    if rank > MAX_RANK:
        raise Error(f"an output has {rank} axes, more than NumPy allows")
    for axis in range(rank):
        dims[axis] = tf.TF_Dim(tensor[0], axis)
    cdef bint strings = dtype.type_num == cnp.NPY_OBJECT
    cdef bint adopt = length >= LARGE_BYTES and not strings and tf.TF_TensorMaybeMove(tensor[0]) != NULL
    Py_INCREF(dtype)  # The new array takes this reference.
    array = new_array(
        <void*>cnp.ndarray, <void*>dtype, rank, dims, NULL, data if adopt else NULL, cnp.NPY_ARRAY_CARRAY * adopt, NULL
    )
    if not strings and length != <size_t>cnp.PyArray_NBYTES(array):
        raise Error("TensorFlow gave an output that holds no values, such as a variable that was never set")
    if adopt:
        cnp.set_array_base(array, PyCapsule_New(tensor[0], NULL, free_capsule))
        tensor[0] = NULL
    elif strings:
        for index in range(cnp.PyArray_SIZE(array)):
            item = PyBytes_FromStringAndSize(tf.TF_StringGetDataPointer(data), tf.TF_StringGetSize(data))
            Py_INCREF(item)
            (<void**>array.data)[index] = <void*>item
            data += STRING_BYTES
    else:
        copy_bytes(array.data, data, length)
    return array


@cython.final
cdef class SessionCall:
    """One way to run a session: arrays for `feeds` in, a list of arrays for `fetches` out, and `targets` run too.

    Feeds and fetches are (tensor, dtype) pairs. `inline` is the RunOptions that keep a run on the calling thread.
    `threads` limits the threads of one run; with 0, each size of input runs the way that is measured to be quickest.
    """

    cdef Session session
    cdef Port* ports  # Feeds, then fetches.
    cdef int* data_types
    cdef void** targets
    cdef int feed_count, fetch_count, target_count, threads
    cdef tuple dtypes
    cdef bytes inline
    cdef Chooser chooser

    def __init__(self, Session session not None, feeds, fetches, targets, bytes inline, int threads, int cores):
        tensors = [*feeds, *fetches]
        self.session = session
        self.feed_count, self.fetch_count, self.target_count = len(feeds), len(fetches), len(targets)
        self.dtypes = tuple([dtype for _, dtype in tensors])
        self.inline = inline
        self.threads = threads
        self.chooser = Chooser(cores)
        self.ports = <Port*>PyMem_Calloc(len(tensors) + 1, sizeof(Port))
        self.data_types = <int*>PyMem_Calloc(len(tensors) + 1, sizeof(int))
        self.targets = <void**>PyMem_Calloc(len(targets) + 1, sizeof(void*))
        if self.ports == NULL or self.data_types == NULL or self.targets == NULL:
            raise MemoryError
        for index, (tensor, _) in enumerate(tensors):
            self.ports[index] = session.port(tensor)
            self.data_types[index] = session.data_type(tensor)
        for index, target in enumerate(targets):
            self.targets[index] = session.operation(target)

    def __dealloc__(self):
        PyMem_Free(self.ports)
        PyMem_Free(self.data_types)
        PyMem_Free(self.targets)

    def __call__(self, *arrays):
        cdef int index, count = self.feed_count + self.fetch_count
        cdef size_t elements = 0
        if self.session.closed:
            raise Closed("the model is closed")
        if len(arrays) != self.feed_count:
            raise InputError(f"the model takes {self.feed_count} inputs, but got {len(arrays)}")
        cdef void* status = begin()
        cdef void** tensors = <void**>PyMem_Calloc(count + 1, sizeof(void*))
        if tensors == NULL:
            end(status)
            raise MemoryError
        self.session.users += 1
        try:
            for index in range(self.feed_count):
                array = self.fitting(arrays[index], <cnp.dtype>self.dtypes[index])
                elements += cnp.PyArray_SIZE(array)
                to_tensor(array, self.data_types[index], tensors + index)
            self.run(tensors, elements, status)
            return [to_array(tensors + index, <cnp.dtype>self.dtypes[index]) for index in range(self.feed_count, count)]
        finally:
            for index in range(count):
                if tensors[index] != NULL:
                    tf.TF_DeleteTensor(tensors[index])
            PyMem_Free(tensors)
            end(status)
            self.session.users -= 1
            if self.session.closed:
                self.session.close()

    cdef cnp.ndarray fitting(self, value, cnp.dtype dtype):
        if not isinstance(value, cnp.ndarray) or not cnp.PyArray_EquivTypes((<cnp.ndarray>value).descr, dtype):
            raise InputError(f"expected an array of {dtype}, but got {getattr(value, 'dtype', type(value).__name__)}")
        return value if cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value) else value.copy()

    cdef int run(self, void** tensors, size_t elements, void* status) except -1:
        cdef Buffer inline = Buffer(self.inline, len(self.inline), NULL)
        cdef Buffer* options = &inline
        cdef int usual = 0, limit = self.threads
        cdef Choice choice
        if self.threads == 0:
            choice = self.chooser.choose(elements, tf.calls_under_way)
            limit = choice.way == ALONE
            if choice.way == ON_POOLS:
                options = NULL
        with nogil:
            count_unlocked(1)
            if limit and tf.get_thread_parallelism != NULL and tf.set_thread_parallelism != NULL:
                usual = tf.get_thread_parallelism()
                tf.set_thread_parallelism(limit)
            tf.TF_SessionRun(
                self.session.session, options,
                self.ports, tensors, self.feed_count,
                self.ports + self.feed_count, tensors + self.feed_count, self.fetch_count,
                self.targets, self.target_count, NULL, status,
            )
            if usual:
                tf.set_thread_parallelism(usual)
            if self.threads == 0:
                self.chooser.stop_clock(&choice)  # Before the wait for the GIL, which is no part of the run.
            count_unlocked(-1)
        check(status)
        if self.threads == 0:
            self.chooser.learn(&choice)
        return 0
