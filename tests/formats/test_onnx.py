import numpy as np
import pytest
from onnx import TensorProto, helper

import dagserve as ds
from tests.checkout import python
from tests.formats.builders import WEIGHTS, assert_close, dense_answer, dense_onnx, onnx_model
from tests.formats.support import answer, start

FLOATS, INTEGERS, STRINGS = ((kind, [None]) for kind in (TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING))
EXTERNAL = {"save_as_external_data": True, "location": "weights.data"}


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX", "model.ort", "no suffix", "modèle.pb"])
def test_the_name_does_not_matter(tmp_path, rows, name):
    with ds.Model(dense_onnx(tmp_path / name, metadata={"labels": "a,b"})) as model:
        assert_close(model(rows), dense_answer(rows))
        assert model.inputs == {"x": ds.TensorSpec(np.float32, (None, 16))}
        assert model.metadata["labels"] == "a,b"
        assert model(rows[:0]).shape == (0, 256)


def test_writing_over_external_weights_does_not_reach_a_running_model(tmp_path):
    table = np.arange(5000, dtype=np.float32)
    nodes = [helper.make_node("Gather", ["table", "i"], ["y"])]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"i": INTEGERS}, {"y": FLOATS}, {"table": table}, **EXTERNAL)
    with ds.Model(path) as model:
        (tmp_path / "weights.data").write_bytes(b"")
        assert model([4999]).tolist() == [4999]
        with pytest.raises(ds.InputError, match="out of data bounds"):
            model([5000])


def test_missing_short_and_far_away_external_weights(tmp_path):
    path = dense_onnx(tmp_path / "m.onnx", **EXTERNAL)
    (tmp_path / "weights.data").write_bytes(WEIGHTS.tobytes()[:100])
    with pytest.raises(ds.ModelError, match="ONNX Runtime refuses it"):
        start(path)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(ds.ModelError, match=r"'weights\.data', which is missing"):
        start(path)
    path.write_bytes(path.read_bytes().replace(b"weights.data", b"../other.dat"))
    with pytest.raises(ds.ModelError, match="outside its own folder"):
        start(path)


def test_a_truncated_file_is_named_as_such(tmp_path):
    path = dense_onnx(tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ds.ModelError, match="truncated ONNX"):
        start(path)


def test_strings_arrive_as_the_text_that_they_hold(tmp_path):
    path = onnx_model(tmp_path / "m.onnx", [helper.make_node("Identity", ["s"], ["t"])], {"s": STRINGS}, {"t": STRINGS})
    with ds.Model(path) as model:
        assert model([b"cat", "café"]).tolist() == ["cat", "café"]
        with pytest.raises(ds.InputError, match="UTF-8"):
            model([b"\xff"])


def test_a_classifiers_scores_by_label(tmp_path):
    by_label = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    scores = helper.make_value_info("scores", helper.make_sequence_type_proto(by_label))
    node = helper.make_node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"])
    path = onnx_model(tmp_path / "m.onnx", [node], {"x": (TensorProto.FLOAT, [None, 2])}, {"scores": scores})
    assert answer(path, [[0.25, 0.75], [1, 0]]).tolist() == [{"no": 0.25, "yes": 0.75}, {"no": 1, "yes": 0}]


def test_results_are_memory_of_their_own(tmp_path):
    nodes = [helper.make_node("Identity", ["x"], ["y"]), helper.make_node("Identity", ["w"], ["z"])]
    outputs = dict.fromkeys("xyzw", FLOATS)
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": FLOATS}, outputs, {"w": np.ones(3, np.float32)})
    x = np.ones(3, np.float32)
    with ds.Model(path) as model:
        for result in model(x).values():
            result[:] = 7
        assert all(result.tolist() == [1, 1, 1] for result in (x, *model(x).values()))


def test_aliases_and_unknown_names(tmp_path, rows):
    path = dense_onnx(tmp_path / "m.onnx")
    assert_close(answer(path, {"pixels": rows}, inputs={"pixels": "x"}, outputs="y"), dense_answer(rows))
    with pytest.raises(ds.ModelError, match=r"no output 'z'.*\['y'\]"):
        start(path, outputs="z")
    with pytest.raises(ds.ModelError, match="checkpoint= does not apply"):
        start(path, checkpoint=tmp_path)


def test_a_missing_provider_is_an_error_not_a_fallback(tmp_path, rows):
    path = dense_onnx(tmp_path / "m.onnx")
    assert_close(answer(path, rows, providers=[("CPUExecutionProvider", {})]), dense_answer(rows))
    with pytest.raises(ds.ModelError, match=r"cannot run on VitisAIExecutionProvider.*only.*CPUExecutionProvider"):
        start(path, providers=["VitisAIExecutionProvider", "CPUExecutionProvider"])


@pytest.mark.parametrize("size", [1, 4])
def test_a_fixed_batch_takes_any_rows_once_they_are_declared_independent(tmp_path, rows, size):
    path = dense_onnx(tmp_path / "m.onnx", rows=size)
    with pytest.raises(ds.InputError, match=rf"\({size}, 16\)"):
        answer(path, rows)
    with ds.Model(path, batch=8) as model:
        for count in range(6):
            assert_close(model(rows[:count]), dense_answer(rows[:count]))


def test_no_other_framework_is_imported(tmp_path):
    script = f"""
import sys, dagserve as ds
ds.Model({str(dense_onnx(tmp_path / "m.onnx"))!r})([[0] * 16])
print({{"onnx", "tensorflow", "keras", "ai_edge_litert"}} & set(sys.modules))
"""
    assert python("-c", script).stdout.strip() == "set()"
