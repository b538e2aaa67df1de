"""Listening to requests, for traces, exporters and tests."""

from collections.abc import Callable

from dagserve_ext.records import Event, Record, set_listeners

__all__ = ["Event", "Record", "listen"]

_listening: dict[object, tuple[Callable[[Record], object], bool]] = {}


def listen(listener: Callable[[Record], object], *, values: bool = False) -> Callable[[], None]:
    """Pass `listener` the record of each request that begins from now on, just before its caller gets the result.

    With `values`, each event has a copy of what its step returned. Gives a function that stops the listening.
    """
    token = object()

    def stop() -> None:
        _listening.pop(token, None)
        _announce()

    _listening[token] = listener, values
    _announce()
    return stop


def _announce() -> None:
    announced = None
    while announced != (current := dict(_listening)):  # Another thread may have announced an older state.
        set_listeners(tuple(each for each, _ in current.values()), any(values for _, values in current.values()))
        announced = current
