"""A model file as a step."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Closed, ModelError
from dagserve.models.building import VersionBuilder, runs_elsewhere
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.reloading import Reloader
from dagserve.models.live.stores import ObjectStore
from dagserve.models.live.versions import Audience, Versions
from dagserve.models.options import ModelOptions, Source
from dagserve.runtime.batch import Batch
from dagserve.runtime.devices import with_download
from dagserve.runtime.placement import Placement, Pool
from dagserve.runtime.service import Service
from dagserve.runtime.workers.agreement import exempt, record_for
from dagserve.steps.op import OpSettings
from dagserve.steps.step import Step

_FIXED_IN_WORKERS = "a model on an executor of other processes cannot change its version, as they load it unseen"


@attrs.frozen(eq=False, slots=False, repr=False, init=False)
class Model(Step[..., Any]):
    """A model file, folder, URL or live model as a step. Constructing it reads nothing: it loads when it starts.

    Arguments go by input name, as one dict, or by position if there is one input. One output comes back as an array,
    and several as a dict. `batch`, `replicas`, `pool`, `retries`, `cache` and `max_pending` are as for `op`.
    `version`, `labels`, `serve_versions`, `filename`, `watch`, `on_reload`, `key`, `storage_options` and `max_bytes`
    say where versions come from. The other keywords (`signature`, `inputs`, `outputs`, `device` and more) say what to
    load: see `ModelOptions`.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    settings: OpSettings
    load_options: ModelOptions
    live_options: LiveOptions
    _audience: Audience = attrs.field(init=False, factory=Audience)

    _keeps_ledger = False

    def __init__(
        self,
        source: Source,
        *,
        name: str | None = None,
        batch: int | Batch | None = None,
        replicas: int | None = None,
        pool: Pool | Executor | None = None,
        retries: int = 0,
        cache: int | None = None,
        max_pending: int | None = None,
        **load: Any,
    ) -> None:
        live = LiveOptions.take_from(source, load)
        # A URL may hold credentials. Its name stands in for it until a version has been fetched.
        options = ModelOptions(source if live.url is None else live.url.name or "model", **load)
        settings = OpSettings(
            batch=batch, replicas=replicas, pool=pool, retries=retries, cache=cache, max_pending=max_pending
        )
        if not isinstance(options.source, Path) and (live.watch or live.version is not None or live.key is not None):
            raise ValueError("version=, watch= and key= apply to files, and this is a live model")
        if live.watch and runs_elsewhere(settings):
            raise ValueError(_FIXED_IN_WORKERS)
        self.__attrs_init__(_default_name(options) if name is None else name, settings, options, live)

    def __attrs_post_init__(self) -> None:
        self._declare(max_pending=self.settings.max_pending)

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._versions().loaded.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._versions().loaded.outputs

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the file says of itself."""
        return self._versions().loaded.metadata

    @property
    def version(self) -> int | None:
        """The number being served, or `None` if the source is not a folder of numbered versions."""
        return self._versions().serving.number

    def reload(self) -> bool:
        """Look for a new version now, and tell whether there was one. It is serving by the time this returns.

        One that does not load or prove itself raises a `ModelError`, and the old one goes on.
        """
        with self._changing() as reloader:
            return reloader.reload()

    def rollback(self) -> None:
        """Return to the version that served before. The one left is skipped until its files change."""
        with self._changing() as reloader:
            reloader.rollback()

    def _offer_to(self, server: object) -> None:
        """Start, with every signature and version that clients may ask for."""
        self._audience.servers.add(server)
        try:
            self.start()
            if self._door.share.service is not None:  # It may have loaded before, or on another thread meanwhile.
                with self._running() as reloader:
                    reloader.offer()
        except BaseException:
            self._withdraw_from(server)
            raise

    def _withdraw_from(self, server: object) -> None:
        self._audience.servers.discard(server)
        if not self._audience.servers and (service := self._door.share.service) is not None:
            service.details.versions.drop_versions_but(())

    def _versions(self) -> Versions:
        with self._running() as reloader:
            return reloader.versions

    @contextlib.contextmanager
    def _running(self) -> Iterator[Reloader]:
        if self._door.share.service is None and not self._door.closed and not self._door.stand_in:
            self._open()
        lease = self._door.share.acquire(self._build)
        try:
            yield lease.service.details
        finally:
            lease.release()

    def _changing(self) -> contextlib.AbstractContextManager[Reloader]:
        if self._door.share.service is None and self._door.closed:
            raise Closed(f"{self.name!r} is closed; call start() to use it again")
        if runs_elsewhere(self.settings):
            raise ModelError(_FIXED_IN_WORKERS)
        if (record := record_for(self)) is not None:
            from dagserve.models.elsewhere import source_of

            exempt(record, source_of(self.load_options, self.live_options))
        if self._door.stand_in:  # Nothing else may be keeping the model itself open.
            return self._running()
        with self._running() as reloader:  # A lease held through the change would keep `close` and exit from ending it.
            return contextlib.nullcontext(reloader)

    def _declaration(self) -> dict[str, Any]:
        return super()._declaration() | {"_audience": Audience()}

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        if self._door.stand_in:
            return
        names = list(self.inputs)
        by_name = sorted(keywords) == sorted(names[positional:]) and (not positional or len(names) == 1)
        if not by_name and (positional != 1 or keywords):
            raise TypeError(f"its inputs are {names}; pass them by name or as one dict")

    def _build(self, service: Service) -> None:
        placement = Placement.start(service, self.name, self.settings.pool, is_async=False)
        options, batch = self.load_options, self.settings.batch
        if batch is not None and options.max_rows is None:
            options = attrs.evolve(options, max_rows=batch.limit)
        record = None if self.live_options.watch else record_for(self)  # A watched model is meant to change.
        builder = VersionBuilder(self.name, self.settings, self._door.overall, placement, options, record)
        # Workers read the source themselves, so it need not be on this machine unless its versions are to be listed.
        is_unread = runs_elsewhere(self.settings) and self.live_options.serve_versions == 1
        store = ObjectStore(options.source, options.label) if is_unread else None
        versions = Versions(self.name, options, self.live_options, builder.build, self._audience, store)
        service.details = reloader = Reloader(versions)
        service.on_close(reloader.close)
        reloader.start()
        service.product = with_download(versions.runner) if builder.is_resident else versions.runner


def _default_name(options: ModelOptions) -> str:
    source = options.source
    if not isinstance(source, Path):
        return options.label
    return (source.parent.name if source.stem == "saved_model" and source.suffix else source.stem) or "model"
