"""What a model file declares about its tensors, in words that need no engine."""

import attrs

from dagserve.backends.predictor import Shape, TensorSpec, as_shape
from dagserve.errors import ModelError

_NUMPY_KINDS = ("bool", "int", "uint", "float", "complex")


@attrs.frozen
class TensorInfo:
    """A tensor as its file declares it. In `shape`, `None` is a free axis; a `shape` of `None` has an unknown rank."""

    dtype: str
    shape: Shape = attrs.field(default=None, converter=as_shape)
    tensor: str | None = None
    """Its name inside the graph, where a signature calls it something else."""
    quantization: tuple[float, int] | None = None
    """Scale and zero point: a stored `q` stands for `scale * (q - zero_point)`."""

    def spec(self, name: str) -> TensorSpec:
        """Give the same in NumPy's terms."""
        if self.dtype == "string":
            return TensorSpec(object, self.shape)
        if self.dtype.rstrip("0123456789") not in _NUMPY_KINDS or self.dtype in ("int2", "int4", "uint4"):
            raise ModelError(f"{name!r} has the type {self.dtype}, which no NumPy array can hold")
        return TensorSpec(self.dtype, self.shape)


@attrs.frozen
class SignatureInfo:
    """One way to call a model."""

    name: str | None
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    tags: tuple[str, ...] = ()
    method: str | None = None
    guessed: bool = False
    """The file names no inputs or outputs, so these are the likely ones."""
