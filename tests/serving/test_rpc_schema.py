"""Message classes from declarations, and large fields beside them."""

import gc
import random
import weakref

import pytest
from google.protobuf import descriptor_pool, json_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from dagserve.serving.oip.messages import RAW_INPUTS, messages
from dagserve.serving.rpc.framing import parse_apart, serialize_with
from dagserve.serving.rpc.schema import Schema

shapes = Schema("test.shapes", {"Shape": "1 axes [Axis]", "Shape.Axis": "1 size int64"}, {"Kind": {"NO": 0, "YES": 3}})
boxes = Schema(
    "test.boxes",
    {
        "Box": """
            1 depth int32?, 2 by_name {string: shapes.Shape}, 3 kind shapes.Kind, 4 state State,
            5 version google.protobuf.Int64Value in choice, 6 label string in choice, 7 extra google.protobuf.Any,"""
    },
    {"Box.State": {"NEW": 0, "OLD": 10}},
    uses=[shapes],
)


def test_every_kind_of_field_makes_a_round_trip():
    box = boxes.Box(depth=0, by_name={"a": {"axes": [{"size": -1}]}}, kind="YES", state=boxes.Box.OLD, label="x")
    box.version.value = 0
    box.extra.Pack(shapes.Shape(axes=[shapes.Shape.Axis(size=2)]))
    box = boxes.Box.FromString(box.SerializeToString())
    assert json_format.MessageToDict(box, descriptor_pool=box.DESCRIPTOR.file.pool) == {
        "depth": 0,
        "byName": {"a": {"axes": [{"size": "-1"}]}},
        "kind": "YES",
        "state": "OLD",
        "version": "0",
        "extra": {"@type": "type.googleapis.com/test.shapes.Shape", "axes": [{"size": "2"}]},
    }
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("test.boxes.Box")


def test_nested_classes_are_never_collected():
    """protobuf would hand one to another thread while it is being taken apart."""
    kinds = [type(shapes.Shape().axes.add()), boxes.Box().by_name.GetEntryClass(), type(boxes.Box().version)]
    kinds = [weakref.ref(kind) for kind in kinds]
    gc.collect()
    assert all(kind() for kind in kinds)


def test_a_malformed_declaration_is_named():
    with pytest.raises(ValueError, match="Bad has the field 'size int64'"):
        Schema("test.bad", {"Bad": "size int64"})


def assert_agrees(ours, theirs):
    for field in ours.fields:
        other = theirs.fields_by_number[field.number]
        assert (field.name, field.type, field.is_repeated) == (other.name, other.type, other.is_repeated)
        if field.message_type:
            assert_agrees(field.message_type, other.message_type)
        if field.enum_type:
            assert [(each.name, each.number) for each in field.enum_type.values] == [
                (each.name, each.number) for each in other.enum_type.values
            ]


def test_the_declared_messages_agree_with_tritons():
    names = [name for name in vars(messages) if name.endswith(("Request", "Response"))]
    assert len(names) > 12
    for name in names:
        assert_agrees(getattr(messages, name).DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_fields_read_apart_are_those_that_protobuf_reads():
    kind, rng = messages.ModelInferRequest, random.Random(0)
    items = [b"", b"ab", bytes(70_000), b"c" * 200]
    whole = serialize_with(kind(model_name="m", inputs=[{"name": "x"}]), RAW_INPUTS, items) + b"\x1a\x01z"
    message, parts = parse_apart(kind, whole, RAW_INPUTS)
    assert (message.id, parts, parts[2].obj) == ("z", items, whole)
    for _ in range(2000):
        data = bytearray(whole)
        for _ in range(rng.randrange(1, 3)):
            data[rng.choice([rng.randrange(20), -rng.randrange(1, 4), rng.randrange(-208, -200)])] = rng.randrange(256)
        data = bytes(data)
        try:
            expected = kind.FromString(data)
        except DecodeError:
            with pytest.raises(DecodeError):
                parse_apart(kind, data, RAW_INPUTS)
        else:
            message, parts = parse_apart(kind, data, RAW_INPUTS)
            message.raw_input_contents[:] = map(bytes, parts)
            assert message == expected
