"""Running a compiled graph: flat nodes, and join counters for each request.

Values live in numbered slots: the inputs first, then one for each node. The thread that finishes a node runs one
successor itself, so a chain of plain functions is a loop with no task, queue or allocation in it.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from dagserve_ext.calls cimport Call, Runner, add_note, expired, may_begin, note_run_time, time_on
from dagserve_ext.counters cimport record
from dagserve_ext.nests cimport read_only
from dagserve_ext.pool cimport Driver
from dagserve_ext.records cimport Record
from dagserve_ext.threads cimport now


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject **args, size_t count, PyObject *keywords)
    object PyObject_CallOneArg(object function, object argument)
    PyObject **PySequence_Fast_ITEMS(object sequence)
    void PyObject_GC_UnTrack(void *value)


@cython.final
cdef class Edge:
    """One argument: the value in `slot`, or `constant` if that is negative. A `shared` one arrives read-only."""

    cdef Py_ssize_t slot
    cdef object constant
    cdef bint shared

    def __init__(self, Py_ssize_t slot, constant, bint shared):
        self.slot, self.constant, self.shared = slot, constant, shared


@cython.final
cdef class Node:
    """One call of `runner`. The last edges go by the names in `keywords`."""

    cdef Runner runner
    cdef Edge only_edge
    cdef Node next_link  # A function that reads this node's value alone, which nothing else reads.
    cdef Py_ssize_t index
    cdef list successors
    cdef tuple edges, keywords
    cdef str note

    def __init__(self, Runner runner, edges, keywords, str note):
        self.runner, self.edges, self.keywords, self.note = runner, tuple(edges), tuple(keywords), note
        self.only_edge = self.edges[0] if len(self.edges) == 1 and not self.keywords else None
        self.successors = []


cdef inline object _untracked(value):
    """For what the scheduler holds until it ends, and then takes apart. Thousands at once would keep the collector busy."""
    PyObject_GC_UnTrack(<void *>value)
    return value


cdef inline void _catch_up(Driver here, Py_ssize_t scheduled) noexcept:
    """Or the time that many nodes took to schedule would count as the next op's, and have it pass for a slow one."""
    if scheduled > 8 and here is not None:
        here.time = now()


cdef int *_allocate(Py_ssize_t count) except NULL:
    cdef int *block = <int *>PyMem_Malloc(count * sizeof(int))
    if block == NULL:
        raise MemoryError
    return block


@cython.final
cdef class PlanRunner(Runner):
    """`bind(*args, **kwargs)` gives the inputs as a tuple; a call of just `positional` arguments needs no binding."""

    cdef list nodes, sources
    cdef Py_ssize_t inputs, positional, slots, output
    cdef object bind
    cdef int *counts  # Each slot's readers, then each node's unfinished predecessors.

    def __init__(self, str name, list nodes, Py_ssize_t inputs, Py_ssize_t output, bind, Py_ssize_t positional):
        cdef Node node
        cdef Edge edge
        cdef Py_ssize_t index
        Runner.__init__(self, name, [node.runner for node in nodes])
        self.nodes, self.inputs, self.output, self.bind, self.positional = nodes, inputs, output, bind, positional
        self.slots = inputs + len(nodes)
        self.sources, self.has_parts = [], True
        self.counts = _allocate(self.slots + len(nodes))
        for index in range(self.slots + len(nodes)):
            self.counts[index] = index == output
        for index, node in enumerate(nodes):
            node.index = index
        # Nodes that only start work elsewhere come first, so that they never wait behind a function.
        for node in sorted(nodes, key=_is_function):
            for edge in node.edges:
                if edge.slot >= 0:
                    self.counts[edge.slot] += 1
                if edge.slot >= inputs:
                    (<Node>nodes[edge.slot - inputs]).successors.append(node)
                    self.counts[self.slots + node.index] += 1
            if not self.counts[self.slots + node.index]:
                self.sources.append(node)
        for node in nodes:
            edge = node.only_edge
            if _is_function(node) and edge is not None and edge.slot >= inputs and self.counts[edge.slot] == 1:
                (<Node>nodes[edge.slot - inputs]).next_link = None if edge.shared else node

    def __dealloc__(self):
        PyMem_Free(self.counts)

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef PlanCall call = <PlanCall>_untracked(PlanCall.__new__(PlanCall))
        cdef Py_ssize_t index, size = self.slots + len(self.nodes)
        cdef list values = <list>_untracked([None] * self.slots)
        call.plan, call.values, call.unfinished = self, values, len(self.nodes)
        call.counts = <int *>memcpy(_allocate(size), self.counts, size * sizeof(int))
        call.open(self, parent, slot, here)
        if parent.runner is self:  # A pipeline is counted as a node of another, not as a request.
            call.counters = None
        if kwargs or len(args) != self.positional:
            try:
                args = self.bind(*args, **(kwargs or {}))
            except TypeError as error:
                return call.end(None, error, here)
        for index in range(self.inputs):
            if self.counts[index]:
                values[index] = args[index]
        if not self.nodes:
            return call.end(values[self.output], None, here)
        for node in self.sources:
            call.schedule_node(<Node>node, here)
        _catch_up(here, len(self.sources))


def _is_function(Node node):
    return node.runner.function is not None


