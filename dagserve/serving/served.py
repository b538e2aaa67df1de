"""A step under the name that clients know it by."""

from collections.abc import Mapping
from typing import Any

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.runtime.life import watch_stand_ins
from dagserve.serving.endpoint import Endpoint
from dagserve.serving.faults import Fault, Status
from dagserve.steps.pipeline import Pipeline
from dagserve.steps.step import Step
from dagserve_ext.bindings import Bindings


class Served:
    """Anything but a model has one version, 1, and one signature. Creating it starts the step."""

    platform = "dagserve"
    bindings = Bindings()
    """When they change, it has to be described again."""

    def __init__(self, name: str, step: Step[..., Any]) -> None:
        self.name, self.step = name, step.start()
        self.describe()

    @property
    def is_ready(self) -> bool:
        return not self.step._door.closed

    @property
    def versions(self) -> list[int]:
        """Those that can be called now."""
        return [Endpoint.version]

    def signatures(self, version: int | None = None, label: str | None = None) -> Mapping[str, Endpoint]:
        """The first is the default. This loads nothing, whatever a client asks for."""
        if label is not None:
            raise Fault(f"{self.name!r} has no label {label!r}", Status.NOT_FOUND)
        if version not in (None, Endpoint.version):
            raise Fault(f"{self.name!r} has no version {version}; it serves {self.versions}", Status.NOT_FOUND)
        return self._signatures

    def endpoint(self, version: int | None = None, label: str | None = None, signature: str | None = None) -> Endpoint:
        signatures = self.signatures(version, label)
        endpoint = signatures.get(signature) if signature else next(iter(signatures.values()))
        if endpoint is None:
            raise Fault(
                f"{self.name!r} has no signature {signature!r}; it has {list(signatures)}", Status.FAILED_PRECONDITION
            )
        return endpoint

    def close(self) -> None:
        """Release what was started for serving alone. The step stays its owner's."""

    def describe(self) -> None:
        """This may load a model, or ask another server."""
        watched, steps, seen = [watch_stand_ins()], [self.step], set()
        for step in steps:
            if step not in seen:
                seen.add(step)
                if isinstance(step, Pipeline):
                    watched.append(step._trace().bindings)
                steps += step._parts()
        self._signatures = {DEFAULT_SIGNATURE: Endpoint(self.step)}
        self.bindings = Bindings(others=watched)
