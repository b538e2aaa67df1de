import functools
import os
import shutil
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import dagserve as ds
from dagserve.cli import main
from dagserve.models.storage import in_memory, sealing
from tests.checkout import python
from tests.formats import builders
from tests.live.support import OFTEN, Scripted, adder, answer, answer_of, scripted

KEY = ds.generate_key()
ROWS = np.random.default_rng(1).normal(size=(3, 16)).astype(np.float32)


def dense_keras(path, **saving):
    network = keras.Sequential([keras.Input([16]), keras.layers.Dense(256, "relu", use_bias=False)])
    network.set_weights([builders.WEIGHTS])
    network.save(path, **saving)
    return path


def keras_with_assets(folder):
    """Keras unpacks all of such an archive into a temporary folder."""
    with zipfile.ZipFile(dense_keras(folder / "m.keras"), "a") as archive:
        archive.writestr("assets/vocabulary.txt", "cat")
    return folder / "m.keras"


def dense_tflite(path):
    return builders.tflite(path, {"run": (lambda x: tf.nn.relu(x @ builders.WEIGHTS), tf.TensorSpec([None, 16]))})


FORMATS = {
    "saved model": (builders.dense_saved_model, {}),
    "saved_model.pb": (lambda folder: builders.dense_saved_model(folder) / "saved_model.pb", {}),
    "checkpoint": (builders.checkpoint, {"outputs": "y"}),
    "keras": (lambda folder: dense_keras(folder / "m.keras"), {}),
    "keras folder": (lambda folder: dense_keras(folder / "m", zipped=False), {}),
    "keras with assets": (keras_with_assets, {}),
    "h5": (lambda folder: dense_keras(folder / "m.h5"), {}),
    "tflite": (lambda folder: dense_tflite(folder / "m.tflite"), {}),
    "onnx": (lambda folder: builders.dense_onnx(folder / "m.onnx"), {}),
    "onnx external": (lambda folder: builders.dense_onnx(folder / "m.onnx", save_as_external_data=True), {}),
    "archive": (lambda folder: shutil.make_archive(folder / "m", "zip", builders.dense_saved_model(folder / "m")), {}),
    "converted": (builders.dense_saved_model, {"backend": "litert"}),
}


@pytest.fixture
def sealed(tmp_path):
    return ds.encrypt(adder(tmp_path / "plain", 7), tmp_path / "model.sealed", KEY)


