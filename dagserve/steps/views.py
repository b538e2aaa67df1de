"""The ways to look at a step. They are drawn in `observe`, a later layer, which is loaded by name on first use."""

import importlib
from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from dagserve.runtime.stats import NodeStats


def _view(name: str) -> Any:
    return getattr(importlib.import_module("dagserve.observe.views"), name)


class Namer:
    """A name that comes again becomes `name_2`, `name_3` and so on."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._twins: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        key = name
        while key in self._taken:
            self._twins[name] += 1
            key = f"{name}_{self._twins[name] + 1}"
        self._taken.add(key)
        return key


def unique_names(names: Iterable[str]) -> list[str]:
    return list(map(Namer().unique, names))


class StepStats(dict[str, NodeStats]):
    """What callers of `stats()` can count on. `observe.table.Stats` fills it in."""

    steps: Mapping[str, Any] = MappingProxyType({})

    if TYPE_CHECKING:

        @property
        def bottleneck(self) -> str | None: ...
        @property
        def advice(self) -> list[str]: ...
        def shares(self) -> dict[str, float]: ...
        def to_dict(self) -> dict[str, dict[str, Any]]: ...


def make_stats(root: Any, found: dict[str, NodeStats], steps: Mapping[str, Any]) -> StepStats:
    return _view("Stats").of(root, found, steps)  # type: ignore[no-any-return]


class Viewable:
    def to_svg(self) -> str:
        """The step's graph, with each node's settings and its share of the time so far."""
        return _view("to_svg")(self)  # type: ignore[no-any-return]

    def to_dot(self) -> str:
        """The same graph for Graphviz."""
        return _view("to_dot")(self)  # type: ignore[no-any-return]

    def to_mermaid(self) -> str:
        """The same graph as a Mermaid flowchart."""
        return _view("to_mermaid")(self)  # type: ignore[no-any-return]

    def to_networkx(self) -> Any:
        """The same graph as a `DiGraph`. A node that is made of other steps has their graph as `graph`."""
        return _view("to_networkx")(self)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return _view("_repr_mimebundle_")(self, include, exclude)
