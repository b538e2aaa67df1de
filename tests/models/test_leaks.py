"""A model's errors leave behind no memory and no references, in Python or in TensorFlow."""

import numpy as np
import psutil
import pytest

import dagserve as ds
from tests.core.support import FOREVER, outcomes
from tests.leaks import assert_no_leak
from tests.models.builders import ROWS, WEIGHTS, frozen, tf
from tests.models.support import call, loaded

TEXT = b"text" * 100
SHARED = ROWS, TEXT, *map(np.dtype, ["float32", "float64", "int32", object]), ds.Error, ds.InputError, ds.Closed


def assert_fails_without_a_leak(kind, function, *args, **kwargs):
    def work():
        with pytest.raises(kind):
            function(*args, **kwargs)

    assert_no_leak(work, *SHARED)


@pytest.mark.parametrize("batch", [None, 8])
def test_refused_inputs(dense, batch):
    def work():
        for wrong in (ROWS[:, :3], ROWS[0], [[TEXT] * 4], [[1.0], [1.0, 2.0]], {"z": ROWS}, None):
            with pytest.raises(ds.InputError):
                model(wrong)

    with ds.Model(dense, batch=batch) as model:
        assert_no_leak(work, *SHARED)


def test_a_session_that_refuses_fails_or_is_closed(tmp_path):
    with loaded(frozen(tmp_path, lambda x: x @ WEIGHTS)) as model:
        assert_fails_without_a_leak(ds.InputError, call, model, ROWS[:, :3])
        assert_fails_without_a_leak(ds.InputError, model.runners[0], ROWS.astype(np.int32))
    assert_fails_without_a_leak(ds.Closed, call, model, ROWS)
    with loaded(frozen(tmp_path, tf.io.read_file, tf.string)) as model:
        assert_fails_without_a_leak(ds.Error, call, model, str(tmp_path / "absent"))


def test_a_poisoned_row_among_strings(tmp_path):
    def work():
        assert outcomes([model.submit([text]) for text in (b"1", TEXT, b"3")])[1] is ds.InputError

    source = frozen(tmp_path, lambda x: tf.as_string(tf.strings.to_number(x)), tf.string, [None])
    with ds.Model(source, batch=ds.Batch(3, wait=FOREVER)) as model:
        assert_no_leak(work, *SHARED)


@pytest.mark.parametrize("text", [False, True])
def test_tensorflow_frees_the_inputs_of_a_failed_run(tmp_path, text):
    """Python cannot count this memory, so each input is large enough to see from outside."""
    megabytes = 40  # The C allocator gives a block of this size back at once.
    large = np.array([b"." * (megabytes << 20)], object) if text else np.ones(megabytes << 18, np.float32)
    source = frozen(tmp_path, lambda x: tf.reshape(x, [2]), tf.string if text else tf.float32)
    with loaded(source) as model:
        before = psutil.Process().memory_info().rss
        for _ in range(20):
            with pytest.raises(ds.InputError):
                call(model, large)
        assert psutil.Process().memory_info().rss - before < 10 * megabytes << 20