@pytest.fixture
def memory(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("DAGSERVE_MEMORY_DIR", folder)
        yield Path(folder)


@pytest.fixture
def leaks(monkeypatch, temporary, cache):
    """Files on disk that hold the weights. Temporary folders are not removed, so that they can be searched."""
    remove = shutil.rmtree

    def remove_elsewhere(path, *args, **kwargs):
        if not Path(path).is_relative_to(temporary):
            remove(path, *args, **kwargs)

    def search():
        files = [path for root in (temporary, cache) for path in root.rglob("*") if not path.is_symlink()]
        rows = builders.WEIGHTS[0].tobytes(), builders.WEIGHTS[:, 0].tobytes()
        return [path for path in files if path.is_file() and any(row in path.read_bytes() for row in rows)]

    monkeypatch.setattr(shutil, "rmtree", remove_elsewhere)
    return search


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_loads_sealed_and_leaves_no_plaintext(tmp_path, name, memory, request):
    build, options = FORMATS[name]
    (tmp_path / "plain").mkdir()
    target = ds.encrypt(build(tmp_path / "plain"), tmp_path / "sealed", KEY)
    shutil.rmtree(tmp_path / "plain")
    assert builders.WEIGHTS[0].tobytes() not in target.read_bytes()
    leaks = request.getfixturevalue("leaks")
    with ds.Model(target, key=KEY, replicas=2, **options) as model:
        builders.assert_close(model(ROWS), builders.dense_answer(ROWS))
        assert (leaks(), list(memory.iterdir())) == ([], [])
        assert not [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:dagserve" in os.path.realpath(fd)]


def test_the_search_for_plaintext_finds_that_of_a_plain_model(tmp_path, leaks):
    ds.Model(builders.dense_onnx(tmp_path / "m.onnx", save_as_external_data=True)).start().close()
    assert leaks()


def test_only_the_loading_thread_has_its_temporary_files_moved(temporary, memory):
    with in_memory.secret(), ThreadPoolExecutor(1) as other:
        assert (in_memory.is_secret(), Path(tempfile.mkdtemp()).is_relative_to(memory)) == (True, True)
        assert other.submit(lambda: (in_memory.is_secret(), tempfile.gettempdir())).result() == (False, str(temporary))
    assert (in_memory.is_secret(), tempfile.tempdir, list(memory.iterdir())) == (False, str(temporary), [])


def test_a_working_folder_on_disk_is_refused(tmp_path, monkeypatch):
    ds.encrypt(builders.dense_onnx(tmp_path / "m.onnx", save_as_external_data=True), tmp_path / "sealed", KEY)
    monkeypatch.setenv("DAGSERVE_MEMORY_DIR", "/proc")
    with pytest.raises(ds.ModelError, match="needs a working folder in memory"):
        ds.Model(tmp_path / "sealed", key=KEY).start()


def test_what_a_killed_process_left_in_memory_is_removed(memory):
    killed = "with in_memory.secret(): tempfile.mkstemp(); os._exit(0)"
    python("-c", f"import os, tempfile\nfrom dagserve.models.storage import in_memory\n{killed}")
    (left,) = memory.iterdir()
    with in_memory.secret():
        tempfile.gettempdir()
        assert not left.exists()


def test_a_wrong_key_any_changed_byte_and_any_cut_fail_before_loading(tmp_path):
    loads = []
    backend = functools.partial(Scripted, on_load=loads.append)
    (scripted(tmp_path, 1) / "1" / "padding").write_bytes(bytes(3_000_000))
    good = ds.encrypt(tmp_path / "1", tmp_path / "sealed", KEY).read_bytes()
    places = [*range(0, 70, 3), 7, 20_000, 2_500_000, len(good) - 1]
    changed = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for content in [*changed, *(good[:at] for at in [*places, 64 + 16400]), good + b"\0"]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ds.ModelError, match=r"damaged|cut off|sealed in format"):
            ds.Model(tmp_path / "bad", key=KEY, backend=backend).start()
    with pytest.raises(ds.ModelError, match="key is wrong"):
        ds.Model(tmp_path / "sealed", key=ds.generate_key(), backend=backend).start()
    assert not loads
    assert answer_of(tmp_path / "sealed", key=KEY, backend=backend) == 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (None, "pass its key as key=, or with --key-file"),
        ("hunter2", "a password is not a key"),
        (lambda: {}["hunter2"], "raised KeyError"),
    ],
)
def test_a_missing_or_malformed_key_is_named_and_never_quoted(sealed, key, message):
    model = ds.Model(sealed, key=key)
    with pytest.raises(ds.ModelError, match=message) as caught:
        model.start()
    assert "hunter2" not in f"{caught.value} {model!r} {model.live_options!r}"


def test_files_of_many_blocks_come_out_as_they_went_in(tmp_path):
    files = {name: os.urandom(size) for name, size in {"a": 19_500_001, "empty": 0, "ü": 2**23}.items()}
    (tmp_path / "plain").mkdir()
    for name, content in files.items():
        (tmp_path / "plain" / name).write_bytes(content)
    with sealing.unsealed(ds.encrypt(tmp_path / "plain", tmp_path / "sealed", KEY), KEY) as folder:
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


def test_a_key_may_be_bytes_a_line_or_a_function(sealed):
    assert [answer_of(sealed, key=key) for key in (KEY.encode(), f"{KEY}\n", lambda: KEY)] == [7, 7, 7]


