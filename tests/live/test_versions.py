import struct
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

import dagserve as ds
from dagserve.models.live.warmup import WARMUP_FILE, read_requests
from tests.formats.builders import saved_model
from tests.live.support import OFTEN, adder, answer, answer_of, put, versions


def test_the_highest_number_serves_and_strays_are_ignored(tmp_path):
    versions(tmp_path, 9, 10)
    adder(tmp_path / "00000123", 123)
    for stray in ("124.tmp", ".125", "temp-126", "-127", "١٢٨"):
        adder(tmp_path / stray / "model.onnx", 0)
    for stray in ("config.pbtxt", "999", "00000123/README", "00000123/.DS_Store"):
        (tmp_path / stray).write_text("name: 'adder'")
    with ds.Model(tmp_path) as model:
        assert (model.version, answer(model)) == (123, 123)


def test_versions_serve_side_by_side(tmp_path):
    versions(tmp_path, 0, 2, 3)
    models = [ds.Model(tmp_path, version=version, labels={"stable": 2}) for version in (0, "stable", "3", None)]
    with ds.pipeline(lambda x: [model(x) for model in models]) as every:
        assert [int(y[0, 0]) for y in every([[0, 0]])] == [0, 2, 3, 3]
        assert [model.version for model in models] == [0, 2, 3, 3]


def test_a_lone_file_has_no_number(tmp_path):
    with ds.Model(adder(tmp_path, 1)) as model:
        assert model.version is None
    with pytest.raises(ds.ModelError, match="no version 1, as it is not a folder of numbered versions"):
        answer_of(tmp_path, version=1)


@pytest.mark.parametrize(
    ("version", "message"), [(7, r"no version 7; the versions are \[1, 2\]"), ("beta", r"no label 'beta'.*stable")]
)
def test_a_missing_version_names_the_choices(tmp_path, version, message):
    with pytest.raises(ds.ModelError, match=message):
        answer_of(versions(tmp_path, 1, 2), version=version, labels={"stable": 1})


def test_two_folders_of_one_number_are_refused(tmp_path):
    with pytest.raises(ds.ModelError, match="2 and 002 are both version 2"):
        answer_of(versions(tmp_path, "2", "002"))


