"""A run of calls to one step in one of the four ways, and the judging of how each call ended."""

import asyncio
import time
from collections import Counter

import dagserve as ds
from tests.soak.subjects import burst_numbers, cancelled

SIZES = [1, 4, 30, 100, 300]
TIMEOUTS = [None] * 12 + [3600, 3600, 0.02, 0.003, 0.0003, 0]
PRIORITIES = [None, None, None, 1, -1]
CANCELLED_SHARES = [0, 0, 0.1, 0.5]


class Fault(Exception):
    pass


class Burst:
    def __init__(self, subject, rng, loop):
        self.subject, self.rng, self.loop = subject, rng, loop
        first = rng.randrange(1 << 20, 1 << 42)
        self.numbers = range(first, first + min(rng.choice(SIZES), subject.longest_burst))
        self.timeout, priority = rng.choice(TIMEOUTS), rng.choice(PRIORITIES)
        self.step = subject.step
        if (self.timeout, priority) != (None, None):
            self.step = self.step.options(self.timeout, priority)
        self.to_cancel = rng.sample(self.numbers, int(rng.choice(CANCELLED_SHARES) * len(self.numbers)))
        self.way = rng.choice(["call", "submit", "acall", "map", "map"])
        self.endings = Counter()
        self._closes, self._evictions, self._is_right = subject.closes, subject.evictions, subject.judge()
        self._began = time.monotonic()

    def __str__(self):
        return f"{self.way} with timeout={self.timeout}, numbers {self.numbers}"

    def run(self):
        burst_numbers.set(self.numbers)
        getattr(self, self.way)()

    def call(self):
        for number in self.numbers:
            try:
                outcome = self.step(self.subject.argument(number))
            except Exception as error:
                outcome = error
            self._end(number, outcome)

    def submit(self):
        futures, notified = {}, []
        for number in self.numbers:
            try:
                futures[number] = future = self.step.submit(self.subject.argument(number))
            except Exception as error:
                self._end(number, error)
            else:
                future.add_done_callback(notified.append)
        for number in self.to_cancel:
            if number in futures and futures[number].cancel():
                cancelled.add(number)
        for number, future in futures.items():
            if future.cancelled():
                self.endings["cancelled"] += 1
            else:
                self._end(number, future.exception() or future.result(), is_admitted=True)
        while len(notified) < len(futures):  # Callbacks run just after their futures are done.
            time.sleep(0.0001)
        if len(notified) != len(futures) or len(set(notified)) != len(futures):
            raise Fault("a future ended twice")

    def acall(self):
        async def gather():
            burst_numbers.set(self.numbers)
            tasks = [asyncio.create_task(self.step.acall(self.subject.argument(number))) for number in self.numbers]
            await asyncio.sleep(0)
            dropped = {number for number in self.to_cancel if tasks[number - self.numbers.start].cancel()}
            for number, task in zip(self.numbers, tasks, strict=True):
                try:
                    outcome = await task
                except (Exception, asyncio.CancelledError) as error:
                    outcome = error
                if number in dropped and task.cancelled():
                    self.endings["cancelled"] += 1
                else:
                    self._end(number, outcome)

        self.loop.run(gather())

    def map(self):
        ordered = self.rng.random() < 0.7
        wanted = len(self.numbers) - len(self.to_cancel)  # The rest are dropped by closing the iterator.
        results = self.step.map(map(self.subject.argument, self.numbers), ordered=ordered, return_exceptions=True)
        waiting = dict.fromkeys(self.numbers)
        try:
            for number, outcome in zip(self.numbers[:wanted], results, strict=not self.to_cancel):
                if ordered:
                    self._end(number, outcome)
                else:
                    self._end_any(waiting, outcome)
        except ds.Closed as error:
            self._end(None, error)
        results.close()

    def _end(self, number, outcome, is_admitted=False):
        ending = self._own_ending(number, outcome) or self._excuse(outcome, is_admitted)
        if ending is None:
            raise Fault(f"call {number} ended with {outcome!r}") from _if_error(outcome)
        self.endings[ending] += 1

    def _end_any(self, waiting, outcome):
        ending = self._excuse(outcome, is_admitted=False)
        for number in () if ending else waiting:
            if ending := self._own_ending(number, outcome):
                del waiting[number]
                break
        if ending is None:
            raise Fault(f"a call ended with {outcome!r}, which belongs to none that waited") from _if_error(outcome)
        self.endings[ending] += 1

    def _own_ending(self, number, outcome):
        if number is None:
            return None
        if not isinstance(outcome, BaseException):
            return "answered" if self._is_right(number, outcome) and not self.subject.fails(number) else None
        return "poisoned" if self.subject.fails(number) and self.subject.is_own_error(number, outcome) else None

    def _excuse(self, error, is_admitted):
        """An ending that is right only if something brought it about."""
        subject = self.subject
        match error:
            case TimeoutError() if self.timeout is not None and time.monotonic() - self._began >= self.timeout:
                return "timed out"
            case ds.Overloaded() if subject.is_narrow and self.way in ("submit", "acall") and not is_admitted:
                return "overloaded"
            case ds.Closed() if _overlaps(self._evictions, subject.evictions):
                return "closed"
            case ds.Closed() if _overlaps(self._closes, subject.closes) and not is_admitted:
                return "closed"


def _overlaps(before, now):
    return before != now or before % 2


def _if_error(outcome):
    return outcome if isinstance(outcome, BaseException) else None
