"""One round of load. Rounds are short, since traffic hides a lost wake-up, and each crowds onto a few steps."""

import asyncio
import contextlib
import gc
import random
import sys
import threading
import time
import traceback
from collections import Counter

import dagserve as ds
from tests.soak import subjects
from tests.soak.bursts import Burst


class Round:
    """`lasting` and `passing` map names to subjects. Only the second kind is closed and restarted."""

    def __init__(self, rng, callers, lasting, passing, faults):
        self.passing, self.faults = passing, faults
        self.subjects = [*lasting.items(), *passing.items()]
        self.tallies = []
        self._over = threading.Event()
        jobs = [self._call] * callers + [self._restart, self._change, self._observe]
        self._threads = [
            threading.Thread(target=self._repeat, args=(job, random.Random(rng.random())), daemon=True) for job in jobs
        ]

    def run(self, seconds, patience):
        """Gives how often each thing happened, by (what was done, how it ended)."""
        for thread in self._threads:
            thread.start()
        self._over.wait(seconds)
        self._over.set()
        give_up = time.monotonic() + patience
        for thread in self._threads:
            thread.join(give_up - time.monotonic())
        if stuck := [thread.name for thread in self._threads if thread.is_alive()]:
            self.faults.append(f"a hang of {patience:g} s in {', '.join(stuck)}\n{stacks()}")
        self.faults += subjects.misdeeds
        subjects.cancelled.clear()
        return sum(self.tallies, Counter())

    def _repeat(self, job, rng):
        tally, thread = Counter(), threading.current_thread()
        try:
            with asyncio.Runner() as loop:
                while not self._over.is_set():
                    name, subject = rng.choice(self.subjects)
                    thread.name = f"{job.__name__.lstrip('_')} of {name}"
                    tally.update(job(rng, name, subject, loop))
        except BaseException:
            self.faults.append(f"{thread.name}: {traceback.format_exc()}")
            self._over.set()
        self.tallies.append(tally)

    def _call(self, rng, name, subject, loop):
        burst = Burst(subject, rng, loop)
        threading.current_thread().name = f"{burst} to {name}"
        burst.run()
        return {(burst.way, ending): count for ending, count in burst.endings.items()}

    def _restart(self, rng, name, subject, loop):
        if self._over.wait(rng.uniform(0, 0.1)) or name not in self.passing:
            return {}
        evicts = rng.random() < 0.5
        subject.closes += 1
        subject.evictions += evicts
        subject.step.close(timeout=0 if evicts else None)
        subject.step.start()
        subject.evictions += evicts
        subject.closes += 1
        return {(None, "forced restart" if evicts else "restart"): 1}

    def _change(self, rng, name, subject, loop):
        done = not self._over.wait(rng.uniform(0, 0.05)) and subject.change(rng)
        return {(None, done): 1} if done else {}

    def _observe(self, rng, name, subject, loop):
        if self._over.wait(rng.uniform(0, 0.5)):
            return {}
        with ds.trace():
            self._over.wait(0.01)
            subject.step.stats()
        return {(None, "trace"): 1}


def stacks():
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    places = Counter(
        f"{names.get(ident)}\n{''.join(traceback.format_stack(frame, 6))}"
        for ident, frame in sys._current_frames().items()
    )
    return "".join(f"{count} x {place}" for place, count in places.items())


@contextlib.contextmanager
def switching_everywhere():
    """Change threads as often as Python can, and also inside allocations, as a finalizer that blocks would."""

    def let_others_in(phase, info):
        if phase == "start":
            time.sleep(0)

    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5)
    gc.set_threshold(7, 1000, 1000)
    gc.callbacks.append(let_others_in)
    try:
        yield
    finally:
        gc.callbacks.remove(let_others_in)
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
