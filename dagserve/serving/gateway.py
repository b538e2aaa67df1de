"""What every port of a server shares: the steps by name, the limits and the token."""

import contextlib
import hmac
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeAlias

from dagserve.runtime.checks import check_token
from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import Limits
from dagserve.serving.served import Served
from dagserve.serving.served_model import ServedModel, model_in
from dagserve.serving.served_step import ServedStep
from dagserve.steps.decorated import name_of
from dagserve.steps.op import as_step
from dagserve_ext.bindings import Bindings
from dagserve_ext.budget import Budget

Steps: TypeAlias = Mapping[str, Callable[..., Any]] | Callable[..., Any]


class Gateway:
    """Creating it starts every step, so that no request ever loads anything."""

    def __init__(self, steps: Steps, limits: Limits, token: str | None = None) -> None:
        if callable(steps):
            steps = {name_of(steps): steps}
        if not isinstance(steps, Mapping) or not steps:
            raise TypeError(f"give a step, or one or more as {{name: step}}, not {steps!r}")
        for name, step in steps.items():
            if not isinstance(name, str) or not name or not name.isprintable() or not callable(step):
                raise TypeError(f"steps are served as {{name: step}}, but one is {name!r}: {step!r}")
        check_token(token)
        self.limits, self.budget = limits, Budget(limits.max_buffered_bytes)
        self.is_draining = False
        self.draining: Future[None] = Future()  # The same, for threads and loops to wait on.
        self._drain_by = math.inf
        self.replies: dict[tuple[str, int | str], int] = defaultdict(int)  # By transport and status.
        self._token = None if token is None else token.encode()
        self._updating = threading.Lock()
        self.served: dict[str, Served] = {}
        try:
            # Models go first, so that one which a pipeline also uses loads once, with all its signatures.
            started = {name: as_step(step) for name, step in steps.items()}
            for name, step in sorted(started.items(), key=lambda pair: model_in(pair[1]) is None):
                model = model_in(step)
                self.served[name] = ServedStep(name, step) if model is None else ServedModel(name, step, model)
            self.served = {name: self.served[name] for name in steps}
            self.update()
        except BaseException:
            self.close()
            raise

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and all(each.is_ready for each in self.served.values())

    def update(self) -> None:
        """For when `bindings` have changed, as in a notebook: a pipeline's inputs may then have other types."""
        with self._updating:
            for each in self.served.values():
                if each.bindings.changed():
                    with contextlib.suppress(Exception):  # A call to that step will say why, and the others go on.
                        each.describe()
            self.bindings = Bindings(others=[each.bindings for each in self.served.values()])

    def find(self, name: str) -> Served:
        if name not in self.served:
            raise Fault(f"no model is named {name!r}; there are {list(self.served)}", Status.NOT_FOUND)
        return self.served[name]

    def authorize(self, authorization: bytes | None) -> None:
        """Everything but the server's health needs the token."""
        if self._token is not None:
            scheme, _, token = (authorization or b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise Fault("this needs the header 'Authorization: Bearer <token>'", Status.UNAUTHENTICATED)

    def drain_within(self, seconds: float) -> None:
        """Tell the ports to accept nothing new. The earliest end that is asked for holds."""
        self.is_draining, self._drain_by = True, min(time.monotonic() + seconds, self._drain_by)
        with contextlib.suppress(InvalidStateError):
            self.draining.set_result(None)

    def grace_left(self) -> float:
        return max(self._drain_by - time.monotonic(), 0)

    def is_awaited_here(self) -> bool:
        """Whether a request may be waiting for this very thread."""
        entrances = [each.step._door.entrance for each in self.served.values()]
        return any(each is not None and each.is_awaited_here() for each in entrances)

    def close(self) -> None:
        for each in self.served.values():
            each.close()


def version_number(text: str | None) -> int | None:
    """A version as a path or a message spells it. Empty means the default."""
    if not text:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise Fault(f"a version is a whole number, not {text!r}", Status.NOT_FOUND)
    return int(text)
