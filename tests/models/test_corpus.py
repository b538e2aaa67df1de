"""Model files that other people saved give their recorded answers."""

import json

import numpy as np
import pytest

from dagserve.errors import ModelError
from tests.checkout import CORPUS
from tests.models.support import call, loaded

if not CORPUS.is_dir():
    pytest.skip("the model corpus is absent", allow_module_level=True)

CASES = {
    case["name"]: case
    for case in json.loads((CORPUS / "manifest.json").read_text())
    if case["format"].startswith(("checkpoint", "graphdef", "frozen_graph", "saved_model"))
}


def recorded(case, side):
    with np.load(CORPUS / case["io"]) as arrays:
        return {key.partition(":")[2]: arrays[key] for key in arrays if key.startswith(f"{side}:")}


def load_case(case):
    options = {key: CORPUS / value if key == "checkpoint" else value for key, value in case["load"].items()}
    return loaded(CORPUS / case["path"], **options)


def by_name(model, result):
    return result if isinstance(result, dict) else dict.fromkeys(model.outputs, result)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_recorded_answer(case):
    inputs, expected = recorded(case, "in"), recorded(case, "out")
    with load_case(case) as model:
        assert set(model.inputs) == set(inputs)
        outputs = by_name(model, call(model, inputs))
        assert set(outputs) == set(expected)
        for name, want in expected.items():
            assert outputs[name].shape == want.shape
            if want.dtype.kind == "S":
                assert outputs[name].tolist() == want.tolist()
            else:
                np.testing.assert_allclose(outputs[name], want, rtol=0, atol=case["atol"], strict=True)
        if case["batchable"]:
            empty = by_name(model, call(model, {name: array[:0] for name, array in inputs.items()}))
            for name, output in outputs.items():
                assert (empty[name].shape, empty[name].dtype) == ((0, *output.shape[1:]), output.dtype)


def test_a_training_flag_is_an_input_and_an_iterators_handle_is_not():
    with loaded(CORPUS / CASES["faced_training_flag"]["path"]) as model:
        assert set(model.inputs) == {"img", "training"}


def test_a_training_graph_needs_its_outputs_named():
    case = CASES["cifar_unfrozen_binary"]
    with pytest.raises(ModelError, match=r"training graph, so pass outputs=.*'Input'"):
        loaded(CORPUS / case["path"], checkpoint=CORPUS / case["load"]["checkpoint"])


def test_a_folder_with_a_stale_state_file_loads():
    case = CASES["mtcnn_checkpoint_rnet"]
    with loaded((CORPUS / case["path"]).parent, inputs="Placeholder_1") as model:
        assert set(model.outputs) == set(case["load"]["outputs"])
