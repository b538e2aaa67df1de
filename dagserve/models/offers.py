"""What one version of a model offers to a server's clients. It holds no weights, so it may outlive its version."""

from collections.abc import Mapping, Sequence

import attrs

from dagserve.backends.predictor import TensorSpec
from dagserve.models.loading import LoadedModel


@attrs.frozen(eq=False)
class Signature:
    name: str
    version: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    method: str
    tensor_names: Mapping[tuple[str, str], str]

    @classmethod
    def of(cls, loaded: LoadedModel, version: int) -> "Signature":
        wiring = getattr(loaded.predictor, "wiring", None)
        names = {
            (side, alias): f"{each.tensor.node}:{each.tensor.port}"
            for side in ("inputs", "outputs")
            for alias, each in getattr(wiring, side, {}).items()
        }
        return cls(loaded.signature, version, loaded.inputs, loaded.outputs, wiring.method if wiring else "", names)


@attrs.frozen(eq=False)
class Offer:
    number: int
    platform: str
    signatures: Sequence[Signature]
    """The model's own is first."""
    default: Signature | None
    causes: Mapping[str, str]
    """Why each of the file's other signatures cannot run."""

    @classmethod
    def of(cls, loaded: LoadedModel, signatures: Sequence[Signature]) -> "Offer":
        causes = dict.fromkeys(loaded.left_out, "the model was loaded without it, and the log says why")
        causes |= {name: other for name, other in loaded.others.items() if isinstance(other, str)}
        default = signatures[0] if loaded.has_default else None
        return cls(signatures[0].version, loaded.predictor.platform, signatures, default, causes)

    @property
    def refusal(self) -> str | None:
        """Why a call that names no signature cannot run."""
        names = [each.name for each in self.signatures]
        return None if self.default else f"there are several signatures; pass signature= as one of {names}"
