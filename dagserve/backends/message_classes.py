"""Classes for the messages of a private protobuf pool."""

from collections.abc import Iterable
from typing import Any


def message_classes(descriptors: Iterable[Any]) -> dict[str, Any]:
    """By full name, nested messages and map entries included. The caller must keep them all.

    protobuf refers to a class only weakly, and makes it again when needed. But while the collector is taking one apart
    in another thread, protobuf still hands it out, and the process crashes.
    """
    from google.protobuf import message, reflection  # type: ignore[import-untyped]

    classes = {}
    for descriptor in descriptors:
        members = {"DESCRIPTOR": descriptor, "__module__": None}
        classes[descriptor.full_name] = reflection.GeneratedProtocolMessageType(
            descriptor.name, (message.Message,), members
        )
        classes |= message_classes(descriptor.nested_types)
    return classes
