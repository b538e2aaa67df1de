"""Takes in a user's own predictor, and turns its likely mistakes into errors that name them."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.errors import Error, ModelError


class UserPredictor(Predictor):
    """One that `is_borrowed` was handed over ready-made: it cannot be loaded again, and stays the user's to close."""

    def __init__(self, inner: object, *, is_borrowed: bool = False) -> None:
        if not isinstance(inner, Predictor):
            raise ModelError(f"backend= must give a ds.Predictor, but gave {type(inner).__name__}")
        self._inner, self._is_borrowed, self._name = inner, is_borrowed, type(inner).__name__
        for side in ("inputs", "outputs"):
            specs = getattr(inner, side, None)
            if not isinstance(specs, Mapping) or not all(isinstance(spec, TensorSpec) for spec in specs.values()):
                self.close()
                raise ModelError(f"{self._name}.{side} must map names to ds.TensorSpec, but is {specs!r}")
        self.inputs, self.outputs, self.metadata = inner.inputs, inner.outputs, inner.metadata

    def predict(self, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        outputs = self._inner.predict(*inputs)
        # A bare array would pass for a sequence, and its first row for the output.
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(self.outputs):
            raise Error(f"{self._name}.predict must return a list with one array for each of {list(self.outputs)}")
        return outputs

    def replicate(self) -> Predictor | None:
        replica = self._inner.replicate()
        if replica is None and self._is_borrowed:
            raise ModelError(f"one {self._name} cannot serve several replicas; pass its class, or define replicate()")
        return None if replica is None else UserPredictor(replica, is_borrowed=replica is self._inner)

    def close(self) -> None:
        if not self._is_borrowed:
            self._inner.close()
