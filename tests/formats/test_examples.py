import ast
import importlib
import re
import threading

import numpy as np
import pytest
from huggingface_hub import errors, hf_hub_download

from tests.checkout import python

NOTES = """The cat sleeps on the windowsill.

Refunds are paid to your card within five working days of our receiving the parcel.
Boil the pasta.
"""


@pytest.mark.timeout(300)
def test_search_gives_each_line_the_score_that_it_has_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Or a first download leaves a thread behind.
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        pytest.skip("the Hugging Face hub cannot be reached")

    def search(text):
        (tmp_path / "notes.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return python("examples/search.py", tmp_path / "notes.txt", "how do I get my money back?", "--top", 99).stdout

    *ranked, summary = search(NOTES * 10).splitlines()
    assert "line 3: Refunds are paid" in ranked[0]
    assert int(summary.split()[-2]) < 20  # Batches, for 31 requests.
    alone = search("Boil the pasta.").split()[0]
    assert {line.split()[0] for line in ranked if "pasta" in line} == {alone}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    script = "import os, runpy; os.chdir('examples/native_op'); runpy.run_path('setup.py')"
    python("-c", script, "build_ext", "--build-lib", folder, "--build-temp", folder)
    return folder


@pytest.fixture
def median(built, monkeypatch):
    monkeypatch.syspath_prepend(built)
    return importlib.import_module("median")


def test_the_native_example_finds_the_change(built):
    box = re.search(r"changed: (.*)", python("examples/native_op/changes.py", path=[built]).stdout)[1]
    np.testing.assert_allclose(ast.literal_eval(box), (300, 100, 449, 199), atol=2)


def test_the_native_op_agrees_with_numpy(median):
    image = np.random.default_rng(0).integers(0, 256, (9, 13), np.uint8)
    image.flags.writeable = False
    median.filter_into(image, result := np.empty_like(image), 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, "edge"), (5, 5))
    np.testing.assert_array_equal(result, np.median(windows, axis=(2, 3)))
    with pytest.raises(ValueError, match="uint8"):
        median.filter_into(image.astype(float), result, 2)


def test_the_native_op_releases_the_gil(median):
    image = np.random.default_rng(0).integers(1, 256, (200, 200), np.uint8)
    result = np.zeros_like(image)
    worker = threading.Thread(target=median.filter_into, args=(image, result, 15))
    worker.start()
    seen_half_done = False
    while worker.is_alive() and not seen_half_done:
        seen_half_done = result[0, 0] != 0 and result[-1, -1] == 0
    worker.join()
    assert seen_half_done
