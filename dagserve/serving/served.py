"""A step under the name that clients know it by."""

import abc
from collections.abc import Mapping
from typing import Any

from dagserve.serving.endpoint import Endpoint
from dagserve.steps.step import Step
from dagserve_ext.bindings import Bindings

PLATFORM = "dagserve"


class Served(abc.ABC):
    """Creating one starts its step."""

    name: str
    step: Step[..., Any]
    bindings = Bindings()
    """When they change, it has to be described again."""

    @property
    def platform(self) -> str:
        return PLATFORM

    @property
    def is_ready(self) -> bool:
        return not self.step._door.closed

    @property
    @abc.abstractmethod
    def versions(self) -> list[int]:
        """Those that can be called now."""

    @abc.abstractmethod
    def signatures(self, version: int | None = None, label: str | None = None) -> Mapping[str, Endpoint]:
        """The first is the default. This loads nothing, whatever a client asks for."""

    @abc.abstractmethod
    def endpoint(self, version: int | None = None, label: str | None = None, signature: str | None = None) -> Endpoint:
        """One of `signatures`, or a `Fault` that says what there is."""

    def describe(self) -> None:  # noqa: B027
        """Find its inputs and outputs again. This may load a model, or ask another server."""

    def close(self) -> None:  # noqa: B027
        """Release what was started for serving alone. The step stays its owner's."""
