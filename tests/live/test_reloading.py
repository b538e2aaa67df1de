import errno
import functools
import gc
import itertools
import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dagserve as ds
from dagserve.backends import wire
from dagserve.backends.onnx.file import read_onnx
from dagserve.models.live import versions as versions_module
from dagserve.models.live.stores import LocalStore
from dagserve.models.storage.files import FileSet
from tests.checkout import python
from tests.formats.builders import WEIGHTS, dense_saved_model
from tests.live.support import OFTEN, PATIENCE, Scripted, X, adder, answer, publish, put, scripted, versions


@pytest.fixture
def looks(monkeypatch):
    """Gives a function that waits until a watcher has looked some more times."""
    looked, entries = threading.Condition(), LocalStore.entries

    def counted(store):
        with looked:
            looked.notify_all()
        return entries(store)

    def wait(count=5):
        with looked:
            assert all(looked.wait(PATIENCE) for _ in range(count))

    monkeypatch.setattr(LocalStore, "entries", counted)
    return wait


def with_hooks(folder, hooks, **options):
    return ds.Model(scripted(folder, 1), backend=functools.partial(Scripted, **hooks), **options)


def test_reload_swaps_and_rollback_returns(tmp_path, events):
    with ds.Model(versions(tmp_path, 1), on_reload=events, cache=8) as model:
        assert (model.reload(), answer(model)) == (False, 1)
        with pytest.raises(ds.ModelError, match="no earlier version"):
            model.rollback()
        versions(tmp_path, 2, 3)
        assert (model.reload(), model.version, answer(model)) == (True, 3, 3)
        model.rollback()
        assert (model.reload(), model.version, answer(model)) == (False, 1, 1)
        adder(tmp_path / "3", 33)
        assert (model.reload(), model.version, answer(model)) == (True, 3, 33)
    assert events.next() == ds.ReloadEvent(tmp_path.name, "swapped", 3, 1)
    assert events.next() == ds.ReloadEvent(tmp_path.name, "rolled back", 1, 3)
    with pytest.raises(ds.Closed):
        model.reload()


def test_a_pinned_model_follows_only_its_own_folder(tmp_path):
    with ds.Model(versions(tmp_path, 1), version=1) as model:
        versions(tmp_path, 2)
        assert not model.reload()
        adder(tmp_path / "1", 11)
        assert (model.reload(), answer(model)) == (True, 11)


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "size_threshold": 0, "location": "weights"}])
def test_a_file_written_over_reloads_and_rolls_back(tmp_path, saving):
    with ds.Model(adder(tmp_path / "served", 1, **saving)) as model:
        for amount in (2, 3):
            newer = adder(tmp_path / str(amount), amount, **saving)
            name = saving.get("location", newer.name)
            (tmp_path / "served" / name).write_bytes(newer.with_name(name).read_bytes())
            assert (model.reload(), answer(model)) == (True, amount)
        for amount in (2, 1):
            model.rollback()
            assert (model.reload(), answer(model)) == (False, amount)


def test_a_file_that_is_cut_while_it_is_read_is_an_error_and_no_crash(tmp_path, monkeypatch):
    path, read_fields = adder(tmp_path, 1), wire.read_fields

    def cut_first(*arguments):
        path.write_bytes(b"")
        return read_fields(*arguments)

    monkeypatch.setattr(wire, "read_fields", cut_first)
    with pytest.raises(ds.ModelError, match="truncated"):
        read_onnx(path)


def test_rollback_says_when_the_old_files_are_gone(tmp_path, monkeypatch):
    with ds.Model(versions(tmp_path / "numbered", 1)) as model:
        versions(tmp_path / "numbered", 2)
        model.reload()
        adder(tmp_path / "numbered" / "1", 11)
        with pytest.raises(ds.ModelError, match="/1 has changed or gone"):
            model.rollback()
        assert answer(model) == 2
    monkeypatch.setattr(versions_module, "_SMALL_BYTES", 0)
    with ds.Model(adder(tmp_path / "large", 1)) as model:
        adder(tmp_path / "large", 2)
        model.reload()
        with pytest.raises(ds.ModelError, match="no copy was kept"):
            model.rollback()


def test_a_watcher_swaps_and_respects_a_rollback(tmp_path, events, looks):
    with ds.Model(versions(tmp_path, 1), watch=OFTEN, on_reload=events) as model:
        publish(tmp_path, 2)
        events.next_is("swapped", 2)
        model.rollback()
        events.next_is("rolled back", 1)
        looks()
        assert answer(model) == 1
        publish(tmp_path, 3)
        events.next_is("swapped", 3)
        assert answer(model) == 3


