"""All the corpus's models through `ds.Model`: alone, fused, and by the line that `inspect` gives."""

import json

import numpy as np
import pytest

import dagserve as ds
from tests.checkout import CORPUS
from tests.models.test_corpus import by_name, recorded

CASES = {case["name"]: case for case in json.loads((CORPUS / "manifest.json").read_text())}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def arguments(case):
    return {key: CORPUS / value if key == "checkpoint" else value for key, value in case["load"].items()}


def assert_recorded(outputs, case, rows=slice(None)):
    expected = recorded(case, "out")
    assert set(outputs) == set(expected)
    for name, want in expected.items():
        want = want[rows] if want.ndim else want
        if want.dtype.kind == "S":
            assert outputs[name].tolist() == want.tolist()
        else:
            assert (outputs[name].dtype, outputs[name].shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(outputs[name].astype(float), want, rtol=0, atol=case["atol"])


@every_case
def test_alone_and_fused(case):
    inputs = recorded(case, "in")
    count = len(next(iter(inputs.values()))) if case["batchable"] else 0
    batch = ds.Batch(count, wait=60) if count else None
    with ds.Model(CORPUS / case["path"], name="model", batch=batch, **arguments(case)) as model:
        assert_recorded(by_name(model, model(inputs)), case)
        rows = [slice(row, row + 1) for row in range(count)]
        futures = [model.submit({name: array[row] for name, array in inputs.items()}) for row in rows]
        for row, future in zip(rows, futures, strict=True):
            assert_recorded(by_name(model, future.result()), case, row)
        if count:
            assert model.stats()["model"].batch_sizes == {count: 2}
            empty = by_name(model, model({name: array[:0] for name, array in inputs.items()}))
            for name, want in recorded(case, "out").items():
                assert empty[name].shape == (0, *want.shape[1:])


@every_case
def test_inspect_names_the_inputs_and_outputs(case):
    found = ds.inspect(CORPUS / case["path"])
    signature = next((one for one in found.signatures if one.name == case["load"].get("signature")), found)
    assert set(recorded(case, "out")) <= set(signature.outputs)
    assert set(recorded(case, "in")) <= set(signature.inputs)
    assert json.loads(found.to_json())["load"] in str(found)
    if found.arguments:
        with eval(found.load) as model:
            assert list(model.outputs) == list(found.outputs)


def test_a_fixed_batch_of_one_fuses():
    case = CASES["dtln_fixed_batch"]
    with ds.Model(CORPUS / case["path"], batch=ds.Batch(3, wait=60)) as model:
        for future in [model.submit(recorded(case, "in")) for _ in range(3)]:
            assert_recorded(future.result(), case)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("mtcnn_checkpoint_rnet", ".pb"),
        ("mtcnn_checkpoint_rnet", ".tflite"),
        ("cifar_unfrozen_binary", ""),
        ("mtcnn_frozen_whole", ".pbtxt"),
        ("faced_training_flag", ".onnx"),
        ("guesslang_tf1", ".pb"),
        ("emotion_keras205_h5", ".onnx"),
        ("wake_words_int8", ".onnx"),
    ],
)
def test_converted_without_samples(tmp_path, conversions, name, suffix):
    case = CASES[name]
    ds.convert(CORPUS / case["path"], tmp_path / f"model{suffix}", **arguments(case))
    with ds.Model(tmp_path / f"model{suffix}") as model:
        assert_recorded(by_name(model, model(recorded(case, "in"))), case)


@pytest.mark.parametrize(
    ("name", "operation"), [("neuropod_strings", "StringJoin"), ("mtcnn_frozen_whole", "TensorArr")]
)
def test_refused_by_name(tmp_path, conversions, name, operation):
    case = CASES[name]
    with pytest.raises(ds.ModelError, match=operation):
        ds.convert(CORPUS / case["path"], tmp_path / "model.onnx", samples=recorded(case, "in"))
    assert not any(tmp_path.iterdir())
