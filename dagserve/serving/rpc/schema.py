"""Protobuf message classes from a short declaration.

They live in a private pool: other libraries in the process register the same names in protobuf's default one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, wrappers_pb2  # type: ignore[import-untyped]

from dagserve.backends.message_classes import message_classes

Message: TypeAlias = Any  # The classes are made at run time, so a type checker cannot know their fields.

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {name.removeprefix("TYPE_").lower(): number for name, number in _Field.Type.items()}
_FIELD = re.compile(
    r"(?P<number>\d+) (?P<name>\w+) "
    r"(?:\[(?P<item>[\w.]+)\]|\{(?P<key>\w+): (?P<value>[\w.]+)\}"
    r"|(?P<type>[\w.]+)(?:(?P<optional>\?)| in (?P<oneof>\w+))?)"
)
_POOL = descriptor_pool.DescriptorPool()
_classes: dict[str, Any] = {}


def _add_file(serialised: bytes) -> Any:
    file = _POOL.AddSerializedFile(serialised)
    _classes.update(message_classes(file.message_types_by_name.values()))
    return file


_WELL_KNOWN = [_add_file(each.DESCRIPTOR.serialized_pb).name for each in (any_pb2, wrappers_pb2)]


class Schema:
    """The messages of one package, as attributes. "Outer.Inner" declares a nested message or enum.

    A message is its fields, parted by commas, each a number, a name and a type: `int32`, a list `[int32]`, a map
    `{string: int32}`, `int32?` if its presence counts, or `int32 in choice` as a member of that oneof. Messages and
    enums are named as in a .proto file, from the innermost scope outwards; those of other packages need `uses`.
    """

    def __init__(
        self,
        package: str,
        messages: Mapping[str, str],
        enums: Mapping[str, Mapping[str, int]] | None = None,
        uses: Sequence["Schema"] = (),
    ) -> None:
        self._file = f"{package}/{next(iter(messages or enums or ()))}"
        file = descriptor_pb2.FileDescriptorProto(
            name=self._file, package=package, syntax="proto3", dependency=_WELL_KNOWN + [each._file for each in uses]
        )
        scopes: dict[str, Message] = {"": file}
        for path in sorted(messages):
            outer, _, name = path.rpartition(".")
            scopes[path] = (scopes[outer].nested_type if outer else file.message_type).add(name=name)
            _add_fields(scopes[path], messages[path])
        for path, values in (enums or {}).items():
            outer, _, name = path.rpartition(".")
            scopes[outer].enum_type.add(name=name, value=[{"name": key, "number": values[key]} for key in values])
        for name, descriptor in _add_file(file.SerializeToString()).message_types_by_name.items():
            setattr(self, name, _classes[descriptor.full_name])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no message is declared as {name!r}")


def _add_fields(message: Message, declaration: str) -> None:
    oneofs: dict[str, list[Message]] = {}
    for text in filter(None, map(str.strip, declaration.split(","))):
        found = _FIELD.fullmatch(text)
        if found is None:
            raise ValueError(f"{message.name} has the field {text!r}, which is not a number, a name and a type")
        name, kind = found["name"], found["type"] or found["item"]
        if found["key"]:
            kind = f"{name.title().replace('_', '')}Entry"
            entry = message.nested_type.add(name=kind, options={"map_entry": True})
            _add_fields(entry, f"1 key {found['key']}, 2 value {found['value']}")
        field = message.field.add(
            name=name,
            number=int(found["number"]),
            label=_Field.LABEL_OPTIONAL if found["type"] else _Field.LABEL_REPEATED,
            **({"type": _SCALARS[kind]} if kind in _SCALARS else {"type_name": kind}),
        )
        if found["optional"]:
            field.proto3_optional = True
        if found["optional"] or found["oneof"]:
            oneofs.setdefault(found["oneof"] or f"_{name}", []).append(field)
    for index, name in enumerate(sorted(oneofs, key=lambda name: name.startswith("_"))):  # Optional fields go last.
        message.oneof_decl.add(name=name)
        for field in oneofs[name]:
            field.oneof_index = index