def test_sealed_versions_swap_and_a_plain_one_is_refused(tmp_path, events):
    def seal(number):
        ds.encrypt(adder(tmp_path / "plain", number), tmp_path / "staged" / "model.sealed", KEY)
        (tmp_path / "staged").rename(served / str(number))

    (served := tmp_path / "served").mkdir()
    seal(1)
    with ds.Model(served, key=KEY, watch=OFTEN, on_reload=events) as model:
        adder(tmp_path / "staged", 2).parent.rename(served / "2")
        assert "not a sealed file" in str(events.next_is("refused", 2).error)
        seal(3)
        events.next_is("swapped", 3)
        assert answer(model) == 3


def test_a_sealed_file_is_replaced_and_rolled_back(tmp_path, sealed):
    with ds.Model(sealed, key=KEY) as model:
        ds.encrypt(adder(tmp_path / "plain", 8), sealed, KEY)
        assert (model.reload(), answer(model)) == (True, 8)
        model.rollback()
        assert answer(model) == 7


def test_a_sealed_version_is_inspected(tmp_path, monkeypatch, capsys):
    for number, name in ((1, "old"), (2, "new")):
        ds.encrypt(adder(tmp_path / "plain", 0, names=(name, "y")), tmp_path / "m" / str(number) / "sealed", KEY)
    found = ds.inspect((tmp_path / "m").as_uri(), key=KEY)
    assert (list(found.inputs), found.load) == (["new"], f"ds.Model('file://{tmp_path}/m', version=2)")
    monkeypatch.setenv("MY_KEY", KEY)
    assert main(["inspect", str(tmp_path / "m"), "--version", "1", "--key-env", "MY_KEY"]) == 0
    printed = capsys.readouterr().out
    assert ("input   old" in printed, KEY in printed) == (True, False)
    with pytest.raises(ds.ModelError, match="to the disk"):
        ds.inspect(tmp_path / "m", key=KEY, tensorboard=tmp_path / "board")


def test_the_command_converts_a_sealed_version(tmp_path, monkeypatch):
    for number in (1, 2):
        ds.encrypt(adder(tmp_path / "plain", number), tmp_path / "m" / str(number) / "sealed", KEY)
    monkeypatch.setenv("MY_KEY", KEY)
    target = tmp_path / "first.onnx"
    assert main(["convert", str(tmp_path / "m"), str(target), "--version", "1", "--key-env", "MY_KEY"]) == 0
    assert answer_of(target, key=KEY) == 1


def test_encrypting_destroys_nothing(tmp_path, sealed):
    plain, other = tmp_path / "plain" / "model.onnx", adder(tmp_path / "other", 1)
    for source, target, message in [
        (plain, plain, "outside the source"),
        (plain.parent, plain.with_name("inner"), "outside the source"),
        (plain, other, "not a sealed file"),
        (sealed, tmp_path / "twice", "sealed already"),
        (tmp_path / "absent", sealed, "no such file"),
    ]:
        with pytest.raises(ds.ModelError, match=message):
            ds.encrypt(source, target, KEY)
    assert (answer_of(plain.parent), answer_of(other), answer_of(sealed, key=KEY)) == (7, 1, 7)


def test_the_command_takes_its_key_from_a_file_or_the_environment(tmp_path, monkeypatch, capsys):
    command = ["encrypt", str(adder(tmp_path / "plain", 7))]
    (tmp_path / "key").write_text(f"{KEY}\n")
    monkeypatch.delenv("DAGSERVE_KEY", raising=False)
    assert main([*command, str(tmp_path / "none")]) == 1
    assert main([*command, str(tmp_path / "none"), "--key-file", KEY + "x"]) == 1
    assert KEY not in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command, str(tmp_path / "none"), "--key", KEY])
    assert main([*command, str(tmp_path / "a"), "--key-file", str(tmp_path / "key")]) == 0
    monkeypatch.setenv("DAGSERVE_KEY", KEY)
    assert main([*command, str(tmp_path / "b")]) == 0
    assert [answer_of(tmp_path / name, key=KEY) for name in "ab"] == [7, 7]
