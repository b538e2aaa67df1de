"""Runners that only start other runners: each, switch, fallback, retries, taps and per-node options."""

from dagserve_ext.batcher import Batcher
from dagserve_ext.errors import InputError, NotIterable

cimport cython

from dagserve_ext.calls cimport Call, Runner, TimedCall, Version, add_note
from dagserve_ext.gate cimport Gate
from dagserve_ext.invocation cimport Lender
from dagserve_ext.nests cimport note_protected, read_only_args, read_only_kwargs
from dagserve_ext.pool cimport Driver
from dagserve_ext.threads cimport Parker, now

cdef Py_ssize_t ITEMS_AT_ONCE = 128
cdef Py_ssize_t MOST_QUEUED_ITEMS = 4096
cdef int PAUSE = 20_000


cdef bint _has_no_limit(Runner top) except -1:
    """Whether some op inside serves any number of calls at once, as an async one does, or waits for later ones."""
    cdef Runner runner
    cdef list found = [top]
    cdef set seen = {top}
    for runner in found:
        if isinstance(runner, Lender) and not isinstance(runner, Gate) and (<Lender>runner).launcher is not None:
            return True
        if isinstance(runner, Batcher) and (<object>runner).wait:  # Each shape has a partial batch of its own.
            return True
        version = runner.version
        children = runner.children if version is None else ((<Version>version).runner,)
        found += [child for child in children if child not in seen]
        seen.update(children)
    return False


@cython.final
cdef class EachRunner(Runner):
    cdef bint is_unlimited

    def __init__(self, str name, Runner runner):
        Runner.__init__(self, name, [runner])
        self.is_unlimited = _has_no_limit(runner)

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef EachCall call = EachCall.__new__(EachCall)
        call.args, call.kwargs = args, kwargs
        call.open(self, parent, slot, here)
        call.ready(here)  # Iterating may run user code, so it is a task.


@cython.final
cdef class EachCall(Call):
    """Starts its items some at a time, between the other tasks, so that they are not all in memory at once."""

    cdef tuple args  # Once it has begun, only those that the items share.
    cdef dict kwargs
    cdef list results  # From `started` on, the items.
    cdef tuple protected
    cdef Py_ssize_t started, finished, finished_before
    cdef Py_ssize_t resume_at  # While it rests: how many items have to finish before it starts more.

    cdef int run(self, Driver here) except -1:
        cdef Runner runner = self.runner.children[0]
        cdef Py_ssize_t index, enough = max(ITEMS_AT_ONCE, 2 * runner.width)
        if self.results is None and not self.done:
            self.unpack(here)
        elif self.started - self.finished >= ITEMS_AT_ONCE and (<EachRunner>self.runner).is_unlimited:
            self.pause(here)
        results, shared, kwargs = self.results, self.args, self.kwargs
        if self.done:
            return self.release()
        if self.started - self.finished >= max(MOST_QUEUED_ITEMS, 2 * enough) and not (<EachRunner>self.runner).is_unlimited:
            self.resume_at = self.finished + enough  # More would only lengthen a queue.
            return 0
        # Otherwise it holds back only while items are ending, so any number can wait together.
        if self.started - self.finished < enough or self.finished == self.finished_before:
            for index in range(self.started, min(self.started + enough, len(results))):
                item, results[index] = results[index], None
                if self.done:
                    return 0
                self.started += 1
                runner.start(self, index, (item, *shared), kwargs, here)
            here.time = now()  # Or the next op would pass for a slow one.
        self.finished_before = self.finished
        if self.started < len(results):
            self.ready(here)
        else:
            self.args = self.kwargs = None

    cdef int pause(self, Driver here) except -1:
        """Items that run elsewhere cannot end without the GIL. Piled up, they would set off full garbage collections."""
        here.expose(True)
        Parker().park(now() + PAUSE)
        here.time = now()

    cdef int unpack(self, Driver here) except -1:
        cdef tuple args = self.args
        cdef dict kwargs = read_only_kwargs(self.kwargs)
        if not args:
            raise InputError(f"{self.runner.name} takes the items as its first argument")
        try:
            iterator = iter(args[0])
        except TypeError as error:
            raise NotIterable(f"{self.runner.name} takes a collection of items first: {error}") from error
        cdef list items = list(iterator)
        cdef tuple shared = read_only_args(args[1:])
        protected = (*shared, *(kwargs or {}).values())
        if not self.done:
            self.protected = protected
            note_protected(protected, 1)
        self.results, self.args, self.kwargs = items, shared, kwargs
        if not items:
            self.end([], None, here)

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        if error is not None:
            add_note(error, f"in item {slot} of {self.runner.name}")
            return self.end(None, error, here)
        self.results[slot] = value
        self.finished += 1
        if self.finished == len(self.results):
            results = self.results
            self.end(results, None, here)
        elif self.finished == self.resume_at:
            self.ready(here)

    cdef int release(self) except -1:
        protected, self.protected = self.protected, None
        note_protected(protected or (), -1)
        self.results = self.args = self.kwargs = None