@cython.final
cdef class PlanCall(Call):
    cdef PlanRunner plan
    cdef list values
    cdef int *counts
    cdef Py_ssize_t unfinished

    def __dealloc__(self):
        PyMem_Free(self.counts)

    cdef int schedule_node(self, Node node, Driver here) except -1:
        cdef NodeTask task = <NodeTask>_untracked(NodeTask.__new__(NodeTask))
        task.node, task.runner, task.created = node, node.runner, time_on(here)
        task.attach(self, node.index)
        task.ready(here)

    cdef inline object read(self, Edge edge, list values):
        if edge.slot < 0:
            value = edge.constant
        else:
            value = values[edge.slot]
            self.counts[edge.slot] -= 1
            if not self.counts[edge.slot]:
                values[edge.slot] = None
        return read_only(value) if edge.shared else value

    cdef tuple read_all(self, Node node, list values):
        cdef Py_ssize_t index
        cdef tuple args = PyTuple_New(len(node.edges))
        for index in range(len(node.edges)):
            value = self.read(<Edge>node.edges[index], values)
            Py_INCREF(value)
            PyTuple_SET_ITEM(args, index, value)
        return args

    cdef inline Node store(self, Node node, value, Driver here):
        """Keep a node's value and schedule what that makes ready, except one node, which is returned."""
        cdef Node successor, kept = None
        cdef Py_ssize_t slot = self.plan.inputs + node.index
        cdef int *waits = self.counts + self.plan.slots
        if self.counts[slot]:
            self.values[slot] = value
        self.unfinished -= 1
        if not self.unfinished:
            self.end(self.values[self.plan.output], None, here)
            return None
        for item in node.successors:
            successor = <Node>item
            waits[successor.index] -= 1
            if waits[successor.index]:
                continue
            if kept is None:
                kept = successor
            else:
                self.schedule_node(successor, here)
        _catch_up(here, len(node.successors))
        return kept

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        cdef Node node = <Node>self.plan.nodes[slot]
        if error is not None:
            add_note(error, node.note)
            return self.end(None, error, here)
        node = self.store(node, value, here)
        if node is not None:
            self.schedule_node(node, here)

    cdef bint names_child(self, Py_ssize_t slot, Runner runner) noexcept:
        return (<Node>self.plan.nodes[slot]).runner.overall is runner.overall

    cdef int release(self) except -1:
        self.values = None


@cython.final
cdef class NodeTask(Call):
    """Runs a node, and after each function one successor."""

    cdef Node node
    cdef int64_t node_began  # Non-zero while a function runs.

    cdef int run(self, Driver here) except -1:
        cdef PlanCall call = <PlanCall>self.parent
        cdef Node node = self.node
        cdef list values
        if self.done or call.done:
            return 0
        values = call.values
        while may_begin(self):
            if node.runner.function is None:
                self.runner, self.slot = node.runner, node.index
                self.start_child(call, node, values, here)
                return self.retire()
            self.before(node, here)
            value = self.call_function(call, node, values)
            self.after(here, value, None)
            while node.next_link is not None and self.may_go_on(here) and not expired(self.scope):
                call.unfinished -= 1
                node = node.next_link
                self.before(node, here)
                value = PyObject_CallOneArg(node.runner.function, value)
                self.after(here, value, None)
            if self.done or call.done:
                return 0
            node = call.store(node, value, here)
            value = None
            if node is not None and not self.may_go_on(here):
                call.schedule_node(node, here)
            elif node is not None:
                continue
            return self.retire()

    cdef inline bint may_go_on(self, Driver here) noexcept:
        return not self.done and (here.permit is None or not here.permit.outranks(self))

    cdef inline int before(self, Node node, Driver here) except -1:
        self.runner, self.slot = node.runner, node.index
        if not self.began and self.runner.overall is not None:
            self.begin(here.time)
        self.node_began = here.time
        if here.unoffered or here.is_worker or here.watched:
            here.expose(self.runner.slow)

    cdef inline object call_function(self, PlanCall call, Node node, list values):
        cdef tuple args
        if node.only_edge is not None:
            return PyObject_CallOneArg(node.runner.function, call.read(node.only_edge, values))
        args = call.read_all(node, values)
        return PyObject_Vectorcall(
            node.runner.function,
            PySequence_Fast_ITEMS(args),
            len(args) - len(node.keywords),
            <PyObject *>node.keywords if node.keywords else NULL,
        )

    cdef inline int after(self, Driver here, value, error) except -1:
        cdef int64_t ended = now()
        cdef int64_t wait = self.node_began - self.created, run = ended - self.node_began
        here.time = self.created = ended
        self.node_began = 0
        note_run_time(self.runner, run)
        if error is None:
            while self.first_child is not None:  # Calls that the op did not wait for outlive its successors' failures.
                self.first_child._detach()
            if self.reason is not None and isinstance(self.reason, TimeoutError):
                error = self.reason
        if self.runner.share_ledger is self.scope.ledger and self.runner.share is not None:
            record(self.runner.share, wait, run, ended, error is not None)
        elif self.runner.overall is not None:
            record(self.runner.counters_in(self.scope.ledger), wait, run, ended, error is not None)
        if self.scope.record is not None and self.runner.overall is not None:
            self.log(ended - run - wait, ended - run, ended, value, error)

    cdef int log(self, int64_t queued, int64_t began, int64_t ended, value, error) except -1:
        cdef Record log = self.scope.record  # Held here, since adding may yield to its publisher.
        log.add(self.runner.name, False, 0, queued, began, ended, value, error, None)

    cdef int start_child(self, PlanCall call, Node node, list values, Driver here) except -1:
        cdef tuple args = call.read_all(node, values)
        cdef Py_ssize_t positional = len(args) - len(node.keywords)
        cdef dict kwargs = dict(zip(node.keywords, args[positional:])) if node.keywords else None
        node.runner.start(call, node.index, args[:positional], kwargs, here)

    cdef int crash(self, error, Driver here) except -1:
        if self.node_began:
            self.after(here, None, error)
        self.end(None, error, here)
