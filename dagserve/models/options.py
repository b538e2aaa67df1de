"""What a user says about a model. Building the options reads no file."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from dagserve.backends.predictor import Predictor
from dagserve.errors import Error, ModelError
from dagserve.models.storage.locations import absolute
from dagserve.runtime.checks import optional_positive_int
from dagserve.runtime.devices import as_devices

PathLike: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = PathLike | Predictor | Callable[..., Any]
"""A file or folder, or a live model: a Keras model, a `tf.function` or a ready predictor."""
PRECISIONS = ("fp32", "fp16", "int8")


def _source(source: Any) -> Any:
    if isinstance(source, str | bytes | os.PathLike):
        return absolute(source)  # type: ignore[arg-type]
    packages = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    if isinstance(source, Predictor) or packages & {"keras", "tf_keras", "tensorflow"}:
        return source
    raise TypeError(f"a model is a path, a Keras model, a tf.function or a ds.Predictor, not {type(source).__name__}")


def _architecture(architecture: PathLike | Callable[[], Any] | None) -> Path | Callable[[], Any] | None:
    return architecture if callable(architecture) else _optional_path(architecture)


def _backend(backend: Any) -> str | Predictor | Callable[[Path], Predictor] | None:
    if isinstance(backend, str | Predictor | None) or callable(backend):
        return backend  # type: ignore[no-any-return]
    raise TypeError(f"backend= is an engine's name, or a ds.Predictor or its class, not {type(backend).__name__}")


def _precision(precision: str | None) -> str:
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision= is one of {', '.join(PRECISIONS)}, not {precision!r}")
    return precision or "fp32"


def _providers(providers: str | Iterable[Any] | None) -> tuple[Any, ...]:
    return (providers,) if isinstance(providers, str) else tuple(providers or ())


def _shapes(shapes: Mapping[str, Sequence[int | None]] | None) -> dict[str, tuple[int | None, ...]]:
    return {
        name: tuple(None if size is None or size < 0 else int(size) for size in shape)
        for name, shape in (shapes or {}).items()
    }


def _profile(profile: Mapping[str, Iterable[Iterable[int]]] | None) -> dict[str, tuple[tuple[int, ...], ...]]:
    ranges = {}
    for name, shapes in (profile or {}).items():
        try:
            low, usual, high = ranges[name] = tuple(tuple(map(operator.index, shape)) for shape in shapes)
            is_ordered = all(0 <= a <= b <= c for a, b, c in zip(low, usual, high, strict=True))
        except (TypeError, ValueError):
            is_ordered = False
        if not is_ordered:
            raise ValueError(f"profile= takes the (smallest, usual, largest) shapes of {name!r}, not {shapes!r}")
    return ranges


def _objects(objects: Mapping[str, Any] | None) -> dict[str, Any]:
    return dict(objects or {})


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else absolute(path)


def _paths(paths: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    return tuple(map(absolute, [paths] if isinstance(paths, str | bytes | os.PathLike) else paths))


def _strings(values: Iterable[str]) -> tuple[str, ...]:
    strings = tuple(values)
    if not all(isinstance(value, str) for value in strings):
        raise TypeError(f"expected names, but got {strings!r}")
    return strings


def _tags(tags: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(tags, str):
        return tuple(tag.strip() for tag in tags.split(","))
    return None if tags is None else _strings(tags)


def _names(names: str | Iterable[str] | Mapping[str, str] | None) -> tuple[str, ...] | dict[str, str] | None:
    if isinstance(names, Mapping):
        return dict(zip(_strings(names), _strings(names.values()), strict=True))
    return None if names is None else _strings([names] if isinstance(names, str) else names)


def _samples(samples: object) -> tuple[Any, ...]:
    if samples is None:
        return ()
    return tuple(samples) if isinstance(samples, list | tuple) else (samples,)


@attrs.frozen(eq=False)
class ModelOptions:
    """The arguments of `ds.Model` that say what to load. Paths are made absolute, against a later `chdir`."""

    source: Any = attrs.field(converter=_source)
    """A `Path`, or a live model."""
    signature: str | None = attrs.field(default=None, kw_only=True)
    tags: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, converter=_tags)
    inputs: tuple[str, ...] | dict[str, str] | None = attrs.field(default=None, kw_only=True, converter=_names)
    outputs: tuple[str, ...] | dict[str, str] | None = attrs.field(default=None, kw_only=True, converter=_names)
    checkpoint: Path | None = attrs.field(default=None, kw_only=True, converter=_optional_path)
    warmup: tuple[Any, ...] = attrs.field(default=None, kw_only=True, converter=_samples, repr=False)
    op_libraries: tuple[Path, ...] = attrs.field(default=(), kw_only=True, converter=_paths)
    threads: int | None = attrs.field(
        default=None,
        kw_only=True,
        validator=attrs.validators.optional([attrs.validators.instance_of(int), attrs.validators.ge(1)]),
    )
    trusted: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))
    architecture: Path | Callable[[], Any] | None = attrs.field(default=None, kw_only=True, converter=_architecture)
    custom_objects: dict[str, Any] = attrs.field(default=None, kw_only=True, converter=_objects)
    dequantize: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))
    providers: tuple[Any, ...] = attrs.field(default=None, kw_only=True, converter=_providers)
    backend: str | Predictor | Callable[[Path], Predictor] | None = attrs.field(
        default=None, kw_only=True, converter=_backend
    )
    precision: str = attrs.field(default=None, kw_only=True, converter=_precision)
    samples: tuple[Any, ...] = attrs.field(default=None, kw_only=True, converter=_samples, repr=False)
    shapes: dict[str, tuple[int | None, ...]] = attrs.field(default=None, kw_only=True, converter=_shapes)
    tolerance: float | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(attrs.validators.ge(0))
    )
    device: tuple[str, ...] = attrs.field(default=None, kw_only=True, converter=as_devices)
    max_rows: int | None = attrs.field(default=None, kw_only=True, validator=optional_positive_int)
    """This and the rest are TensorRT's."""
    profile: dict[str, tuple[tuple[int, ...], ...]] = attrs.field(default=None, kw_only=True, converter=_profile)
    plugins: tuple[Path, ...] = attrs.field(default=(), kw_only=True, converter=_paths)
    cuda_graphs: bool = attrs.field(default=True, kw_only=True, validator=attrs.validators.instance_of(bool))

    @property
    def examples(self) -> tuple[Any, ...]:
        """The inputs to trace, calibrate and check a conversion with."""
        return self.samples or self.warmup

    @property
    def companions(self) -> list[Path]:
        """Files elsewhere that every version reads."""
        return [path for path in (self.checkpoint, self.architecture) if isinstance(path, Path)]

    @property
    def label(self) -> str:
        """The source, as messages name it."""
        if isinstance(self.source, Path):
            return str(self.source)
        return str(getattr(self.source, "__name__", None) or getattr(self.source, "name", type(self.source).__name__))


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn whatever goes wrong into a `ModelError` that starts with `failure`."""
    try:
        yield
    except Exception as cause:
        raise ModelError(f"{failure}: {cause if isinstance(cause, Error | OSError) else repr(cause)}") from cause