@cython.final
cdef class SwitchRunner(Runner):
    cdef dict branches
    cdef Runner default

    def __init__(self, str name, dict branches, Runner default):
        Runner.__init__(self, name, [*branches.values(), *([] if default is None else [default])])
        self.branches, self.default = branches, default

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef Call call = Call.__new__(Call)
        cdef Runner branch
        call.open(self, parent, slot, here)
        try:
            branch = self._choose(args)
        except Exception as error:
            return call.end(None, error, here)
        branch.start(call, 0, args[1:], kwargs, here)

    cdef Runner _choose(self, tuple args):
        if not args:
            raise InputError(f"{self.name} takes the key as its first argument")
        try:
            branch = self.branches.get(args[0], self.default)
        except TypeError as error:
            raise InputError(f"{self.name} cannot use a {type(args[0]).__name__} as a key: {error}") from None
        if branch is None:
            raise InputError(f"{self.name} has no branch for {args[0]!r} and no default; it has {list(self.branches)}")
        return branch


@cython.final
cdef class AttemptsRunner(Runner):
    """Tries `first`, and after each failure `rest`, up to `retries` times. That is both a retry and a fallback."""

    cdef Runner first, rest
    cdef Py_ssize_t retries

    def __init__(self, str name, Runner first, Runner rest, Py_ssize_t retries):
        Runner.__init__(self, name, [first, rest])
        self.first, self.rest, self.retries = first, rest, retries

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef AttemptsCall call = AttemptsCall.__new__(AttemptsCall)
        args, kwargs = read_only_args(args), read_only_kwargs(kwargs)
        call.args, call.kwargs, call.retries_left = args, kwargs, self.retries
        call.open(self, parent, slot, here)
        self.first.start(call, 0, args, kwargs, here)


@cython.final
cdef class AttemptsCall(Call):
    cdef tuple args
    cdef dict kwargs
    cdef Py_ssize_t retries_left
    cdef object first_error

    cdef int run(self, Driver here) except -1:
        args, kwargs = self.args, self.kwargs
        if not self.done:
            (<AttemptsRunner>self.runner).rest.start(self, 0, args, kwargs, here)

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        if isinstance(error, Exception) and self.retries_left:
            self.retries_left -= 1
            if self.first_error is None:
                self.first_error = error
            return self.ready(here)
        if error is not None and error is not self.first_error and (<BaseException>error).__context__ is None:
            BaseException.__context__.__set__(error, self.first_error)  # As a try statement would have it.
        self.end(value, error, here)

    cdef int release(self) except -1:
        self.args = self.kwargs = self.first_error = None


@cython.final
cdef class TapRunner(Runner):
    """Runs `token = before(args, kwargs)` and `result = after(token, result)`, as tasks, around `runner`.

    If it `protects` them, the arguments arrive read-only.
    """

    cdef object before, after
    cdef bint protects

    def __init__(self, str name, Runner runner, before, after, bint protects=False):
        Runner.__init__(self, name, [runner])
        self.before, self.after, self.protects = before, after, protects

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef TapCall call = TapCall.__new__(TapCall)
        if self.protects:
            args, kwargs = read_only_args(args), read_only_kwargs(kwargs)
        call.open(self, parent, slot, here)
        if self.before is None:
            return (<Runner>self.children[0]).start(call, 0, args, kwargs, here)
        call.args, call.kwargs = args, kwargs
        call.ready(here)


@cython.final
cdef class TapCall(Call):
    cdef tuple args
    cdef dict kwargs
    cdef object token, value

    cdef int run(self, Driver here) except -1:
        cdef TapRunner tap = <TapRunner>self.runner
        args, kwargs, value = self.args, self.kwargs, self.value
        self.args = self.kwargs = self.value = None
        if self.done:
            return 0
        if args is None:
            value = tap.after(self.token, value)
            here.time = now()
            return self.end(value, None, here)
        self.token = tap.before(args, kwargs or {})
        here.time = now()
        (<Runner>tap.children[0]).start(self, 0, args, kwargs, here)

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        if error is not None or (<TapRunner>self.runner).after is None:
            return self.end(value, error, here)
        self.value = value
        self.ready(here)

    cdef int release(self) except -1:
        self.args = self.kwargs = self.token = self.value = None


@cython.final
cdef class OptionsRunner(Runner):
    """One node's timeout and priority. None leaves the request's own."""

    cdef object timeout, priority

    def __init__(self, Runner runner, timeout, priority):
        Runner.__init__(self, runner.name, [runner])
        self.timeout, self.priority = timeout, priority
        self.has_deadline |= timeout is not None

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef TimedCall call = TimedCall.__new__(TimedCall)
        call.scope = parent.scope.copy()
        call.open(self, parent, slot, here)
        if self.priority is not None:
            call.scope.priority = self.priority
        if self.timeout is not None:
            call.scope.node_deadline = True
            call.limit(self.timeout)
        (<Runner>self.children[0]).start(call, 0, args, kwargs, here)
