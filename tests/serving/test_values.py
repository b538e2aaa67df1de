"""How tensors become a step's arguments, and its result becomes tensors."""

import collections
import dataclasses
from typing import Annotated

import numpy as np
import pytest
from numpy.typing import NDArray

import dagserve as ds
from tests.core.support import add, double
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
