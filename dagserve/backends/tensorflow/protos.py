"""TensorFlow's protobuf messages, in a private descriptor pool.

Importing a generated `_pb2` module would import all of TensorFlow, so the descriptors are read out of their source.
"""

import ast
import functools
import importlib
import re
from typing import Any, TypeAlias

from dagserve.backends.formats import decode_text
from dagserve.backends.message_classes import message_classes
from dagserve.backends.tensorflow.wheel import wheel_folder
from dagserve.errors import ModelError, import_extra

Message: TypeAlias = Any  # The classes are made at run time, so a type checker cannot know their fields.

_ROOT_MODULES = (
    "tensorflow.core.protobuf.saved_model_pb2",
    "tensorflow.core.protobuf.config_pb2",
    "tensorflow.core.framework.kernel_def_pb2",
)
_built: dict[str, dict[str, Any]] = {}


def _protobuf(module: str) -> Any:
    return import_extra(f"google.protobuf.{module}", "tensorflow", ModelError)


def _classes() -> dict[str, Any]:
    # Messages from two pools do not mix, so of threads that race to build one, all take the first.
    return _built.get("classes") or _built.setdefault("classes", _build_classes())


def _build_classes() -> dict[str, Any]:
    packages = wheel_folder().parent
    pool = _protobuf("descriptor_pool").DescriptorPool()
    files: list[Any] = []

    @functools.cache
    def add(module: str) -> None:
        if module.startswith("google."):
            files.append(pool.AddSerializedFile(importlib.import_module(module).DESCRIPTOR.serialized_pb))
            return
        source = (packages / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        for package, name in re.findall(r"^from (\S+) import (\w+_pb2)\b", source, re.M):
            add(f"{package}.{name}")
        descriptor = re.search(r"AddSerializedFile\((b'.*')\)$", source, re.M)
        if descriptor is None:
            raise ModelError(f"this TensorFlow is too old or too new: {module} holds no serialised descriptor")
        files.append(pool.AddSerializedFile(ast.literal_eval(descriptor[1])))

    for module in _ROOT_MODULES:
        add(module)
    return message_classes(each for file in files for each in file.message_types_by_name.values())


def new(type_name: str, /, **fields: Any) -> Message:
    """Make a message of a type in the `tensorflow` protobuf package, such as "GraphDef"."""
    return _classes()[f"tensorflow.{type_name}"](**fields)


def parse(type_name: str, data: bytes, *, is_text: bool = False) -> Message:
    """Parse a message from its binary or text form."""
    message = new(type_name)
    parse_into(message, data, is_text=is_text)
    return message


def parse_into(message: Message, data: bytes, *, is_text: bool = False) -> None:
    """Fill an empty message, which may be part of another."""
    try:
        if is_text:
            _protobuf("text_format").Parse(decode_text(data), message, descriptor_pool=message.DESCRIPTOR.file.pool)
        else:
            message.ParseFromString(data)
    except Exception as cause:  # Beside their own errors, the parsers raise ValueError, RecursionError and more.
        raise ModelError(f"the {message.DESCRIPTOR.name} is damaged or truncated: {str(cause)[:300]}") from cause


def data_type_name(number: int) -> str:
    """A DataType as TensorFlow's messages name it, such as "DT_FLOAT"."""
    value = _classes()["tensorflow.AttrValue"].DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number.get(number)
    return str(value.name if value else number)
