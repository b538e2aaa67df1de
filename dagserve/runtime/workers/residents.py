"""What a worker keeps of an op between calls, and how it serves one."""

import collections
import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, TypeVar

import attrs

from dagserve.errors import Closed, Error, logger
from dagserve.runtime.workers.agreement import Record, current_record, put_on
from dagserve.runtime.workers.pickling import Parcel, pack, unpack
from dagserve_ext.calls import add_note

T = TypeVar("T")


class Terms(NamedTuple):
    """How an op's function is to be used, in each worker."""

    name: str
    is_class: bool
    limit: int | None
    """The most calls at once."""
    setup: tuple[Any, ...] = ()
    """The arguments that a class is built with."""


class Resident:
    """An op in one process. An instance is built when a call finds none idle."""

    def __init__(self, terms: Terms) -> None:
        self._name = terms.name
        self._turns = threading.Semaphore(terms.limit) if terms.limit else contextlib.nullcontext()
        self._guard = threading.Lock()
        self._idle: list[Any] = []
        self._owned: list[Any] = []
        self._calls = 0
        self._is_closed = False

    def serve(self, function: Callable[..., Any], terms: Terms, use: Callable[[Callable[..., Any]], T]) -> T:
        """Give `use` an instance, or the function. A generator in a `with` would not let a frozen exception by."""
        with self._turns:
            with self._guard:
                if self._is_closed:
                    raise Closed(f"{self._name!r} was closed before the call reached its worker")
                self._calls += 1
                instance = self._idle.pop() if self._idle else None
            try:
                if terms.is_class and instance is None:
                    instance = self._build(function, terms)
                return use(function if instance is None else instance)
            finally:
                with self._guard:
                    self._calls -= 1
                    self._idle += [] if instance is None else [instance]
                if self._is_closed:
                    self.close()

    def _build(self, cls: Callable[..., Any], terms: Terms) -> Any:
        try:
            return cls(*terms.setup)
        except BaseException as error:
            add_note(error, f"while building {self._name!r}")
            raise

    def close(self) -> None:
        """What a call is using is closed when that call returns."""
        with self._guard:
            self._is_closed = True
            unused, self._idle = self._idle, []
            if not self._calls:
                unused, self._owned = unused + self._owned, []
        for each in unused:
            try:
                getattr(each, "close", lambda: None)()
            except BaseException:
                logger.exception("close() of %r failed", self._name)


class _Guest(Resident):
    """One that came from another process."""

    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self.function: Any = None
        self.classes: list[type] = []
        self.record: Record = {}
        self.leave = Finalize(None, self.close, exitpriority=0)  # Forked workers skip `atexit`.
        self._unpacking = threading.Lock()

    def has_arrived(self, code: Parcel | None) -> bool:
        with self._unpacking:
            if self.function is None and code is not None:
                try:
                    self.function, self.classes, self._owned = unpack(code, own_classes=True)
                except Exception as error:
                    add_note(error, f"while a worker unpickled {self._name!r}; it must have the modules that it uses")
                    raise
                put_on(self.record, self._owned)
            return self.function is not None


_guests: dict[str, _Guest] = {}
_departed: collections.deque[str] = collections.deque(maxlen=1024)  # A late call must not bring one back.
_guard = threading.Lock()


class RemoteTraceback(Exception):
    """The `__cause__` of an error from a worker."""


@attrs.define(slots=False)
class Reply:
    """With neither an outcome nor a traceback, it asks for the op's code."""

    process: int
    released: Collection[str]
    outcome: Parcel | None = None
    traceback: str | None = None
    record: Record = attrs.Factory(dict)

    @property
    def lacks_code(self) -> bool:
        return self.outcome is None and self.traceback is None

    def open(self) -> tuple[Any, BaseException | None]:
        """The result, or the error."""
        if self.outcome is not None and self.traceback is None:
            try:
                return unpack(self.outcome).value, None
            except BaseException as failure:  # It runs the user's code, on the executor's thread.
                add_note(failure, "while unpickling a result from a worker")
                return None, failure
        error: BaseException = Error(f"a worker raised an error that cannot be pickled:\n{self.traceback}")
        if self.outcome is not None:
            with contextlib.suppress(BaseException):
                error = unpack(self.outcome).value
                BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{self.traceback}"))
        return None, error


@attrs.define(slots=False, repr=False)
class Order:
    """One call, as an executor carries it."""

    token: str
    terms: Terms
    code: Parcel | None
    arguments: Parcel
    main_by_name: bool
    closed: Collection[str]
    """Ops that could not be released at the time."""
    deadline: float | None = None
    """On the monotonic clock, so only for a worker on the same machine."""

    def __call__(self) -> Reply:
        release(self.closed)
        reply = Reply(os.getpid(), self.closed)
        known: list[type] = []
        record: Record = {}
        outer_record = current_record.get()
        try:
            guest = self._guest()
            current_record.set(record := guest.record)
            if not guest.has_arrived(self.code):
                return reply
            (args, kwargs), classes, _ = unpack(self.arguments, guest.classes)
            known += guest.classes + classes
            reply.outcome = guest.serve(guest.function, self.terms, lambda each: self._run(each, args, kwargs, known))
        except BaseException as error:
            reply.traceback = "".join(traceback.format_exception(error)).rstrip()
            with contextlib.suppress(Exception):
                reply.outcome = pack(error, known, self.main_by_name).detached()
        finally:
            current_record.set(outer_record)
        reply.record = dict(record)
        return reply

    def _guest(self) -> _Guest:
        with _guard:
            if self.token not in _guests:
                if self.token in list(_departed):
                    raise Closed(f"{self.terms.name!r} was closed before the call reached its worker")
                _guests[self.token] = _Guest(self.terms)
            return _guests[self.token]

    def _run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], known: Collection[type]
    ) -> Parcel:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise TimeoutError(f"{self.terms.name!r} ran past its deadline, waiting for a worker")
        result = function(*args, **kwargs)
        try:
            parcel = pack(result, known, self.main_by_name)
        except Exception as error:
            add_note(error, "while pickling the result in a worker")
            raise
        # What serves one call at a time may reuse its buffer for the next, before this one has been sent.
        return parcel.detached() if self.terms.limit else parcel


def release(tokens: Collection[str]) -> bool:
    """Close these ops in this worker for good, and tell whether it had any of them."""
    _departed.extend([token for token in tokens if token not in list(_departed)])
    return _evict(tokens)


def release_all(owner: str) -> None:
    """They may be built again, as their owner may only have lost its connection for a while."""
    _evict([token for token in list(_guests) if token.startswith(owner)])


def _evict(tokens: Collection[str]) -> bool:
    with _guard:
        guests = [_guests.pop(token) for token in tokens if token in _guests]
    for guest in guests:
        guest.leave()
    return bool(guests)


def _after_fork() -> None:
    global _guard
    _guard = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
