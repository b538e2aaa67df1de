"""How tensors become a step's arguments, and its result becomes tensors."""

import collections
import dataclasses
import enum
import pickle
import sys
from typing import Annotated

import numpy as np
import pytest
from numpy.typing import NDArray

import dagserve as ds
from tests.core.support import add, double, same
from tests.serving.support import fetch, infer

Pair = collections.namedtuple("Pair", "left right")
Box = dataclasses.make_dataclass("Box", ["size", "label"])


def inputs_of(server, name):
    return {
        each["name"]: (each["datatype"], each["shape"]) for each in fetch(server, f"/v2/models/{name}")[1]["inputs"]
    }


def test_annotations_give_types_and_are_enforced(serve):
    def show(
        text: str, words: "list[bytes]", rows: NDArray[np.float32], count: int | None = None, *, flag: bool = False
    ):
        return repr((text, words, rows.dtype.name, count, flag))

    server, given = serve(show), {"text": ["é"], "words": ["a"], "rows": [1]}
    assert infer(server, "show", **given, flag=True) == {"output": "('é', [b'a'], 'float32', None, True)"}
    assert infer(server, "show", **given, count=2.0) == {"output": "('é', [b'a'], 'float32', 2, False)"}
    for wrong, cause in ({"count": 1.5}, "'count' expects int64"), ({"text": ["a", "b"]}, "got shape (2,)"):
        status, message = infer(server, "show", **given | wrong)
        assert status == 400 and cause in message
    assert inputs_of(server, "show") == {
        "text": ("BYTES", []),
        "words": ("BYTES", [-1]),
        "rows": ("FP32", [-1]),
        "count": ("INT64", []),
        "flag": ("BOOL", []),
    }


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it needs the type statement")
def test_an_alias_means_what_it_stands_for(serve):
    names = {"NDArray": NDArray, "np": np}
    aliases = "type Rows[T] = NDArray[T]; type Words = list[str]; type Nest = list[Nest]; type Lost = Absent"
    exec(f"{aliases}\ndef take(a: Rows[np.int8], b: Words | None, c: Nest, d: Lost): pass", names)
    assert [datatype for datatype, _ in inputs_of(serve(names["take"]), "take").values()] == ["INT8", "BYTES", "", ""]


def test_without_annotations_scalars_are_python_values_and_any_name_goes_to_keywords(serve):
    server = serve({"kinds": lambda x, **more: [type(each).__name__ for each in (x, *more.values())], "abs": abs})
    assert infer(server, "kinds", x=np.float32(1), a="s", b=[1]) == {"output": ["float", "str", "ndarray"]}
    assert infer(server, "abs", x=-1) == {"output": 1}


def test_a_pipelines_input_has_the_type_that_its_readers_agree_on(serve):
    @ds.op
    def pixels(image: Annotated[np.ndarray, ds.TensorSpec(np.uint8, (None, 3))], scale: float = 1.0):
        return image * scale

    @ds.op
    def whole(scale: int):
        return scale

    @ds.pipeline
    def both(a, b, c):
        return pixels(a, scale=b), pixels(image=a, scale=c), whole(c)

    graph = ds.Graph("picture")
    graph.add("lit", pixels, "picture")
    server = serve({"both": both, "graph": graph.compile(["lit"]), "each": ds.each(pixels)})
    assert inputs_of(server, "both") == {"a": ("UINT8", [-1, 3]), "b": ("FP64", []), "c": ("", [-1])}
    assert infer(server, "graph", picture=[[1, 2, 3]]) == {"lit": [[1, 2, 3]]}
    assert infer(server, "each", image=[[[1, 2, 3]]] * 2, scale=2) == {"output": [[[2, 4, 6]]] * 2}


def test_combinators_take_a_key_and_their_first_steps_inputs(serve):
    experiment = ds.Experiment({"a": double, "b": lambda y: -y})
    server = serve(
        {"switch": ds.switch({"a": double, "b": lambda y: -y}), "test": experiment, "safe": ds.fallback(add, add)}
    )
    assert infer(server, "switch", key="b", x=2) == {"output": -2}
    assert infer(server, "safe", y=1, x=2) == {"output": 3}
    for key in "ann", "bo", "cy", 7:
        assert tuple(infer(server, "test", key=key, x=2).values()) == experiment(key, 2)


def test_each_takes_a_list_of_items_and_no_single_value(serve):
    def floats(x: NDArray[np.float32]):
        return x

    each, either = ds.each(double), ds.switch({"many": ds.each(double), "one": double})
    steps = {"each": each, "piped": ds.pipeline(lambda x: each(x)), "typed": ds.each(floats)}
    server = serve(steps | {"keys": ds.each(ds.switch({1: lambda: 1, "ab": lambda: 2})), "either": either})
    for name, x in ("each", 1), ("each", "ab"), ("piped", 1), ("typed", 1):
        status, message = infer(server, name, x=x)
        assert status == 400 and "of items" in message
    assert infer(server, "keys", key=["ab"]) == {"output": [2]}
    assert infer(server, "either", key="one", x=2) == {"output": 4}


def test_an_input_that_goes_only_by_position_cannot_follow_a_gap(serve):
    server = serve({"m": lambda a=1, b=2, /: a + b})
    assert infer(server, "m", a=3) == {"output": 5}
    assert infer(server, "m", b=3) == (400, "input 'b' goes by position, so it needs all the inputs before it")


