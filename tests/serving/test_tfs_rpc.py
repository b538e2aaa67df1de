"""TensorFlow Serving's gRPC API, through its official stubs."""

import contextlib
import shutil
import struct
import threading

import grpc
import ml_dtypes
import numpy as np
import pytest

import dagserve as ds
from dagserve.serving.tfs.rpc import METHODS
from tests.serving.rpc_support import channel_to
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

pytest.importorskip("tensorflow_serving")

from google.protobuf.json_format import MessageToDict
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

NUMBERS = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", ml_dtypes.bfloat16, "complex64", "complex128", "bool"),
]


class Client(PredictionServiceStub, ModelServiceStub):
    def __init__(self, server, channel):
        PredictionServiceStub.__init__(self, channel)
        ModelServiceStub.__init__(self, channel)
        self.server, self.channel = server, channel

    def echo(self, proto, name="m"):
        return self.Predict(PredictRequest(model_spec={"name": name}, inputs={"x": proto})).outputs["output"]


@pytest.fixture
def connect(serve):
    with contextlib.ExitStack() as channels:

        def start(steps, **arguments):
            server = serve(steps, grpc_port=0, **arguments)
            return Client(server, channels.enter_context(channel_to(server)))

        yield start


def refusal(method, request, code="INVALID_ARGUMENT", **options):
    with pytest.raises(grpc.RpcError) as caught:
        method(request, **options)
    assert caught.value.code().name == code, caught.value.details()
    return caught.value.details()


def tensor(dtype, shape, **fields):
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


def example(**features):
    kinds = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
    return {"features": {"feature": {name: {kinds[type(each)]: {"value": [each]}} for name, each in features.items()}}}


def examples(*xs):
    return {"example_list": {"examples": [example(x=x) for x in xs]}}


def spec(signature="", **fields):
    return ModelSpec(name="m", signature_name=signature, **fields)


def classes(result):
    return [[(each.label, each.score) for each in row.classes] for row in result.classifications]


def values(result):
    return [each.value for each in result.regressions]


def test_every_dtype_comes_back_in_its_typed_field_and_is_read_from_there(connect):
    client = connect({"m": echo})
    random = np.random.default_rng(0)
    for dtype in map(np.dtype, NUMBERS):
        for shape in [(), (1,), (3, 40), (0, 2)]:
            data = random.integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype=np.uint8)
            array = data.view(dtype).reshape(shape)
            if dtype.kind not in "biu":
                with np.errstate(invalid="ignore"):
                    array[np.isnan(array)] = 1
            if not shape:
                array = array[None]  # An op gets a scalar as a Python value.
            typed = client.echo(tf.make_tensor_proto(array))
            assert not typed.tensor_content
            assert client.echo(typed) == typed
            back = tf.make_ndarray(typed)
            assert (back.dtype, back.shape, back.tobytes()) == (dtype, array.shape, array.tobytes())


def test_outputs_need_not_be_contiguous_or_arrays(connect):
    outputs = {"turned": np.arange(6, dtype=np.int32).reshape(2, 3).T, "half": 0.5, "words": [["é", b"\xff\0"]]}
    client = connect({"m": giving(**outputs), "odd": giving(when=np.zeros(1, "M8[s]"))})
    request = PredictRequest(model_spec=spec(), inputs={"inputs": tf.make_tensor_proto(0)})
    response = client.Predict(request)
    assert {name: tf.make_ndarray(each).tolist() for name, each in response.outputs.items()} == {
        "turned": [[0, 3], [1, 4], [2, 5]],
        "half": 0.5,
        "words": [["é".encode(), b"\xff\0"]],
    }
    assert response.model_spec == spec("serving_default", version={"value": 1})
    request.model_spec.name = "odd"
    assert "datetime64" in refusal(client.Predict, request, "UNIMPLEMENTED")


