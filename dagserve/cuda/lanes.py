"""Streams, and the events that order work between them.

PyCUDA can destroy an object only on a thread where its context is current, and a finalizer runs on any thread. So
streams and events are never destroyed: they go back to their device for reuse.
"""

import contextlib
import inspect
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dagserve.cuda.driver import CudaError
from dagserve.errors import logger
from dagserve_ext.streams import LaneCore, here

if TYPE_CHECKING:
    from dagserve.cuda.devices import Device

NON_BLOCKING = 1
CLOSE_SECONDS = 5.0
_POLL_SECONDS = 0.0002
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Lane(LaneCore):
    """A stream with one user at a time, who queues work inside `with lane:`, where its context is current.

    A lane that `joins_default` is ordered with CUDA's default stream, so work that names no stream is still right.
    """

    device: "Device"

    def __init__(self, device: "Device", joins_default: bool) -> None:
        super().__init__(device, device.driver.Stream(0 if joins_default else NON_BLOCKING), joins_default)
        self._uploads: Lane | None = None

    @property
    def uploads(self) -> "Lane":
        """A second lane, on which the next call's inputs travel while this one computes."""
        if self._uploads is None:
            self._uploads = self.device.take_lane()
        return self._uploads

    def finish(self, release: Callable[[], None]) -> None:
        """End a replica: wait for its work, call `release` inside the lane, and give the lane back."""
        if not self._settles():
            logger.warning("work on %s is still running, so what it uses is left open", self.device.name)
            self.device.abandoned.append(release)
            return
        try:
            with self:
                self._forget_calls()
                release()
            self._settles()
        except CudaError:
            if not self._has_faulted:  # The calls have reported that.
                raise
        finally:
            self.device.close_replica(self)

    def _settles(self) -> bool:
        """Polled, so that a kernel that never ends cannot hang a close or an exit."""
        give_up = time.monotonic() + CLOSE_SECONDS
        with contextlib.suppress(self.device.driver.Error):  # After a fault, nothing runs any more.
            while not self.last.is_done():
                if time.monotonic() > give_up:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def give_back(self) -> None:
        if self._uploads is not None:
            self._uploads.give_back()
            self._uploads = None
        self.device.idle_lanes[self.joins_default].append(self)

    @staticmethod
    def _drop_locals(error: BaseException) -> None:
        """An error may be kept for long and dropped on any thread, so its frames must not hold memory on a GPU."""
        for each in (error, error.__cause__):
            traceback = None if each is None else each.__traceback__
            while traceback is not None:
                if not traceback.tb_frame.f_code.co_flags & _RESUMABLE:  # Clearing would close a generator.
                    with contextlib.suppress(RuntimeError):  # It is still running.
                        traceback.tb_frame.clear()
                traceback = traceback.tb_next


def current_lane() -> Lane:
    lane: Lane | None = here.lane
    if lane is None:
        raise CudaError('this works only inside an op that has a GPU; declare it with device="cuda:0"')
    return lane


def stream() -> Any:
    """The `pycuda.driver.Stream` of the replica that is running. Its `handle` is what CuPy and PyTorch take."""
    return current_lane().stream
