"""Runs copies of a step on the samples, and holds them to the answers of the declared step."""

import time
from collections.abc import Sequence
from typing import Any

import attrs

from dagserve.errors import Error
from dagserve.observe.answers import agree
from dagserve.observe.tuning.traffic import PATIENCE, Run, drive
from dagserve.observe.tuning.variants import AnyStep, Settings, Variants
from dagserve.runtime.deadline import Deadline


class WrongAnswers(Error):
    pass


@attrs.define
class Bench:
    variants: Variants
    samples: Sequence[tuple[Any, ...]]
    end: Deadline

    notes: list[str] = attrs.field(init=False, factory=list)
    lone_seconds: float = attrs.field(init=False, default=0.0)
    """How long a call takes with nothing beside it."""
    _expected: list[Any] = attrs.field(init=False, factory=list)
    _running: list[tuple[Settings, AnyStep]] = attrs.field(init=False, factory=list)

    def learn_answers(self) -> None:
        """Call the declared step on one sample at a time. Its errors are the user's to see."""
        step = self._start({}).options(timeout=self.end.left() + PATIENCE)
        step(*self.samples[0])  # An engine's first call is slow.
        began, enough = time.perf_counter(), Deadline.after(self.end.left() / 10)
        for sample in self.samples:
            self._expected.append(step(*sample))
            if len(self._expected) > 1 and not enough.left():
                break
        self.lone_seconds = (time.perf_counter() - began) / len(self._expected)
        if not agree(step(*self.samples[0]), self._expected[0]):
            self._stop_checking("one sample gave two answers that do not compare equal.")

    def run(self, settings: Settings, callers: int, seconds: float) -> Run:
        is_cold = all(running != settings for running, _ in self._running)
        step = self._start(settings)
        if is_cold:  # Under the same load if there is time, since engines warm up for each batch size.
            crowd = min(callers, max(int(seconds / 4 / self.lone_seconds), 2))
            drive(step, self.samples, crowd, seconds / 4, self.end)
        run = drive(step, self.samples, callers, seconds, self.end)
        wrong = (index for index, each in enumerate(self._expected) if not agree(run.answers.get(index, each), each))
        if (index := next(wrong, None)) is not None:
            if settings:
                raise WrongAnswers(f"its answer to sample {index} differs from that of the declared step")
            self._stop_checking(
                f"as it is declared, the step answers sample {index} differently under load than alone. "
                "If it has batch=, its rows may not be independent."
            )
        return run

    def close(self, but: Settings | None = None) -> None:
        for settings, step in self._running:
            if settings != but:
                step.close()
        self._running = [(settings, step) for settings, step in self._running if settings == but]

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _stop_checking(self, reason: str) -> None:
        self._expected.clear()
        self.note(f"Answers were not checked: {reason}")

    def _start(self, settings: Settings) -> AnyStep:
        for running, step in self._running:
            if running == settings:
                return step
        step = self.variants.make(settings)
        self._running.append((settings, step))
        return step.start()