def test_tensors_are_read_as_tensorflow_reads_them(connect):
    def overwrite(x):
        x[...] = x.copy()
        return x

    client = connect({"m": overwrite})
    strings = [b"", b"a" * 300, b"\xff\0"]
    for proto in [
        tensor("DT_FLOAT", [2, 3], float_val=[1, 2]),
        tensor("DT_FLOAT", [2], float_val=[1, 2]),
        tensor("DT_INT64", [3]),
        tensor("DT_BOOL", [3], bool_val=[False, True]),
        tensor("DT_HALF", [3], half_val=[0x3C00, 0xC000]),
        tensor("DT_BFLOAT16", [2]),
        tensor("DT_COMPLEX64", [3], scomplex_val=[1, 2, 3, 4]),
        tensor("DT_QINT8", [2], int_val=[-3]),
        tensor("DT_STRING", [2, 2], string_val=[b"a", b"b\0"]),
        tensor("DT_STRING", [2]),
        tensor("DT_INT32", [1], tensor_content=b"\1\0\0\0", int_val=[2]),
        TensorProto.FromString(tf.io.serialize_tensor(strings).numpy()),
        tensor("DT_STRING", [3], tensor_content=b"\0\xac\2\2" + b"".join(strings)),
        tensor("DT_STRING", [3], tensor_content=b"\x81\x82\1\1\x80\1" + bytes(range(130)) * 129),
    ]:
        expected = tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype)).numpy()
        assert tf.make_ndarray(client.echo(proto)).tolist() == expected.tolist()


def test_a_typed_field_need_not_be_packed(connect):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    proto = tensor("DT_FLOAT", [3], float_val=[1]).SerializeToString() + struct.pack("<BfBf", 0x2D, 2, 0x2D, 3)
    request = field(1, spec().SerializeToString()) + field(2, field(1, b"x") + field(2, proto))
    reply = connect({"m": echo}).channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(request)
    assert PredictResponse.FromString(reply).outputs["output"].float_val == [1, 2, 3]


def test_a_million_values(connect):
    client = connect({"m": echo})
    for array in (np.arange(10**6, dtype=np.float32), np.arange(10**6) - 1000):
        typed = client.echo(client.echo(tf.make_tensor_proto(array)))
        np.testing.assert_array_equal(np.asarray(typed.float_val or typed.int64_val), array)


def test_bad_tensors_are_refused_with_the_cause(connect):
    client = connect({"m": echo, "whole": taking(np.int32)})
    for cause, proto in {
        "number 0": TensorProto(),
        "number 21": tensor("DT_VARIANT", []),
        "unknown rank": TensorProto(dtype="DT_FLOAT", tensor_shape={"unknown_rank": True}),
        "[-1]": tensor("DT_FLOAT", [-1]),
        "33 axes": tensor("DT_FLOAT", [1] * 33),
        "too long": tensor("DT_FLOAT", [2**40, 0]),
        "3 values in float_val": tensor("DT_FLOAT", [2], float_val=[1, 2, 3]),
        "3 values in scomplex_val": tensor("DT_COMPLEX64", [2], scomplex_val=[1, 2, 3]),
        "values in float_val, but its dtype": tensor("DT_DOUBLE", [2], float_val=[1, 2]),
        "256 in int_val": tensor("DT_UINT8", [1], int_val=[256]),
        "-1 in half_val": tensor("DT_HALF", [1], half_val=[-1]),
        "takes 8 bytes": tensor("DT_FLOAT", [2], tensor_content=b"1234"),
        "hold 2 lengths": tensor("DT_STRING", [2], tensor_content=b"\1\2ab"),
        "hold 1 lengths": tensor("DT_STRING", [1], tensor_content=b"\xff" * 12),
        "hold 0 lengths": tensor("DT_STRING", [0], tensor_content=b"\0"),
    }.items():
        assert cause in refusal(client.echo, proto)
    assert client.echo(tensor("DT_INT64", [1], int64_val=[3]), "whole") == tensor("DT_INT32", [1], int_val=[3])
    assert "1.5" in refusal(client.echo, tensor("DT_FLOAT", [1], float_val=[1.5]), name="whole")


def test_repeated_values_count_against_the_limits_until_the_call_ends(connect):
    entered, release = threading.Event(), threading.Event()

    def wait(x):
        entered.set()
        return release.wait()

    client = connect({"m": echo_all, "wait": wait}, max_request_bytes=2**20, max_buffered_bytes=2**20)
    most = tensor("DT_UINT8", [600_000], int_val=[1])
    for inputs in [
        {"x": tensor("DT_FLOAT", [2**60, 2**60], float_val=[1])},
        {"x": tensor("DT_STRING", [2000], string_val=[b"x" * 1000])},
        {"x": tensor("DT_STRING", [2**40], tensor_content=b"\0")},
        {"x": most, "y": most},
    ]:
        request = PredictRequest(model_spec=spec(), inputs=inputs)
        assert "max_request_bytes" in refusal(client.Predict, request, "RESOURCE_EXHAUSTED")
    many = {"example_list_with_context": {"context": example(x=b"x" * 1000), "examples": [{}] * 2000}}
    assert "context" in refusal(client.Regress, RegressionRequest(model_spec=spec(), input=many), "RESOURCE_EXHAUSTED")
    request = PredictRequest(model_spec={"name": "wait"}, inputs={"x": most})
    try:
        first = client.Predict.future(request)
        assert entered.wait(30)
        assert "max_buffered_bytes" in refusal(client.Predict, request, "RESOURCE_EXHAUSTED")
    finally:
        release.set()
    assert first.result() == client.Predict(request)


