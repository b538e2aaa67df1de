"""Sharing an op's replicas among its calls.

A call waits as a ticket, holding no thread. For each replica that is free while tickets wait there is a `Server` task,
which picks its work only when it runs. It runs on the thread that brought the ticket if that has nothing better to do,
and otherwise on the op's own threads, so a busy pipeline never holds up another user of the op.
"""

cimport cython

from dagserve_ext.calls cimport runs_serially, time_on
from dagserve_ext.deadlock cimport start_waiting, stop_waiting
from dagserve_ext.pool cimport PoolKind, Task


cdef class Ticket(Call):
    cdef int stop_queueing(self) except -1:
        self.leave_heap()
        if self.awaited is not None:
            stop_waiting(self)
        self.uncount_queued()

    cdef int run(self, Driver here) except -1:
        """Back from being held back, or serial, in which case its caller does nothing else until it has been served."""
        cdef Gate gate = <Gate>self.runner
        gate._join_queue(self)
        gate.call_servers(here, True)
        while runs_serially(self) and not self.done and here.interrupt is None:
            if gate.free and gate.head() is self:
                gate.serve(here)
            else:
                here.sleep()

    cdef int release(self) except -1:
        (<Gate>self.runner).nested_tickets -= self.nested
        self.nested = False
        self.stop_queueing()
        self.args = self.kwargs = None
        if runs_serially(self):  # It may have been keeping others from a free replica.
            self.scope.caller.wake()
            (<Gate>self.runner).call_servers(None, False)


@cython.final
cdef class Server(Task):
    cdef Gate gate

    cdef int resign(self) except -1:
        if self.gate is not None:
            self.gate.servers -= 1
            self.gate.nested_servers -= self.depth
            self.gate = None

    cdef int run(self, Driver here) except -1:
        cdef Gate gate = self.gate
        gate.linger(here)
        self.resign()
        gate.serve(here)

    cdef int crash(self, error, Driver here) except -1:
        cdef Gate gate = self.gate
        if gate is None:  # It had begun, and `serve` has dealt with its tickets.
            return 0
        self.resign()
        ticket = gate.head()
        if ticket is not None:
            ticket.end(None, error, here)
        gate.call_servers(None, False)


