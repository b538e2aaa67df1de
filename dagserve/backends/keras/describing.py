"""Tells a Keras model's inputs and outputs from its configuration alone."""

import math
import re
from collections.abc import Iterator
from typing import Any

from dagserve.backends.keras.names import stable_names
from dagserve.backends.predictor import Shape
from dagserve.backends.tensor_info import SignatureInfo, TensorInfo

_KEEP_SHAPE = {"Activation", "BatchNormalization", "Dropout", "LayerNormalization", "LeakyReLU", "ReLU", "Softmax"}
_GLOBAL_POOLING = re.compile(r"Global\w+Pooling\dD")
_CONVOLUTION = re.compile(r"(?:Separable)?Conv(\d)D(?:Transpose)?")
_RECURRENT = {"GRU", "LSTM", "SimpleRNN"}


def describe_config(config: dict[str, Any]) -> SignatureInfo:
    """The file does not record output shapes: they are given where the last layers make them plain."""
    network = _Network(config)
    inputs, outputs = list(network.ends("input_layers")), list(network.ends("output_layers"))
    return SignatureInfo(
        None,
        dict(zip(stable_names(name for name, _ in inputs), (network.input(layer) for _, layer in inputs), strict=True)),
        dict(
            zip(stable_names(name for name, _ in outputs), (network.output(layer) for _, layer in outputs), strict=True)
        ),
    )


def _references(nest: Any, key: str | None = None) -> Iterator[tuple[str | None, str]]:
    """Yield the layer of each `[layer, node, tensor]` in a nest, with the dict key nearest to it."""
    if isinstance(nest, dict) and nest.get("class_name") == "__keras_tensor__":
        yield key, nest["config"]["keras_history"][0]
    elif isinstance(nest, dict) and nest.get("class_name") == "__tuple__":
        yield from _references(nest.get("items") or nest.get("config"), key)
    elif isinstance(nest, dict):
        for name in sorted(nest):
            yield from _references(nest[name], name)
    elif isinstance(nest, list):
        if len(nest) >= 3 and isinstance(nest[0], str) and isinstance(nest[1], int):
            yield key, nest[0]
        else:
            for item in nest:
                yield from _references(item, key)


def _shape(stored: Any) -> Shape:
    sizes = stored.get("items") if isinstance(stored, dict) else stored
    return tuple(sizes) if isinstance(sizes, list) and all(isinstance(size, int | None) for size in sizes) else None


def _dtype(settings: dict[str, Any]) -> str:
    policy = settings.get("dtype") or "float32"
    return str(policy["config"]["name"] if isinstance(policy, dict) else policy).removeprefix("mixed_")


class _Network:
    def __init__(self, config: dict[str, Any]) -> None:
        settings = config["config"]
        self._settings = settings if isinstance(settings, dict) else {"layers": settings}  # Before Keras 2.2.3.
        self._layers = {
            layer.get("name") or layer["config"]["name"]: layer for layer in self._settings.get("layers", ())
        }
        self._order = list(self._layers)
        self._is_sequential = "input_layers" not in self._settings

    def ends(self, side: str) -> Iterator[tuple[str, str]]:
        """Yield the name and the layer of each input or output. A subclassed model lists none."""
        if not self._is_sequential:
            yield from ((key or layer, layer) for key, layer in _references(self._settings[side]))
        elif self._order and side == "output_layers":
            yield self._order[-1], self._order[-1]
        elif self._order:
            first = self._order[0]
            yield first if self._layers[first]["class_name"] == "InputLayer" else f"{first}_input", first

    def input(self, name: str) -> TensorInfo:
        settings = self._layers[name]["config"]
        stored = settings.get("batch_shape") or settings.get("batch_input_shape")
        return TensorInfo(_dtype(settings), _shape(stored or self._settings.get("build_input_shape")))

    def output(self, name: str) -> TensorInfo:
        return TensorInfo(_dtype(self._layers[name]["config"]), self._output_shape(name))

    def _output_shape(self, name: str) -> Shape:
        kind, settings = self._layers[name]["class_name"], self._layers[name]["config"]
        if kind == "InputLayer":
            return self.input(name).shape
        if kind == "Flatten":
            before = self._input_shape(name)
            return None, math.prod(size or 0 for size in before[1:]) or None if before else None
        channels_last = settings.get("data_format") != "channels_first"
        if _GLOBAL_POOLING.fullmatch(kind) and not settings.get("keepdims"):
            return None, (self._input_shape(name) or (None,))[-1] if channels_last else None
        if (convolution := _CONVOLUTION.fullmatch(kind)) and channels_last:
            return *[None] * (1 + int(convolution[1])), settings["filters"]
        if kind in _RECURRENT and not settings.get("return_sequences"):
            return None, settings["units"]
        before = self._input_shape(name) if kind == "Dense" or kind in _KEEP_SHAPE else None
        return (*before[:-1], settings["units"]) if before and kind == "Dense" else before

    def _input_shape(self, name: str) -> Shape:
        layer = self._layers[name]
        if recorded := _shape((layer.get("build_config") or {}).get("input_shape")) or self.input(name).shape:
            return recorded
        if self._is_sequential:
            sources = self._order[: self._order.index(name)][-1:]
        else:
            sources = [source for _, source in _references(layer.get("inbound_nodes"))]
        return self._output_shape(sources[0]) if len(sources) == 1 else None
