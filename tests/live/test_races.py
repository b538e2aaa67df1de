"""A change of version against closing, exit, fork and Ctrl-C."""

import functools
import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import dagserve as ds
from dagserve.models.live.downloads.file_system import FileSystem
from tests.checkout import python
from tests.live.support import OFTEN, PATIENCE, Scripted, answer, answer_of, put, scripted


def with_hooks(folder, hooks, **options):
    return ds.Model(scripted(folder, 1), backend=functools.partial(Scripted, **hooks), **options)


@pytest.mark.parametrize("pool", [None, ds.Pool(1, initializer=lambda: None)])
def test_a_close_ends_a_reload(tmp_path, events, pool):
    loading, go_on = threading.Event(), threading.Event()

    def stall(one):
        if one.amount == 2:
            loading.set()
            assert go_on.wait(PATIENCE)

    model = with_hooks(tmp_path, {"on_load": stall}, on_reload=events, pool=pool).start()
    scripted(tmp_path, 2)
    with ThreadPoolExecutor(1) as thread:
        reloading = thread.submit(model.reload)
        assert loading.wait(PATIENCE)
        model.close(timeout=0)
        go_on.set()
        with pytest.raises(ds.Closed):
            reloading.result(PATIENCE)
    assert events.is_empty()


def test_exit_waits_for_a_reload_on_a_daemon_thread(tmp_path):
    """An engine aborts the process if Python ends a thread inside it."""
    script = """
import functools, sys, threading, pathlib, dagserve as ds
from tests.live.support import *
loading = threading.Event()
def load(one):
    if one.amount == 2:
        loading.set()
        assert stopping.wait(PATIENCE)
        print("loaded")
folder = scripted(pathlib.Path(sys.argv[1]), 1)
model = ds.Model(folder, backend=functools.partial(Scripted, on_load=load))
stopping = model._versions().stopping
scripted(folder, 2)
threading.Thread(target=model.reload, daemon=True).start()
loading.wait()
"""
    done = python("-c", script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "loaded\n"), done.stderr


def test_a_child_that_exits_leaves_the_files_of_a_load_alone(tmp_path):
    script = """
import functools, os, sys, threading, pathlib, dagserve as ds
from tests.live.support import *
loading, go_on = threading.Event(), threading.Event()
def load(path):
    loading.set()
    go_on.wait()
    return Scripted(path)
root, key = scripted(pathlib.Path(sys.argv[1]), 1), ds.generate_key()
model = ds.Model(ds.encrypt(root / "1", root / "sealed", key), backend=load, key=key)
starting = threading.Thread(target=lambda: print(answer(model)))
starting.start()
loading.wait()
if not (child := os.fork()):
    sys.exit()
os.waitpid(child, 0)
go_on.set()
starting.join()
"""
    done = python("-c", script, tmp_path)
    assert done.stdout == "1\n", done.stderr


def test_a_sealed_model_loads_after_the_main_thread_has_ended(tmp_path):
    script = """
import sys, threading, pathlib, dagserve as ds
from tests.live.support import *
root, key = scripted(pathlib.Path(sys.argv[1]), 1), ds.generate_key()
sealed = ds.encrypt(root / "1", root / "sealed", key)
def serve():
    threading.main_thread().join()
    print(answer_of(sealed, backend=Scripted, key=key))
threading.Thread(target=serve).start()
"""
    done = python("-c", script, tmp_path)
    assert done.stdout == "1\n", done.stderr


def test_ctrl_c_in_a_reload_leaves_the_model_as_it_was(tmp_path):
    interrupts, closed = [KeyboardInterrupt], []

    def interrupt(one, x):
        if one.amount == 2 and interrupts:
            raise interrupts.pop()

    with with_hooks(tmp_path, {"on_predict": interrupt, "on_close": lambda one: closed.append(one.amount)}) as model:
        answer(model)
        scripted(tmp_path, 2)
        with pytest.raises(KeyboardInterrupt):
            model.reload()
        assert (list(closed), answer(model), model.reload(), answer(model)) == ([2], 1, True, 2)


def test_a_callback_may_close_the_model(tmp_path):
    closed = threading.Event()
    model = with_hooks(tmp_path, {}, watch=OFTEN, on_reload=lambda _: (model.close(None), closed.set())).start()
    scripted(tmp_path, 2)
    assert closed.wait(PATIENCE)


def test_a_kept_refusal_holds_no_version(tmp_path, events):
    loaded = weakref.WeakValueDictionary()
    hooks = {"on_load": lambda one: loaded.update({one.amount: one}), "on_predict": lambda one, x: 1 / (2 - one.amount)}
    with with_hooks(tmp_path, hooks, on_reload=events) as model:
        answer(model)
        scripted(tmp_path, 2)
        with pytest.raises(ds.ModelError):
            model.reload()
        gc.collect()
        assert list(loaded) == [1]
        events.next_is("refused", 2)


def test_a_download_that_loses_files_is_not_remembered(tmp_path, monkeypatch):
    download = FileSystem.download

    def lose(remote, file, target, on_progress):
        shutil.rmtree(target.parent, ignore_errors=True)
        download(remote, file, target, on_progress)

    put(scripted(tmp_path, 1) / "1" / "vocabulary", "cat")
    with monkeypatch.context() as patch:
        patch.setattr(FileSystem, "download", lose)
        with pytest.raises(ds.ModelError, match="removed from the cache"):
            answer_of(tmp_path.as_uri(), backend=Scripted)
    assert answer_of(tmp_path.as_uri(), backend=Scripted) == 1


def test_the_copy_for_a_rollback_outlasts_the_start_of_the_exit(tmp_path):
    script = """
import atexit, sys, pathlib, dagserve as ds
from dagserve.models.storage.files import FileSet
from dagserve.models.live.keepsake import Keepsake
def restore():
    with keepsake.restored() as path:
        print(path.read_text())
atexit.register(restore)
keepsake = Keepsake(FileSet.of(pathlib.Path(sys.argv[1])))
"""
    done = python("-c", script, scripted(tmp_path, 1) / "1" / "amount")
    assert done.stdout == "1\n", done.stderr
