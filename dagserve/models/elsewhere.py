"""Models that an executor's workers load, and which must be the same in them all.

If the model itself has the executor, one worker describes it to the process that fuses its calls.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NoReturn, cast

import attrs

from dagserve.backends.predictor import Predictor
from dagserve.errors import ModelError
from dagserve.models.live.candidate import Candidate
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.versions import best_candidate
from dagserve.models.loading import LoadedModel
from dagserve.models.options import ModelOptions, explained
from dagserve.models.storage.files import FileSet, FileStamp, digest
from dagserve.models.storage.sealing import read_key
from dagserve.runtime.batch import Batch
from dagserve.runtime.devices import gpus_among
from dagserve.runtime.service import Service
from dagserve.runtime.workers.agreement import Record, Weights, exempt
from dagserve.runtime.workers.hosting import Hosted
from dagserve.steps.op import OpSettings
from dagserve_ext.signature import Binder

Fit = Callable[[LoadedModel], tuple[Batch | None, Binder]]


def host_model(
    service: Service,
    name: str,
    settings: OpSettings,
    options: ModelOptions,
    candidate: Candidate,
    fit: Fit,
    digests: dict[int | None, bytes],
) -> tuple[Hosted, LoadedModel]:
    """The model on its workers, and what it looks like. Like loading `candidate`, this tells its number.

    `digests` keeps what each version's files held when they were first loaded.
    """
    if gpus_among(options.device):
        raise _has_gpu(name)
    with explained(f"cannot load {candidate.label}"):
        key = None if candidate.live.key is None else read_key(candidate.live.key)
    live = attrs.evolve(candidate.live, key=key, on_reload=None)
    load = functools.partial(_InWorker, name, options, live, candidate.all_signatures, fit)
    pool, is_batched = cast(Executor, settings.pool), settings.batch is not None
    hosted = Hosted(service, pool, name, load, is_class=True, replicas=settings.replicas, is_batched=is_batched)
    hosted.build_with(candidate.number, digests.get(live.pinned if candidate.number is None else candidate.number))
    candidate.number, content, portrait = hosted.ask(describe=True)
    digests[candidate.number] = content
    hosted.build_with(candidate.number, content)  # Workers that load later take the same, or none.
    return hosted, LoadedModel.of([portrait], contextlib.ExitStack())


def load_on_record(
    record: Record, service: Service, name: str, options: ModelOptions, candidate: Candidate, replicas: int
) -> LoadedModel:
    """For a model inside an op, in one of the op's workers."""
    source = source_of(options, candidate.live)
    if source in record:
        return candidate.load(replicas)
    loaded, content = _load_and_digest(candidate, replicas)
    if content:
        record.setdefault(source, Weights(name, candidate.number, content))
        service.on_close(lambda _: exempt(record, source))
    return loaded


def source_of(options: ModelOptions, live: LiveOptions) -> Hashable:
    """What a record knows a model by."""
    place = options.label if live.url is None else live.url.identity(live.storage_options)
    return place, live.pinned, live.filename, *map(str, options.companions)


class _Portrait(Predictor):
    """All that is read of a predictor, without its weights."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.inputs, self.outputs, self.metadata = dict(loaded.inputs), dict(loaded.outputs), dict(loaded.metadata)
        self.others = {name: each if isinstance(each, str) else _Portrait(each) for name, each in loaded.others.items()}
        for name in ("platform", "is_default", "keeps_state", "wiring"):
            if hasattr(loaded.predictor, name):
                setattr(self, name, getattr(loaded.predictor, name))

    def predict(self, *inputs: Any) -> NoReturn:
        raise ModelError("the model is loaded only in its workers")


class _InWorker:
    def __init__(
        self,
        name: str,
        options: ModelOptions,
        live: LiveOptions,
        all_signatures: bool,
        fit: Fit,
        number: int | None,
        expected: bytes | None,
    ) -> None:
        candidate = best_candidate(options, live if number is None else attrs.evolve(live, version=number))
        candidate.all_signatures = all_signatures
        loaded, self._digest = _load_and_digest(candidate, 1, expected)
        self._loaded, self._number = loaded, candidate.number
        try:
            if loaded.on_device:
                raise _has_gpu(name)
            batch, bind = fit(loaded)
            candidate.prove(loaded, bind, batch)
        except BaseException:
            loaded.close()
            raise

    def __call__(self, *arrays: Any, signature: str | None = None, describe: bool = False) -> Any:
        if describe:
            return self._number, self._digest, _Portrait(self._loaded)
        loaded = self._loaded if signature is None else self._loaded.named(signature)
        if loaded is None:
            raise ModelError(f"a worker could not load the signature {signature!r}")
        return loaded.runners[0](*arrays)

    def close(self) -> None:
        self._loaded.close()


def _load_and_digest(candidate: Candidate, replicas: int, expected: bytes | None = None) -> tuple[LoadedModel, bytes]:
    """The digest is of the files' content, since each machine may have a copy of its own. A live model has none."""
    content = b""

    @contextlib.contextmanager
    def guard(path: Path) -> Iterator[None]:
        nonlocal content
        paths = [path, *candidate.options.companions]
        files = _files_of(paths)
        content = hashlib.sha256("".join(map(digest, files)).encode()).digest()
        if expected not in (None, content):
            raise ModelError("its files differ from those that it started with; close it and start it again")
        yield
        if changed := files.items() ^ _files_of(paths).items():
            raise ModelError(f"its files changed while it loaded, such as {min(changed)[0].name}")

    return candidate.load(replicas, guard), content


def _files_of(paths: list[Path]) -> dict[Path, FileStamp]:
    found = {each.root / name: each.stamps[name] for each in map(FileSet.of, paths) for name in sorted(each.stamps)}
    return {path: stamp for path, stamp in found.items() if path.parent.name != "__pycache__"}


def _has_gpu(name: str) -> ModelError:
    return ModelError(f"{name!r} has a GPU, so its pool must be one of threads; or put it in a pipeline on that pool")
