"""The interface between a model node and the engine that runs it."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int | None, ...] | None


def as_shape(sizes: Iterable[int | None] | None) -> Shape:
    """Many formats write a free axis as -1."""
    return None if sizes is None else tuple(None if size is None or size < 0 else int(size) for size in sizes)


@attrs.frozen
class TensorSpec:
    """One input or output. `None` stands for a free axis, or for a shape of unknown rank. Strings have dtype object."""

    dtype: np.dtype[Any] = attrs.field(converter=np.dtype)
    shape: Shape = attrs.field(default=None, converter=as_shape)


class Predictor(abc.ABC):
    """One loaded model on one engine. An instance serves one call at a time.

    To run a model on an engine of your own, set `inputs` and `outputs` in an `__init__` that takes the model's path,
    define `predict`, and pass the class as `ds.Model(path, backend=...)`.
    """

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    metadata: Mapping[str, Any] = MappingProxyType({})
    on_device = False
    """Whether it takes and gives arrays on a GPU. Only dagserve's own predictors can."""
    platform = "dagserve"
    """What a server calls the engine, in Triton's words where it has them."""

    @abc.abstractmethod
    def predict(self, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        """Take one checked, C-contiguous array per input and give one new array per output, both in declared order."""

    def replicate(self) -> "Predictor | None":
        """Give a predictor that shares these weights and can run at the same time, or `None` to load the file again."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the engine. Called once per replica, after its last call."""
