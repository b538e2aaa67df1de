"""A model that runs for years keeps nothing of the versions that came and went."""

import itertools
import logging
import shutil
import sys

import pytest

import dagserve as ds
from tests.leaks import assert_no_leak
from tests.live.support import Scripted, answer, put, scripted


def test_swaps_refusals_and_rollbacks(tmp_path, caplog):
    def work():
        for old in tmp_path.glob("*[1-9]"):
            shutil.rmtree(old)
        first = next(numbers)
        for number in (first, first + 1):
            scripted(tmp_path, number)
            assert model.reload()
        model.rollback()
        put(tmp_path / str(first + 2) / "amount", "no number")
        with pytest.raises(ds.ModelError):
            model.reload()
        assert answer(model) == first

    caplog.set_level(logging.ERROR, "dagserve")
    _names = [sys.intern(str(number)) for number in range(1001, 6000)]  # Python 3.12 keeps a path's parts for good.
    numbers = itertools.count(1001, 10)
    with ds.Model(scripted(tmp_path, 1), backend=Scripted) as model:
        assert_no_leak(work)