def test_what_grows_as_it_is_parsed_shares_the_limit_of_json(connect):
    client = connect({"m": echo}, max_json_bytes=1000)
    for proto in [
        tensor("DT_FLOAT", [2000], float_val=[1] * 2000),
        tensor("DT_STRING", [9], string_val=[b"x" * 500] * 9),
        tensor("DT_INT8", [2000], tensor_content=bytes(2000)),
    ]:
        assert client.echo(proto).tensor_shape == proto.tensor_shape
    for method, request in [
        (client.echo, tensor("DT_INT64", [2000], int64_val=[1] * 2000)),
        (client.echo, tensor("DT_STRING", [2000], string_val=[b""] * 2000)),
        (client.echo, tensor("DT_FLOAT", [0] * 2000)),
        (client.Regress, RegressionRequest(model_spec=spec(), input={"example_list": {"examples": [{}] * 2000}})),
        (client.GetModelMetadata, GetModelMetadataRequest(metadata_field=[""] * 2000)),
    ]:
        assert "max_json_bytes" in refusal(method, request, "RESOURCE_EXHAUSTED")


def test_signatures_versions_labels_and_filters(connect, half_plus):
    client = connect({"m": ds.Model(half_plus, labels={"stable": 7, "first": 0})})

    def predict(model_spec, *wanted, name="x"):
        inputs = {name: tf.make_tensor_proto([2.0])}
        return client.Predict(PredictRequest(model_spec=model_spec, inputs=inputs, output_filter=wanted))

    for asked, version, y in [
        (spec(), 123, 4),
        (spec(version={"value": 0}), 0, 1),
        (spec(version_label="stable"), 7, 3),
    ]:
        response = predict(asked)
        assert response.outputs["y"] == tensor("DT_FLOAT", [1], float_val=[y])
        assert response.model_spec == spec("serving_default", version={"value": version})
    assert set(predict(spec("both")).outputs) == {"y", "negative"}
    assert set(predict(spec("both"), "negative").outputs) == {"negative"}
    assert "unknown output 'z'" in refusal(lambda wanted: predict(spec(), wanted), "z")
    assert "twice" in refusal(lambda wanted: predict(spec(), wanted, wanted), "y")
    assert "unknown input 'z'" in refusal(predict, spec(), name="z")
    assert "names no model" in refusal(predict, None)
    assert "'other'" in refusal(predict, {"name": "other"}, "NOT_FOUND")
    assert "version 8" in refusal(predict, spec(version={"value": 8}), "NOT_FOUND")
    assert "label 'new'" in refusal(predict, spec(version_label="new"))
    assert "'neither'" in refusal(predict, spec("neither"), "FAILED_PRECONDITION")

    statuses = client.GetModelStatus(GetModelStatusRequest(model_spec=spec())).model_version_status
    assert list(statuses) == [ModelVersionStatus(version=each, state="AVAILABLE", status={}) for each in (123, 7, 0)]
    assert "version 8" in refusal(
        client.GetModelStatus, GetModelStatusRequest(model_spec=spec(version={"value": 8})), "NOT_FOUND"
    )


