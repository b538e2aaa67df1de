"""Python values as tensors and a form."""

import collections
import contextlib
import enum
import json
import random

import ml_dtypes
import numpy as np
import pytest

from dagserve.serving.faults import Fault
from dagserve.serving.forms import FORM, PRIORITY, pack, unpack
from tests.core.support import same
from tests.serving.support import fetch, infer_body

Box = collections.namedtuple("Box", "left top")

VALUES = [
    *(None, True, 0, -(2**70), 1.0, -0.0, 1e300, float("inf"), float("nan"), 1 + 2j),
    *("", "é\0", "\U0001f600", b"", b"\xff\0\0", bytearray(b"a")),
    *([], (), {}, ["a", b"a"], [1, 2.0, True], [[1], [2, 3]], (1,), ((), [None]), {1, "a"}, frozenset([b"a"])),
    *({"only": 1}, {"x": 1}, {"output": None}, {"array": []}, {"a": {"b": {}}, "a.b": 2}, {1: "a", "1": "b", None: 0}),
    *(np.float32(1.5), np.float64(2), np.int8(-1), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02")),
    *(np.array(3), np.zeros((0, 3), np.float32), np.arange(12).reshape(3, 4).T, np.arange(9)[::-2]),
    *(
        np.arange(6).reshape(2, 3).astype(dtype)
        for dtype in ["?", "u1", "u8", "f2", ">f4", "c8", "g", "m8[ms]", "S3", "U2", "T", "O"]
    ),
    *(np.ones(3, ml_dtypes.bfloat16), np.array([b"a\0", "b"], object), np.array("a"), np.empty((0, 2), "U1")),
    np.fromiter([np.arange(2), [1]], object),
    [np.ones(2), np.ones((1, 3), np.int8)],
    {"boxes": [{"score": np.float32(1), "crop": np.eye(2), "name": b"a"}], np.int64(3): (1, [2])},
]


def described(value):
    """Equal only for equal values of the same types."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, described(value.tolist())
    if isinstance(value, dict):
        return dict, described(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


def test_values_come_back_as_they_were():
    named = {str(at): value for at, value in enumerate(VALUES)}
    assert described(unpack(*pack(VALUES, named))) == described((VALUES, named))


def test_subclasses_come_back_as_equal_values():
    values = Box(1, [2]), collections.Counter("aab"), enum.IntEnum("Size", "small").small, enum.StrEnum("K", "a").a
    found, _ = unpack(*pack(values))
    assert found == list(values)
    assert (type(found[0]).__name__, found[0].top) == ("Box", [2])


def test_what_cannot_travel_is_named():
    endless = []
    endless.append(endless)
    for value, cause in [
        (object(), "object cannot travel"),
        (endless, "holds itself"),
        ({(1, 2): 3}, "one is a tuple"),
        ({2**64}, "64 bits"),
        ("\ud800", "surrogate"),
        (np.ma.array([1]), "masked"),
        (np.zeros(1, "i4,i4"), "dtype"),
        (np.zeros(1, ml_dtypes.float8_e5m2), "dtype"),
    ]:
        with pytest.raises(TypeError, match=cause):
            pack([[value]])


@pytest.mark.parametrize(
    "part",
    [
        [{"array": []}, {"array": []}],
        {"raw": ["|O8", [1]]},
        {"raw": ["<M8[0s]", [1]]},
        {"raw": ["<U999999999", [2**40]]},
        {"objects": [[2**40], 1]},
        {"texts": [[1], 1]},
        {"dict": [{"tuple": [1]}, 1]},
        {"record": ["A", "a", "b", 1]},
        [{"record": [f"A{at}"]} for at in range(100)],
        {"bytes": []},
        {"pickle": []},
        {},
    ],
)
def test_a_false_form_is_refused(part):
    with pytest.raises(Fault):
        unpack(json.dumps({"values": [part]}), {"0": np.zeros(8, np.uint8)})


def test_a_damaged_form_is_read_or_refused():
    def places(form):
        for key in range(len(form)) if type(form) is list else form if type(form) is dict else ():
            yield form, key
            yield from places(form[key])

    chance, read = random.Random(0), 0
    for _ in range(3000):
        text, tensors = pack(chance.sample(VALUES, 4))
        found = list(places(form := json.loads(text)))
        (holder, key), (other, at) = chance.choice(found), chance.choice(found)
        holder[key] = chance.choice([json.loads(json.dumps(other[at])), -1, 2**63, "", [], None])
        with contextlib.suppress(Fault):
            read += bool(unpack(json.dumps(form), tensors))
    assert 100 < read < 2900


@pytest.mark.parametrize("parameters", [{FORM: 1}, {FORM: "{"}, {FORM: '{"values":[],"named":1}'}, {PRIORITY: "nan"}])
def test_a_server_refuses_false_parameters(serve, parameters):
    status, _ = fetch(serve({"same": same}), "/v2/models/same/infer", infer_body(parameters, x=1))
    assert status == 400
