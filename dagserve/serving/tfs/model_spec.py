"""The model that a request names, and its status and signatures in protobuf's JSON form."""

from collections.abc import Mapping
from typing import Any

import attrs

from dagserve.backends.predictor import TensorSpec
from dagserve.backends.tensorflow.dtypes import BY_DTYPE_NAME, UNKNOWN
from dagserve.serving.endpoint import Endpoint
from dagserve.serving.faults import Fault, Status
from dagserve.serving.gateway import Gateway
from dagserve.serving.served import Served


@attrs.frozen
class ModelSpec:
    """Each method looks the version up anew."""

    gateway: Gateway
    name: str
    version: int | None = None
    label: str | None = None

    def endpoint(self, signature: str, if_unknown: Status = Status.INVALID_ARGUMENT) -> Endpoint:
        try:
            return self._served().endpoint(self.version, self.label, signature)
        except Fault as fault:
            self._signatures()  # Which raises if it is the model, the version or the label that is unknown.
            raise Fault(str(fault), if_unknown) from None

    def status(self) -> dict[str, Any]:
        served = self._served()
        names_none = self.version is None and self.label is None
        versions = sorted(served.versions, reverse=True) if names_none else [_version_of(self._signatures())]
        state = "END" if not served.is_ready else "UNLOADING" if self.gateway.is_draining else "AVAILABLE"
        return {
            "model_version_status": [
                {"version": str(version), "state": state, "status": {"error_code": "OK", "error_message": ""}}
                for version in versions
            ]
        }

    def metadata(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The ModelSpec of the version that is described, and its SignatureDefMap."""
        signatures = self._signatures()
        return (
            {"name": self.name, "signature_name": "", "version": str(_version_of(signatures))},
            {"signature_def": {name: _signature_def(endpoint) for name, endpoint in signatures.items()}},
        )

    def _signatures(self) -> Mapping[str, Endpoint]:
        served = self._served()
        try:
            return served.signatures(self.version, self.label)
        except Fault as fault:
            if self.label is not None and fault.status is Status.NOT_FOUND:  # As TensorFlow Serving has it.
                fault.status = Status.INVALID_ARGUMENT
            raise

    def _served(self) -> Served:
        if not self.name:
            raise Fault("the request names no model")
        return self.gateway.find(self.name)


def _version_of(signatures: Mapping[str, Endpoint]) -> int:
    return next(iter(signatures.values())).version


def _signature_def(endpoint: Endpoint) -> dict[str, Any]:
    def describe(side: str, specs: Mapping[str, TensorSpec | None]) -> dict[str, Any]:
        return {name: _tensor_info(endpoint.tensor_names.get((side, name), name), spec) for name, spec in specs.items()}

    return {
        "inputs": describe("inputs", endpoint.inputs),
        "outputs": describe("outputs", endpoint.outputs),
        "method_name": endpoint.method,
        "defaults": {},
    }


def _tensor_info(name: str, spec: TensorSpec | None) -> dict[str, Any]:
    data_type = spec and BY_DTYPE_NAME.get(spec.dtype.name)
    shape = spec and spec.shape
    return {
        "dtype": data_type.name if data_type else UNKNOWN,
        "tensor_shape": {
            "dim": [{"size": str(-1 if size is None else size), "name": ""} for size in shape or ()],
            "unknown_rank": shape is None,
        },
        "name": name,
    }
