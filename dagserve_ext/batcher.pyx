"""Fusing the calls that wait for a replica into batches."""

from collections import deque

import numpy as np

from dagserve_ext.errors import BatchError, Error
from dagserve_ext.settings import NoCommonSetting

cimport cython
from cpython.dict cimport PyDict_Update
from libc.stdint cimport int64_t

from dagserve_ext.calls cimport Call, Scope, may_begin, runs_serially, time_on
from dagserve_ext.clock cimport Timer
from dagserve_ext.deadlock cimport start_waiting, stop_waiting
from dagserve_ext.dicts cimport copy_of
from dagserve_ext.gate cimport Gate, Ticket
from dagserve_ext.heap cimport Entry, Heap
from dagserve_ext.invocation cimport Invocation
from dagserve_ext.parts cimport Parts
from dagserve_ext.pool cimport Driver, is_interrupt
from dagserve_ext.rows cimport Layout, Rows, Slice
from dagserve_ext.threads cimport NEVER, Parker, after, now, others_are_waking
from dagserve_ext.versions cimport versions_key

cdef int64_t LONGEST_LINGER = 2_000_000
cdef int64_t _batches = 0
# By the type of the first part of two keys that differs.
cdef dict _REASONS = {
    int: "their shapes differ",
    frozenset: "their model versions differ",
    type: "their arguments are built differently",
    str: "their arguments are built differently",
}


@cython.final
cdef class RowsTicket(Ticket):
    cdef Rows rows
    cdef Group group  # Set while some rows are queued.
    cdef Py_ssize_t taken
    cdef int64_t due  # When it has waited long enough for company.
    cdef Parts parts  # For a call that is split.

    cdef int stop_queueing(self) except -1:
        cdef Group group = self.group
        if group is not None:
            self.group = None
            group.rows -= self.rows.count - self.taken
            self.leave_heap()
        Ticket.stop_queueing(self)

    cdef int release(self) except -1:
        cdef Group group = self.group
        Ticket.release(self)
        if group is not None:
            (<Batcher>self.runner).review(group, True)
        self.rows = self.parts = None


@cython.final
cdef class TicketSlice(Slice):
    cdef RowsTicket ticket


cdef Ticket _first_unfinished(list slices):
    for piece in slices:
        if not (<TicketSlice>piece).ticket.done:
            return (<TicketSlice>piece).ticket
    return None


@cython.final
cdef class Group(Entry):
    """The queued calls that can share a batch. It is in the batcher's queue once it is ready to go."""

    cdef object fingerprint  # The hash of its calls' key, or None if it holds one call that fuses with no other.
    cdef Heap tickets
    cdef Py_ssize_t rows
    cdef int64_t due
    cdef Patience timer

    cdef list key(self):
        return (<RowsTicket>self.tickets.top()).rows.key if self.tickets.size else None


cdef Group _group_with(tuple groups, list key):
    """Keys are compared with a call that is still queued: one that has returned may have changed its settings."""
    cdef Group group
    for group in groups:
        if group.tickets.size and (group.key() is key or group.key() == key):
            return group
    return None


@cython.final
cdef class Patience(Timer):
    cdef Batcher batcher
    cdef Group group

    cdef int fire(self) except -1:
        batcher, group = self.batcher, self.group
        batcher.review(group, False)
        batcher.call_servers(None, False)


cdef Call _counted(Call call):
    """With retries or a cache, a call above the ticket keeps the counts."""
    while call is not None and call.counters is None:
        call = call.parent
    return call


