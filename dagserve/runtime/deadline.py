"""How long closing, or any other wait, may still take."""

import threading
import time

import attrs

CLOSE_TIMEOUT = 5.0
_LONGEST = threading.TIMEOUT_MAX / 2
_GRACE = 0.1  # Even past a deadline, idle threads get this long to end.


@attrs.frozen
class Deadline:
    at: float

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        return cls(time.monotonic() + (_LONGEST if seconds is None else min(seconds, _LONGEST)))

    def left(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    def grace(self) -> float:
        return max(self.left(), _GRACE)
