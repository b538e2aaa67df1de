"""A runner that can be replaced under traffic, while each request goes on seeing one version."""

from collections import deque

from dagserve_ext.errors import Closed
from dagserve_ext.routing import NotOffered

cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.calls cimport Call, Runner, Version, time_on
from dagserve_ext.dicts cimport copy_of
from dagserve_ext.nests cimport count_bytes, snapshot
from dagserve_ext.pool cimport Driver
from dagserve_ext.routing cimport Address, address_of

cdef int SAMPLES = 4
cdef int64_t SAMPLE_INTERVAL = 1_000_000_000
cdef Py_ssize_t LARGEST_SAMPLE = 64 << 20

cdef int64_t _serial = 0
cdef frozenset _since_last_swap = frozenset()


cdef frozenset versions_key(Scope scope):
    """Equal for two requests only if neither has pinned a version that the other would not see."""
    cdef frozenset since = _since_last_swap  # Held here, since a swap would free it while `union` reads it.
    if not since or not scope.pins:
        return since
    outdated = [(<Version>version).serial for version in copy_of(scope.pins).values() if (<Version>version).outdated]
    return since.union(outdated) if outdated else since


cdef Version _new_version(Runner runner, keeper):
    global _serial
    cdef Version version = Version.__new__(Version)
    _serial += 1
    version.runner, version.keeper, version.serial = runner, keeper, _serial
    return version


@cython.final
cdef class VersionedRunner(Runner):
    """A request that has pinned a version holds its `keeper` until it ends.

    Other versions may be kept beside the current one, for calls whose `Address` has their number.
    """

    cdef readonly dict offers  # What each runner says of itself, by number, the current one first. A change makes a new dict.
    cdef dict numbered
    cdef object recent
    cdef int64_t next_sample
    cdef Py_ssize_t hurried

    def __init__(self, str name, Runner runner, keeper, number=None):
        Runner.__init__(self, name)
        self.versioned = (self,)
        self.recent = deque(maxlen=SAMPLES)
        self.numbered = {}
        self.swap(runner, keeper, number)

    def swap(self, Runner runner, keeper, number=None, keep=()):
        """Of the versions so far, those whose numbers are in `keep` stay."""
        cdef dict kept = {each: version for each, version in self.numbered.items() if each in keep and each != number}
        self._change({number: _new_version(runner, keeper), **kept})

    def add(self, Runner runner, keeper, number):
        self._change({**self.numbered, number: _new_version(runner, keeper)})

    def keep_only(self, keep):
        """The current version stays in any case."""
        self._change({each: version for each, version in self.numbered.items() if each in keep or version is self.version})

    cdef int _change(self, dict numbered) except -1:
        """The first of `numbered` is to be the current version."""
        global _since_last_swap
        cdef Version each, old = self.version, new = next(iter(numbered.values()))
        cdef dict offers = {number: getattr(each.runner, "offer", None) for number, each in numbered.items()}
        cdef list come = [each for each in numbered.values() if each not in self.numbered.values()]
        cdef list gone = [each for each in self.numbered.values() if each not in numbered.values()]
        swapped = frozenset([-new.serial])
        lone_pin = {self: new}
        before = self.numbered, self.offers, self.lone_pin  # Freed only once everything has changed.
        self.version, self.lone_pin, self.numbered, self.offers = new, lone_pin, numbered, offers
        self.width, self.overall = new.runner.width, new.runner.overall
        if old is not None and old is not new:
            old.outdated, _since_last_swap = True, swapped
        for each in come if self.hurried else ():
            each.runner.hurry(self.hurried)
        for each in gone:  # Few more rows will come, so its partial batches go now. A runner serves only one turn.
            each.runner.hurry(1)
        del before

    def retire(self):
        before = self.numbered  # As above.
        self.version = self.lone_pin = None
        self.versioned, self.numbered = (), {}
        del before
        self.recent.clear()

    def samples(self):
        """Read-only copies of a few recent calls that succeeded, as (args, kwargs)."""
        return list(self.recent)

    cdef int hurry(self, int change) except -1:
        self.hurried += change
        for version in self.numbered.values():
            (<Version>version).runner.hurry(change)

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef Version asked, version = parent.scope.pin(self)
        cdef Address address = address_of(args)
        cdef SampledCall call
        if version is None:
            raise Closed(f"{self.name!r} is closed")
        if address is not None and address.number is not None:
            asked = self.numbered.get(address.number)
            if asked is None:
                raise NotOffered(f"{self.name!r} no longer serves version {address.number}")
            if asked is not version:
                version = parent.scope.shared_pins()[asked.runner] = asked
        if time_on(here) < self.next_sample or (address is not None and version is not self.version):
            return version.runner.start(parent, slot, args, kwargs, here)
        self.next_sample = time_on(here) + SAMPLE_INTERVAL
        call = SampledCall.__new__(SampledCall)
        call.sampler, call.sample = self, (args, kwargs or {})
        call.attach(parent, slot)
        version.runner.start(call, slot, args, kwargs, here)


@cython.final
cdef class SampledCall(Call):
    cdef VersionedRunner sampler
    cdef tuple sample

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        sample = self.sample
        if error is not None:
            self.sampler.next_sample = 0
        elif count_bytes(sample, 4) <= LARGEST_SAMPLE:
            try:
                self.sampler.recent.append(snapshot(sample))
            except Exception:
                pass
        self.end(value, error, here)

    cdef bint names_child(self, Py_ssize_t slot, Runner runner) noexcept:
        return self.parent is not None and self.parent.names_child(slot, runner)

    cdef int release(self) except -1:
        self.sample = None