cdef class Gate(Lender):
    """`prepare(args, kwargs or None)`, if given, checks a call before it queues and gives its arguments as a tuple."""

    def __init__(self, str name, replicas, WorkerPool own_pool, WorkerPool pool=None, launcher=None, prepare=None):
        Lender.__init__(self, name, pool or own_pool, launcher)
        self.functions = tuple(replicas)
        self.free = len(self.functions)
        self.spare, self.taken_at = array("q", reversed(range(self.free))), array("q", [0] * self.free)
        self.report_to(Counters())
        self.width = self.free
        self.own_pool = own_pool
        self.prepare = prepare
        self.queue = Heap()
        self.replicas = Resource(
            self.free,
            f"this call of {name!r} needs a replica, and each one is held by a call that waits for it; "
            f"give {name!r} more replicas, or do not call it from inside itself",
        )

    def report_to(self, Counters usage):
        """Keep in `usage` how busy each replica is, and why calls did not fuse."""
        usage.replica_time.extend([0] * (len(self.functions) - len(usage.replica_time)))
        self.usage = usage

    def widen(self, Py_ssize_t count, function):
        """Have at least `count` replicas, the new ones being `function`. Only one thread may do this."""
        cdef Py_ssize_t before = len(self.functions)
        if count <= before or self.on_return is not None:
            return
        self.functions += (function,) * (count - before)
        self.spare.extend([0] * (count - before))
        self.taken_at.extend([0] * (count - before))
        self.report_to(self.usage)
        self.width = self.width // before * count
        self.replicas.capacity = count
        for replica in range(before, count):
            self.spare.data.as_longlongs[self.free] = replica
            self.free += 1
        self.call_servers(None, False)

    def retire(self, on_return):
        """Pass each replica to `on_return`, now or as soon as its call has returned."""
        free, self.free, self.on_return = self.free, 0, on_return
        for replica in self.spare[:free]:
            on_return(self.functions[replica])

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        if not self.fuses and self._start_directly(parent, slot, args, kwargs, here):
            return 0
        cdef Ticket ticket = self.new_ticket()
        ticket.open(self, parent, slot, here)
        try:
            if self.prepare is not None:
                args, kwargs = self.prepare(args, kwargs), None
            if not self.free or self.backlog():
                ticket.count_queued(args, kwargs)
            if ticket.scope.depth:
                start_waiting(ticket, self.replicas)
            if ticket.done:
                return 0
            ticket.args, ticket.kwargs = args, kwargs
            ticket.nested = ticket.scope.depth > 0
            self.nested_tickets += ticket.nested
            if runs_serially(ticket):
                return ticket.ready(here)
            self._join_queue(ticket)
            if ticket.nested and self.launcher is not None:
                self.launcher.rescue()
        except Exception as error:
            return ticket.end(None, error, here)
        self.call_servers(here, True)

    cdef bint _start_directly(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        """A caller of this op alone, which finds it idle, needs no ticket and no server."""
        cdef Invocation call
        if here is None or here is not parent.scope.caller or parent.parent is not None or parent.scope.depth:
            return False
        if not self.free or self.queue.size or self.launcher is not None or self.pool is not self.own_pool:
            return False
        if self.prepare is not None:
            try:
                args, kwargs = self.prepare(args, kwargs), None
            except Exception:  # The usual path counts and reports it.
                return False
        call = self.invocation(None, args, kwargs)
        if not self.free or self.queue.size or parent.done:
            return False
        call.held, call.replica = self.replicas, self._take_replica(here)
        call.function = self.functions[call.replica]
        call.open(self, parent, slot, here)
        if call.done:
            call.release()
        call.ready(here)
        return True

    cdef Py_ssize_t _take_replica(self, Driver here) noexcept:
        self.free -= 1
        cdef Py_ssize_t replica = self.spare.data.as_longlongs[self.free]
        self.taken_at.data.as_longlongs[replica] = here.time
        return replica

    cdef int _join_queue(self, Ticket ticket) except -1:
        if not ticket.done:
            self.sequence += 1
            ticket.priority, ticket.order = ticket.scope.priority, self.sequence
            ticket.depth = ticket.scope.depth if runs_serially(ticket) else 0  # Its thread cannot serve an outer one now.
            self.enqueue(ticket)

    cdef int take_back(self, Py_ssize_t replica, Driver here) except -1:
        self.usage.replica_time.data.as_longlongs[replica] += max(time_on(here) - self.taken_at.data.as_longlongs[replica], 0)
        if self.on_return is not None:
            self.on_return(self.functions[replica])
        else:
            self.spare.data.as_longlongs[self.free] = replica
            self.free += 1
            self.call_servers(here, False)

    cdef int call_servers(self, Driver here, bint arriving) except -1:
        cdef Server server
        cdef Ticket head
        # Only a server that counts as nested may run on a permit that a waiting worker has lent.
        while self.free and self.backlog() and (
            self.servers < min(self.free, self.backlog()) or (self.nested_tickets and not self.nested_servers)
        ):
            server = Server.__new__(Server)
            head = self.head()
            if head is None:
                break
            if runs_serially(head):
                return head.scope.caller.wake()
            server.gate, server.pool = self, self.pool
            server.depth, server.priority, server.order = self.nested_tickets > 0, head.priority, head.scope.order
            self.servers += 1
            self.nested_servers += server.depth
            server.waiting = True
            if self._serves_itself(here, head, arriving) and (here.is_worker or here.may_run(server)):
                server.owner = None if here.is_worker else here
                here.add(server)
            else:
                self.pool.push(server)

    cdef bint _serves_itself(self, Driver here, Ticket head, bint arriving) except -1:
        if here is None:
            return False
        if not here.is_worker:
            return head.scope.caller is here
        if here.home is self.pool:  # On a `Pool`, other ops get their turn.
            return self.pool.kind == PoolKind.GATE or not self.pool.queue.size
        # A worker with more requests upstream goes on with them, and they fill the batch while a server wakes.
        return arriving and self.pool.kind == PoolKind.GATE and here.home.kind != PoolKind.DEDICATED and not here.home.queue.size

    cdef int serve(self, Driver here) except -1:
        cdef Invocation call = None
        cdef Ticket head = self.head()
        while head is not None and head.is_held_back():
            self.hold_back(head)
            head = None  # Not between finding the next and taking it.
            head = self.head()
        if head is None or not self.free:
            return 0
        # A caller works only for its own answer.
        if head.scope.caller is not here and (not here.is_worker or runs_serially(head)):
            return self.call_servers(None, False)
        cdef Py_ssize_t replica = self._take_replica(here)
        try:
            call = self.take(self.functions[replica], here)
        finally:
            if call is None:
                self.take_back(replica, here)
        if call is not None:
            call.held, call.replica = self.replicas, replica
            self.call_servers(here if here.is_worker else None, False)
            here.perform(call)

    # A batcher replaces the rest.

    cdef Ticket new_ticket(self):
        return Ticket.__new__(Ticket)

    cdef int linger(self, Driver here) except -1:
        """A server's chance to wait for a better run."""

    cdef int enqueue(self, Ticket ticket) except -1:
        self.queue.push(ticket)

    cdef int hold_back(self, Ticket ticket) except -1:
        ticket.stop_queueing()
        ticket.ready(None)

    cdef Ticket head(self):
        """The ticket that the next run would start with."""
        return <Ticket>self.queue.top()

    cdef Py_ssize_t backlog(self) noexcept:
        """How many runs could start now, at least."""
        return self.queue.size

    cdef Invocation take(self, function, Driver here):
        """Take the next run off the queue, or None if nothing is left to run."""
        cdef Ticket ticket = self.head()
        cdef Invocation call
        args, kwargs = ticket.args, ticket.kwargs
        ticket.args = ticket.kwargs = None
        ticket.stop_queueing()
        call = self.invocation(function, args, kwargs)
        call.attach(ticket, 0)
        return call
