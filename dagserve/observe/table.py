"""What `stats()` returns: a dict that also reads as a table."""

import textwrap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dagserve.models.building import runs_elsewhere
from dagserve.models.model import Model
from dagserve.observe import markup
from dagserve.observe.advice import Node, advise, find_bottleneck, mean_rows
from dagserve.observe.declared import declared
from dagserve.observe.text import duration, number, percent, plain_table, printable
from dagserve.runtime.life import Life
from dagserve.runtime.stats import NodeStats
from dagserve.steps.shadow import Shadow
from dagserve.steps.step import Options, Step
from dagserve.steps.views import StepStats

_HEADINGS = ("step", "calls", "errors", "time", "run p50", "run p99", "queue p50", "queue p99", "batch rows", "busy")
_MOST_REPLICAS_LISTED = 4


class Stats(StepStats):
    """Each step's counters by its name, as they were when `stats()` was called."""

    _nodes: Sequence[Node] = ()

    @classmethod
    def of(cls, root: Step[..., Any], found: dict[str, NodeStats], steps: Mapping[str, Step[..., Any]]) -> "Stats":
        """A notebook keeps every output, so this keeps no step alive."""
        stats, answering = cls(found), _answering(root)
        stats.steps = weakref.WeakValueDictionary(steps)
        stats._nodes = [
            Node(
                name,
                found[name],
                declared(step).get("batch"),
                isinstance(step, Model),
                step._door not in answering,
                _fills_its_workers(step),
                hasattr(step, "target"),  # A Remote, which is of a later layer.
            )
            for name, step in steps.items()
            if found[name].calls and not step._keeps_ledger  # A nested pipeline's time is that of its parts.
        ]
        return stats

    @property
    def bottleneck(self) -> str | None:
        """The name of the op or model that holds the rest up, once there has been a call."""
        node = find_bottleneck(self._nodes)
        return None if node is None else node.name

    @property
    def advice(self) -> list[str]:
        """The bottleneck and what to change, then any step that does not fuse or gains nothing by it."""
        return list(advise(self._nodes))

    def shares(self) -> dict[str, float]:
        """Each op's and model's part of the time that they all ran."""
        seconds = {node.name: node.seconds for node in self._nodes}
        total = sum(seconds.values())
        return {name: each / total for name, each in seconds.items()} if total else {}

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Nothing but dicts, lists, strings and numbers."""
        shares = self.shares()
        return {
            name: attrs.asdict(stats)
            | {"replica_seconds": list(stats.replica_seconds), "busy": _busy(stats), "share": shares.get(name)}
            for name, stats in self.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """The steps stay behind."""
        return Stats, (dict(self),), {"_nodes": self._nodes}

    def __repr__(self) -> str:
        advice = [textwrap.fill(printable(each), 100, break_long_words=False) for each in self.advice]
        return "\n\n".join([plain_table(self._rows()), *advice])

    def _repr_html_(self) -> str:
        slowest = None if self.bottleneck is None else list(self).index(self.bottleneck)
        return markup.to_html(markup.table(self._rows(), slowest), *map(markup.paragraph, self.advice))

    def _rows(self) -> list[tuple[str, ...]]:
        shares = self.shares()
        rows = [_row(name, stats, shares.get(name)) for name, stats in self.items()]
        used = [index for index in range(len(_HEADINGS)) if index < 3 or any(row[index] for row in rows)]
        return [tuple(row[index] for index in used) for row in (_HEADINGS, *rows)]


def _answering(root: Step[..., Any]) -> set[Life]:
    """The steps that a caller waits for: all but those that only shadow another."""
    seen, pending = set(), [root]
    for step in pending:
        if isinstance(step, Options):
            pending.append(step.step)
        elif step._door not in seen:
            seen.add(step._door)
            pending += step.steps[:1] if isinstance(step, Shadow) else step._parts()
    return seen


def _busy(stats: NodeStats) -> list[float]:
    """The part of the time from the step's first call to its last that each replica worked."""
    return [min(seconds / stats.elapsed, 1.0) if stats.elapsed else 0.0 for seconds in stats.replica_seconds]


def _row(name: str, stats: NodeStats, share: float | None) -> tuple[str, ...]:
    times = stats.latency.p50, stats.latency.p99, stats.queue_wait.p50, stats.queue_wait.p99
    sizes, busy = stats.batch_sizes, _busy(stats) if stats.calls else []
    many = len(busy) > _MOST_REPLICAS_LISTED
    return (
        name,
        f"{stats.calls:,}",
        f"{stats.errors:,}",
        "" if share is None else percent(share),
        *(duration(seconds) if stats.calls else "" for seconds in times),
        f"{number(mean_rows(sizes))} (max {max(sizes)})" if sizes else "",
        f"{len(busy)} at {percent(min(busy))} to {percent(max(busy))}" if many else " ".join(map(percent, busy)),
    )


def _fills_its_workers(step: Step[..., Any]) -> bool:
    settings = getattr(step, "settings", None)
    return settings is not None and settings.replicas is None and runs_elsewhere(settings)