def test_metadata_is_the_same_as_over_rest(connect, half_plus):
    client = connect({"m": ds.Model(half_plus / "7"), "op": echo})
    for name in ("m", "op"):
        response = client.GetModelMetadata(
            GetModelMetadataRequest(model_spec={"name": name}, metadata_field=["signature_def"])
        )
        signatures = SignatureDefMap()
        assert response.metadata["signature_def"].Unpack(signatures)
        described, listed = (
            MessageToDict(each, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
            for each in (response.model_spec, signatures)
        )
        expected = {"model_spec": described, "metadata": {"signature_def": listed}}
        assert fetch(client.server, f"/v1/models/{name}/metadata") == (200, expected)
    for fields in ([], ["signature_def", "other"]):
        request = GetModelMetadataRequest(model_spec=spec(), metadata_field=fields)
        assert "metadata_field" in refusal(client.GetModelMetadata, request)


def test_classify_regress_and_both_at_once(connect, half_plus):
    client = connect({"m": ds.Model(half_plus, labels={"stable": 7})})
    classified = client.Classify(ClassificationRequest(model_spec=spec("labelled"), input=examples(2.0, 4.0)))
    assert classes(classified.result) == [[("up", 4), ("dówn", -4)], [("up", 5), ("dówn", -5)]]
    assert classified.model_spec == spec("labelled", version={"value": 123})
    shifted = {"example_list_with_context": examples(2.0, 4.0)["example_list"] | {"context": example(shift=10)}}
    assert values(client.Regress(RegressionRequest(model_spec=spec(REGRESS), input=shifted)).result) == [9, 10]
    assert "no examples" in refusal(client.Regress, RegressionRequest(model_spec=spec(REGRESS)))
    assert "'neither'" in refusal(client.Classify, ClassificationRequest(model_spec=spec("neither"), input=shifted))

    regress = {"model_spec": spec(REGRESS, version_label="stable"), "method_name": REGRESS}
    classify = {"model_spec": spec("scores_only"), "method_name": CLASSIFY}
    first, second = client.MultiInference(MultiInferenceRequest(tasks=[regress, classify], input=shifted)).results
    assert (values(first.regression_result), classes(second.classification_result)) == ([8, 9], [[("", 8)], [("", 9)]])
    assert second.model_spec == spec("scores_only", version={"value": 7})
    for cause, tasks in {
        "no tasks": [],
        "two tasks": [regress, regress],
        "one model": [regress, classify | {"model_spec": {"name": "other"}}],
        "'outputs'": [classify | {"method_name": REGRESS}],
        "not 'sum'": [classify | {"method_name": "sum"}],
    }.items():
        code = "UNIMPLEMENTED" if "sum" in cause else "INVALID_ARGUMENT"
        assert cause in refusal(client.MultiInference, MultiInferenceRequest(tasks=tasks, input=shifted), code)


def test_the_tasks_of_one_request_never_mix_versions(serve, half_plus, tmp_path):
    shutil.copytree(half_plus / "7", tmp_path / "7")
    model = ds.Model(tmp_path)
    tasks = [
        {"model_spec": spec(REGRESS), "method_name": REGRESS},
        {"model_spec": spec("labelled"), "method_name": CLASSIFY},
    ]
    request = MultiInferenceRequest(tasks=tasks, input=examples(2.0)).SerializeToString()
    work = METHODS["/tensorflow.serving.PredictionService/MultiInference"].handle(serve({"m": model})._gateway, request)
    first = work.inferences[0].wait(lambda cancel: None)
    shutil.copytree(half_plus / "123", tmp_path / "123")
    model.reload()
    with pytest.raises(ds.Error, match="try again"):
        work.encode(first, work.inferences[1].wait(lambda cancel: None))


def test_no_request_reloads_the_config(connect, half_plus):
    client = connect({"m": echo})
    request = ReloadConfigRequest(
        config={"model_config_list": {"config": [{"name": "new", "base_path": str(half_plus)}]}}
    )
    assert "no request can change" in refusal(client.HandleReloadConfigRequest, request, "UNIMPLEMENTED")
    assert "'new'" in refusal(client.GetModelStatus, GetModelStatusRequest(model_spec={"name": "new"}), "NOT_FOUND")


@needs_corpus
@pytest.mark.parametrize("name", ["half_plus_two_tf1", "half_plus_two_tf2"])
def test_tensorflow_servings_own_models(connect, name):
    client = connect({"m": from_corpus(name)})
    response = client.Predict(PredictRequest(model_spec=spec(), inputs={"x": tf.make_tensor_proto([2.0, 5.0])}))
    assert response.outputs["y"].float_val == [3, 4.5]
    tasks = [
        {"model_spec": spec("regress_x_to_y"), "method_name": REGRESS},
        {"model_spec": spec("classify_x_to_y"), "method_name": CLASSIFY},
    ]
    first, second = client.MultiInference(MultiInferenceRequest(tasks=tasks, input=examples(2.0))).results
    assert (values(first.regression_result), classes(second.classification_result)) == ([3], [[("", 3)]])
