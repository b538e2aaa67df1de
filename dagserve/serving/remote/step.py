"""A served step as a local one."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import import_extra
from dagserve.runtime.batch import Batch
from dagserve.runtime.checks import check_count
from dagserve.runtime.placement import Placement
from dagserve.runtime.replicas import Replicas
from dagserve.runtime.service import Service
from dagserve.serving.remote.target import Target
from dagserve.steps.op import OpSettings
from dagserve.steps.step import Step
from dagserve_ext.rows import Layout

if TYPE_CHECKING:
    from dagserve.serving.remote.link import Description

_CALLS_AT_ONCE = 256  # Each may hold a socket, and a process often gets no more than 1,024 files.


@attrs.frozen(eq=False, slots=False, repr=False, init=False)
class Remote(Step[..., Any]):
    """The step or model `name` on the servers at `urls`, which speak the Open Inference Protocol.

    urls: one or a list, of http://, https://, grpc:// or grpcs://. Calls are spread over those that can take them.
    version: the model's version; by default the server chooses.
    token: sent as `Authorization: Bearer <token>`.
    tls_ca: a PEM file of the certificates to trust, in place of the usual ones.
    timeout: seconds to wait for the answer to a call that has no deadline.
    connect_timeout: seconds for a server to accept a connection and describe the model.
    replicas: how many calls are under way at once: 256 by default, or with `batch` one batch for each URL.
    `batch`, `retries`, `cache`, `outputs` and `max_pending` are as for `op`, and apply before the network.
    """

    name: str
    target: Target
    settings: OpSettings
    _outputs: int | None

    _keeps_ledger = False

    def __init__(
        self,
        urls: str | Iterable[str],
        name: str,
        *,
        version: int | str | None = None,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
        connect_timeout: float = 5.0,
        max_reply_bytes: int = 256 * 2**20,
        batch: int | Batch | None = None,
        replicas: int | None = None,
        retries: int = 0,
        cache: int | None = None,
        outputs: int | None = None,
        max_pending: int | None = None,
    ) -> None:
        target = Target(urls, name, version, token, tls_ca, timeout, connect_timeout, max_reply_bytes)
        settings = OpSettings(batch=batch, replicas=replicas, retries=retries, cache=cache, max_pending=max_pending)
        self.__attrs_init__(name, target, settings, outputs)

    def __attrs_post_init__(self) -> None:
        if self._outputs is not None:
            check_count("outputs", self._outputs, 1)
        self._declare(max_pending=self.settings.max_pending)

    @property
    def inputs(self) -> Mapping[str, TensorSpec | None]:
        """As a server describes them, with `None` where it gives no type."""
        return dict(self._description().inputs)

    @property
    def outputs(self) -> Mapping[str, TensorSpec | None]:
        return dict(self._description().outputs)

    def _description(self) -> "Description":
        lease = self._door.share.acquire(self._build)
        try:
            return lease.service.details()  # type: ignore[no-any-return]
        finally:
            lease.release()

    def _unpacks_into(self) -> int | None:
        return self._outputs

    def _build(self, service: Service) -> None:
        uses_grpc = any(address.is_grpc for address in self.target.urls)
        for module in ("orjson", "httptools", "uvloop", *(("grpc", "google.protobuf") if uses_grpc else ())):
            import_extra(module, "serve")
        from dagserve.serving.remote import launcher
        from dagserve.serving.remote.balancer import Balancer

        batch = self.settings.batch  # It is the user's word that the step may be run again.
        balancer, loop = Balancer(self.target, may_repeat=batch is not None), service.use(launcher.acquire())
        service.on_close(lambda deadline: loop.wait_for(balancer.close(), max(deadline.left(), 1)))
        service.details = lambda: loop.wait_for(balancer.describe())
        count = self.settings.replicas or (_CALLS_AT_ONCE if batch is None else len(self.target.urls))
        layout = None if batch is None else self._layout(batch, service)
        replicas = Replicas([balancer.call] * count, batch=batch, layout=layout)
        gate = replicas.start_gate(service, self.name, Placement(launcher=loop))
        service.product = self.settings.finish(gate, self._door.overall)

    def _layout(self, batch: Batch, service: Service) -> Layout:
        """Only a server knows which arguments the names in `batch` stand for."""
        names = list(service.details().inputs) if batch.shared or batch.pad else []
        return Layout(self.name, names, shared=batch.shared, pad=batch.pad or {})