@cython.final
cdef class Batch(Call):
    """One run of the op on rows from several requests. It belongs to none of them, so none can abort it."""

    cdef Batcher batcher
    cdef list slices
    cdef Py_ssize_t rows, size  # Before and after rounding up.

    cdef list superiors(self):
        return [(<TicketSlice>piece).ticket for piece in self.slices]

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        cdef Rows result
        self.done = True
        if self.rows:
            self.count(time_on(here))
        if error is not None:
            return self.recover(error, 2, here)
        try:
            result = self.batcher.layout.read_result(value, self.size)
            self.deliver(result, here)
        except BaseException as problem:
            self.recover(problem, len(self.slices) if isinstance(problem, BatchError) else 2, here)

    cdef int count(self, int64_t ended) except -1:
        global _batches
        cdef Call call
        cdef int64_t began = self.began or ended
        _batches += 1
        cdef int64_t serial = _batches
        for piece in self.slices:
            call = _counted((<TicketSlice>piece).ticket)
            if call is None:
                continue
            call.counters.record_batch(self.rows, serial, ended - began)
            if call.scope.record is not None:
                call.batches = call.batches or []
                call.batches.append((serial, self.rows, began, ended, self.thread))

    cdef int deliver(self, Rows result, Driver here) except -1:
        cdef Layout layout = self.batcher.layout
        cdef TicketSlice piece
        cdef RowsTicket ticket
        cdef Parts parts
        cdef Py_ssize_t at = 0
        for piece in self.slices:
            ticket = piece.ticket
            at += piece.count
            if ticket.done:
                continue
            if self.scope.pins and not self.shares_versions_with(ticket.scope):
                self.batcher.reruns.append([piece])
                continue
            if piece.count == piece.rows.count:
                ticket.end(layout.answer_from(result, at - piece.count, piece.count), None, here)
                continue
            parts = ticket.parts
            if parts is not None and parts.add(piece, result, at - piece.count):
                try:
                    ticket.end(parts.joined(), None, here)
                except Exception as error:
                    ticket.end(None, error, here)

    cdef bint shares_versions_with(self, Scope scope) except -1:
        """The op called models. Pin their versions for a request, unless it has seen others meanwhile."""
        cdef dict pins = scope.shared_pins()
        return all([pins.setdefault(runner, version) is version for runner, version in copy_of(self.scope.pins).items()])

    cdef int recover(self, error, Py_ssize_t shares, Driver here) except -1:
        """Run the calls again in `shares` smaller batches, until the one at fault is alone."""
        cdef TicketSlice piece
        cdef Call call
        cdef Py_ssize_t index, count = len(self.slices)
        if is_interrupt(error, here):
            here.interrupt = error  # It was meant for the caller that ran this batch, not for the others.
            for piece in self.slices:
                if piece.ticket.scope.caller is here:
                    piece.ticket.end(None, error, here)
            self.batcher.reruns.append(self.slices)
        elif count == 1:
            (<TicketSlice>self.slices[0]).ticket.end(None, error, here)
        else:
            for piece in self.slices:
                call = _counted(piece.ticket)
                if call is not None and call.batches is not None:
                    call.batches.append(None)
            for index in range(shares):
                self.batcher.reruns.append(self.slices[index * count // shares:(index + 1) * count // shares])
        for piece in self.slices:
            if piece.ticket.nested and piece.ticket.awaited is None:
                try:
                    start_waiting(piece.ticket, self.batcher.replicas)
                except Error as deadlock:
                    piece.ticket.end(None, deadlock, here)


@cython.final
cdef class Batcher(Gate):
    """A gate whose queue holds groups of calls. `sizes` is ascending and ends in `max_rows`, or is empty."""

    cdef Layout layout
    cdef Py_ssize_t max_rows
    cdef readonly double wait
    cdef tuple sizes
    cdef dict groups  # Tuples of them, by fingerprint. An emptied one is never joined again.
    cdef object reruns  # Lists of slices from batches that failed. They go first.
    cdef Py_ssize_t hurried
    cdef Parker lingering

    def __init__(self, str name, replicas, Layout layout, Py_ssize_t max_rows, double wait, sizes, **gate):
        Gate.__init__(self, name, replicas, **gate)
        self.layout, self.max_rows, self.wait, self.sizes = layout, max_rows, wait, tuple(sizes)
        self.width *= max_rows
        self.fuses = True
        self.groups = {}
        self.reruns = deque()

    cdef int hurry(self, int change) except -1:
        self.hurried += change
        for groups in copy_of(self.groups).values():
            for group in groups:
                self.review(<Group>group, False)
        self.call_servers(None, False)

    cdef Ticket new_ticket(self):
        return RowsTicket.__new__(RowsTicket)

    cdef int enqueue(self, Ticket entry) except -1:
        cdef RowsTicket ticket = <RowsTicket>entry
        cdef Rows rows = ticket.rows
        cdef Group group
        if rows is None:
            args, kwargs = ticket.args, ticket.kwargs
            ticket.args = ticket.kwargs = None
            rows = self.layout.read_call(args, kwargs)
            versions = None if self.layout.is_engine else versions_key(ticket.scope)  # An op may call models itself.
            if versions:
                rows.key, rows.fingerprint = [*rows.key, versions], None
            if rows.count > self.max_rows:
                ticket.parts = Parts(self.layout)
        # An empty call runs alone, so that its answer never depends on its company. So does a split call that others
        # could pad, or its parts would come back in different widths.
        alone = not rows.count or (rows.count > self.max_rows and rows.fills is not None)
        alone = alone or runs_serially(ticket)
        group = self._join_group(ticket, rows, alone)
        if group is None:
            return 0
        if self.lingering is not None and group.rows >= self.max_rows:
            self.lingering.wake()
        if group.heap is None or not ticket.position:
            self.review(group, False)

    cdef Group _join_group(self, RowsTicket ticket, Rows rows, bint alone):
        """None if the call has ended. Comparing and allocating may yield, so it starts over if the groups change."""
        cdef Group group
        cdef tuple known, grown
        fingerprint = None if alone else rows.fingerprint or hash(tuple(rows.key))
        while True:
            known = grown = self.groups.get(fingerprint, ())
            if (group := _group_with(known, rows.key)) is None:
                group = Group.__new__(Group)
                group.fingerprint, group.tickets, group.due = fingerprint, Heap(), NEVER
                grown = (*known, group)
            if ticket.done:
                return None
            if self.groups.get(fingerprint, ()) is known and (group.tickets.size or grown is not known):
                break
        if grown is not known and not alone:
            self.groups[fingerprint] = grown
        ticket.rows, ticket.group = rows, group
        ticket.due = after(self.wait) if self.wait and not alone else 0
        group.due = min(group.due, ticket.due)
        group.rows += rows.count
        group.tickets.push(ticket)
        return group

    cdef int _forget(self, Group group) except -1:
        while group in (known := self.groups.get(group.fingerprint, ())):
            others = tuple([each for each in known if each is not group])
            if self.groups.get(group.fingerprint) is not known:
                continue
            if others:
                self.groups[group.fingerprint] = others
            else:
                del self.groups[group.fingerprint]

    cdef int hold_back(self, Ticket ticket) except -1:
        cdef Group group = (<RowsTicket>ticket).group
        Gate.hold_back(self, ticket)
        self.review(group, True)

    cdef int linger(self, Driver here) except -1:
        """Callers that have their answers but not yet the GIL are likely to be straight back with more rows.

        Without this they settle into two half batches that take turns. The wait is never longer than a batch takes.
        """
        cdef Parker parker
        if not others_are_waking() or self.lingering is not None or self.reruns or not self.queue.size:
            return 0
        if (<Group>self.queue.top()).rows < self.max_rows:
            here.expose(True)
            self.lingering = parker = Parker()
            parker.park_behind_others(now() + min(self.last_run, LONGEST_LINGER))
            self.lingering = None
            here.time = now()

    cdef int review(self, Group group, bint shrunk) except -1:
        """Put `group` where it now belongs: in the queue, on the clock, or nowhere."""
        cdef Patience timer = group.timer
        if self.wait and timer is None:
            timer = Patience()
            if group.timer is None:
                group.timer, timer.batcher, timer.group = timer, self, group
            timer = group.timer
        group.leave_heap()
        if not group.tickets.size:
            if timer is not None:
                self.own_pool.clock.disarm(timer)
                group.timer = None
            return self._forget(group)
        if self.wait and group.rows < self.max_rows:
            if shrunk:
                group.due = NEVER
                for ticket in group.tickets.entries:
                    group.due = min(group.due, (<RowsTicket>ticket).due)
            if not self.hurried and group.due > now():
                return self.own_pool.clock.arm(timer, group.due)
        group.depth = group.tickets.top().depth
        group.priority, group.order = group.tickets.top().priority, group.tickets.top().order
        self.queue.push(group)

    cdef Ticket head(self):
        # No variable here keeps what is thrown out, so each turn frees last and the next looks afresh.
        while self.backlog():
            if self.reruns:
                if (ticket := _first_unfinished(<list>self.reruns[0])) is not None:
                    return ticket
                self.reruns.popleft()
            elif (<Group>self.queue.top()).tickets.size:
                return <Ticket>(<Group>self.queue.top()).tickets.top()
            else:
                self.queue.remove(self.queue.top())  # Whoever emptied it is about to review it.
        return None

    cdef Py_ssize_t backlog(self) noexcept:
        return len(self.reruns) + self.queue.size

    cdef Invocation take(self, function, Driver here):
        cdef list slices = self.reruns.popleft() if self.reruns else self._fill(<Group>self.queue.top())
        try:
            return self._launch(slices, function, here)
        except BaseException:
            self.reruns.append(slices)
            raise

    cdef Invocation _launch(self, list slices, function, Driver here):
        cdef Batch batch
        cdef Invocation call
        cdef TicketSlice piece
        cdef Py_ssize_t rows = 0
        offered, slices = slices, []
        for piece in offered:
            if may_begin(piece.ticket):
                piece.ticket.begin(here.time)  # At once, or a `cancel` that came in between would wrongly succeed.
                slices.append(piece)
        if not slices:
            return None
        batch = Batch.__new__(Batch)
        batch.batcher, batch.slices = self, slices
        batch.scope = (<TicketSlice>slices[0]).ticket.scope.copy()
        batch.scope.deadline, batch.scope.node_deadline = NEVER, False
        batch.scope.context = batch.scope.caller = None
        batch.scope.pins = {}
        for piece in slices:
            rows += piece.count
            if piece.ticket.awaited is not None and piece.ticket.group is None:
                stop_waiting(piece.ticket)
            batch.scope.depth = max(batch.scope.depth, piece.ticket.scope.depth)
            if piece.ticket.scope.pins and not self.layout.is_engine:
                PyDict_Update(batch.scope.pins, piece.ticket.scope.pins)
            batch.scope.record = batch.scope.record or piece.ticket.scope.record
        if 0 < rows < self.max_rows and self.queue.size:
            self._note_why_apart(piece.rows)
        batch.rows = batch.size = rows
        for size in self.sizes if rows else ():
            if size >= rows:
                batch.size = size
                break
        try:
            args, kwargs = self.layout.gather(slices, batch.size)
        except BaseException as error:
            if isinstance(error, NoCommonSetting):
                self._note_unfused(str(error))
            batch.recover(error, 2, here)
            return None
        call = self.invocation(function, args, kwargs)
        call.attach(batch, 0)
        return call

    cdef list _fill(self, Group group):
        """Take up to a batch of rows off `group`. Only a call that is larger than a batch is split."""
        cdef Py_ssize_t room = self.max_rows, left
        cdef RowsTicket ticket
        cdef TicketSlice piece
        cdef list slices
        self.queue.remove(group)
        slices = []
        while room:
            piece = TicketSlice.__new__(TicketSlice)
            ticket = <RowsTicket>group.tickets.top()
            if ticket is None:
                break
            left = ticket.rows.count - ticket.taken
            if left > room and ticket.parts is None:
                break
            piece.ticket, piece.rows, piece.start, piece.count = ticket, ticket.rows, ticket.taken, min(left, room)
            slices.append(piece)
            room -= piece.count
            ticket.taken += piece.count
            group.rows -= piece.count
            if piece.count == left:
                ticket.stop_queueing()
            else:  # To the back of the line, so that small calls get their turn.
                group.tickets.remove(ticket)
                self.sequence += 1
                ticket.order = self.sequence
                group.tickets.push(ticket)
        self.review(group, True)
        return slices

    cdef int _note_why_apart(self, Rows leaving) except -1:
        """A batch is leaving with room to spare. Say what kept the next call out."""
        cdef Group other = <Group>self.queue.top()
        if other is None or other.fingerprint is None or not other.tickets.size or other.key() == leaving.key:
            return 0
        reason = "their arguments are built differently"
        for ours, theirs in zip(leaving.key, other.key() or ()):
            if type(ours) is not type(theirs) or ours != theirs:
                reason = _REASONS.get(type(ours), "their dtypes differ" if isinstance(ours, np.dtype) else "their settings differ")
                break
        self._note_unfused(reason)

    cdef int _note_unfused(self, str reason) except -1:
        self.usage.unfused[reason] = self.usage.unfused.get(reason, 0) + 1
