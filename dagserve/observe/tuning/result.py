"""What `ds.tune` measured, and what it recommends."""

from collections.abc import Mapping
from typing import Any

import attrs

from dagserve.observe import markup
from dagserve.observe.declared import as_source
from dagserve.observe.text import duration, number, plain_table, printable
from dagserve.observe.tuning.plot import Dot, plot

_MOST_ROWS = 8


@attrs.frozen(eq=False)
class Trial:
    """Calls a second, and seconds a call, with `callers` threads calling. `settings` holds the changes by step name."""

    settings: dict[str, dict[str, Any]]
    callers: int
    throughput: float
    p50: float
    p99: float
    runs: int = 1
    """How many runs the figures are the medians of."""

    def is_within(self, latency: float | None) -> bool:
        return latency is None or self.p99 <= latency

    def score(self, latency: float | None) -> float:
        """Throughput within the bound. Outside it, the nearer the better."""
        return self.throughput if self.is_within(latency) else -self.p99


def describe(settings: Mapping[str, Mapping[str, Any]]) -> str:
    return "; ".join(f"{name}: {_keywords(settings[name])}" for name in sorted(settings)) or "as declared"


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={as_source(arguments[name])}" for name in sorted(arguments))


@attrs.frozen(repr=False, eq=False)
class Tuning:
    """`best` won the leaders' race for throughput with a p99 within `latency`. If none is within, it is the nearest."""

    best: Trial
    trials: list[Trial]
    latency: float | None
    settings: dict[str, dict[str, Any]]
    """For each step that was tuned, by name: its best `batch`, `replicas`, `threads` and `backend`, where set."""
    notes: list[str]

    @property
    def met(self) -> bool:
        """Whether `best` is within the latency bound."""
        return self.best.is_within(self.latency)

    @property
    def code(self) -> str:
        """A line of arguments for each step, to paste into its `ds.Model(...)` or `ds.op(...)`."""
        return "\n".join(f"{_keywords(each)}  # {printable(name)}" for name, each in self.settings.items())

    def to_svg(self) -> str:
        """Throughput against latency."""
        return markup.to_svg(plot(self._dots(), self.latency))

    def __repr__(self) -> str:
        parts = self._verdict(), self.code, plain_table(self._rows()), "\n".join(map(printable, self.notes))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return markup.to_html(
            markup.paragraph(self._verdict()),
            *(markup.paragraph(line, "pre") for line in self.code.splitlines()),
            plot(self._dots(), self.latency),
            markup.table(self._rows(), marked=0),
            *map(markup.paragraph, self.notes),
        )

    def _declared(self) -> Trial:
        if not self.best.settings:
            return self.best
        unchanged = [trial for trial in self.trials if not trial.settings]
        return max(unchanged, key=lambda trial: (trial.is_within(self.latency), trial.runs, trial.score(self.latency)))

    def _verdict(self) -> str:
        best = self.best
        callers = f"{best.callers} caller{'s' * (best.callers > 1)}"
        figures = f"{number(best.throughput)} calls a second from {callers}, with a p99 of {duration(best.p99)}"
        if self.latency is not None and not self.met:
            return f"Nothing tried has a p99 within {duration(self.latency)}. The nearest: {figures}."
        if not best.settings:
            return f"The declared settings are the best found: {figures}."
        return f"The best found: {figures}; {best.throughput / self._declared().throughput:.2f}x the declared settings."

    def _rows(self) -> list[tuple[str, ...]]:
        ranked = sorted(self.trials, key=lambda each: (each is not self.best, -each.runs, -each.score(self.latency)))
        shown = dict.fromkeys([*ranked[:_MOST_ROWS], self._declared()])
        return [("changes", "callers", "calls/s", "p50", "p99", "runs"), *map(_cells, shown)]

    def _dots(self) -> list[Dot]:
        labels = {self._declared(): "as declared", self.best: "best"}
        hint = "{}, {} callers: {} calls/s, p50 {}, p99 {}"
        return [Dot(each.p99, each.throughput, hint.format(*_cells(each)), labels.get(each)) for each in self.trials]


def _cells(trial: Trial) -> tuple[str, ...]:
    figures = number(trial.throughput), duration(trial.p50), duration(trial.p99)
    return describe(trial.settings), str(trial.callers), *figures, str(trial.runs)
