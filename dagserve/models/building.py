"""Starts one version of a model: its replicas, and the gates in front of each of its signatures."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import attrs

from dagserve.errors import ModelError
from dagserve.models.live.candidate import Candidate
from dagserve.models.loading import LoadedModel
from dagserve.models.offers import Offer, Signature
from dagserve.models.options import ModelOptions
from dagserve.models.routes import Route, Routes
from dagserve.runtime.batch import Batch
from dagserve.runtime.placement import Placement, Pool
from dagserve.runtime.replicas import Replicas
from dagserve.runtime.service import Service
from dagserve.runtime.workers.agreement import Record
from dagserve.steps.op import OpSettings
from dagserve_ext.calls import Runner
from dagserve_ext.counters import Counters
from dagserve_ext.routing import Router
from dagserve_ext.rows import Layout
from dagserve_ext.signature import Binder

if TYPE_CHECKING:
    from dagserve.models.elsewhere import Fit
    from dagserve.runtime.workers.hosting import Hosted

T = TypeVar("T")


@attrs.define
class VersionBuilder:
    """Starts each version as a service of its own. A watcher holds this, so it must not hold the step."""

    name: str
    settings: OpSettings
    counters: Counters
    placement: Placement
    options: ModelOptions
    record: Record | None
    """In a worker, where to note the first version."""
    is_resident: bool = False
    """Whether versions leave their results on a GPU. The first decides, since pipelines are compiled for it."""
    _first_number: int | None = None
    _digests: dict[int | None, bytes] = attrs.Factory(dict)

    def build(self, candidate: Candidate, service: Service) -> None:
        fit = functools.partial(_fit, self.name, self.settings.batch)
        hosted, loaded = self._load(candidate, service, fit)
        service.details = loaded
        try:
            batch, bind = fit(loaded)
            if hosted is None:
                self._run(functools.partial(candidate.prove, loaded, bind, batch), candidate)
            if candidate.is_first:
                self.is_resident = loaded.on_device and not self.settings.cache
                self._first_number = candidate.number
            named = None if loaded.has_default else loaded.signature
            routes = [self._route(service, hosted, candidate, loaded, named, self.settings, batch, bind)]
        except BaseException:
            loaded.close()
            raise
        for name, other in loaded.others.items():
            if not isinstance(other, str):
                # What changes the model's state must run once for each call.
                settings = OpSettings() if other.predictor.keeps_state else self.settings
                batch, bind = self._fit_other(settings.batch, other)
                routes.append(self._route(service, hosted, candidate, other, name, settings, batch, bind))
        runners = [runner for route in routes for runner in (route.runner, route.alone)]
        offer = Offer.of(loaded, [route.signature for route in routes])
        service.product = Router(self.name, runners, offer, Routes(routes, loaded.has_default).choose)

    def _load(self, candidate: Candidate, service: Service, fit: "Fit") -> tuple["Hosted | None", LoadedModel]:
        if not runs_elsewhere(self.settings):
            return None, self._run(functools.partial(self._load_here, candidate, service), candidate)
        from dagserve.models.elsewhere import host_model

        if candidate.number is None and candidate.live.pinned is None:
            candidate.number = self._first_number
        return host_model(service, self.name, self.settings, self.options, candidate, fit, self._digests)

    def _load_here(self, candidate: Candidate, service: Service) -> LoadedModel:
        replicas = self.settings.replicas or len(self.options.device) or 1
        if self.record is None or not candidate.is_first:
            return candidate.load(replicas)
        from dagserve.models.elsewhere import load_on_record

        return load_on_record(self.record, service, self.name, self.options, candidate, replicas)

    def _route(
        self,
        service: Service,
        hosted: "Hosted | None",
        candidate: Candidate,
        loaded: LoadedModel,
        named: str | None,
        settings: OpSettings,
        batch: Batch | None,
        bind: Binder,
    ) -> Route:
        """`named` is the signature, unless it is the one that the options lead to."""

        def start(replicas: Replicas) -> Runner:
            if hosted is None:
                gate: Runner = replicas.start_gate(service, self.name, self.placement)
            else:
                gate = hosted.start_runner(service, self.placement, replicas, signature=named)
            runner = settings.finish(gate, self.counters, loaded.on_device)
            return (runner.resident or runner) if self.is_resident else runner

        layout = None if batch is None else self._layout(loaded, batch)
        close = loaded.close if hosted is None else None
        runner = alone = start(
            Replicas(loaded.runners, close_all=close, prepare=bind.packed, batch=batch, layout=layout)
        )
        if batch is not None and loaded.takes_any_shape:
            alone = start(Replicas(loaded.runners, prepare=loaded.bind.packed))
        signature = Signature.of(loaded, 1 if candidate.number is None else candidate.number)
        return Route(signature, runner, alone, bind if loaded.takes_any_shape else None, is_own=named is None)

    def _run(self, action: Callable[[], T], candidate: Candidate) -> T:
        """A pool's threads are serving requests, so a later version takes one only if it may need the initializer."""
        pool = self.settings.pool
        if isinstance(pool, Pool) and (candidate.is_first or pool.initializer is not None):
            return self.placement.run(action).result()  # type: ignore[no-any-return]
        return action()

    def _layout(self, loaded: LoadedModel, batch: Batch) -> Layout:
        # Engines take strings as bytes.
        pad = {name: fill.encode() if isinstance(fill, str) else fill for name, fill in (batch.pad or {}).items()}
        lone_output = next(iter(loaded.outputs)) if len(loaded.outputs) == 1 else None
        return Layout(
            self.name,
            list(loaded.inputs),
            shared=batch.shared,
            pad=pad,
            result_name=lone_output,
            is_engine=True,
            on_device=loaded.on_device,
        )

    def _fit_other(self, batch: Batch | None, loaded: LoadedModel) -> tuple[Batch | None, Binder]:
        """Another signature fuses only if each of its inputs and outputs may be rows."""
        if batch is None:
            return None, loaded.bind
        specs = [spec for name, spec in (*loaded.inputs.items(), *loaded.outputs.items()) if name not in batch.shared]
        has_rows = all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)
        return batch if has_rows else None, loaded.bind


