"""The calls under way on one port: how many there may be, and for how long each may send or receive."""

import functools
import threading
import time
from typing import Any

from dagserve.serving.faults import Fault, Status
from dagserve.serving.gateway import Gateway
from dagserve.serving.rpc.call import Call
from dagserve.serving.rpc.methods import Method
from dagserve.serving.rpc.turns import Turns

MOST_CALLS = 1024  # Each has a thread.
MOST_STREAMS = 64
_TICK = 0.2  # Seconds. Time is counted in ticks, so that a pause of the whole process makes no call look slow.
_QUICK_TICKS = 5
_TURNS_PER_SLOW = 4
_DRAIN_POLL = 0.005


class Traffic:
    """grpcio tells a message's size only once it holds all of it, so the budget cannot cover those still arriving.

    So messages are read in turns. A turn lasts a second, after which only as many may go on as would fit the budget
    at full size. Until its turn, HTTP/2's flow control holds back all but the start of a message.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, limits = gateway, gateway.limits
        self.most_calls = min(limits.max_connections, MOST_CALLS)
        self._most_slow = max(limits.max_buffered_bytes // limits.max_request_bytes, 1)
        self._calls: dict[Call, None] = {}  # Oldest first.
        self._lock = threading.Lock()
        self._turns = Turns(self._most_slow * _TURNS_PER_SLOW)
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="dagserve gRPC watch", daemon=True)
        self._watcher.start()

    def admit(self, method: Method, context: Any) -> Call:
        call = Call(self._gateway, method, context, self._turns)
        with self._lock:
            if len(self._calls) >= self.most_calls and not method.is_public:
                raise Fault(f"{self.most_calls} gRPC calls are under way already", Status.OVERLOADED)
            if method.is_stream and sum(each.method.is_stream for each in self._calls) >= MOST_STREAMS:
                raise Fault(f"{MOST_STREAMS} gRPC streams are open already", Status.OVERLOADED)
            self._calls[call] = None
        if not context.add_callback(functools.partial(self._end, call)):
            self._end(call)
        return call

    def drain(self) -> None:
        """Wait for every call to end, and end each stream once it is between requests."""
        idle: set[Call] = set()
        while (calls := self._listed()) and self._gateway.grace_left():
            was_idle, idle = idle, {call for call in calls if call.method.is_stream and call.is_receiving}
            for call in idle & was_idle:
                call.cut(Fault("the server is closing", Status.UNAVAILABLE))
            time.sleep(_DRAIN_POLL)

    def stop(self) -> None:
        self._stopped.set()
        self._watcher.join()

    def _listed(self) -> list[Call]:
        with self._lock:
            return list(self._calls)

    def _end(self, call: Call) -> None:
        with self._lock:
            del self._calls[call]
        call.end()

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK):
            self._cut_slow_calls()

    def _cut_slow_calls(self) -> None:
        room, patience = self._most_slow, self._gateway.limits.idle_timeout
        for call in self._listed():
            if call.method.is_stream or not (call.is_receiving or call.is_sending):
                continue
            call.ticks += 1
            if (call.ticks - 1) * _TICK >= patience:
                call.cut(Fault(f"a message took over idle_timeout, which is {patience} s", Status.TOO_SLOW))
            elif call.is_receiving and call.ticks > _QUICK_TICKS:
                if room and not call.method.is_public:
                    room -= 1
                    self._turns.give_back(call)
                else:
                    crowd = f"{self._most_slow} others may (max_buffered_bytes / max_request_bytes)"
                    call.cut(Fault(f"the message takes over a second to arrive, as only {crowd}", Status.OVERLOADED))
