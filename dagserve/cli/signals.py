"""How `dagserve serve` hears that it is to stop."""

import os
import signal


class Signals:
    """The first SIGTERM or Ctrl-C interrupts the main thread."""

    def __init__(self) -> None:
        self.has_come = False
        self._process = os.getpid()

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def stop_listening(self) -> None:
        """Ctrl-C now ends the process at once. SIGTERM often comes twice, through a wrapper, and does nothing."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process:
            return _handle_in_child(number)
        if not self.has_come:
            self.has_come = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self.stop_listening()
            signal.raise_signal(signal.SIGINT)


def _handle_in_child(number: int) -> None:
    """A forked worker must end when its pool says so. The first Ctrl-C reaches it too, but is meant for the server."""
    signal.signal(number, signal.SIG_DFL)
    if number == signal.SIGTERM:
        signal.raise_signal(number)