def test_bfloat16_names_the_package_that_it_needs(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    body = {"inputs": [{"name": "x", "datatype": "BF16", "shape": [1], "data": [1]}]}
    status, reply = fetch(serve({"m": same}), "/v2/models/m/infer", body)
    assert status == 501 and "ml-dtypes" in reply["error"]


@pytest.mark.parametrize(
    ("result", "outputs"),
    [
        (None, {}),
        ("a\0", {"output": "a\0"}),
        ([], {"output": []}),
        (np.array([["a", "bc"]]), {"output": [["a", "bc"]]}),
        (np.array([1, 2], ">i4"), {"output": [1, 2]}),
        (np.array([1, 2], object), {"output": [1, 2]}),
        ((1, [2.5]), {"output_0": 1, "output_1": [2.5]}),
        (Pair(1, {"x": 2, 3: None}), {"left": 1, "right.x": 2}),
        ([Box(1, "a"), Box(2, "b")], {"size": [1, 2], "label": ["a", "b"]}),
        ({"boxes": [(1, 2), (3, 4)]}, {"boxes": [[1, 2], [3, 4]]}),
        ([("cat", 0.5), ("dog", 0.25)], {"output_0": ["cat", "dog"], "output_1": [0.5, 0.25]}),
        ([enum.Enum("Pet", {"CAT": "cat"}, type=str).CAT, np.str_("a\0")], {"output": ["cat", "a\0"]}),
        ([bytearray(b"ab"), bytearray(b"cd")], {"output": ["ab", "cd"]}),
        (np.array([0, 255], np.uint8).view(bool), {"output": [False, True]}),
        (np.zeros((2, 0), np.float16), {"output": [[], []]}),
        (np.array([[np.inf, 1], [-np.inf, 2]], ">f2").T, {"output": [[np.inf, -np.inf], [1, 2]]}),
        (10**30, "over 64 bits"),
        ([np.int64(2**53 + 1), 0.5], "exactly"),
        (np.array([2**63 + 1, -1], object), "exactly"),
        ([np.ma.array([1, 2], mask=[0, 1])], "masked"),
        ([1.0, np.ma.masked], "masked"),
        ([1, "a"], "only numbers or only strings"),
        (["a", None], "only numbers or only strings"),
        ([[1], [2, 3]], "makes no tensor"),
        ([2**63 + 1, -1], "makes no tensor"),
        ([{"a": 1}, {"b": 1}], "the same keys"),
        ({"a.b": 1, "a": {"b": 2}}, "two parts named 'a.b'"),
        (object(), "makes no tensor"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (1j, "cannot carry"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_results(serve, result, outputs):
    reply = infer(serve({"give": lambda: result}), "give")
    assert reply == outputs if isinstance(outputs, dict) else reply[0] >= 500 and outputs in reply[1]


def test_results_whose_dtypes_only_equal_the_usual_ones(serve):
    from_a_worker = pickle.loads(pickle.dumps(np.array([b"a"], object)))
    server = serve({"m": lambda: {"text": from_a_worker, "count": np.array(1, np.longlong)}})
    assert infer(server, "m") == {"text": ["a"], "count": 1}
    assert fetch(server, "/v1/models/m:predict", {"inputs": {}}) == (200, {"outputs": {"text": ["a"], "count": 1}})


def test_keys_and_branches_mean_the_same_from_every_client(serve):
    def text(x: str):
        return type(x).__name__

    def raw(x: bytes):
        return type(x).__name__

    kind = enum.StrEnum("Kind", "text raw")
    steps = {"pick": ds.switch({kind.text: text, kind.raw: raw}, text), "try": ds.Experiment({"a": same})}
    server = serve(steps | {"clash": ds.Experiment({"a": lambda x: {"variant": x}})})
    binary = {"key": {"b64": "cmF3"}, "x": {"b64": "cmF3"}}
    assert fetch(server, "/v1/models/pick:predict", {"inputs": binary}) == (200, {"outputs": "bytes"})
    assert infer(server, "try", key=["someone"], x=1) == {"variant": "a", "output": 1}
    assert "named 'variant'" in infer(server, "clash", key=1, x=1)[1]


def test_an_empty_tensor_may_not_stand_for_millions_of_rows(serve):
    server = serve({"m": lambda x: len(x)})
    assert infer(server, "m", x=np.empty((0, 2**22))) == {"output": 0}
    assert "other axes are too long" in infer(server, "m", x=np.empty((2**22, 0)))[1]


def test_an_error_that_cannot_be_printed_is_still_answered(serve):
    class Unprintable(Exception):
        __str__ = None

    def fail():
        raise Unprintable

    assert infer(serve({"m": fail}), "m") == (500, "Unprintable: ")


def test_types_follow_the_names_that_a_pipeline_reads(serve):
    import tritonclient.grpc as triton

    def taking(kind):
        def spell(x: kind):
            return repr(x)

        return ds.op(spell)

    inner = taking(int)
    middle = ds.pipeline(lambda x: inner(x))
    server = serve({"m": ds.pipeline(lambda x: middle(x)), "other": same}, grpc_port=0)
    assert infer(server, "m", x=1) == {"output": "1"}
    inner = None
    assert (infer(server, "m", x=1)[0], infer(server, "other", x=1)) == (500, {"output": 1})
    inner = taking(float)
    assert infer(server, "m", x=1.5) == {"output": "1.5"}
    inner = taking(bool)
    with triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.get_model_metadata("m").inputs[0].datatype == "BOOL"


def test_a_model_that_is_overridden_in_a_pipeline_does_not_load(serve, tmp_path):
    model = ds.Model(tmp_path / "absent.onnx")
    with ds.testing.override(model, double):
        assert infer(serve({"m": ds.pipeline(lambda x: model(x))}), "m", x=2) == {"output": 4}
