"""A/B tests with sticky keys."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import attrs

from dagserve.runtime.checks import check_number
from dagserve.runtime.service import Service
from dagserve.steps.combinators import Combinator
from dagserve.steps.op import as_step
from dagserve.steps.step import Step
from dagserve_ext.experiments import ExperimentRunner, Split, VariantRunner


@attrs.frozen(eq=False, slots=False, repr=False)
class Variant(Combinator[..., Any]):
    """One arm of an experiment, counted under its label."""

    label: Hashable

    @property
    def _is_counted(self) -> bool:  # type: ignore[override]
        return self.name != self.steps[0].name

    def _build(self, service: Service) -> None:
        service.product = VariantRunner(self.name, self.label, self.steps[0]._join(service))
        if self._is_counted:
            service.product.measure(self._door.overall, f"in variant {self.label!r}")


@attrs.frozen(eq=False, slots=False, repr=False, init=False)
class Experiment(Combinator[..., tuple[Any, Any]]):
    """`experiment(key, *args)` runs one variant and gives `(variant, result)`.

    A key keeps its variant across processes, independently for each `name`. A key of `None` draws at random.
    `stats()` has an entry for each variant.
    """

    variants: Mapping[Any, Step[..., Any]]
    _split: Split

    def __init__(
        self,
        variants: Mapping[Any, Callable[..., Any]],
        weights: Mapping[Any, float] | None = None,
        name: str = "experiment",
    ) -> None:
        if not variants or len({str(label) for label in variants}) < len(variants):
            raise ValueError("an experiment needs at least one variant, and labels that read differently")
        steps = {label: as_step(step) for label, step in variants.items()}
        arms = tuple(Variant(str(label), (step,), label) for label, step in steps.items())
        self.__attrs_init__(name, arms, MappingProxyType(steps), Split(name, [arm.name for arm in arms]))
        self.set_weights(dict.fromkeys(steps, 1) if weights is None else weights)

    @property
    def weights(self) -> Mapping[Any, float]:
        return MappingProxyType(dict(zip(self.variants, self._split.weights, strict=True)))

    def set_weights(self, weights: Mapping[Any, float]) -> None:
        """Change the shares while running. Keys move only towards variants that gained against their own."""
        if weights.keys() != self.variants.keys():
            raise ValueError(f"weights must name the variants {list(self.variants)}, but name {list(weights)}")
        for weight in weights.values():
            check_number("a weight", weight)
        if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
            raise ValueError(f"weights must be finite, not negative and not all zero, but are {dict(weights)}")
        self._split.weights = tuple(float(weights[label]) for label in self.variants)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{"variants": self.variants, "weights": self.weights, "name": self.name, **changes})

    def _reduce_to_copy(self) -> tuple[Any, ...]:
        return Experiment, (dict(self.variants), dict(self.weights), self.name)

    def variant_for(self, key: Any) -> Any:
        """The variant that `key` gets now."""
        return list(self.variants)[self._split.choose(key)]

    def _build(self, service: Service) -> None:
        service.product = ExperimentRunner(self.name, self._split, [arm._join(service) for arm in self.steps])

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        self._check_keyed_call(positional, keywords)

    def _unpacks_into(self) -> int:
        return 2
