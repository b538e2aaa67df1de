"""Decides when a model changes its version, by hand or by watching, and says what happened."""

import contextlib
import errno
import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Literal

import attrs

from dagserve.errors import Closed, ModelError, logger
from dagserve.models.live.options import ReloadEvent
from dagserve.models.live.stores import Entry, Unavailable, choose
from dagserve.models.live.versions import Versions
from dagserve.models.options import explained
from dagserve.models.storage.sealing import KeyUnavailable
from dagserve.runtime.deadline import Deadline
from dagserve_ext.threads import Crew

_FIRST_TRIES = 3  # With a wrong key every version fails, and each may be a download.
_SETTLE_SECONDS = 0.5  # The most that a watcher waits to see whether changed files are still changing.
_LONGEST_RETRY_SECONDS = 300.0
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO)


@attrs.frozen
class _Verdict:
    """An entry was dealt with when it had this stamp, and needs no other try before `until`."""

    stamp: object
    until: float = math.inf
    tries: int = 1


class Reloader:
    """Its thread holds this and the versions, and never the step."""

    def __init__(self, versions: Versions) -> None:
        self.versions = versions
        self._store, self._live = versions.store, versions.live
        self._turn = threading.RLock()
        self._is_changing = False
        self._crew = Crew(f"{versions.name} watcher")
        self._verdicts: dict[Entry, _Verdict] = {}
        self._unsettled: dict[Entry, object] = {}
        self._left: dict[Entry, list[object]] = {}  # The contents that were rolled back from.
        self._passed_over: dict[Entry, object] | None = {}  # What lay between, or `None` until that can be listed.
        self._reported: dict[Entry | None, object] = {}  # `None` stands for the source as a whole.
        self._events: list[ReloadEvent] = []

    def start(self) -> None:
        """Serve the first version, and begin to watch."""
        try:
            self._serve_first()
        except ModelError as error:
            self.versions.serve(self._store.stand_in(error))
            self._reported[None] = "unreadable"
            logger.warning("%r serves its copy in the cache: %s", self.versions.name, error)
        if self.versions.audience.servers:
            self.offer()
        if (interval := self._live.interval) is not None:
            self._crew.start(lambda: self._watch(interval), self._cannot_watch)

    def close(self, deadline: Deadline) -> None:
        self.versions.close(deadline)
        # An engine aborts the process if Python exits while a daemon thread is loading.
        if self._turn.acquire(timeout=deadline.grace()):
            self._turn.release()
        self._crew.join(deadline.grace())

    def offer(self) -> None:
        """Load what a server's clients may ask for. A labelled version that does not load is an error."""
        with self._changing():
            try:
                self.versions.add_signatures()
            except ModelError as error:
                logger.warning("%s", error)
            if errors := self._serve_beside():
                raise errors[0]

    def _serve_beside(self) -> list[ModelError]:
        """Give the reasons against versions that were asked for by number."""
        if not self.versions.audience.servers:
            return []
        loaded = list(self.versions.runner.offers)
        existing, errors = loaded, []
        if self._live.serve_versions != 1:
            with contextlib.suppress(ModelError):
                existing = [entry.rank for entry in self._store.entries() if entry.name]
        wanted = self._live.versions_to_serve(loaded[0], existing)
        self.versions.drop_versions_but(wanted)
        for number in sorted(wanted.difference(loaded)):
            try:
                self.versions.add_version(number)
            except ModelError as error:
                if number in self._live.named_versions:
                    errors.append(error)
                else:
                    logger.warning("%r goes without version %s: %s", self.versions.name, number, str(error))
        if not self.versions.audience.servers:  # The last one left meanwhile.
            self.versions.drop_versions_but(())
        return errors

    def reload(self) -> bool:
        """Tell whether the version changed."""
        with self._changing():
            before = self.versions.serving
            if errors := self._look(by_hand=True):
                raise errors[0]
            return self.versions.serving is not before

    def rollback(self) -> None:
        with self._changing():
            before = self.versions.serving
            self.versions.go_back()
            self._left.setdefault(before.fetched.entry, []).append(before.fetched.content)
            self._passed_over = None
            self._announce("rolled back", before.number)
            with contextlib.suppress(ModelError):
                self._note_passed_over()
            self._serve_beside()

    def _note_passed_over(self) -> dict[Entry, object]:
        """A rollback must not be undone by a version that already lay between the two."""
        if self._passed_over is None:
            serving, highest = self.versions.serving.fetched.entry, max(self._left, default=Entry())
            between = [each for each in self._entries() if serving < each < highest] if serving < highest else []
            self._passed_over = {each: self._store.fingerprint(each) for each in between if each not in self._left}
        return self._passed_over

    def _serve_first(self) -> None:
        """A watcher will get to a newest version that is still being copied, so until then an older one may serve."""
        entries = self._entries()
        failures: list[tuple[Entry, ModelError]] = []
        for entry in entries[: 1 if self._live.interval is None else _FIRST_TRIES]:
            try:
                self.versions.serve(self._store.fetch(entry))
                break
            except ModelError as error:
                failures.append((entry, error))
        else:
            raise failures[0][1]
        for entry, failure in failures:
            # No callback yet: it could only wait for this start.
            logger.warning("%r starts on version %s: %s", self.versions.name, self.versions.serving.number, failure)
            with contextlib.suppress(ModelError):
                self._reported[entry] = self._store.stamp(entry)

    def _entries(self) -> list[Entry]:
        with explained(f"cannot load {self._store.label}"):
            return choose(self._store.entries(), self._live.pinned)

    def _watch(self, interval: float) -> None:
        pause = min(interval, threading.TIMEOUT_MAX)
        while not self.versions.stopping.wait(min(pause, _SETTLE_SECONDS) if self._unsettled else pause):
            try:
                with self._changing():
                    self._look(by_hand=False)
            except Closed:
                return
            except Exception:
                logger.exception("watching %r failed", self.versions.name)

    def _cannot_watch(self, error: BaseException) -> None:
        logger.error("%r is not watched, as no thread could be started: %s", self.versions.name, error)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """One change at a time. The callback runs afterwards, so that it may itself reload or roll back."""
        events: list[ReloadEvent] = []
        try:
            with self._turn:
                self.versions.require_open()
                if self._is_changing:
                    raise ModelError(f"{self.versions.name!r} cannot change its version from inside such a change")
                try:
                    self._is_changing, self._events = True, events
                    yield
                finally:
                    self._is_changing, self._events = False, []
        finally:
            for event in events if self._live.on_reload else ():
                try:
                    self._live.on_reload(event)  # type: ignore[misc]
                except Exception:
                    logger.exception("on_reload= of %r raised", self.versions.name)

    def _look(self, *, by_hand: bool) -> list[ModelError]:
        """Serve the best version that works, but never a lower one. Give the reasons against better ones."""
        unsettled, self._unsettled = self._unsettled, {}
        serving = self.versions.serving.fetched.entry
        try:
            entries = [entry for entry in self._entries() if entry.rank >= serving.rank]
            passed_over = self._note_passed_over()
        except ModelError as error:
            self._refuse(None, "unreadable", error)
            return [error]
        if entries:
            self._reported.pop(None, None)
        else:
            self._refuse(None, "gone", ModelError(f"{self._store.label_of(serving)} is gone, and nothing is newer"))
        self._verdicts = {entry: self._verdicts[entry] for entry in entries if entry in self._verdicts}
        self._reported = {entry: self._reported[entry] for entry in (None, *entries) if entry in self._reported}
        errors, callers_error = [], sys.exception()
        for entry in entries:
            stamp = None
            try:
                if entry in passed_over and passed_over[entry] == self._store.fingerprint(entry):
                    continue
                stamp = self._store.stamp(entry)
                if by_hand or self._is_due(entry, stamp, unsettled):
                    self._try(entry)
                    self._verdicts[entry] = _Verdict(stamp)
            except ModelError as error:
                _drop_locals(error, callers_error)
                self.versions.require_open()
                self._verdicts[entry] = self._verdict_on(entry, stamp, error)
                self._refuse(entry, stamp, error)
                errors.append(error)
            if self.versions.serving.fetched.entry == entry:
                break
        return errors

    def _is_due(self, entry: Entry, stamp: object, unsettled: dict[Entry, object]) -> bool:
        verdict = self._verdicts.get(entry)
        if verdict is not None and verdict.stamp == stamp:
            return time.monotonic() >= verdict.until
        if unsettled.get(entry) == stamp:
            return True
        self._unsettled[entry] = stamp
        return False

    def _try(self, entry: Entry) -> None:
        fetched, before = self._store.fetch(entry), self.versions.serving
        is_serving = (entry, fetched.content) == (before.fetched.entry, before.fetched.content)
        if not is_serving and fetched.content not in self._left.get(entry, ()):
            self.versions.serve(fetched)
            self._left = {left: content for left, content in self._left.items() if left > entry}
            self._announce("swapped", before.number)
            self._serve_beside()
        self._reported.pop(entry, None)

    def _verdict_on(self, entry: Entry, stamp: object, error: ModelError) -> _Verdict:
        if not _is_passing(error):
            return _Verdict(stamp)
        earlier = self._verdicts.get(entry)
        tries = min(earlier.tries + 1, 30) if earlier is not None and earlier.stamp == stamp else 1
        delay = min((self._live.interval or 0) * 1.5**tries, _LONGEST_RETRY_SECONDS)
        return _Verdict(stamp, time.monotonic() + delay, tries)

    def _announce(self, kind: Literal["swapped", "rolled back"], previous: int | None) -> None:
        name, serving = self.versions.name, self.versions.serving
        logger.info("%r %s to %s", name, kind, self._store.label_of(serving.fetched.entry))
        self._events.append(ReloadEvent(name, kind, serving.number, previous))

    def _refuse(self, entry: Entry | None, state: object, error: ModelError) -> None:
        """Say why, once for each state of the files."""
        if self.versions.stopping.is_set() or (entry in self._reported and self._reported[entry] == state):
            return
        self._reported[entry] = state
        name, number = self.versions.name, self.versions.serving.number
        logger.warning("%r stays on %s: %s", name, "its version" if number is None else f"version {number}", str(error))
        self._events.append(ReloadEvent(name, "refused", entry.number if entry else None, number, error))


def _is_passing(error: ModelError) -> bool:
    """Whether the same files might load later: the network, the disk or the memory was at fault."""
    return any(
        isinstance(cause, Unavailable | KeyUnavailable | MemoryError) or getattr(cause, "errno", None) in _SHORTAGES
        for cause in _causes(error)
    )


def _drop_locals(error: BaseException | None, callers_error: BaseException | None) -> None:
    """Whoever keeps a refusal would otherwise keep the weights of both versions, through its tracebacks."""
    while error is not None and error is not callers_error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
