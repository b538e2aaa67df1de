"""What the process holds between rounds, and whether that stays level."""

import array
import gc
import multiprocessing
import statistics
import sys

import psutil


def own_megabytes():
    """Without the libraries' pages, which the system may take back at any time, hiding a leak."""
    pids = [None, *(worker.pid for worker in multiprocessing.active_children())]
    memories = [psutil.Process(pid).memory_info() for pid in pids]
    return sum(memory.rss - getattr(memory, "shared", 0) for memory in memories) / 1e6


# How each is read, and how far it may rise from the third quarter of a run to the fourth. A round's spare
# threads may still be there, the clients open up to 32 sockets, and the C allocator keeps some of what is freed.
GAUGES = {
    "Python blocks": (sys.getallocatedblocks, 5000),
    "resident MB": (own_megabytes, 16),
    "threads": (lambda: psutil.Process().num_threads(), 16),
    "file descriptors": (lambda: psutil.Process().num_fds(), 32),
}


class Levels:
    def __init__(self):
        self.readings = {name: array.array("d") for name in GAUGES}  # Lists of numbers would count as a leak.

    def read(self):
        gc.collect()
        for name, (gauge, _) in GAUGES.items():
            self.readings[name].append(gauge())

    def quarters(self, name):
        readings = self.readings[name]
        edges = [len(readings) * quarter // 4 for quarter in range(5)]
        return [statistics.median(readings[edges[quarter] : edges[quarter + 1]]) for quarter in range(4)]

    def faults(self):
        for name, (_, allowance) in GAUGES.items():
            *_, third, fourth = self.quarters(name)
            if fourth - third > allowance:
                yield f"a leak: {name} rose from {third:,.0f} to {fourth:,.0f} in the latter half"
