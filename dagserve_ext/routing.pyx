"""A server's calls to a model, which say what they want of it and are told what answered.

Such a call's arguments are `(address, inputs)`, and its result is `(tag, outputs)`. It enters as any other call does,
so it is counted, limited and fused with them.
"""

from dagserve_ext.errors import BatchError, Error, ModelError

cimport cython

from dagserve_ext.calls cimport Call, Runner
from dagserve_ext.pool cimport Driver


class NotOffered(Error):
    """The version or the signature that a call asked for went away before the call arrived."""


@cython.final
cdef class Address:
    """A version and a signature. None is whichever a plain call would get."""

    def __init__(self, number, signature, bint checks_shapes):
        self.number, self.signature, self.checks_shapes = number, signature, checks_shapes

    def __reduce__(self):
        return Address, (self.number, self.signature, self.checks_shapes)


@cython.final
cdef class Router(Runner):
    """One version of a model. A plain call goes to the first of `runners`, unless `offer.refusal` says why not.

    `choose(address, inputs)` gives a tag, a runner, its argument, and a runner to try if that one cannot find
    the rows of its result.
    """

    cdef readonly object offer
    cdef object choose, refusal
    cdef Runner plain

    def __init__(self, str name, runners, offer, choose):
        Runner.__init__(self, name, runners)
        self.offer, self.choose, self.refusal, self.plain = offer, choose, offer.refusal, runners[0]
        self.overall = self.plain.overall

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef RoutedCall call
        cdef Runner runner
        if address_of(args) is None:
            if self.refusal is not None:
                raise ModelError(self.refusal)
            return self.plain.start(parent, slot, args, kwargs, here)
        tag, runner, inputs, spare = self.choose(args[0], args[1])
        call = RoutedCall.__new__(RoutedCall)
        call.tag, call.spare, call.args = tag, spare, (inputs,)
        args = call.args
        call.attach(parent, slot)
        runner.start(call, 0, args, None, here)


@cython.final
cdef class RoutedCall(Call):
    cdef object tag
    cdef Runner spare
    cdef tuple args

    cdef int run(self, Driver here) except -1:
        cdef Runner spare = self.spare
        args, self.spare = self.args, None
        if not self.done:
            spare.start(self, 0, args, None, here)

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        if self.spare is not None and isinstance(error, BatchError):
            return self.ready(here)
        self.end((self.tag, value) if error is None else None, error, here)

    cdef int release(self) except -1:
        self.args = self.spare = None
