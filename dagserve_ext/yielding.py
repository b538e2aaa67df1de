"""Sharing the GIL from a long compiled loop, which would otherwise hold it to the end."""


def let_others_run() -> None:
    """Entering any Python function hands the GIL to a thread that has waited its turn. Releasing it would not."""
