"""gRPC's standard health check, which load balancers and Kubernetes ask."""

from dagserve.serving.faults import Fault, Status
from dagserve.serving.gateway import Gateway
from dagserve.serving.rpc.methods import Method
from dagserve.serving.rpc.schema import Message, Schema

messages = Schema(
    "grpc.health.v1",
    {"HealthCheckRequest": "1 service string", "HealthCheckResponse": "1 status Status"},
    {"HealthCheckResponse.Status": {"UNKNOWN": 0, "SERVING": 1, "NOT_SERVING": 2}},
)


def methods(services: set[str]) -> dict[str, Method]:
    """The empty name stands for the whole server. It needs no token, so it tells nothing of the models."""

    def check(gateway: Gateway, request: Message) -> Message:
        if request.service and request.service not in services:
            raise Fault(f"no service is named {request.service!r}; there are {sorted(services)}", Status.NOT_FOUND)
        return messages.HealthCheckResponse(status="SERVING" if gateway.is_ready else "NOT_SERVING")

    return {"/grpc.health.v1.Health/Check": Method(messages.HealthCheckRequest.FromString, check, is_public=True)}
