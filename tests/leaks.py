"""Finds what repeated work leaves behind. It works under any allocator, so also with the sanitisers."""

import gc
import sys
import tracemalloc

RUNS = 60
TRIES = 8
SMALLEST_OBJECT = 16  # Bytes.


def assert_no_leak(work, *shared, collect=True):
    """Running `work` keeps no memory, and neither adds nor drops a reference to any of `shared`.

    A leak shows in every try, and a pool or a table that grows shows only in some. Unless it may `collect`,
    garbage in cycles counts too.
    """
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        before = _levels(shared, collect)
        for _ in range(TRIES):
            for _ in range(RUNS):
                work()
            after = _levels(shared, collect)
            memory, *references = [(now - then) / RUNS for then, now in zip(before, after, strict=True)]
            if memory < SMALLEST_OBJECT / 2 and all(abs(change) < 0.5 for change in references):
                return
            before = after
    finally:
        tracemalloc.stop()
        gc.enable()
    raise AssertionError(
        f"each run leaked {memory:.0f} bytes, and references {[*zip(shared, references, strict=True)]}"
    )


def _levels(shared, collect):
    if collect:
        gc.collect()
    sys._clear_type_cache()  # It keeps the names of attributes that were looked up.
    return [tracemalloc.get_traced_memory()[0], *map(sys.getrefcount, shared)]