def test_a_half_copied_saved_model_is_refused_once_and_served_when_whole(tmp_path, events, looks, warnings):
    served, whole = tmp_path / "served", dense_saved_model(tmp_path / "whole", 2 * WEIGHTS)
    dense_saved_model(served / "1")
    rows, data = np.ones((1, 16), np.float32), "variables/variables.data-00000-of-00001"
    with ds.Model(served, watch=OFTEN, on_reload=events) as model:
        before = model(rows)
        half = shutil.copytree(whole, tmp_path / "half")
        (half / data).write_bytes((whole / data).read_bytes()[:1000])
        half.rename(served / "2")
        assert "restoring the variables" in str(events.next_is("refused", 2).error)
        looks()
        with pytest.raises(ds.ModelError, match="served/2"):
            model.reload()
        np.testing.assert_allclose(model(rows), before, atol=1e-4)
        put(served / "2" / data, (whole / data).read_bytes())
        events.next_is("swapped", 2)
        np.testing.assert_allclose(model(rows), 2 * before, atol=1e-4)
    assert len(warnings()) == 1


@pytest.mark.parametrize("deleted", ["2", "."])
def test_a_deleted_version_goes_on_serving(tmp_path, events, looks, warnings, deleted):
    folder = versions(tmp_path / "served", 1, 2)
    with ds.Model(folder, watch=OFTEN, on_reload=events) as model:
        (folder / deleted).rename(tmp_path / "gone")
        assert "is gone" in str(events.next_is("refused", None).error)
        looks()
        assert (answer(model), len(warnings())) == (2, 1)
        publish(folder, 3)
        events.next_is("swapped", 3)


def test_a_broken_version_does_not_hide_a_good_one_below_it(tmp_path):
    with ds.Model(versions(tmp_path, 1)) as model:
        put(versions(tmp_path, 2) / "3" / "model.onnx", adder(tmp_path / "spare", 3).read_bytes()[:60])
        with pytest.raises(ds.ModelError, match="truncated"):
            model.reload()
        assert answer(model) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": ("z", "y")}, r"its inputs are \['z'\], but the serving version's are \['x'\]"),
        ({"names": ("x", "z")}, r"its outputs are \['z'\]"),
        ({"shape": ("rows", 3)}, r"input 'x' is float32 of shape \(None, 3\)"),
        ({"shape": (1, 2)}, r"input 'x' is float32 of shape \(1, 2\)"),
        ({"dtype": np.float64}, "input 'x' is float64"),
    ],
)
def test_an_incompatible_version_is_refused(tmp_path, change, message):
    with ds.Model(versions(tmp_path, 1)) as model:
        adder(tmp_path / "2", 2, **change)
        with pytest.raises(ds.ModelError, match=message):
            model.reload()
        assert (model.version, answer(model)) == (1, 1)


def test_every_replica_answers_a_real_call_at_every_batch_size(tmp_path):
    seen = []
    hooks = {"on_predict": lambda one, x: one.amount == 2 and seen.append((id(one), len(x), x[0, 0]))}
    with with_hooks(tmp_path, hooks, replicas=2, batch=ds.Batch(4, sizes=[2, 4])) as model:
        model(np.full((9, 2), 7, np.float32))
        scripted(tmp_path, 2)
        model.reload()
    replicas = {replica for replica, *_ in seen}
    assert len(replicas) == 2
    assert set(seen) == set(itertools.product(replicas, [2, 4], [7]))


@pytest.mark.parametrize("proof", ["recent call", "warmup=", "made-up inputs"])
def test_a_version_that_loads_but_cannot_answer_is_refused_and_closed(tmp_path, proof):
    closed = []
    hooks = {"on_predict": lambda one, x: 1 / (2 - one.amount), "on_close": lambda one: closed.append(one.amount)}
    with with_hooks(tmp_path, hooks, warmup={"x": X} if proof == "warmup=" else None) as model:
        if proof == "recent call":
            answer(model)
        scripted(tmp_path, 2)
        with pytest.raises(ds.ModelError, match="division by zero" if proof == "warmup=" else proof):
            model.reload()
        assert (answer(model), closed) == (1, [2])


def test_files_that_change_during_the_load_are_refused(tmp_path):
    hooks = {"on_load": lambda one: one.amount == 2 and put(tmp_path / "2" / "amount", "22")}
    with with_hooks(tmp_path, hooks) as model:
        scripted(tmp_path, 2)
        with pytest.raises(ds.ModelError, match="changed while it loaded"):
            model.reload()
        assert (answer(model), model.reload(), answer(model)) == (1, True, 22)


