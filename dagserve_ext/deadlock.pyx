"""Refusing a wait that could never end.

An op that calls another step keeps its replica meanwhile, and a blocking call from an async op keeps the shared event
loop. A resource is stuck when all its holders wait for stuck resources. Only nested calls come here.
"""

from dagserve_ext.errors import Error

from dagserve_ext.dicts cimport copy_of

cdef dict _holders_by_waiter = {}
cdef Resource _loop = Resource(
    1, "an async op made a blocking call that needs the event loop which it blocks; use `await step.acall(...)` there"
)

cdef extern from *:
    "static _Thread_local int runs_shared_loop;"
    bint runs_shared_loop


def mark_shared_loop_thread():
    global runs_shared_loop
    runs_shared_loop = True


def is_shared_loop_thread():
    return runs_shared_loop


cdef Resource shared_loop():
    return _loop


cdef bint on_shared_loop() noexcept:
    return runs_shared_loop


cdef int start_waiting(Call call, Resource resource) except -1:
    """Note that `call` needs `resource`. Raises if it could never have it."""
    cdef Call holder
    cdef list holders = []
    for holder in call.ancestors():
        if (held := holder.held) is not None:  # Read once: making the pair may yield.
            holders.append((holder, held))
    if call.done or call.awaited is not None:
        return 0
    call.awaited = resource
    if not holders:
        return 0
    _holders_by_waiter[call] = holders
    _tally(holders, resource, 1)
    if (resource.waiting_holders >= resource.capacity or _loop.waiting_holders) and _is_stuck(resource):
        stop_waiting(call)
        raise Error(f"deadlock: {_loop.problem if any([each is _loop for _, each in holders]) else resource.problem}")


cdef int stop_waiting(Call call) except -1:
    resource, call.awaited = call.awaited, None
    _tally(_holders_by_waiter.pop(call, ()), resource, -1)


cdef int _tally(holders, Resource awaited, int change) except -1:
    """These counts spare most waits the search. Needing the loop is no wait at all unless somebody blocks it."""
    for _, held in holders:
        if awaited is not _loop or held is _loop:
            (<Resource>held).waiting_holders += change


cdef int block_loop(Call request) except -1:
    """The shared loop's thread is about to wait for `request`. Fail whatever part of it needs that loop."""
    cdef Call call
    request.held = _loop
    for call in request.descendants():
        resource = call.awaited
        if resource is not None:
            stop_waiting(call)
            try:
                start_waiting(call, resource)
            except Error as error:
                request.end(None, error, None)


cdef bint _is_stuck(Resource resource) except -1:
    cdef Call holder
    waits = [((<Call>call).awaited, holders) for call, holders in copy_of(_holders_by_waiter).items()]
    stuck = {awaited for awaited, _ in waits}
    while resource in stuck:
        blocked = {}
        for awaited, holders in waits:
            for holder, held in holders if awaited in stuck else ():
                if not holder.done and holder.held is held:
                    blocked.setdefault(held, set()).add(holder)
        still_stuck = {held for held in blocked if held in stuck and len(blocked[held]) >= (<Resource>held).capacity}
        if len(still_stuck) == len(stuck):
            return True
        stuck = still_stuck
    return False
