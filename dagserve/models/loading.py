"""Loads a model onto its engine: one warmed-up runner per replica."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.device_binder import DeviceBinder
from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.errors import Error, ModelError
from dagserve.models.options import ModelOptions, explained
from dagserve.runtime.devices import gpus_among, spread
from dagserve_ext.predicting import PredictorCaller
from dagserve_ext.signature import Binder


@attrs.frozen(eq=False)
class LoadedModel:
    """`bind` checks a call's arguments, on any thread. Each of `runners` runs bound arrays, one call at a time."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    metadata: Mapping[str, Any]
    bind: Binder
    runners: list[PredictorCaller]
    _predictors: contextlib.ExitStack

    @classmethod
    def of(cls, predictors: Sequence[Predictor], opened: contextlib.ExitStack) -> "LoadedModel":
        first = predictors[0]
        inputs, outputs, metadata = (MappingProxyType(dict(m)) for m in (first.inputs, first.outputs, first.metadata))
        bind = (DeviceBinder if first.on_device else Binder)(first.inputs)
        return cls(inputs, outputs, metadata, bind, [PredictorCaller(predictor) for predictor in predictors], opened)

    @property
    def predictor(self) -> Any:
        """The first replica's."""
        return self.runners[0].predictor

    @property
    def signature(self) -> str:
        # In a file of any other kind, the word may mean anything.
        is_known = self.predictor.platform.startswith("tensorflow") or "signatures" in self.metadata
        return str(self.metadata.get("signature", DEFAULT_SIGNATURE)) if is_known else DEFAULT_SIGNATURE

    @property
    def takes_any_shape(self) -> bool:
        """Whether its engine can be left to judge shapes, and to run calls at the same time."""
        return self.predictor.platform in ("tensorflow_savedmodel", "tensorflow_graphdef")

    @property
    def has_default(self) -> bool:
        return getattr(self.predictor, "is_default", True)

    @functools.cached_property
    def others(self) -> Mapping[str, "LoadedModel | str"]:
        """The other signatures that were loaded, which close with this one. For one that cannot run, the cause."""
        replicas = [getattr(runner.predictor, "others", {}) for runner in self.runners]
        return {
            name: next((each[name] for each in replicas if isinstance(each[name], str)), None)
            or LoadedModel.of([each[name] for each in replicas], contextlib.ExitStack())
            for name in replicas[0]
        }

    @property
    def left_out(self) -> list[str]:
        """The signatures that loading it for a server would add."""
        listed = self.metadata.get("signatures", ()) if self.predictor.platform == "tensorflow_savedmodel" else ()
        return [name for name in listed if name != self.signature and name not in self.others]

    @property
    def on_device(self) -> bool:
        """Whether its runners take and give arrays on a GPU."""
        return isinstance(self.bind, DeviceBinder)

    @property
    def max_rows(self) -> Mapping[str, int]:
        """The longest first axis of each input, if the engine has such limits."""
        return getattr(self.predictor, "max_rows", {}) if self.on_device else {}

    def named(self, signature: str) -> "LoadedModel | None":
        found = self if signature == self.signature else self.others.get(signature)
        return None if isinstance(found, str) else found

    def close(self) -> None:
        """Release every replica. Closing again does nothing."""
        self._predictors.close()


def load_model(options: ModelOptions, replicas: int = 1, all_signatures: bool = False) -> LoadedModel:
    """Load a model, or raise a `ModelError` that names its file and leave nothing behind."""
    with explained(f"cannot load {options.label}"), contextlib.ExitStack() as predictors:
        opened = [
            predictor
            for own, count in _by_device(options, replicas)
            for predictor in _open(own, count, all_signatures, predictors)
        ]
        loaded = LoadedModel.of(opened, predictors)
        try:
            for sample in options.warmup:
                arrays = loaded.bind(sample)
                for runner in loaded.runners:
                    runner(*arrays)
        except Error as cause:
            raise ModelError(f"a warmup= sample failed: {cause}") from cause
        return attrs.evolve(loaded, predictors=predictors.pop_all())


def _by_device(options: ModelOptions, replicas: int) -> Iterator[tuple[ModelOptions, int]]:
    if gpus := gpus_among(options.device):
        for gpu, count in collections.Counter(spread(gpus, replicas)).items():
            yield attrs.evolve(options, device=gpu), count
    else:
        yield options, replicas


def _open(options: ModelOptions, count: int, all_signatures: bool, opened: contextlib.ExitStack) -> list[Predictor]:
    from dagserve.models.engines import predictor_factory  # Not at the top, so that `import dagserve` stays quick.

    with predictor_factory(options, count, all_signatures) as load:
        first = opened.enter_context(contextlib.closing(load()))
        return [
            first,
            *(opened.enter_context(contextlib.closing(first.replicate() or load())) for _ in range(1, count)),
        ]
