"""A small step for each feature, and a request for it, for timing through the ports."""

import numpy as np

import dagserve as ds

SMALL = np.arange(4, dtype=np.float32)


async def _later(x):
    return x


def steps():
    same = ds.op(lambda x: x)
    inner = ds.pipeline(lambda x: same(same(x)))
    return {
        "echo": same,
        "timed": same.options(timeout=60),
        "async": ds.op(_later),
        "named": ds.op(lambda **inputs: inputs),
        "padded": ds.op(lambda x: x.sum(axis=1), batch=ds.Batch(64, pad={"x": 0})),
        "split": ds.op(lambda x: x, batch=64),
        "each": ds.each(same),
        "nested": ds.pipeline(lambda x: inner(inner(x))),
    }


REQUESTS = {
    "16 bytes": ("echo", {"x": SMALL}),
    "A deadline": ("timed", {"x": SMALL}),
    "An async op": ("async", {"x": SMALL}),
    "Nested pipelines": ("nested", {"x": SMALL}),
    "20 named inputs": ("named", {f"x{index}": SMALL for index in range(20)}),
    "10,000 strings": ("echo", {"x": np.array([b"word %d" % index for index in range(10_000)], object)}),
    "A padded batch": ("padded", {"x": np.ones((3, 17), np.int64)}),
    "1,000 rows, split": ("split", {"x": np.ones((1000, 4), np.float32)}),
    "each over 1": ("each", {"x": SMALL[None]}),
    "each over 10,000": ("each", {"x": np.ones((10_000, 4), np.float32)}),
}
