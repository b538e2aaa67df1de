"""Which runner of one version of a model each call from a server goes to."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dagserve.models.offers import Signature
from dagserve_ext.calls import Runner
from dagserve_ext.routing import Address, NotOffered
from dagserve_ext.signature import AnyShape, Binder


@attrs.frozen(eq=False)
class Route:
    signature: Signature
    runner: Runner
    alone: Runner
    """Runs a call without fusing it."""
    bind: Binder | None
    """What checks the shapes of calls, if the engine can do without."""
    is_own: bool
    """Whether `batch` was declared for this signature, so that a call or result without rows is a mistake."""

    def is_plain_column(self, inputs: Mapping[str, Any]) -> bool:
        """Whether these are flat lists for a signature whose every row is one value."""
        specs = (*self.signature.inputs.values(), *self.signature.outputs.values())
        return all(spec.shape == (None, 1) for spec in specs) and all(np.ndim(each) == 1 for each in inputs.values())


class Routes:
    def __init__(self, routes: Sequence[Route], has_default: bool) -> None:
        self._routes: dict[str | None, Route] = {route.signature.name: route for route in routes}
        if has_default:
            self._routes[None] = routes[0]

    def choose(self, address: Address, inputs: dict[str, Any]) -> tuple[Signature, Runner, Any, Runner | None]:
        """As a `Router` asks."""
        route = self._routes.get(address.signature)
        if route is None:
            raise NotOffered(f"the version that now serves has no signature {address.signature!r}")
        fuses = route.runner is not route.alone
        if not address.checks_shapes and route.bind is not None and route.bind.has_misshapen(inputs):
            # Nothing says that the first axis of such a call is rows, so fusing might change its answer.
            fuses, inputs = fuses and route.is_plain_column(inputs), AnyShape(inputs)
        elif route.is_own or not fuses:
            return route.signature, route.runner, inputs, None
        if fuses and len({np.shape(each)[:1] for each in inputs.values()} - {()}) == 1:
            return route.signature, route.runner, inputs, route.alone
        return route.signature, route.alone, inputs, None
