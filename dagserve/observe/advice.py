"""Reads a step's counters for where its time goes, and what to change."""

from collections.abc import Iterator, Sequence

import attrs

from dagserve.observe.text import duration, number, percent
from dagserve.runtime.batch import Batch
from dagserve.runtime.stats import NodeStats

_FEWEST_CALLS = 8  # Fewer say nothing of how calls arrive.
_FEWEST_BATCHES = 3


@attrs.frozen
class Node:
    """An op or a model that has been called. One that is `aside` is a shadow's candidate, and holds up nobody."""

    name: str
    stats: NodeStats
    batch: Batch | None
    is_model: bool
    aside: bool
    is_elsewhere: bool = False
    """Whether it runs on other processes, and has as many replicas as keep them busy."""
    is_remote: bool = False

    @property
    def replicas(self) -> int:
        """0 for a plain function, which has no limit."""
        return len(self.stats.replica_seconds)

    @property
    def seconds(self) -> float:
        """How long it ran. A batch counts once, and not once for each call in it."""
        return sum(self.stats.batch_seconds.values()) if self.stats.batch_seconds else self.stats.latency.total

    @property
    def occupied(self) -> float:
        """For how long it could take no more calls; for a plain function, at most how long it had any."""
        return self.seconds / self.replicas if self.replicas else min(self.seconds, self.stats.elapsed)

    @property
    def fills_batches(self) -> bool:
        return self.batch is not None and mean_rows(self.stats.batch_sizes) >= 0.75 * self.batch.limit

    @property
    def queues(self) -> bool:
        """Whether calls wait for it, other than for a partial batch's `wait`."""
        asked = self.batch.wait * self.stats.calls if self.batch else 0
        waited = self.stats.queue_wait.total - asked
        return self.stats.calls >= _FEWEST_CALLS and waited > self.stats.latency.total / 2


def mean_rows(sizes: dict[int, int]) -> float:
    return sum(rows * count for rows, count in sizes.items()) / max(sum(sizes.values()), 1)


def find_bottleneck(nodes: Sequence[Node]) -> Node | None:
    """The busiest step whose replicas hold calls up, or else the one that runs longest."""
    nodes = [node for node in nodes if not node.aside]
    longest = max((node.occupied for node in nodes), default=0)
    most_waited = max((node.stats.queue_wait.total for node in nodes), default=0)
    full = [
        node
        for node in nodes
        if node.replicas and node.queues and node.occupied >= 0.7 * longest
        # A step that fuses is busy at almost any load. With room in its batches, it counts if the line forms there.
        if node.batch is None or node.fills_batches or node.stats.queue_wait.total >= most_waited / 2
    ]
    if full:
        return max(full, key=lambda node: node.occupied)
    return max(nodes, key=lambda node: node.seconds, default=None)


def advise(nodes: Sequence[Node]) -> Iterator[str]:
    if (node := find_bottleneck(nodes)) is not None:
        share = percent(node.seconds / (sum(each.seconds for each in nodes) or 1))
        yield f"The bottleneck is {node.name!r}, with {share} of the time. {_remedy(node)}"
    for node in nodes:
        if node.batch is not None:
            yield from filter(None, (_fusing_is_idle(node), _why_unfused(node, node.batch)))


def _remedy(node: Node) -> str:
    stats, batch = node.stats, node.batch
    if not node.queues and node.is_remote:
        return "Calls hardly wait for it here, so the time goes to its servers or the network; see their metrics."
    if not node.queues:
        change = "try other backend= and threads= with ds.tune" if node.is_model else "make its own code quicker"
        return f"Calls hardly wait for it, so {change}."
    waiting = f"Calls wait {duration(stats.queue_wait.total / stats.calls)} on average"
    if not node.replicas:
        return (
            f"{waiting} for a thread. If it waits for I/O or releases the GIL, raise the pipeline's workers= or give "
            "it a larger pool=; if it computes in Python, make it quicker or give it a ProcessPoolExecutor as pool=."
        )
    change = "give its pool more workers" if node.is_elsewhere else f"raise replicas= above {node.replicas}"
    if batch is None:
        change += ", or set batch= if its rows are independent"
    elif node.fills_batches and not _fusing_is_idle(node):
        change = f"raise batch= above {batch.limit}, since its batches are full, or {change}"
    return f"{waiting} for a replica: {change}."


def _fusing_is_idle(node: Node) -> str | None:
    """Compares what a row costs in the smaller batches and in the larger ones."""
    sizes, seconds = node.stats.batch_sizes, node.stats.batch_seconds
    timed = [rows for rows in sizes if rows and rows in seconds]
    middle = (min(timed, default=0) * max(timed, default=0)) ** 0.5
    small, large = ({rows: sizes[rows] for rows in timed if (rows > middle) == side} for side in (False, True))
    if not small or sum(large.values()) < _FEWEST_BATCHES or mean_rows(large) < 2 * mean_rows(small):
        return None
    alone, fused = (
        sum(seconds[rows] for rows in group) / sum(rows * count for rows, count in group.items())
        for group in (small, large)
    )
    if fused < 0.75 * alone:
        return None
    return (
        f"Fusing does not help {node.name!r}: a row takes {duration(fused)} in batches of {number(mean_rows(large))}, "
        f"and {duration(alone)} in batches of {number(mean_rows(small))}. Use replicas= instead of batch=."
    )


def _why_unfused(node: Node, batch: Batch) -> str | None:
    stats = node.stats
    batches = sum(stats.batch_sizes.values())
    if stats.calls < _FEWEST_CALLS or not batches:
        return None
    if stats.unfused and sum(stats.unfused.values()) >= batches / 10:
        reasons = sorted(stats.unfused.items(), key=lambda pair: -pair[1])
        listed = "; ".join(f"{reason} ({count:,} times)" for reason, count in reasons[:3])
        return f"Calls of {node.name!r} that waited together did not fuse: {listed}."
    if stats.calls > 1.1 * batches:
        return None
    if mean_rows(stats.batch_sizes) > batch.limit / 2:
        reason = f"one call takes over half of a batch. Raise batch= above {batch.limit}"
    else:
        reason = "they came one at a time. Call from several threads or tasks, or use map"
        reason += "" if batch.wait else ", or give ds.Batch a wait="
    return f"Calls of {node.name!r} did not fuse: {reason}."