def _fit(model: str, batch: Batch | None, loaded: LoadedModel) -> tuple[Batch | None, Binder]:
    """Check the names in `batch`. A model that was saved for one batch size gets batches of that size."""
    if batch is None:
        return None, loaded.bind
    unknown = {*(batch.pad or ())} - {*loaded.inputs} | {*batch.shared} - {*loaded.inputs, *loaded.outputs}
    if unknown:
        raise ModelError(
            f"the Batch of {model!r} names {sorted(map(str, unknown))}, but the model's inputs are "
            f"{list(loaded.inputs)} and its outputs are {list(loaded.outputs)}"
        )
    shapes = {name: spec.shape for name, spec in loaded.inputs.items() if spec.shape and name not in batch.shared}
    fixed = {shape[0] for shape in shapes.values()}
    if len(fixed) != 1 or (size := fixed.pop()) is None:
        return _within(batch, [rows for name, rows in loaded.max_rows.items() if name in shapes]), loaded.bind
    free = {name: attrs.evolve(loaded.inputs[name], shape=(None, *shape[1:])) for name, shape in shapes.items()}
    return attrs.evolve(batch, max_rows=size, sizes=(size,)), type(loaded.bind)({**loaded.inputs, **free})


def _within(batch: Batch, limits: Sequence[int]) -> Batch:
    """An engine that was built for fewer rows gets smaller batches."""
    limit = min([batch.limit, *limits])
    if limit == batch.limit:
        return batch
    return attrs.evolve(batch, max_rows=limit, sizes=batch.sizes and [min(size, limit) for size in batch.sizes])


def runs_elsewhere(settings: OpSettings) -> bool:
    return isinstance(settings.pool, Executor) and not isinstance(settings.pool, ThreadPoolExecutor)
