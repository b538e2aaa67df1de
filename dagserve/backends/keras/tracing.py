"""Traces a Keras model or a `tf.function` to a SavedModel with one signature."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dagserve.backends.choices import DEFAULT_SIGNATURE, select_signature
from dagserve.backends.keras.names import stable_names
from dagserve.backends.tensorflow.describing import count_operations
from dagserve.errors import ModelError, import_extra

Sample = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int | None]]


@attrs.frozen
class _Call:
    """`function(arguments)` runs the model; `arguments` is a nest with a named `tf.TensorSpec` for each input."""

    function: Callable[[Any], Any]
    arguments: Any
    output_names: Sequence[str] = ()


def export(source: Any, folder: str, *, signature: str | None, samples: Sequence[Sample], shapes: Shapes) -> None:
    """Write `source` to `folder` with its weights as they are now.

    `samples` tell the inputs of a model or function that does not declare them; `shapes` replace declared ones.
    """
    tf = import_extra("tensorflow", "tensorflow", ModelError)
    try:
        with tf.init_scope():
            _save(tf, _describe_call(tf, source, signature, samples), folder, shapes)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"it cannot be traced to a TensorFlow graph: {error}") from error


def _save(tf: Any, call: _Call, folder: str, shapes: Shapes) -> None:
    leaves = tf.nest.flatten(call.arguments)
    if composite := [leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec) and not isinstance(leaf, tf.TensorSpec)]:
        raise ModelError(f"only dense tensors can be inputs, not {composite[0]}")
    wishes = [
        (key or leaf.name or "input", leaf)
        for key, leaf in _keyed(tf, call.arguments)
        if isinstance(leaf, tf.TensorSpec)
    ]
    input_names = stable_names(wish for wish, _ in wishes)

    def serve(*tensors: Any) -> dict[str, Any]:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        results = list(_keyed(tf, call.function(tf.nest.pack_sequence_as(call.arguments, filled))))
        unkeyed = call.output_names
        if len(unkeyed) != len(results):
            unkeyed = ["output"] if len(results) == 1 else [f"output_{index}" for index in range(len(results))]
        output_names = stable_names(key or name for (key, _), name in zip(results, unkeyed, strict=True))
        return {name: tensor for name, (_, tensor) in zip(output_names, results, strict=True)}

    specs = [
        tf.TensorSpec(shapes.get(name, spec.shape), spec.dtype, name)
        for name, (_, spec) in zip(input_names, wishes, strict=True)
    ]
    concrete = tf.function(serve).get_concrete_function(*specs)
    if any("PyFunc" in operation for operation in count_operations(concrete.graph.as_graph_def())):
        raise ModelError(
            "it calls tf.py_function or tf.numpy_function, which no graph can hold; make that part a ds.op"
        )
    # Holding only what the graph uses is several times quicker than saving the model, which traces every layer.
    root = tf.Module()
    root.weights = list(concrete.variables)
    owners = (getattr(handle, "_parent_trackable", None) for handle in concrete.captured_inputs)
    root.resources = [owner() for owner in owners if owner is not None]
    tf.saved_model.save(root, folder, signatures=concrete)


def _keyed(tf: Any, nest: Any, key: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Yield the leaves in TensorFlow's order, each with the dict key or field name nearest to it."""
    if hasattr(nest, "_asdict"):
        for name, value in nest._asdict().items():
            yield from _keyed(tf, value, name)
    elif isinstance(nest, Mapping):
        for name in sorted(nest):
            yield from _keyed(tf, nest[name], str(name))
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from _keyed(tf, item, key)
    else:
        yield from ((key, leaf) for leaf in tf.nest.flatten(nest))


def _describe_call(tf: Any, source: Any, signature: str | None, samples: Sequence[Sample]) -> _Call:
    if hasattr(source, "signatures") and not hasattr(source, "layers"):  # From `tf.saved_model.load`.
        source = source.signatures[select_signature(list(source.signatures), signature)]
    elif signature is not None:
        select_signature([DEFAULT_SIGNATURE], signature)
    if hasattr(source, "count_params"):
        return _keras_call(tf, source, samples)
    if isinstance(source, tf.Module) and callable(source):
        source = source.__call__
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        concrete = source
    elif getattr(source, "input_signature", None) is not None:
        concrete = source.get_concrete_function()
    elif samples:
        specs = _sample_specs(tf, samples)
        by_name = specs.keys() <= inspect.signature(source).parameters.keys()
        return _Call(lambda given: source(**given) if by_name else source(_lone_or_all(given)), specs)
    else:
        raise ModelError(
            "the function does not declare its inputs; "
            "give tf.function an input_signature, or pass warmup={name: sample} to show them"
        )
    return _Call(lambda given: concrete(*given[0], **given[1]), concrete.structured_input_signature)


def _keras_call(tf: Any, model: Any, samples: Sequence[Sample]) -> _Call:
    if any(base.__module__.startswith("keras.") for base in type(model).__mro__):
        backend = import_extra("keras", "keras", ModelError).backend.backend()
        if backend != "tensorflow":
            raise ModelError(f"Keras runs on {backend} in this process; tracing needs KERAS_BACKEND=tensorflow")

    def run(given: Any) -> Any:
        return model(given, training=False)

    if getattr(model, "inputs", None):
        nest = getattr(model, "_functional", model).input  # A Sequential of Keras 3 wraps the model that knows.
        specs = tf.nest.map_structure(lambda tensor: _input_spec(tf, tensor), nest)
        return _Call(run, specs, [tensor._keras_history[0].name for tensor in model.outputs])
    if samples:
        return _Call(lambda given: run(_lone_or_all(given)), _sample_specs(tf, samples))
    shape = (model.get_build_config() or {}).get("input_shape")
    if not isinstance(shape, list | tuple) or not all(isinstance(size, int | None) for size in shape):
        raise ModelError("the model does not declare its inputs; pass warmup={name: sample} to show them")
    return _Call(run, tf.TensorSpec([None, *shape[1:]], model.dtype or "float32", "input"))


def _input_spec(tf: Any, tensor: Any) -> Any:
    name = tensor._keras_history[0].name
    is_composite = getattr(tensor, "sparse", False) or getattr(tensor, "ragged", False)
    if is_composite or not isinstance(getattr(tensor, "type_spec", None), tf.TensorSpec | None):
        raise ModelError(f"only dense tensors can be inputs, but {name!r} is sparse or ragged")
    return tf.TensorSpec(tensor.shape, tensor.dtype, name)


def _lone_or_all(given: Mapping[str, Any]) -> Any:
    return next(iter(given.values())) if len(given) == 1 else given


def _sample_specs(tf: Any, samples: Sequence[Sample]) -> dict[str, Any]:
    """Leave axis 0 free, and any other on which the samples differ."""
    specs = {}
    for name in samples[0]:
        arrays = [np.asarray(sample[name]) for sample in samples]
        axes = zip(*(array.shape for array in arrays), strict=True)
        shape = [sizes[0] if axis and len(set(sizes)) == 1 else None for axis, sizes in enumerate(axes)]
        # NumPy makes float64 of plain numbers, while weights are nearly always float32.
        dtype = tf.float32 if arrays[0].dtype == np.float64 else tf.as_dtype(arrays[0].dtype)
        specs[name] = tf.TensorSpec(shape, dtype)
    return specs
