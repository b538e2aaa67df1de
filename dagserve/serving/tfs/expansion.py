"""Room for a request that stands for more than it sent."""

from dagserve.serving.gateway import Gateway


class Expansion:
    """What one request grows by, counted against the server's limits before it is allocated, until `close`."""

    def __init__(self, gateway: Gateway, sent: int) -> None:
        self._gateway, self._sent, self._taken = gateway, sent, 0

    def reserve(self, what: str, size: int) -> None:
        self._gateway.limits.check_size(what, self._taken + size)
        self._gateway.budget.take(size, own=self._sent + self._taken)
        self._taken += size

    def close(self) -> None:
        taken, self._taken = self._taken, 0
        if taken:
            self._gateway.budget.give_back(taken)
