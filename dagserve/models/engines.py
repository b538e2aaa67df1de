"""Chooses the engine for a model, as `backend=` and `precision=` ask."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import attrs

from dagserve.backends.formats import Format
from dagserve.backends.predictor import Predictor
from dagserve.backends.user import UserPredictor
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.options import ModelOptions
from dagserve.runtime.devices import gpus_among

_SUFFIX_FOR = {"tensorflow": ".pb", "onnxruntime": ".onnx", "litert": ".tflite", "tensorrt": ".plan"}
_NATIVE_ENGINE = {Format.ONNX: "onnxruntime", Format.TFLITE: "litert", Format.PLAN: "tensorrt"}


@contextlib.contextmanager
def predictor_factory(options: ModelOptions, replicas: int, all_signatures: bool) -> Iterator[Callable[[], Predictor]]:
    """Give a function that loads the model. It may need temporary files, so it works only inside the block."""
    backend = options.source if isinstance(options.source, Predictor) else options.backend
    if not isinstance(backend, str | None):
        yield _user_factory(backend, options)
        return
    if backend is not None and backend not in _SUFFIX_FOR:
        raise ModelError(f"there is no backend {backend!r}; the choices are {list(_SUFFIX_FOR)}, or a ds.Predictor")
    file = opening.find_file(options)
    native = _NATIVE_ENGINE.get(file.format, "tensorflow") if file else "tensorflow"
    engine = backend or native
    if options.providers and engine != "onnxruntime":
        raise ModelError('providers= belongs to ONNX Runtime; add backend="onnxruntime"')
    if engine == "tensorrt":
        from dagserve.models.conversion.plans import plan_factory

        with plan_factory(file, options, replicas) as load:
            yield load
        return
    if native == "tensorrt":
        raise ModelError("a plan runs only on TensorRT")
    options = _on_device(engine, options)
    if engine == native and options.precision == "fp32" and not options.shapes:
        with opening.runnable(file, options) as runnable:
            yield functools.partial(
                opening.open_file, runnable, options, replicas=replicas, all_signatures=all_signatures
            )
        return
    if engine == native == "tensorflow":
        raise ModelError('precision= and shapes= apply to a conversion; add backend="onnxruntime" or "litert"')

    from dagserve.models.conversion import cache, checked

    with cache.converted(file, options, _SUFFIX_FOR[engine]) as result:
        yield functools.partial(
            checked.open_result, result, options, replicas=replicas, encode_strings=native != "onnxruntime"
        )


def _on_device(engine: str, options: ModelOptions) -> ModelOptions:
    """`options` for an engine other than TensorRT, with `device=` as that engine takes it."""
    if options.profile or options.plugins:
        raise ModelError('profile= and plugins= belong to TensorRT; add backend="tensorrt"')
    if options.device and options.providers:
        raise ModelError("providers= and device= both say where it runs; pass only one")
    if not gpus_among(options.device) or engine == "tensorflow":
        return options
    if engine == "litert":
        raise ModelError('LiteRT runs on the CPU; for this device=, add backend="tensorrt" or "onnxruntime"')
    settings = {"device_id": int(options.device[0].removeprefix("cuda:")), "use_tf32": 0}
    return attrs.evolve(options, providers=[("CUDAExecutionProvider", settings)])


def _user_factory(backend: Predictor | Callable[..., Predictor], options: ModelOptions) -> Callable[[], Predictor]:
    unused = (
        "signature",
        "tags",
        "inputs",
        "outputs",
        "checkpoint",
        "architecture",
        "providers",
        "dequantize",
        "shapes",
        "device",
        "profile",
        "plugins",
    )
    given = [name for name in unused if getattr(options, name)] + ["precision"] * (options.precision != "fp32")
    if given:
        raise ModelError(f"{given[0]}= does not reach a ds.Predictor of your own; pass it with functools.partial")
    if isinstance(backend, Predictor):
        return lambda: UserPredictor(backend, is_borrowed=True)
    return lambda: UserPredictor(backend(options.source))
