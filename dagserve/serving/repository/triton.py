"""A model's config.pbtxt. What would change its answers and cannot be followed is refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dagserve.errors import ModelError
from dagserve.serving.repository.configs import SCHEMA, read_text_message, version_settings
from dagserve.serving.repository.found import Found, is_python_model, one_model
from dagserve.serving.rpc.schema import Message

_FILENAMES = {  # By platform or backend.
    "": None,
    "tensorflow": None,
    "tensorflow_savedmodel": "model.savedmodel",
    "tensorflow_graphdef": "model.graphdef",
    "onnxruntime": "model.onnx",
    "onnxruntime_onnx": "model.onnx",
    "tensorrt": "model.plan",
    "tensorrt_plan": "model.plan",
}
_PARAMETERS = {"TF_SIGNATURE_DEF": "signature", "TF_GRAPH_TAG": "tags"}
_GPU, _CPU = 1, 2


def read_triton_model(path: Path) -> Found:
    folder = path.parent
    config = read_text_message(path, SCHEMA.Triton()) if path.exists() else SCHEMA.Triton()
    for obstacle in _obstacles(config, folder):
        raise ModelError(f"cannot serve {folder}: {obstacle}. To serve the others, give each folder as a target")
    settings = one_model(folder).settings | version_settings(path, config.version_policy) | _instances(config)
    if filename := config.default_model_filename or _FILENAMES[config.platform or config.backend]:
        settings["filename"] = filename
    if config.max_batch_size > 0 and config.HasField("dynamic_batching"):
        settings["batch"] = config.max_batch_size
        settings["batch_wait"] = config.dynamic_batching.max_queue_delay_microseconds / 1e6
    for side, tensors in {"inputs": config.input, "outputs": config.output}.items():
        if names := {each.name: each.name for each in tensors if not each.optional}:  # A list would lose any ":0".
            settings[side] = names
    for parameter, name in _PARAMETERS.items():
        if parameter in config.parameters:
            settings[name] = config.parameters[parameter].string_value
    return Found(folder.name, folder, settings)


def _obstacles(config: Message, folder: Path) -> Iterator[str]:
    kinds = [config.platform, config.backend]
    if "ensemble" in kinds or config.HasField("ensemble_scheduling"):
        yield "it is an ensemble; write it as a ds.pipeline, and serve that as module:step"
    is_python = "python" in kinds or any(
        name.endswith(".py") for name in (config.runtime, config.default_model_filename)
    )
    if is_python or (not any(kinds) and is_python_model(folder)):
        yield "it is for Triton's Python backend; write it as a ds.op, and serve that as module:step"
    for kind in kinds:
        if kind not in _FILENAMES:
            yield f"it needs Triton's {kind} backend; export it to ONNX"
    for name in ("sequence_batching", "model_repository_agents"):
        if config.HasField(name):
            yield f"its {name} is not supported"
    if config.cc_model_filenames:
        yield "its cc_model_filenames is not supported; name the file for this machine as default_model_filename"
    if "TF_INIT_OPS_FILE" in config.parameters:
        yield "its TF_INIT_OPS_FILE is not supported; export a SavedModel, which holds its own initialization"
    if config.batch_input or config.batch_output or config.model_transaction_policy.decoupled:
        yield "batch_input, batch_output and decoupled are not supported"
    for tensor in (*config.input, *config.output):
        if tensor.HasField("reshape") and tensor.reshape.shape != tensor.dims:
            yield f"the reshape of {tensor.name!r} is not supported; remove it, and use the model's own shape"
        if tensor.allow_ragged_batch or tensor.is_shape_tensor or tensor.is_non_linear_format_io:
            yield f"{tensor.name!r} is a ragged, non-linear or shape tensor, which is not supported"


def _instances(config: Message) -> dict[str, Any]:
    """A model runs on GPUs or on the CPU, so where it has both the GPUs count."""
    groups = [group for group in config.instance_group if not group.passive]
    on_gpus = [(gpu, group) for group in groups if group.kind == _GPU or group.gpus for gpu in group.gpus or [0]]
    if on_gpus:
        devices = sorted({f"cuda:{gpu}" for gpu, _ in on_gpus})
        return {"device": devices, "replicas": sum(max(group.count, 1) for _, group in on_gpus)}
    settings: dict[str, Any] = {"replicas": sum(max(group.count, 1) for group in groups)} if groups else {}
    return settings | ({"device": "cpu"} if any(group.kind == _CPU for group in groups) else {})
