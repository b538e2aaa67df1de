"""TensorFlow's C API, opened at run time, and what is process-wide in it: its operations, its log and its threads.

The GIL guards this module's state.
"""

import os

from dagserve_ext.errors import Error, InputError

from cpython.pylifecycle cimport Py_AtExit
from posix.dlfcn cimport RTLD_LAZY, RTLD_LOCAL, dlerror, dlopen, dlsym
from posix.unistd cimport usleep

cdef extern from * nogil:
    enum: __ATOMIC_SEQ_CST
    int __atomic_add_fetch(int* counter, int change, int order)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept, void (*parent)() noexcept, void (*child)() noexcept)

cdef enum:
    TF_INVALID_ARGUMENT = 3
    TF_OUT_OF_RANGE = 11
    LOG_ONLY_FATAL = 3
    EXIT_WAIT_MILLISECONDS = 5000

cdef:
    void* library = NULL
    int (*get_log_level)() noexcept nogil
    void (*set_log_level)(int) noexcept nogil
    int host_log_level = 0
    int unlocked_calls = 0


cdef void* symbol(const char* name) except NULL:
    cdef void* address = dlsym(library, name)
    if address == NULL:
        raise Error(f"this TensorFlow lacks {name.decode()}")
    return address


def open_library(bytes path):
    """Load TensorFlow's shared library. It comes before everything else here."""
    global library
    cdef const char* c_path = path
    with nogil:
        count_unlocked(1)
        library = dlopen(c_path, RTLD_LAZY | RTLD_LOCAL)
        count_unlocked(-1)
    if library == NULL:
        raise Error(f"TensorFlow's library cannot be opened: {os.fsdecode(dlerror())}")
    (<void**>&TF_NewStatus)[0] = symbol("TF_NewStatus")
    (<void**>&TF_DeleteStatus)[0] = symbol("TF_DeleteStatus")
    (<void**>&TF_GetCode)[0] = symbol("TF_GetCode")
    (<void**>&TF_Message)[0] = symbol("TF_Message")
    (<void**>&TF_NewBuffer)[0] = symbol("TF_NewBuffer")
    (<void**>&TF_DeleteBuffer)[0] = symbol("TF_DeleteBuffer")
    (<void**>&TF_LoadLibrary)[0] = symbol("TF_LoadLibrary")
    (<void**>&TF_GetRegisteredKernelsForOp)[0] = symbol("TF_GetRegisteredKernelsForOp")
    (<void**>&TF_NewGraph)[0] = symbol("TF_NewGraph")
    (<void**>&TF_DeleteGraph)[0] = symbol("TF_DeleteGraph")
    (<void**>&TF_GraphGetOpDef)[0] = symbol("TF_GraphGetOpDef")
    (<void**>&TF_NewImportGraphDefOptions)[0] = symbol("TF_NewImportGraphDefOptions")
    (<void**>&TF_DeleteImportGraphDefOptions)[0] = symbol("TF_DeleteImportGraphDefOptions")
    (<void**>&TF_GraphImportGraphDef)[0] = symbol("TF_GraphImportGraphDef")
    (<void**>&TF_GraphOperationByName)[0] = symbol("TF_GraphOperationByName")
    (<void**>&TF_OperationNumOutputs)[0] = symbol("TF_OperationNumOutputs")
    (<void**>&TF_OperationOutputType)[0] = symbol("TF_OperationOutputType")
    (<void**>&TF_GraphGetTensorNumDims)[0] = symbol("TF_GraphGetTensorNumDims")
    (<void**>&TF_GraphGetTensorShape)[0] = symbol("TF_GraphGetTensorShape")
    (<void**>&TF_NewSessionOptions)[0] = symbol("TF_NewSessionOptions")
    (<void**>&TF_DeleteSessionOptions)[0] = symbol("TF_DeleteSessionOptions")
    (<void**>&TF_SetConfig)[0] = symbol("TF_SetConfig")
    (<void**>&TF_NewSession)[0] = symbol("TF_NewSession")
    (<void**>&TF_CloseSession)[0] = symbol("TF_CloseSession")
    (<void**>&TF_DeleteSession)[0] = symbol("TF_DeleteSession")
    (<void**>&TF_SessionRun)[0] = symbol("TF_SessionRun")
    (<void**>&TF_AllocateTensor)[0] = symbol("TF_AllocateTensor")
    (<void**>&TF_NewTensor)[0] = symbol("TF_NewTensor")
    (<void**>&TF_TensorMaybeMove)[0] = symbol("TF_TensorMaybeMove")
    (<void**>&TF_DeleteTensor)[0] = symbol("TF_DeleteTensor")
    (<void**>&TF_NumDims)[0] = symbol("TF_NumDims")
    (<void**>&TF_Dim)[0] = symbol("TF_Dim")
    (<void**>&TF_TensorByteSize)[0] = symbol("TF_TensorByteSize")
    (<void**>&TF_TensorData)[0] = symbol("TF_TensorData")
    (<void**>&TF_StringInit)[0] = symbol("TF_StringInit")
    (<void**>&TF_StringCopy)[0] = symbol("TF_StringCopy")
    (<void**>&TF_StringGetDataPointer)[0] = symbol("TF_StringGetDataPointer")
    (<void**>&TF_StringGetSize)[0] = symbol("TF_StringGetSize")
    (<void**>&TF_StringDealloc)[0] = symbol("TF_StringDealloc")
    (<void**>&get_thread_parallelism)[0] = dlsym(library, "_ZN10tensorflow26GetPerThreadMaxParallelismEv")
    (<void**>&set_thread_parallelism)[0] = dlsym(library, "_ZN10tensorflow26SetPerThreadMaxParallelismEi")


