"""What a client is told of an error."""

import contextlib

from dagserve.errors import Closed, InputError, Overloaded, logger
from dagserve_ext.faults import Fault, Status
from dagserve_ext.routing import NotOffered

__all__ = ["BEGUN", "Fault", "Status", "fault_of"]

BEGUN = "the call had begun"
"""It tells a step's own `Overloaded` or `Closed` from a refusal at the door, which a client may take elsewhere."""

_EXPECTED = {
    InputError: Status.INVALID_ARGUMENT,
    NotOffered: Status.NOT_FOUND,
    Overloaded: Status.OVERLOADED,
    Closed: Status.UNAVAILABLE,
    TimeoutError: Status.DEADLINE_EXCEEDED,
}


def fault_of(error: BaseException) -> Fault:
    """The client gets the cause. The traceback of an unexpected error goes to the log."""
    if isinstance(error, Fault):
        return error
    message = ""
    with contextlib.suppress(Exception):  # An op's own class of error may fail to print.
        message = str(error) + "".join(f" ({note})" for note in getattr(error, "__notes__", ()) if "\n" not in note)
        if isinstance(error, Overloaded | Closed) and hasattr(error, "__notes__"):  # They say where inside it arose.
            message = f"{BEGUN}: {message}"
    for kind, status in _EXPECTED.items():
        if isinstance(error, kind):
            return Fault(message or kind.__name__, status)
    logger.error("a request failed", exc_info=error)
    return Fault(f"{type(error).__name__}: {message}", Status.INTERNAL)
