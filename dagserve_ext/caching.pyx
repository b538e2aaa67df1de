"""Remembering a step's results by the values of its arguments, and sharing one run among equal calls."""

import copy
import hashlib
import io
import pickle
import types
from collections import OrderedDict

import numpy as np

cimport cython
cimport numpy as cnp

from dagserve_ext.calls cimport Call, Runner, Version, expired
from dagserve_ext.dicts cimport copy_of
from dagserve_ext.nests cimport fresh_read_only, snapshot
from dagserve_ext.pool cimport Driver

cnp.import_array()

cdef long _era = 0
cdef int MAX_DEPTH = 16
cdef Py_ssize_t SHORT = 256  # Longer content is kept as a digest, so that keys hold no arguments alive.


cdef object _key(value, int depth):
    """Equal only for values of equal type and content. Raises for one whose content cannot be read."""
    kind = type(value)
    if value is None or kind is int or kind is bool:
        return kind, value
    if kind is float:
        return kind, repr(value)
    if kind is str:
        return kind, value if len(value) <= SHORT else _shorten(value.encode("utf-8", "surrogatepass"))
    if kind is bytes:
        return kind, _shorten(value)
    if cnp.PyArray_CheckExact(value):
        if value.dtype.hasobject:
            return kind, value.dtype, value.shape, _key(value.tolist(), depth + 1)
        return kind, value.dtype, value.shape, _shorten(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    if depth < MAX_DEPTH and (kind is tuple or kind is list or kind is dict):
        return kind, tuple([_key(item, depth + 1) for item in (list(value.items()) if kind is dict else value)])
    content = io.BytesIO()
    pickler = _Pickler(content, 5)
    pickler.definitions = []
    pickler.dump(value)
    return kind, _shorten(content.getvalue()), tuple(pickler.definitions)


class _Pickler(pickle.Pickler):
    """Keeps functions and classes as they are. By name, one that was defined again would pass for the old one."""

    def persistent_id(self, value):
        if isinstance(value, (type, types.FunctionType)):
            self.definitions.append(value)
            return len(self.definitions)


cdef object _key_of_call(tuple args, dict kwargs):
    """None if the arguments' values cannot be told."""
    try:
        return _era, _key((args, sorted(kwargs.items(), key=_name) if kwargs else None), 0)
    except Exception:
        return None


def outdate_all():
    """Some step now does something else, and any cached op may call it."""
    global _era
    _era += 1


cdef object _shorten(content):
    return bytes(content) if len(content) <= SHORT else (hashlib.sha256(content).digest(),)


@cython.final
cdef class Result:
    cdef object value
    cdef list versions  # (runner, serial) for each model version that its request had pinned.


@cython.final
cdef class CachingRunner(Runner):
    """Keeps the `size` results used last. Errors are shared with the calls that waited, and not kept."""

    cdef Py_ssize_t size
    cdef object results
    cdef dict leaders

    def __init__(self, Runner runner, Py_ssize_t size):
        Runner.__init__(self, runner.name, [runner])
        self.size, self.results, self.leaders = size, OrderedDict(), {}

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef CachedCall call = CachedCall.__new__(CachedCall)
        call.args, call.kwargs = args, kwargs
        call.open(self, parent, slot, here)
        call.ready(here)  # Reading the arguments may be slow, or run user code.


@cython.final
cdef class CachedCall(Call):
    """The first call with a key leads. Others follow it, and look again when it ends, so one takes over if it is dropped."""

    cdef tuple args
    cdef dict kwargs
    cdef object key
    cdef dict followers  # Used as an ordered set.
    cdef CachedCall leader
    cdef Result result  # From the leader, in case the cache has let it go already.
    cdef object failure  # The leader's.

    cdef int run(self, Driver here) except -1:
        cdef CachingRunner cache = <CachingRunner>self.runner
        cdef CachedCall leader
        args, kwargs = self.args, self.kwargs
        if self.done:
            return 0
        if self.failure is not None:
            return self.end(None, _twin_of(self.failure), here)
        if self.key is None:
            self.key = _key_of_call(args, kwargs)
            if self.answer(cache.results.get(self.key), here):
                return 0
            # The result is filed under the arguments that were really used, whatever their owner does to them later.
            self.args, self.kwargs = args, kwargs = snapshot((args, kwargs))
            self.key = None if self.key is None else _key_of_call(args, kwargs)
        if self.answer(self.result or cache.results.get(self.key), here):
            return 0
        self.result = None
        followers = {}
        if self.done:
            return 0
        leader = self if self.key is None else cache.leaders.setdefault(self.key, self)
        # An inner call holds a worker or a replica that the leader may need, so it follows nobody.
        if leader is not self and leader.followers is not None and not self.scope.depth and not here.serial:
            if leader.began or leader.scope.priority >= self.scope.priority:
                self.leader, leader.followers[self] = leader, None
                return 0
        self.followers, self.args, self.kwargs = followers, None, None
        (<Runner>cache.children[0]).start(self, 0, args, kwargs, here)

    cdef bint answer(self, Result result, Driver here) except -1:
        cdef Version version
        results = (<CachingRunner>self.runner).results
        key = self.key
        if result is None:
            return False
        for runner, serial in result.versions:
            version = self.scope.pin(runner)
            if version is None or version.serial != serial:
                return False
        if key in results:
            results.move_to_end(key)
        self.end(fresh_read_only(result.value), None, here)
        return True

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        cdef CachingRunner cache = <CachingRunner>self.runner
        cdef Result result = None
        key, pins = self.key, self.scope.pins
        if error is None and key is not None and not (self.scope.depth and self.outlived_a_caller()):
            try:
                result = Result.__new__(Result)
                result.versions = [(runner, (<Version>version).serial) for runner, version in copy_of(pins or {}).items()]
                result.value = snapshot(value)
                value = fresh_read_only(result.value)
            except BaseException as problem:
                return self.end(None, problem, here)
            replaced = cache.results.get(key)  # Freed halfway through the next line, it could let another call corrupt them.
            cache.results[key] = result
            del replaced
            while len(cache.results) > cache.size:
                cache.results.popitem(last=False)
        # An error that came of this request's own deadline is not for the others. The copy is made before it gets notes.
        failure = _twin_of(error) if self.followers and isinstance(error, Exception) and not expired(self.scope) else None
        self.dismiss(result, failure, here)
        self.end(value, error, here)

    cdef bint outlived_a_caller(self) except -1:
        """A batched op goes on when one of its callers leaves, who may then change an object that it passed here."""
        return any([(<Call>call).done for call in self.ancestors()])

    cdef int dismiss(self, Result result, failure, Driver here) except -1:
        cdef CachedCall follower
        cdef dict leaders = (<CachingRunner>self.runner).leaders
        followers, self.followers = self.followers, None
        if self.key is not None and leaders.get(self.key) is self:
            del leaders[self.key]
        for follower in followers or ():
            follower.leader, follower.result, follower.failure = None, result, failure
            follower.ready(here)

    cdef int release(self) except -1:
        if self.leader is not None and self.leader.followers is not None:
            self.leader.followers.pop(self, None)
        self.dismiss(None, None, None)
        self.args = self.kwargs = self.leader = self.result = self.failure = None


def _name(item):
    return item[0]


cdef object _twin_of(error):
    """Each request adds notes of its own."""
    try:
        twin = copy.copy(error)
        if twin.args != error.args:  # Its constructor builds the message.
            raise TypeError
    except Exception:
        try:
            twin = type(error).__new__(type(error))
            twin.args = error.args
            vars(twin).update(vars(error))
        except Exception:
            return error
    if "__notes__" in vars(twin):
        vars(twin)["__notes__"] = list(twin.__notes__)
    BaseException.__context__.__set__(twin, error.__context__)
    if error.__cause__ is not None:
        BaseException.__cause__.__set__(twin, error.__cause__)
    return BaseException.with_traceback(twin, error.__traceback__)