def test_a_full_disk_is_reported_once_and_tried_again(tmp_path, events, warnings):
    failures = iter(range(3))

    def fill(one):
        if one.amount == 2 and next(failures, None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with with_hooks(tmp_path, {"on_load": fill}, watch=OFTEN, on_reload=events):
        scripted(tmp_path, 2)
        assert "No space left" in str(events.next_is("refused", 2).error)
        events.next_is("swapped", 2)
    assert len(warnings()) == 1


def test_a_request_keeps_its_version_which_is_freed_after_it(tmp_path):
    closed, between, go_on = queue.SimpleQueue(), threading.Event(), threading.Event()
    model = with_hooks(tmp_path, {"on_close": lambda one: closed.put(one.amount)})

    @ds.op
    def pause(x):
        between.set()
        assert go_on.wait(PATIENCE)
        return x

    with ds.pipeline(lambda x: model(pause(model(x)))) as twice:
        early = twice.submit(X)
        assert between.wait(PATIENCE)
        scripted(tmp_path, 10)
        model.reload()
        assert closed.empty()
        go_on.set()
        assert (early.result()[0, 0], answer(twice)) == (2, 20)
        assert closed.get(timeout=PATIENCE) == 1
    assert closed.get_nowait() == 10


@pytest.mark.parametrize("pool", [None, ds.Pool(1)])
def test_calls_go_on_while_a_version_loads_and_a_close_discards_it(tmp_path, pool):
    loading, go_on, closed = threading.Event(), threading.Event(), queue.SimpleQueue()

    def stall(one):
        if one.amount == 2:
            loading.set()
            assert go_on.wait(PATIENCE)

    hooks = {"on_load": stall, "on_close": lambda one: closed.put(one.amount)}
    model = with_hooks(tmp_path, hooks, watch=OFTEN, pool=pool).start()
    scripted(tmp_path, 2)
    assert loading.wait(PATIENCE)
    assert (answer(model), model.version) == (1, 1)
    model.close(timeout=0)
    go_on.set()
    assert [closed.get(timeout=PATIENCE) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("settings", [{"batch": 8}, {"replicas": 2}])
def test_swaps_under_load_fail_no_request_and_mix_no_versions(tmp_path, settings):
    model, done = ds.Model(versions(tmp_path, 1), **settings), threading.Event()
    both = ds.pipeline(lambda x: (first := model(x), model(first)))

    def call():
        seen = []
        while not done.is_set() or not seen:
            first, second = both(X)
            assert second[0, 0] == 2 * first[0, 0]
            seen.append(first[0, 0])
        return seen

    with both, ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(call) for _ in range(4)]
        try:
            for number in range(2, 8):
                publish(tmp_path, number)
                assert (model.reload(), both(X)[0][0, 0]) == (True, number)
        finally:
            done.set()
        assert all(caller.result() == sorted(caller.result()) for caller in callers)


def test_a_callback_may_roll_back_or_raise(tmp_path, events, warnings):
    def distrust(event):
        if event.kind == "swapped":
            model.rollback()
            raise RuntimeError("from the callback")
        events(event)

    with ds.Model(versions(tmp_path, 1), watch=OFTEN, on_reload=distrust) as model:
        for number in (2, 3):
            publish(tmp_path, number)
            assert events.next_is("rolled back", 1).previous == number
    assert len(warnings()) == 2


def test_a_ready_predictor_is_never_shared_between_versions(tmp_path):
    ready = Scripted(scripted(tmp_path, 1) / "1")
    with ds.Model(tmp_path, backend=ready) as model:
        scripted(tmp_path, 2)
        assert (model.reload(), model.version, answer(model)) == (False, None, 1)
    with pytest.raises(ds.ModelError, match="give its class"):
        ds.Model(tmp_path, backend=ready, watch=True).start()


def test_a_dropped_model_stops_watching(tmp_path):
    closed = threading.Event()
    with_hooks(tmp_path, {"on_close": lambda one: closed.set()}, watch=OFTEN).start()
    gc.collect()
    assert closed.wait(PATIENCE)


def test_a_forked_child_watches_for_itself_and_both_exit_unclosed(tmp_path):
    script = """
import os, sys, pathlib, dagserve as ds
from tests.live.support import *
folder, events = scripted(pathlib.Path(sys.argv[1]), 1), Events()
model = ds.Model(folder, backend=Scripted, watch=OFTEN, on_reload=events).start()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    assert answer(model) == 1
    scripted(folder, 2)
events.next_is("swapped", 2)
print(answer(model))
"""
    done = python("-c", script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "2\n2\n"), done.stderr


def test_a_folder_that_cannot_be_read_is_a_refusal(tmp_path, monkeypatch, warnings):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    with ds.Model(versions(tmp_path, 1)) as model:
        monkeypatch.setattr(FileSet, "of", stale)
        for _ in range(2):
            with pytest.raises(ds.ModelError, match="Stale"):
                model.reload()
    assert len(warnings()) == 1


def test_a_watcher_asks_again_for_a_key_that_lags_behind_the_file(tmp_path, events):
    old, new = ds.generate_key(), ds.generate_key()
    keys, sealed = [new, None, old, old], tmp_path / "sealed"
    ds.encrypt(adder(tmp_path / "a", 1), sealed, old)
    with ds.Model(sealed, key=keys.pop, watch=OFTEN, on_reload=events) as model:
        ds.encrypt(adder(tmp_path / "b", 2), sealed, new)
        events.next_is("refused", None)
        events.next_is("swapped", None)
        assert answer(model) == 2


def test_a_callback_that_would_never_be_awaited_is_refused(tmp_path):
    async def notify(event): ...

    with pytest.raises(TypeError, match="on_reload="):
        ds.Model(tmp_path, on_reload=notify)


def test_a_reload_does_not_ask_tensorflow_for_its_kernels_again(tmp_path, monkeypatch):
    with ds.Model(dense_saved_model(tmp_path / "1").parent) as model:
        shutil.copytree(tmp_path / "1", tmp_path / "2")
        monkeypatch.delattr("dagserve_ext.tf_library.kernels")
        assert model.reload()
