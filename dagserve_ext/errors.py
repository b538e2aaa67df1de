"""The library's own errors. They live here because the compiled core raises them and imports nothing above itself."""


class Error(Exception):
    """The base of every error that dagserve itself raises."""


class GraphError(Error):
    """A pipeline is wired wrongly."""


class ModelError(Error):
    """A model cannot be loaded or converted."""


class InputError(Error, ValueError):
    """A call's arguments do not fit the step."""


class NotIterable(InputError, TypeError):
    """`each` got no collection of items, which in plain Python is a `TypeError`."""


class BatchError(Error):
    """A batched step did not give one output row per input row."""


class Overloaded(Error):
    """A step already has `max_pending` calls."""


class Closed(Error):
    """A step was closed before the call could finish."""


for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "dagserve"  # The name that users know, in tracebacks and pickles.
