"""One gRPC call, from its first message to its status."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, NoReturn

import grpc  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dagserve.serving.endpoint import Answer, Inference
from dagserve.serving.faults import Fault, Status, fault_of
from dagserve.serving.gateway import Gateway
from dagserve.serving.rpc.methods import Method, Reply, Work
from dagserve.serving.rpc.turns import Turns

_NO_DEADLINE = 1e9  # Seconds. grpcio gives a call without one a time far beyond this.
_LONGEST_DETAILS = 2000  # Percent-encoding may triple them, and clients refuse headers from 8 KiB.
_LONGEST_PUBLIC_MESSAGE = 1024
_LONGEST_WAIT = 2.0  # Seconds, for a turn to be read.


class Call:
    """`answer` or `stream` runs on the call's own thread. `end` is called when grpcio is done with it."""

    def __init__(self, gateway: Gateway, method: Method, context: Any, turns: Turns) -> None:
        self.method, self._gateway, self._context, self._turns = method, gateway, context, turns
        self.is_receiving = self.is_sending = False
        self.ticks = 0
        """For how long it has been doing either."""
        self._abandon: Callable[[], object] | None = None
        self._has_ended = False
        self._cut_by: Fault | None = None

    def answer(self, requests: Iterator[bytes]) -> bytes:
        try:
            reply = self._respond(self._receive(requests))
        except BaseException as error:  # An op may raise anything, even SystemExit.
            refuse(self._gateway, self._context, self._fault_of(error))
        self._gateway.replies["grpc", "OK"] += 1
        self._hold_until_sent(len(reply))
        self.is_sending, self.ticks = True, 0
        return reply

    def stream(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        assert self.method.reply_to_failure is not None
        self.is_receiving = True
        for data in requests:
            self.is_receiving = False
            try:
                reply, status = self._respond([data]), "OK"
            except BaseException as error:
                fault = self._fault_of(error)
                reply, status = _serialized(self.method.reply_to_failure(data, fault)), fault.status.grpc
            self._gateway.replies["grpc", status] += 1
            del data
            yield reply
            self.is_receiving = True

    def end(self) -> None:
        self._has_ended = True
        if (abandon := self._abandon) is not None:
            abandon()

    def cut(self, fault: Fault) -> None:
        """End the call from another thread, while its own is blocked in grpcio.

        This is the one use of grpcio's private API. Its public `cancel` can only say CANCELLED, with no cause, which
        clients do not retry; and `abort` works only on the call's own thread.
        """
        self._cut_by = fault
        self._context._rpc_event.call.cancel(grpc.StatusCode[fault.status.grpc].value[0], str(fault).encode())

    def _receive(self, requests: Iterator[bytes]) -> list[bytes]:
        """In a list, out of which it can be taken, so that no frame holds it while the step runs."""
        if not (self.method.is_public or self._turns.take(self, _LONGEST_WAIT)):
            raise Fault("too many other messages are arriving", Status.OVERLOADED)
        self.is_receiving = True
        try:
            return [next(requests)]
        except StopIteration:
            raise Fault("the call ended before a whole message had come") from None
        finally:
            self.is_receiving = False
            self._turns.give_back(self)

    def _respond(self, received: list[bytes]) -> bytes:
        size, budget = len(received[0]), self._gateway.budget
        if self.method.is_public and size > _LONGEST_PUBLIC_MESSAGE:
            raise Fault(f"a health check takes at most {_LONGEST_PUBLIC_MESSAGE} bytes", Status.TOO_LARGE)
        if self._gateway.bindings.changed() and not self.method.is_public:
            self._gateway.update()
        budget.take(size, None if self.method.is_public else 0)
        work = None
        try:
            try:
                work = self.method.handle(self._gateway, self.method.read(received.pop()))
            except DecodeError as cause:
                raise Fault(f"the message is not valid protobuf: {cause}") from None
            if not isinstance(work, Work):
                return _serialized(work)
            return _serialized(work.encode(*[self._run(each) for each in work.inferences]))
        finally:
            self._abandon = None
            budget.give_back(size)
            if isinstance(work, Work) and work.release is not None:
                work.release()

    def _run(self, inference: Inference) -> Answer:
        if self._has_ended:
            raise CancelledError
        if (seconds := self._context.time_remaining()) < _NO_DEADLINE:
            inference.timeout = seconds if inference.timeout is None else min(seconds, inference.timeout)
        return inference.wait(self._on_disconnect)

    def _on_disconnect(self, abandon: Callable[[], object]) -> None:
        self._abandon = abandon
        if self._has_ended:
            abandon()

    def _fault_of(self, error: BaseException) -> Fault:
        if self._cut_by is not None:
            return Fault(str(self._cut_by), self._cut_by.status)
        if isinstance(error, grpc.RpcError | CancelledError) and not self._context.is_active():
            return Fault(
                "the call has ended", Status.CANCELLED if self._context.time_remaining() else Status.DEADLINE_EXCEEDED
            )
        return fault_of(error)

    def _hold_until_sent(self, size: int) -> None:
        budget = self._gateway.budget
        budget.take(size, None)
        if not self._context.add_callback(lambda: budget.give_back(size)):
            budget.give_back(size)


def refuse(gateway: Gateway, context: Any, fault: Fault) -> NoReturn:
    gateway.replies["grpc", fault.status.grpc] += 1
    details = str(fault).encode()[:_LONGEST_DETAILS].decode(errors="ignore").replace("\0", "\\0")
    raise context.abort(grpc.StatusCode[fault.status.grpc], details)


def _serialized(reply: Reply) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()
