"""TensorFlow Serving's REST API."""

import base64
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dagserve as ds
from tests.models.builders import DENSE_ANSWER, ROWS, dense_saved_model
from tests.serving.support import fetch
from tests.serving.tfs_support import (
    CLASSIFY,
    REGRESS,
    echo,
    echo_all,
    from_corpus,
    giving,
    needs_corpus,
    taking,
    tf,
)

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def call(server, path, **body):
    status, reply = fetch(server, f"/v1/models/{path}", body or None)
    return reply if status == 200 else (status, reply["error"])


def refusal(server, path, status=400, **body):
    reply = call(server, path, **body)
    assert isinstance(reply, tuple) and reply[0] == status, reply
    return reply[1]


def curl(*arguments):
    return subprocess.run(["curl", "-s", "--noproxy", "*", *arguments], capture_output=True, text=True).stdout


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


@needs_curl
def test_the_commands_of_tensorflow_servings_guide(serve, half_plus):
    url = serve({"half_plus_three": ds.Model(half_plus)}).url + "/v1/models"
    assert json.loads(curl(f"{url}/half_plus_three")) == {
        "model_version_status": [
            {"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        ]
    }
    predicted = curl("-d", '{"instances": [1.0,2.0,5.0]}', "-X", "POST", f"{url}/half_plus_three:predict")
    assert predicted == '{"predictions":[3.5,4.0,5.5]}'
    body = '{"signature_name": "tensorflow/serving/regress", "examples": [{"x": 1.0}, {"x": 2.0}]}'
    assert curl("-d", body, "-X", "POST", f"{url}/half_plus_three:regress") == '{"results":[3.5,4.0]}'
    refused = curl("-i", "-d", '{"instances": [1.0,5.0]}', "-X", "POST", f"{url}/half:predict")
    assert refused.startswith("HTTP/1.1 404") and "application/json" in refused
    assert "'half'" in json.loads(refused.splitlines()[-1])["error"]


@needs_curl
def test_floats_are_short_keep_their_point_and_may_be_not_finite(serve):
    url = serve({"m": taking(np.float32), "two": lambda x: {"a": x, "b": -x}}).url + "/v1/models"
    body = '{"instances": [0.2, 3, 555557.5, 16777217, NaN, Infinity, -Infinity, -0.0]}'
    expected = '{"predictions":[0.2,3.0,555557.5,16777216.0,NaN,Infinity,-Infinity,-0.0]}'
    assert curl("-d", body, f"{url}/m:predict") == expected
    rows = curl("-d", '{"instances": [[NaN], [Infinity]]}', f"{url}/two:predict")
    assert rows == '{"predictions":[{"a":[NaN],"b":[NaN]},{"a":[Infinity],"b":[-Infinity]}]}'


def test_signatures_versions_and_labels(serve, half_plus):
    server = serve({"a/m": ds.Model(half_plus, labels={"stable é": 7, "first": 0})})
    for path, y in {
        "": 4,
        "/versions/123": 4,
        "/versions/007": 3,
        "/labels/stable%20%C3%A9": 3,
        "/versions/0": 1,
    }.items():
        assert call(server, f"a%2Fm{path}:predict", inputs=[[2]]) == {"outputs": [[y]]}
    both = call(server, "a%2Fm/labels/first:predict", signature_name="both", instances=[{"x": [2]}, {"x": [4]}])
    assert both == {"predictions": [{"y": [1], "negative": [-1]}, {"y": [2], "negative": [-2]}]}

    def listed(path):
        return [each["version"] for each in call(server, path)["model_version_status"]]

    assert (listed("a%2Fm"), listed("a%2Fm/versions/0"), listed("a%2Fm/labels/first")) == (
        ["123", "7", "0"],
        ["0"],
        ["0"],
    )
    assert call(server, "a%2Fm/versions/7/metadata")["model_spec"]["version"] == "7"
    for verb, body in {"": {}, "/metadata": {}, ":predict": {"inputs": 1}, ":regress": {"examples": [{}]}}.items():
        assert "version 8" in refusal(server, f"a%2Fm/versions/8{verb}", 404, **body)
        assert "label 'new'" in refusal(server, f"a%2Fm/labels/new{verb}", 400, **body)
    assert "'both'" in refusal(server, "a%2Fm:predict", signature_name="neither", inputs=[[1]])


@pytest.mark.parametrize("batch", [None, 4])
def test_what_tensorflow_refuses_is_the_requests_fault(serve, tmp_path, batch):
    server = serve({"m": ds.Model(dense_saved_model(tmp_path), batch=batch)})
    for inputs in ([[1, 2, 3]], [1, 2, 3, 4], 1, [[]], {"x": ROWS.tolist(), "other": 1}, {}):
        assert refusal(server, "m:predict", inputs=inputs)
    assert call(server, "m:predict", instances=ROWS.tolist()) == {"predictions": DENSE_ANSWER.tolist()}


def test_one_path_follows_a_new_version(serve, half_plus, tmp_path):
    shutil.copytree(half_plus / "7", tmp_path / "7")
    model = ds.Model(tmp_path)
    server = serve({"m": model})
    assert call(server, "m:predict", instances=[2]) == {"predictions": [3]}
    shutil.copytree(half_plus / "123", tmp_path / "123")
    model.reload()
    assert call(server, "m:predict", instances=[2]) == {"predictions": [4]}
    assert call(server, "m:regress", signature_name=REGRESS, examples=[{"x": 2.0}]) == {"results": [4]}
    assert call(server, "m/metadata")["model_spec"]["version"] == "123"


def test_metadata_is_what_the_saved_model_says(serve, half_plus):
    from google.protobuf.json_format import MessageToDict
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((half_plus / "123" / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
    expected = {
        name: MessageToDict(each, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        for name, each in saved.items()
    }
    assert call(serve({"m": ds.Model(half_plus)}), "m/metadata") == {
        "model_spec": {"name": "m", "signature_name": "", "version": "123"},
        "metadata": {"signature_def": {"signature_def": expected}},
    }


def test_metadata_of_an_op_says_what_is_known(serve):
    def count(words: list[str], anything=None) -> int:
        return len(words)

    signature = call(serve({"m": count}), "m/metadata")["metadata"]["signature_def"]["signature_def"]["serving_default"]
    described = {name: [each["dtype"], each["tensor_shape"]] for name, each in signature["inputs"].items()}
    assert described == {
        "words": ["DT_STRING", {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}],
        "anything": ["DT_INVALID", {"dim": [], "unknown_rank": True}],
    }
    assert signature["outputs"]["output"]["tensor_shape"] == {"dim": [], "unknown_rank": False}


def test_classify_and_regress(serve, half_plus):
    server = serve({"m": ds.Model(half_plus, batch=8)})
    examples = [{"x": 2.0}, {"x": [4.0], "shift": True, "unread": "text"}]
    for signature, results in {
        "labelled": [[["up", 4], ["dówn", -4]], [["up", 5.5], ["dówn", -5.5]]],
        "scores_only": [[["", 4]], [["", 5.5]]],
        "labels_only": [[["up", 0], ["dówn", 0]]] * 2,
    }.items():
        assert call(server, "m:classify", signature_name=signature, examples=examples) == {"results": results}
    shifted = call(server, "m:regress", signature_name=REGRESS, examples=examples, context={"shift": 10})
    assert shifted == {"results": [9, 5.5]}
    assert "float" in refusal(server, "m:regress", signature_name=REGRESS, examples=[{"x": 2}])
    assert "'serving_default' takes ['x']" in refusal(server, "m:regress", examples=examples)
    assert "'classes' or 'scores'" in refusal(server, "m:classify", signature_name=REGRESS, examples=examples)


def test_a_native_tensorflow_2_signature_qualifies_by_its_names(serve, tmp_path):
    def regress(inputs):
        return {"outputs": tf.io.parse_example(inputs, {"x": tf.io.FixedLenFeature([], tf.float32)})["x"] * 2}

    module, specs = tf.Module(), {"twice": [tf.TensorSpec([None], tf.string)], "same": [tf.TensorSpec([None])]}
    functions = {"twice": regress, "same": lambda x: {"x": x + 0}}
    signatures = {name: tf.function(each).get_concrete_function(*specs[name]) for name, each in functions.items()}
    tf.saved_model.save(module, str(tmp_path), signatures)
    server = serve({"m": ds.Model(tmp_path)})
    assert call(server, "m:regress", signature_name="twice", examples=[{"x": 2.0}]) == {"results": [4]}
    assert "no signature 'serving_default'" in refusal(server, "m:predict", instances=[1])
    assert call(server, "m/versions/1")["model_version_status"][0]["state"] == "AVAILABLE"
    same = call(server, "m/metadata")["metadata"]["signature_def"]["signature_def"]["same"]
    assert same["inputs"]["x"]["name"] == "same_x:0" != same["outputs"]["x"]["name"]


def test_features_take_their_type_from_their_json(serve):
    seen = []

    def parse(inputs):
        seen.extend(map(tf.train.Example.FromString, inputs))
        return {"outputs": np.zeros(len(inputs))}

    features = {"i": [-(2**63), True], "f": [1, 0.5], "s": ["é", b64(b"\xff\0")], "one": b64(b"a"), "none": []}
    assert call(serve({"m": parse}), "m:regress", examples=[features, {}]) == {"results": [0, 0]}
    expected = {
        "i": {"int64_list": {"value": [-(2**63), 1]}},
        "f": {"float_list": {"value": [1, 0.5]}},
        "s": {"bytes_list": {"value": ["é".encode(), b"\xff\0"]}},
        "one": {"bytes_list": {"value": [b"a"]}},
        "none": {},
    }
    assert seen == [tf.train.Example(features={"feature": expected}), tf.train.Example()]


def test_bad_examples_are_refused_with_the_cause(serve):
    server = serve({"m": giving(outputs=[1.0])})
    for cause, body in {
        "needs 'examples'": {"instances": [1]},
        "a list of objects": {"examples": {"x": 1}},
        "no examples": {"examples": []},
        "each example must be an object": {"examples": [[1]]},
        "'context' must be an object": {"examples": [{}], "context": None},
        "flat list": {"examples": [{"x": [[1]]}]},
        "null": {"examples": [{"x": None}]},
        "'a'": {"examples": [{"x": [1, "a"]}]},
        "an object": {"examples": [{"x": {"y": 1}}]},
        str(2**63): {"examples": [{"x": 2**63}]},
    }.items():
        assert cause in refusal(server, "m:regress", **body)


def test_outputs_that_are_not_one_result_for_each_example_are_refused(serve):
    cases = [
        ("regress", {"outputs": [1.0]}, "has the shape [1]"),
        ("regress", {"outputs": [[1.0, 2.0]] * 2}, "has the shape [2, 2]"),
        ("regress", {"outputs": [1, 2]}, "must hold floats"),
        ("classify", {"other": 1}, f"{CLASSIFY} needs"),
        ("classify", {"scores": [1.0, 2.0]}, "has the shape [2]"),
        ("classify", {"scores": [[1.0]] * 2, "classes": [["a", "b"]] * 2}, "has the shape [2, 2]"),
        ("classify", {"classes": [[1], [2]]}, "must hold strings"),
        ("classify", {"classes": [[b"\xff"]] * 2}, "must be UTF-8"),
    ]
    server = serve({str(index): giving(**outputs) for index, (_, outputs, _) in enumerate(cases)})
    for index, (verb, _, cause) in enumerate(cases):
        assert cause in refusal(server, f"{index}:{verb}", examples=[{}, {}])


def test_a_context_counts_once_for_each_example(serve):
    entered, release = threading.Event(), threading.Event()

    def wait(inputs):
        entered.set()
        release.wait()
        return {"outputs": np.zeros(len(inputs))}

    server = serve({"m": wait}, max_request_bytes=2**20, max_buffered_bytes=2**20)
    body = {"context": {"x": "x" * 1000}, "examples": [{}] * 600}
    with ThreadPoolExecutor() as threads:
        try:
            assert "max_request_bytes" in refusal(server, "m:regress", 413, **body | {"examples": [{}] * 1100})
            first = threads.submit(call, server, "m:regress", **body)
            assert entered.wait(30)
            assert "max_buffered_bytes" in refusal(server, "m:regress", 429, **body)
        finally:
            release.set()
        assert first.result() == call(server, "m:regress", **body) == {"results": [0] * 600}


@pytest.mark.parametrize("shape", [(1,), (3,), (3, 1), (2, 3), (2, 1, 1), (2, 3, 2, 2), (2, 0), (2, 2, 0, 3), (0, 2)])
def test_rows_and_columns_of_several_outputs(serve, shape):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    outputs = {
        '"a" %s': numbers / 4,
        "b": (numbers.T * -1).T,
        "c": numbers > 1,
        "d": np.char.add("], [", numbers.astype(str)),
    }
    server = serve({"m": giving(**outputs)})
    columns = {name: each.tolist() for name, each in outputs.items()}
    assert call(server, "m:predict", inputs=0) == {"outputs": columns}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert call(server, "m:predict", instances=[0]) == {"predictions": rows}


def test_only_columns_take_scalars_and_unequal_rows(serve):
    server = serve({"m": echo_all, "sum": lambda x: x.sum(), "none": lambda x: None, "odd": giving(a=[1], b=[1, 2])})
    inputs = {"a": [1, 2], "b": [[0.5]], "c": "text", "d": True, "e": []}
    assert call(server, "m:predict", inputs=inputs) == {"outputs": inputs}
    assert call(server, "sum:predict", inputs=[1, 2]) == {"outputs": 3}
    assert "send 'inputs'" in refusal(server, "sum:predict", instances=[1, 2])
    assert "{'a': [1], 'b': [2]}" in refusal(server, "odd:predict", instances=[1])
    assert call(server, "none:predict", instances=[1]) == {"predictions": []}
    assert call(server, "none:predict", inputs=1) == {"outputs": {}}


def test_a_pipeline_takes_named_rows_and_a_bare_value_goes_to_the_one_required_input(serve):
    scale = ds.op(lambda x, by: x * by)

    @ds.pipeline
    def scaled(x, by=2):
        return scale(x, by)

    server = serve({"m": scaled, "pair": lambda a, b: a + b, "nothing": lambda: 1})
    assert call(server, "m:predict", instances=[1, 2]) == {"predictions": [2, 4]}
    assert call(server, "m:predict", instances=[{"x": 1, "by": 3}, {"by": 4, "x": 2}]) == {"predictions": [3, 8]}
    assert call(server, "nothing:predict", inputs={}) == {"outputs": 1}
    assert "['a', 'b']" in refusal(server, "pair:predict", instances=[1, 2])
    assert "names of their inputs" in refusal(server, "nothing:predict", inputs=1)


def test_binary_values(serve):
    server = serve({"m": echo_all, "one": echo, "named": lambda b64: b64})
    for inputs, outputs in [
        ({"a": [b64(b"hi"), "é"], "a_bytes": ["hi"]}, {"a": ["hi", "é"], "a_bytes": [b64(b"hi")]}),
        ({"a": b64(b"\xff\0"), "n_bytes": 3}, {"a": b64(b"\xff\0"), "n_bytes": 3}),
    ]:
        assert call(server, "m:predict", inputs=inputs) == {"outputs": outputs}
    rows = [{"a_bytes": b64(b"x"), "b": "y"}] * 2
    assert call(server, "m:predict", instances=rows) == {"predictions": rows}
    assert call(server, "one:predict", instances=[b64(b"a"), b64(b"b")]) == {"predictions": ["a", "b"]}
    assert call(server, "one:predict", inputs=b64(b"a")) == {"outputs": "a"}
    assert call(server, "named:predict", instances=[{"b64": 1}, {"b64": 2}]) == {"predictions": [1, 2]}


def test_bad_predictions_are_refused_with_the_cause(serve):
    server = serve({"m": taking(np.int8)})
    for cause, body in {
        "either 'instances' or 'inputs'": {"instance": [1]},
        "not both": {"instances": [1], "inputs": [1]},
        "not empty": {"instances": []},
        "must be a list": {"instances": 1},
        "must be a string": {"instances": [1], "signature_name": 5},
        "ragged": {"instances": [[1, 2], [3]]},
        "instance 1 must be an object": {"instances": [{"x": 1}, 2]},
        "instance 2 must": {"instances": [{"x": 1}, {"x": 1}, {"y": 1}]},
        "same keys": {"instances": [{"x": 1}, {"x": 1, "y": 1}]},
        "an object": {"instances": [1, {"x": 1}]},
        "unknown input 'y'": {"inputs": {"x": 1, "y": 1}},
        "missing input 'x'": {"instances": [{}]},
        "1.5": {"instances": [1.5]},
        "128": {"inputs": 128},
        "null": {"inputs": None},
    }.items():
        assert cause in refusal(server, "m:predict", **body)
    status, reply = fetch(server, "/v1/models/m:predict", b"")
    assert status == 400 and "not JSON" in reply["error"]


def test_paths(serve):
    server = serve({"Model": echo})
    assert fetch(server, "/V1/MODELS/Model/Versions/1:PREDICT?a=b", {"inputs": 1}) == (200, {"outputs": 1})
    assert "'model'" in refusal(server, "model", 404)
    for path in [
        "",
        "Model/",
        "Model:run",
        "Model/versions/-1",
        "Model/versions/" + "9" * 30,
        "Model/versions/1/labels/a",
    ]:
        assert "a path is" in refusal(server, path)
    assert "takes POST" in refusal(server, "Model:predict", 405)


def test_every_route_needs_the_token(serve):
    server = serve({"m": echo}, token="secret")
    for path in ["m", "m/metadata", "m:predict", "unknown", "m:run"]:
        assert "Bearer" in refusal(server, path, 401)
    assert fetch(server, "/v1/models/m", headers={"Authorization": "Bearer secret"})[0] == 200


def test_a_timeout_reaches_the_step(serve):
    release = threading.Event()
    server = serve({"m": lambda inputs: release.wait()})
    try:
        for verb, body in {"predict": {"inputs": 1}, "classify": {"examples": [{}]}}.items():
            assert fetch(server, f"/v1/models/m:{verb}", body, {"X-Request-Timeout": "0.01"})[0] == 504
    finally:
        release.set()


def test_status_follows_a_step_that_is_closed(serve):
    step = ds.op(echo)
    server = serve({"m": step})
    step.close()
    assert call(server, "m")["model_version_status"][0]["state"] == "END"


def test_tensorflow_is_not_needed():
    program = """
import sys
sys.modules["tensorflow"] = sys.modules["tensorflow_serving"] = None
import dagserve as ds
from tests.serving.support import fetch
with ds.serve({"m": lambda inputs: {"outputs": [0.5]}}, port=0, grpc_port=0) as server:
    print(fetch(server, "/v1/models/m:regress", {"examples": [{"x": 1}]}), fetch(server, "/v1/models/m/metadata")[0])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "(200, {'results': [0.5]}) 200\n", done.stderr


@needs_corpus
@pytest.mark.parametrize("name", ["half_plus_two_tf1", "half_plus_two_tf2"])
def test_tensorflow_servings_own_models(serve, name):
    server = serve({"m": from_corpus(name)})
    assert call(server, "m:predict", instances=[1.0, 2.0, 5.0]) == {"predictions": [2.5, 3.0, 4.5]}
    assert call(server, "m:predict", inputs={"x": [[1, 2], [3, 4]]}) == {"outputs": [[2.5, 3], [3.5, 4]]}
    assert call(server, "m:predict", signature_name="regress_x2_to_y3", instances=[2.0]) == {"predictions": [4]}
    examples = [{"x": 2.0}, {"x": 4.0}]
    assert call(server, "m:regress", signature_name="regress_x_to_y", examples=examples) == {"results": [3, 4]}
    classified = call(server, "m:classify", signature_name="classify_x_to_y", examples=examples)
    assert classified == {"results": [[["", 3]], [["", 4]]]}
    assert "'inputs'" in refusal(server, "m:regress", signature_name="regress_x2_to_y3", examples=examples)


@needs_corpus
@pytest.mark.parametrize("name", ["guesslang_tf1", "neuropod_strings"])
def test_models_of_strings(serve, name):
    from tests.models.test_corpus import CASES, recorded

    server = serve({"m": from_corpus(name)})
    inputs = {key: [b64(each) for each in array.tolist()] for key, array in recorded(CASES[name], "in").items()}
    expected = recorded(CASES[name], "out")
    outputs = call(server, "m:predict", inputs=inputs)["outputs"]
    for key, array in expected.items():
        output = outputs[key] if len(expected) > 1 else outputs
        if array.dtype.kind == "S":
            assert output == np.char.decode(array).tolist()
        else:
            np.testing.assert_allclose(output, array, atol=1e-4)


def test_a_feature_may_be_named_like_a_part_of_predict(serve):
    server = serve({"m": lambda inputs: {"outputs": np.ones(len(inputs), np.float32)}})
    assert call(server, "m:regress", examples=[{"inputs": [1, 2], "instances": [0.5]}]) == {"results": [1]}
