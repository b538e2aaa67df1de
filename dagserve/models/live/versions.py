"""The versions of one running model: starting each as a service of its own, swapping them, and going back."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import attrs

from dagserve.backends.predictor import Predictor
from dagserve.errors import Closed, ModelError, logger
from dagserve.models.live.candidate import Candidate
from dagserve.models.live.keepsake import Keepsake
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.stores import Entry, Fetched, LocalStore, ObjectStore, Store, choose
from dagserve.models.loading import LoadedModel
from dagserve.models.options import ModelOptions, explained
from dagserve.models.storage.files import FileSet
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.service import Lease, Service, Share
from dagserve_ext.versions import VersionedRunner

_HISTORY = 3
_SMALL_BYTES = 32 * 2**20  # Copying this much goes unnoticed beside loading it.


def _open_store(options: ModelOptions, live: LiveOptions, stopping: threading.Event) -> Store:
    if isinstance(options.backend, Predictor) and isinstance(options.source, Path):
        if live.watch or live.url is not None or live.version is not None or live.key is not None:
            raise ModelError("a ready predictor reads no files, so it has no versions; give its class as backend=")
        return ObjectStore(options.backend, options.label)
    if live.url is not None:
        from dagserve.models.live.downloads.store import RemoteStore

        return RemoteStore(live.url, live, stopping)
    if not isinstance(options.source, Path):
        return ObjectStore(options.source, options.label)
    return LocalStore(options.source, options.companions)


def best_candidate(options: ModelOptions, live: LiveOptions) -> Candidate:
    """The version that a model would start with, for a use that needs no running model."""
    store = _open_store(options, live, threading.Event())
    try:
        fetched = store.fetch(choose(store.entries(), live.pinned)[0])
    except ModelError as error:
        fetched = store.stand_in(error)
        logger.warning("using the copy of %s in the cache: %s", store.label, error)
    options, label = attrs.evolve(options, source=fetched.path), store.label_of(fetched.entry)
    return Candidate(options, live, label, fetched.entry.number)


@attrs.frozen(eq=False)
class Served:
    """What it takes to load a version again."""

    fetched: Fetched
    number: int | None
    keepsake: Keepsake | None


@attrs.define
class Audience:
    """The servers that offer a model. While there are any, it loads all its signatures and labelled versions."""

    servers: set[object] = attrs.Factory(set)


class Versions:
    """One thread at a time may change the version. Any thread may read it, or close."""

    runner: VersionedRunner
    loaded: LoadedModel
    serving: Served

    def __init__(
        self,
        name: str,
        options: ModelOptions,
        live: LiveOptions,
        build: Callable[[Candidate, Service], None],
        audience: Audience,
        store: Store | None = None,
    ) -> None:
        self.name, self.live, self.audience = name, live, audience
        self.stopping = threading.Event()
        self.store = store or _open_store(options, live, self.stopping)
        self._options, self._build = options, build
        self._history: collections.deque[Served] = collections.deque(maxlen=_HISTORY)
        self._leases: list[weakref.ref[Lease]] = []  # The runner and its requests hold them.
        self._guard = threading.Lock()
        self._has_begun = False

    def serve(self, fetched: Fetched) -> None:
        """Put `fetched` in service once it has proved itself."""
        candidate = self._candidate(fetched.path, fetched.entry)
        candidate.replaces = self.loaded if self._has_begun else None
        lease = self._start(candidate)
        served = Served(fetched, candidate.number, self._keep(fetched))
        if self._has_begun and not self.store.is_intact(fetched):
            lease.release()
            raise ModelError(f"cannot load {candidate.label}: its files changed while it loaded")
        # A numbered folder that was written over is nothing to return to, and would bar the way to those before it.
        is_rewritten = self._has_begun and fetched.entry.name and fetched.path == self.serving.fetched.path
        before = [self.serving] if self._has_begun and not is_rewritten else []
        self._install(lease, served)
        self._history.extend(before)

    def go_back(self) -> None:
        if not self._history:
            raise ModelError(f"{self.name!r} has no earlier version to roll back to")
        self._load_again(self._history[-1], f"cannot roll {self.name!r} back")
        self._history.pop()

    def add_signatures(self) -> None:
        """A version that was loaded before any server came has only its own signature."""
        if self.loaded.left_out:
            failure = f"cannot load {self.name!r} again with all its signatures"
            if self.loaded.predictor.keeps_state and self.runner.samples():
                raise ModelError(f"{failure}: it would lose its state. Serve it before its first call")
            self._load_again(self.serving, failure)

    def add_version(self, number: int) -> None:
        """Load a version beside the current one."""
        with explained(f"cannot serve version {number} of {self.store.label}"):
            fetched = self.store.fetch(choose(self.store.entries(), number)[0])
        live = attrs.evolve(self.live, version=number)
        lease = self._start(attrs.evolve(self._candidate(fetched.path, fetched.entry), live=live, recent=()))
        with self._holding(lease):
            self.runner.add(lease.service.product, lease, number)

    def drop_versions_but(self, numbers: Container[int]) -> None:
        with self._guard:
            if not self.stopping.is_set():
                self.runner.keep_only(numbers)

    def _load_again(self, target: Served, failure: str) -> None:
        with contextlib.ExitStack() as stack:
            with explained(failure):
                path = stack.enter_context(target.keepsake.restored()) if target.keepsake else target.fetched.path
            self._require_kept(target, failure)
            lease = self._start(self._candidate(path, target.fetched.entry))
        try:
            self._require_kept(target, failure)
        except ModelError:
            lease.release()
            raise
        self._install(lease, target)

    def require_open(self) -> None:
        if self.stopping.is_set():
            raise Closed(f"{self.name!r} was closed before its version could change")

    def close(self, deadline: Deadline) -> None:
        with self._guard:
            self.stopping.set()
            leases = [lease for each in self._leases if (lease := each())]
            if self._has_begun:
                self.runner.retire()
        for lease in leases:
            lease.release(deadline)

    def _candidate(self, path: Path, entry: Entry) -> Candidate:
        options, label = attrs.evolve(self._options, source=path), self.store.label_of(entry)
        recent = self.runner.samples() if self._has_begun else []
        return Candidate(
            options,
            self.live,
            label,
            entry.number,
            is_first=not self._has_begun,
            recent=recent,
            all_signatures=bool(self.audience.servers),
        )

    def _start(self, candidate: Candidate) -> Lease:
        self.require_open()
        return Share(self.name).acquire(functools.partial(self._build, candidate))

    def _install(self, lease: Lease, served: Served) -> None:
        router = lease.service.product
        number = router.offer.number
        with self._holding(lease):
            if self._has_begun:
                keep = self.live.versions_to_serve(number, self.runner.offers) if self.audience.servers else ()
                self.runner.swap(router, lease, number, keep)
            else:
                self.runner = VersionedRunner(self.name, router, lease, number)
            self.loaded, self.serving, self._has_begun = lease.service.details, served, True
        self.store.remember(served.fetched)

    @contextlib.contextmanager
    def _holding(self, lease: Lease) -> Iterator[None]:
        """The block hands `lease` to the runner, unless the model has closed meanwhile."""
        with self._guard:
            if not self.stopping.is_set():
                self._leases = [*(each for each in self._leases if each()), weakref.ref(lease)]
                yield
                return
        lease.release()
        raise Closed(f"{self.name!r} was closed while a version loaded")

    def _require_kept(self, target: Served, failure: str) -> None:
        if target.keepsake is None and not self.store.is_intact(target.fetched):
            label = self.store.label_of(target.fetched.entry)
            raise ModelError(f"{failure}: {label} has changed or gone, and no copy was kept")

    def _keep(self, fetched: Fetched) -> Keepsake | None:
        """Copy a model that is replaced in place, unless it is large and shows no sign of ever being replaced."""
        if fetched.entry.name or not isinstance(self.store, LocalStore) or self._options.companions:
            return None
        try:
            files = FileSet.of(fetched.path)
            if self._has_begun or self.live.interval is not None or files.size <= _SMALL_BYTES:
                keepsake = Keepsake(files)
                return keepsake if self.store.is_intact(fetched) else None
        except (OSError, ModelError) as error:
            if self._has_begun or self.live.interval is not None:
                logger.warning("%r will not be able to roll back to this version: %s", self.name, error)
        return None
