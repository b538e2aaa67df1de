"""Rounds of load until the time and the count are both reached, or something goes wrong."""

import contextlib
import gc
import logging
import random
import shutil
import sys
import threading
import time
import traceback
from collections import Counter

from dagserve_ext import pool
from tests.soak.levels import Levels
from tests.soak.models import MODELS
from tests.soak.rounds import Round, stacks, switching_everywhere
from tests.soak.served import served_model, served_op
from tests.soak.subjects import PLAIN, processes

CALLERS = [1, 2, 4, 8, 16]
FEWEST_ROUNDS = 40
LONGEST_ROUND = 1.0
ROUGH_SHARE = 0.2
SPARE_THREAD_SECONDS = 0.05  # So threads end and start again under load, and their count is not that of an old peak.
NEED_A_FOLDER = [*MODELS, served_model]
MAKERS = {make.__name__: make for make in [*PLAIN, served_op, *NEED_A_FOLDER]}


class Soak:
    def __init__(self, seed, folder, patience):
        self.rng, self.folder, self.patience = random.Random(seed), folder, patience
        self.faults, self.tally, self.levels = [], Counter(), Levels()
        self.rounds, self.seconds = 0, 0.0

    @property
    def calls(self):
        return sum(count for (way, _), count in self.tally.items() if way)

    def run(self, seconds, calls, after_round):
        processes()
        pool.SPARE_THREAD_SECONDS = SPARE_THREAD_SECONDS
        self._listen_for_stray_errors()
        threads = set(threading.enumerate())
        lasting = self._make(MAKERS, "lasting")  # Never closed, so that what a running step keeps adds up.
        for name in lasting:  # To start their threads and connections.
            self._play(max(CALLERS), {name: lasting[name]}, {}, 0.02)
        gc.collect()
        gc.freeze()
        began = time.monotonic()
        while not self.faults and (self.seconds < seconds or self.calls < calls or self.rounds < FEWEST_ROUNDS):
            self._round(lasting, min(LONGEST_ROUND, seconds / FEWEST_ROUNDS / 2))
            self.levels.read()
            self.rounds, self.seconds = self.rounds + 1, time.monotonic() - began
            after_round(self)
        gc.unfreeze()
        if not self.faults:
            self.faults += self.levels.faults()
            self._let_go(lasting)
            self._expect_only(threads)

    def _round(self, lasting, seconds):
        chosen = {name: lasting[name] for name in self.rng.sample(list(lasting), 2)}
        passing = self._make(self.rng.sample(list(MAKERS), 2), "passing")
        with switching_everywhere() if self.rng.random() < ROUGH_SHARE else contextlib.nullcontext():
            self._play(self.rng.choice(CALLERS), chosen, passing, seconds)
        if not self.faults:
            self._let_go(passing)
        shutil.rmtree(self.folder / "passing", ignore_errors=True)

    def _let_go(self, subjects):
        """Some are closed, and the others just dropped."""
        while subjects:
            _, subject = subjects.popitem()
            if self.rng.random() < 0.5 or subject.server is not None:
                subject.close()

    def _play(self, callers, lasting, passing, seconds):
        if not self.faults:
            self.tally += Round(self.rng, callers, lasting, passing, self.faults).run(seconds, self.patience)

    def _make(self, names, kind):
        made = {}
        for name in names:
            make = MAKERS[name]
            folder = self.folder / kind / f"{name} {self.rounds}"
            made[f"{kind} {name}"] = make(folder) if make in NEED_A_FOLDER else make()
        return made

    def _expect_only(self, threads):
        give_up = time.monotonic() + self.patience
        while left := set(threading.enumerate()) - threads:
            if time.monotonic() > give_up:
                return self.faults.append(f"a leak: {len(left)} threads outlived their steps\n{stacks()}")
            gc.collect()
            time.sleep(0.02)

    def _listen_for_stray_errors(self):
        """A call that ends a second time, for one, has no caller left to tell."""

        def note(error):
            self.faults.append(f"an error that reached nobody: {''.join(traceback.format_exception(error.exc_value))}")

        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self.faults.append(f"{record.name} logged: {handler.format(record)}")
        logging.getLogger().addHandler(handler)
        sys.unraisablehook = threading.excepthook = note
