import pickle

import numpy as np
import pytest

from dagserve.models.conversion import checked
from tests.formats import builders


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DAGSERVE_CACHE", str(folder))
    return folder


@pytest.fixture
def conversions(monkeypatch):
    """Convert in this process, which spares importing TensorFlow each time. Gives the list of conversions made."""
    made = []

    def in_process(function, *args):
        made.append(args)
        return pickle.loads(pickle.dumps(function(*pickle.loads(pickle.dumps(args)))))

    monkeypatch.setattr(checked, "isolated", in_process)
    return made


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A SavedModel of `builders.dense_answer`."""
    return builders.dense_saved_model(tmp_path_factory.mktemp("models") / "dense")


@pytest.fixture
def rows():
    return np.random.default_rng(1).normal(size=(5, 16)).astype(np.float32)