@pytest.mark.parametrize(
    "options",
    [{"version": -1}, {"version": 1.5}, {"version": True}, {"labels": {"a": "b"}}, {"watch": 0}, {"watch": "yes"}],
)
def test_mistaken_arguments_are_refused_at_once(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        ds.Model("unread", **options)


def test_only_a_watched_model_starts_below_a_broken_version(tmp_path, warnings):
    put(versions(tmp_path, 1) / "2" / "model.onnx", b"")
    with pytest.raises(ds.ModelError, match=r"/2: .*empty"):
        answer_of(tmp_path)
    assert answer_of(tmp_path, watch=OFTEN) == 1
    assert len(warnings()) == 1


def test_workers_in_other_processes_load_the_same_version(tmp_path):
    key = ds.generate_key()
    for number in (1, 2):
        ds.encrypt(adder(tmp_path / "plain", number), tmp_path / str(number) / "model.sealed", key)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        (tmp_path / "2").rename(tmp_path / "later")
        with ds.Model(tmp_path, pool=pool, key=lambda: key) as model:
            (tmp_path / "later").rename(tmp_path / "2")
            assert answer(model) == 1
            with pytest.raises(ds.ModelError, match="other processes"):
                model.reload()
        with pytest.raises(ValueError, match="other processes"):
            ds.Model(tmp_path, pool=pool, watch=True)


def counter(folder):
    """Answers with the sum of all that it has been given."""
    total = tf.Variable(0.0)
    return saved_model(folder, lambda x: {"y": total.assign_add(tf.reduce_sum(x))}, tf.TensorSpec([None]), total=total)


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def predict_log(value, signature=b"", name=b"x"):
    tensor = (value if hasattr(value, "tensor_shape") else tf.make_tensor_proto(value)).SerializeToString()
    return field(6, field(1, field(1, field(3, signature)) + field(2, field(1, name) + field(2, tensor))))


def write_warmup(folder, *logs):
    path = folder / WARMUP_FILE
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for log in logs:
            writer.write(log)
    return path


@pytest.mark.parametrize("layout", ["1", "1/model.savedmodel"], ids=["tensorflow serving", "triton"])
def test_the_warmup_file_runs_on_every_replica(tmp_path, layout):
    logs = predict_log([1.0, 2.0]), predict_log([10.0], b"serving_default"), predict_log([100.0], b"other")
    write_warmup(counter(tmp_path / layout), *logs)
    with ds.Model(tmp_path, replicas=2) as model:
        assert {float(total) for total in model.map([[0.0]] * 50)} == {13}


def test_a_bad_warmup_file_stops_the_load(tmp_path):
    path = write_warmup(counter(tmp_path), predict_log([1.0], name=b"z"))
    with pytest.raises(ds.ModelError, match=f"fails on a request in {WARMUP_FILE}.*'z'"):
        ds.Model(tmp_path).start()
    for content in (path.read_bytes()[:-9], struct.pack("<Q", 2**60) + bytes(8), b"abc"):
        path.write_bytes(content)
        with pytest.raises(ds.ModelError, match="damaged or truncated"):
            ds.Model(tmp_path).start()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64", "uint32", "bool", "complex64", "object"])
@pytest.mark.parametrize("count", [1, 4])
def test_warmup_tensors_are_read_as_tensorflow_reads_them(tmp_path, dtype, count):
    values = np.array([b"a\0"] * count, object) if dtype == "object" else np.arange(1, count + 1).astype(dtype)
    tensor = tf.make_tensor_proto(values, shape=[2, 2])
    (request,) = read_requests(write_warmup(tmp_path, predict_log(tensor)), "serving_default")
    np.testing.assert_array_equal(request["x"], tf.make_ndarray(tensor), strict=True)


def test_warmup_strings_may_be_in_tensor_content_and_large_integers_are_exact(tmp_path):
    strings = TensorProto(dtype="DT_STRING", tensor_shape={"dim": [{"size": 2}]}, tensor_content=b"\1\2abc")
    large = TensorProto(dtype="DT_UINT64", tensor_shape={"dim": [{"size": 2}]}, uint64_val=[1, 2**63 + 1])
    requests = read_requests(write_warmup(tmp_path, predict_log(strings), predict_log(large)), "serving_default")
    assert [each["x"].tolist() for each in requests] == [[b"a", b"bc"], [1, 2**63 + 1]]


@pytest.mark.parametrize("shape", [[2**30], [-1, -1]])
def test_a_warmup_tensor_of_an_impossible_shape_is_refused(tmp_path, shape):
    tensor = TensorProto(dtype="DT_DOUBLE", tensor_shape={"dim": [{"size": size} for size in shape]}, double_val=[1])
    with pytest.raises(ds.ModelError, match=r"damaged.*'x'"):
        read_requests(write_warmup(tmp_path, predict_log(tensor)), "serving_default")


def test_classify_and_regress_requests_become_serialised_examples(tmp_path):
    listed, with_context = field(1, field(1, b"a") + field(1, b"b")), field(2, field(1, b"c") + field(2, b"+"))
    path = write_warmup(tmp_path, field(2, field(1, field(2, listed))), field(3, field(1, field(2, with_context))))
    assert [each["inputs"].tolist() for each in read_requests(path, "serving_default")] == [[b"a", b"b"], [b"+c"]]


def test_filename_chooses_among_the_files_of_a_version(tmp_path):
    adder(tmp_path / "1" / "small.onnx", 1)
    adder(tmp_path / "1" / "large.onnx", 2)
    assert answer_of(tmp_path, filename="large.onnx") == 2
    adder(tmp_path / "2" / "small.onnx", 3)
    with pytest.raises(ds.ModelError, match=r"has no large\.onnx"):
        answer_of(tmp_path, filename="large.onnx")
    with pytest.raises(ValueError, match="inside each version"):
        ds.Model(tmp_path, filename="../1/large.onnx")
