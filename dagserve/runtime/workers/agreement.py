"""Seeing to it that an op's workers answer from the same weights, though each loads the op's models for itself.

A worker keeps a record of what each op has loaded, and sends it with every reply. The op's own process compares them.
"""

import contextvars
import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeAlias

from dagserve.errors import ModelError

_MOST_EXEMPT = 64  # Every reply carries them, and an op may open another model for each call.


class Weights(NamedTuple):
    model: str
    version: int | None
    digest: bytes


Record: TypeAlias = dict[Hashable, Weights | None]
"""By where each model comes from. `None` is for one that is exempt."""

current_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("dagserve record", default=None)
"""That of the op whose call is running, for the models that a module holds or that the op makes itself."""

_records: "weakref.WeakKeyDictionary[object, Record]" = weakref.WeakKeyDictionary()


def put_on(record: Record, steps: Iterable[object]) -> None:
    """For steps that came with an op. A batch may start them, and it has no caller's context."""
    _records.update(dict.fromkeys(steps, record))


def record_for(model: object) -> Record | None:
    """There is one only in a worker."""
    return _records.get(model, current_record.get())


def exempt(record: Record, source: Hashable) -> None:
    """An op that reloads a model, or closes it and goes on, means to see its files change."""
    record[source] = None
    for each in [each for each, weights in dict(record).items() if weights is None][:-_MOST_EXEMPT]:
        record.pop(each, None)


def disagreement(agreed: Record, record: Record) -> ModelError | None:
    """The first worker to tell of a model decides, and is added to `agreed`."""
    agreed.update({source: None for source, theirs in record.items() if theirs is None and source in agreed})
    for source, theirs in record.items():
        if theirs is not None and (first := agreed.setdefault(source, theirs)) is not None and theirs != first:
            found = "other files" if theirs.version == first.version else f"version {theirs.version}"
            return ModelError(
                f"a worker loaded {found} of {theirs.model!r}, and would not answer as the first worker did. "
                "Close the op and start it again, or if a module holds the model, start new workers"
            )
    return None
