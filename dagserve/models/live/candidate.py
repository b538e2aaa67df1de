"""A version on its way to serving: loading it, and making it prove itself."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import ModelError
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.stores import Unavailable
from dagserve.models.live.unwrapping import unwrapped
from dagserve.models.live.warmup import WARMUP_FILE, read_requests
from dagserve.models.loading import LoadedModel, load_model
from dagserve.models.options import ModelOptions, explained
from dagserve.runtime.batch import Batch
from dagserve_ext.routing import Address
from dagserve_ext.signature import AnyShape, Binder

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
Arrays: TypeAlias = tuple[NDArray[Any], ...]


@attrs.define(eq=False)
class Candidate:
    """`options.source` is what was fetched, and `label` is how the user knows it."""

    options: ModelOptions
    live: LiveOptions
    label: str
    number: int | None
    is_first: bool = True
    replaces: LoadedModel | None = None
    """The version whose inputs and outputs it must have."""
    recent: Sequence[Call] = ()
    all_signatures: bool = False
    _recorded: Sequence[Call] = attrs.field(default=(), init=False)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Path]:
        """The model's own file or folder. An archive of versions tells its `number` only now."""
        is_own_format = not isinstance(self.options.backend, str | None)
        with unwrapped(self.options.source, self.number, self.live, is_own_format=is_own_format) as found:
            path, self.number = found
            yield path

    def load(
        self,
        replicas: int,
        guard: Callable[[Path], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> LoadedModel:
        """`guard` is given the model's own file or folder, and may refuse it before or after the load."""
        if not isinstance(self.options.source, Path):
            return load_model(self.options, replicas)
        with explained(f"cannot load {self.label}"), self.opened() as path, contextlib.ExitStack() as on_failure:
            with guard(path):
                try:
                    loaded = load_model(attrs.evolve(self.options, source=path), replicas, self.all_signatures)
                except ModelError as error:  # It names a path that the user may never have seen.
                    raise ModelError(str(error).removeprefix(f"cannot load {path}: ")) from error.__cause__
                on_failure.callback(loaded.close)
            self._recorded = self._read_warmup_file(path, loaded)
            on_failure.pop_all()
        return loaded

    def _read_warmup_file(self, path: Path, loaded: LoadedModel) -> list[Call]:
        file = (path if path.is_dir() else path.parent) / WARMUP_FILE
        chosen, signature = self.options.inputs, loaded.metadata.get("signature")
        if signature is None or not file.is_file():
            return []
        requests = read_requests(file, signature)
        if chosen is not None:  # Inputs from the middle of the graph are in no request.
            keys = chosen if isinstance(chosen, dict) else dict(zip(chosen, chosen, strict=True))
            usable = [request for request in requests if request.keys() >= set(keys.values())]
            requests = [{alias: request[key] for alias, key in keys.items()} for request in usable]
        for name, other in loaded.others.items():
            if not isinstance(other, str):
                for request in read_requests(file, name):
                    with contextlib.suppress(ModelError):  # It fails alone, when it is called.
                        _answer(other, other.bind, None, WARMUP_FILE, ((AnyShape(request),), {}))
        return [((AnyShape(request) if loaded.takes_any_shape else request,), {}) for request in requests]

    def prove(self, loaded: LoadedModel, bind: Binder, batch: Batch | None) -> None:
        """Raise unless it can take the place of the version before, and every replica answers."""
        with explained(f"cannot serve {self.label}"):
            if self.replaces is not None and self.replaces.has_default:
                _require_compatible(self.replaces, loaded)
            trials = [(f"a request in {WARMUP_FILE}", call) for call in self._recorded]
            answered = False
            for recent in self.recent:
                try:
                    answered |= self._answer_again(loaded, bind, batch, recent)
                except ModelError:
                    # A version that returns has proved itself, and need not take all that its successor did.
                    if self.replaces is not None:
                        raise
            if not self.is_first and batch is not None and batch.sizes:
                trials += [("a warmup= sample", ((sample,), {})) for sample in self.options.warmup]
            for what, call in trials:  # A generator's closure would keep `loaded` alive through a traceback.
                answered |= _answer(loaded, bind, batch, what, call)
            if self.replaces is not None and loaded.has_default and not answered and not self.options.warmup:
                _answer(loaded, bind, batch, "made-up inputs", _made_up(loaded))

    def _answer_again(self, loaded: LoadedModel, bind: Binder, batch: Batch | None, call: Call) -> bool:
        what = "a recent call that the serving version answered"
        if not call[0] or not isinstance(address := call[0][0], Address):
            return _answer(loaded, bind, batch, what, call)
        inputs = call[0][1]
        if not address.checks_shapes and loaded.takes_any_shape:
            inputs = AnyShape(inputs)
        if address.signature is None:
            return _answer(loaded, bind, None if bind.has_misshapen(call[0][1]) else batch, what, ((inputs,), {}))
        # Any other signature may change or go, as no pipeline was built on it.
        was, now = (each and each.named(address.signature) for each in (self.replaces, loaded))
        if was is None or now is None or was.inputs != now.inputs:
            return False
        return _answer(now, now.bind, None, what, ((inputs,), {}))


def _answer(loaded: LoadedModel, bind: Binder, batch: Batch | None, what: str, call: Call) -> bool:
    """Run a call on every replica, and tell whether that proved anything."""
    try:
        arrays = bind(*call[0], **call[1])
        if any(array.shape[:1] == (0,) for array in arrays):  # Such a call may be answered without the engine.
            return False
        for inputs in _as_batches(arrays, list(loaded.inputs), batch):
            for runner in loaded.runners:
                runner(*inputs)
    except Exception as error:
        raise ModelError(f"it fails on {what}: {error}") from error
    return True


def _as_batches(arrays: Arrays, names: list[str], batch: Batch | None) -> Iterator[Arrays]:
    """A call as the engine could see it: within the limit on rows, and at each permitted size."""
    has_rows = [
        bool(array.ndim and batch and name not in batch.shared) for name, array in zip(names, arrays, strict=True)
    ]
    if batch is None or not any(has_rows):
        yield tuple(map(np.array, arrays))  # Copies, as a predictor may write to its inputs.
        return
    count = len(arrays[has_rows.index(True)])
    for size in batch.sizes or [min(count, batch.limit)]:
        rows = np.arange(size) % count
        yield tuple(array[rows] if is_rows else array for array, is_rows in zip(arrays, has_rows, strict=True))


def _made_up(loaded: LoadedModel) -> Call:
    from dagserve.models.conversion.comparing import record_trials

    try:
        return (record_trials(loaded.runners[0].predictor, loaded.inputs, ())[0][0],), {}
    except ModelError as error:
        cause = str(error).partition("made-up inputs: ")[2]
        raise Unavailable(
            f"it fails on made-up inputs, and there is no real call or warmup= to try instead: {cause}"
        ) from None


def _require_compatible(old: LoadedModel, new: LoadedModel) -> None:
    """Every call that worked must work, and give what its caller expects."""
    if not new.has_default:
        raise ModelError(f"it has no signature {old.signature!r}, and several others")
    if old.inputs.keys() != new.inputs.keys():
        raise ModelError(f"its inputs are {list(new.inputs)}, but the serving version's are {list(old.inputs)}")
    # A lone output comes back as an array, which another would turn into a dict.
    if not old.outputs.keys() <= new.outputs.keys() or len(old.outputs) == 1 < len(new.outputs):
        raise ModelError(f"its outputs are {list(new.outputs)}, but the serving version's are {list(old.outputs)}")
    _require_specs("input", old.inputs, new.inputs, _covers)
    _require_specs("output", old.outputs, new.outputs, _may_equal)


def _require_specs(
    side: str,
    old: Mapping[str, TensorSpec],
    new: Mapping[str, TensorSpec],
    fits: Callable[[TensorSpec, TensorSpec], bool],
) -> None:
    for name, was in old.items():
        now = new[name]
        if was.dtype != now.dtype or not fits(now, was):
            raise ModelError(
                f"its {side} {name!r} is {now.dtype} of shape {now.shape}, "
                f"but the serving version's is {was.dtype} of shape {was.shape}"
            )


def _covers(wide: TensorSpec, narrow: TensorSpec) -> bool:
    if wide.shape is None or narrow.shape is None or len(wide.shape) != len(narrow.shape):
        return wide.shape is None
    return all(one in (None, other) for one, other in zip(wide.shape, narrow.shape, strict=True))


def _may_equal(one: TensorSpec, other: TensorSpec) -> bool:
    if one.shape is None or other.shape is None:
        return True
    pairs = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(None in pair or pair[0] == pair[1] for pair in pairs)