def mute_logs_during_calls(bytes getter, bytes setter, level_between_calls):
    """Take the symbols that read and set the lowest logged severity, and set it now unless the level is None."""
    if dlsym(library, getter) != NULL and dlsym(library, setter) != NULL:
        (<void**>&get_log_level)[0] = symbol(getter)
        (<void**>&set_log_level)[0] = symbol(setter)
        if level_between_calls is not None:
            set_log_level(level_between_calls)


cdef void after_fork() noexcept nogil:
    global lost_threads, calls_under_way, unlocked_calls
    lost_threads = has_threads
    calls_under_way = unlocked_calls = 0


cdef int count_unlocked(int change) noexcept nogil:
    """Count the threads that are inside TensorFlow without the GIL."""
    return __atomic_add_fetch(&unlocked_calls, change, __ATOMIC_SEQ_CST)


cdef void before_exit() noexcept nogil:
    """Let daemon threads leave TensorFlow, which crashes if its globals are destroyed under a running call."""
    for _ in range(EXIT_WAIT_MILLISECONDS):
        if count_unlocked(0) == 0:
            return
        usleep(1000)


pthread_atfork(NULL, NULL, after_fork)
Py_AtExit(before_exit)


def note_lost_threads():
    """Record that TensorFlow's thread pools were started by the process that this one was forked from."""
    global has_threads, lost_threads
    has_threads = lost_threads = True


cpdef int require_threads() except -1:
    """Refuse to go on in a forked child, where TensorFlow would wait for ever on threads that are gone."""
    if lost_threads:
        raise Error(
            "TensorFlow ran before this process was forked, and its threads do not survive a fork. Start models "
            "only after the fork, or use multiprocessing's 'spawn' or 'forkserver' method"
        )
    return 0


cdef void* begin() except NULL:
    """Enter TensorFlow, giving a status that `end` takes back."""
    global calls_under_way, host_log_level
    require_threads()
    if calls_under_way == 0 and set_log_level != NULL:
        host_log_level = get_log_level()
        set_log_level(LOG_ONLY_FATAL)
    calls_under_way += 1
    return TF_NewStatus()


cdef void end(void* status) noexcept:
    global calls_under_way
    TF_DeleteStatus(status)
    calls_under_way -= 1
    if calls_under_way == 0 and set_log_level != NULL:
        set_log_level(host_log_level)


cdef int check(void* status) except -1:
    cdef int code = TF_GetCode(status)
    if code:
        message = TF_Message(status).decode(errors="replace").partition("=== Source Location Trace")[0].strip()
        raise (InputError if code in (TF_INVALID_ARGUMENT, TF_OUT_OF_RANGE) else Error)(f"TensorFlow: {message}")
    return 0


def load_op_library(bytes path):
    """Register the operations and kernels of a shared library, for the rest of the process."""
    cdef const char* c_path = path
    cdef void* status = begin()
    try:
        with nogil:
            count_unlocked(1)
            TF_LoadLibrary(c_path, status)
            count_unlocked(-1)
        check(status)
    finally:
        end(status)


def op_def(str op):
    """The serialised OpDef of a registered operation, or None."""
    cdef bytes name = op.encode()
    cdef void* status = begin()
    cdef void* graph = TF_NewGraph()
    cdef Buffer* buffer = TF_NewBuffer()
    try:
        TF_GraphGetOpDef(graph, name, buffer, status)
        return None if TF_GetCode(status) else buffer.data[:buffer.length]
    finally:
        TF_DeleteBuffer(buffer)
        TF_DeleteGraph(graph)
        end(status)


def kernels(str op):
    """The serialised KernelList of an operation."""
    cdef bytes name = op.encode()
    cdef void* status = begin()
    cdef Buffer* buffer = TF_GetRegisteredKernelsForOp(name, status)
    try:
        check(status)
        return buffer.data[:buffer.length]
    finally:
        TF_DeleteBuffer(buffer)
        end(status)
