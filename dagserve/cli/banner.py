"""What `dagserve serve` prints once it is ready."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dagserve.backends.predictor import TensorSpec
from dagserve.serving.server import Server

if TYPE_CHECKING:
    from dagserve.serving.served import Served


def banner(server: Server) -> str:
    lines = [f"Serving on {' and '.join(filter(None, [server.url, server.grpc_url]))}"]
    return "\n".join(lines + [line for served in server._gateway.served.values() for line in _describe(served)])


def _describe(served: "Served") -> list[str]:
    versions, signatures = served.versions, served.signatures()
    lines = [f"  {served.name}: {served.platform}, version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))}"]
    for name, endpoint in signatures.items():
        shown = name if len(signatures) > 1 else ""
        lines.append(
            f"    {shown}({_tensors(endpoint.inputs)})" + f" -> {_tensors(endpoint.outputs)}" * bool(endpoint.outputs)
        )
    return lines


def _tensors(specs: Mapping[str, TensorSpec | None]) -> str:
    return ", ".join(name if spec is None else f"{name}: {_type(spec)}" for name, spec in specs.items())


def _type(spec: TensorSpec) -> str:
    sizes = ["..."] if spec.shape is None else ["?" if size is None else str(size) for size in spec.shape]
    return ("string" if spec.dtype.kind == "O" else spec.dtype.name) + f"[{','.join(sizes)}]" * bool(sizes)
