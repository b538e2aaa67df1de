import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import dagserve as ds
from dagserve.cli import main
from dagserve.cli.settings import SERVER, TARGET, spelled
from dagserve.serving.limits import Limits
from tests.checkout import ROOT
from tests.live.support import X, adder, answer, versions
from tests.serving.commands import declared, write

pytestmark = pytest.mark.usefixtures("command_folder")

APP = """
    import dagserve as ds

    @ds.op(batch=ds.Batch(8, pad={"x": 0}))
    def double(x):
        return x * 2

    @ds.pipeline
    def twice(x):
        return double(double(x))

    model = ds.Model("a.onnx", replicas=3).options(priority=2)
    everything = {"one": double, "two": twice}
    number = 3
"""


def test_flags_reach_the_model_and_the_server():
    versions(Path("adder"), 1, 2)
    np.savez("sample.npz", x=X)
    flags = "--batch 8 --batch-wait 0.5 --replicas 2 --threads 1 --device cpu --max-pending 9 --timeout 30 --name sum"
    more = "--labels a=1 --labels b=2,c=1 --version a --outputs total=y --warmup sample.npz --max-connections 5"
    steps, server = declared("adder", *flags.split(), *more.split())
    model = steps["sum"].step
    assert (model.settings.batch, model.settings.replicas, model.settings.max_pending) == (ds.Batch(8, 0.5), 2, 9)
    assert (model.load_options.threads, model.load_options.device, steps["sum"]._timeout) == (1, ("cpu",), 30)
    assert (model.live_options.labels, model.live_options.watch) == ({"a": 1, "b": 2, "c": 1}, True)
    assert server == {"token": None, "max_connections": 5}
    with model.replace(batch=None) as started:
        assert (answer(started), list(started.outputs)) == (1, ["total"])


def test_settings_change_steps_from_a_module_where_they_apply():
    write(Path("app.py"), APP)
    steps, _ = declared("app:everything", "app:model", "--batch", "4", "--threads", "2")
    assert (steps["one"].settings.batch, steps["two"].workers) == (ds.Batch(4, pad={"x": 0}), 2)
    model = steps["model"]
    assert (model._priority, model.step.settings.replicas, model.step.settings.batch) == (2, 3, ds.Batch(4))
    plain, _ = declared("app:double", "app.py:everything")
    assert plain["double"] is plain["one"]


def test_flags_beat_a_table_which_beats_the_top_of_the_file(monkeypatch):
    for name in "abc":
        adder(Path("etc/models", name, "1"), 1)
    settings = """
        targets = ["models"]
        grpc_port = 1
        token-file = "absent"
        batch = 2
        replicas = 2
        watch = false

        [models.b]
        batch = 3
        replicas = 3

        [models.far]
        target = "https://127.0.0.1/far"
        op-library = ["ops.so"]
    """
    file = write(Path("etc/serve.toml"), settings)
    monkeypatch.setenv("OURS", "abc")
    steps, server = declared("--config", file, "--replicas", "4", "--token-env", "OURS")
    assert {name: each.settings.batch.max_rows for name, each in steps.items()} == {"a": 2, "b": 3, "c": 2, "far": 2}
    assert {(each.settings.replicas, each.live_options.watch) for each in steps.values()} == {(4, False)}
    assert steps["far"].load_options.op_libraries == (Path("etc/ops.so").absolute(),)
    assert server == {"token": "abc", "grpc_port": 1}
    steps, _ = declared("--config", file, "b=etc/models/c", "far=etc/models/a", "--token-env", "OURS")
    assert [each.load_options.source.name for each in steps.values()] == ["c", "a"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_from_windows(encoding, newline):
    Path("serve.toml").write_text('targets = "é.onnx"\nport = 5\n', encoding, newline=newline)
    steps, server = declared("--config", "serve.toml")
    assert (list(steps), server["port"]) == (["é"], 5)


def test_the_usual_token_variable_counts_whenever_it_is_set(monkeypatch, capsys):
    monkeypatch.setenv("DAGSERVE_TOKEN", "abc")
    assert declared("a.onnx")[1]["token"] == "abc"
    monkeypatch.setenv("DAGSERVE_TOKEN", "")
    assert main(["serve", "a.onnx", "--port", "0"]) == 1
    assert "there is no token" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "raw"])
def test_a_key_file_as_any_shell_writes_it_is_read_once_for_all_models(encoding):
    key = b"\xff\xfe" + bytes(30) if encoding == "raw" else ds.generate_key()
    for number, name in enumerate("ab"):
        ds.encrypt(adder(Path("plain.onnx"), number), f"models/{name}.sealed", key)
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(key if encoding == "raw" else f"{key}\r\n".encode(encoding))
        steps, _ = declared("models", "--key-file", f"/dev/fd/{reading}")
    with steps["a"] as first, steps["b"] as second:
        assert (answer(first), answer(second)) == (0, 1)


def test_flags_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("token").write_text("abc")
    flags = ["--watch", "False", "--log-level", "ERROR", "--token-file=~/token", "--labels", "a = 1, b = 2"]
    steps, server = declared("a.onnx", *flags, "--", "b.onnx")
    assert (list(steps), server["token"]) == (["a", "b"], "abc")
    assert (steps["b"].live_options.watch, steps["b"].live_options.labels) == (False, {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve a --grpc_port 1", "serve: error: there is no flag --grpc_port; did you mean --grpc-port?"),
        ("serve a --http-port=1", "there is no flag --http-port; see --help"),
        ("serve a --token s3cret", "say where the token is with --token-file or --token-env"),
        ("serve a --key -s3cret", "say where the key is"),
        ("inspect a --key=s3cret", "say where the key is"),
        ("encrypt a b s3cret", "1 argument(s) too many"),
        ("encrypt '' b", "argument source: '' is not a path"),
        ("serve a --outputs ''", "is not one or more names"),
        ("serve a --labels a=1,a=2", "argument --labels"),
        ("convert a b --outputs y=one,y=other", "distinct aliases"),
        ("convert a b --tolerance tiny", "'tiny' is not a number from 0 up"),
        ("inspect a --version latest", "'latest' is not a whole number"),
    ],
)
def test_a_malformed_command_is_explained_and_no_secret_is_quoted(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(arguments))
    message = capsys.readouterr().err
    assert cause in message and "s3cret" not in message


def test_the_version_is_that_of_the_installed_package(monkeypatch, capsys):
    write(Path("site/dagserve-9.8.dist-info/METADATA"), "Name: dagserve\nVersion: 9.8\n")
    monkeypatch.syspath_prepend("site")
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "dagserve 9.8\n"


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ("", "", "there is nothing to serve"),
        ("absent.onnx", "", "no such file or folder"),
        ("absent:step", "", "cannot import absent: ModuleNotFoundError"),
        ("absent.py:step", "", "there is no .*absent.py"),
        ("broken:step", "", r"ZeroDivisionError: division by zero \(.*broken.py, line 2\)"),
        ("app:thrice", "", r"app has no 'thrice'; its steps are \['double', 'twice', 'model'\]"),
        ("app:number", "", "not a step"),
        ("app", "", "as in app:name"),
        ("./app:double", "", "as in app.py:name"),
        ("app:double()", "", "a step is written module:name"),
        ("serve.toml", "", "goes after --config"),
        ("app:twice --batch 4", "", r"batch applies to none of \['twice'\]"),
        ("a.onnx other/a.onnx", "", "two targets are named 'a'"),
        ("a.onnx b.onnx --name c", "", "a name is for one target"),
        ("a.onnx --batch-wait 1", "", "batch-wait needs batch"),
        ("a.onnx --device tpu", "", "cannot serve 'a'.*tpu"),
        ("a.onnx --key-file absent", "", "cannot read the --key-file"),
        ("a.onnx --key-env ABSENT --key-file k", "", "key-env and key-file say the same thing"),
        ("a.onnx --warmup absent.npz", "", "cannot read absent.npz: No such file"),
        ("a.onnx --warmup app.py", "", r"app.py is not a whole .npy or .npz file [^.]*S or U\)$"),
        ("a.onnx --key-env ABSENT", "", "no key in the variable that --key-env names"),
        ("a.onnx --key-file serve.toml", "", "the --key-file is empty"),
        ("a.onnx --token-file app.py", "", "the --token-file must hold a token alone"),
        ("a.onnx --tls-key k.pem", "", "tls-key needs tls-cert"),
        ("a.onnx --config absent.toml", "", "cannot read absent.toml"),
        ("a.onnx", "port: 1", r"serve.toml is not TOML: .*line 1"),
        ("a.onnx", "prot = 1", "no setting 'prot'; did you mean port"),
        ("a.onnx", "http-port = 1", "no setting 'http-port'; the keys are"),
        ("a.onnx", "outputs = []", "outputs must be one or more names"),
        ("a.onnx", "key-file = '~nobody-at-all/key'", "cannot read the --key-file"),
        ("a.onnx", "port = '80'", "port must be a number from 0 to 65535, not '80'"),
        ("a.onnx", "batch = true", "batch must be a whole number"),
        ("a.onnx", "batch-wait = 1\nbatch_wait = 2", "batch-wait is given twice"),
        ("a.onnx", "token = 's3cret'", "say where the token is with token-file or token-env"),
        ("a.onnx", "[[models]]\nname = 'a'", r"as in \[models.digits\]"),
        ("a.onnx", "[models.a]\nport = 1", r"\[models.a\]: port belongs at the top"),
        ("a.onnx", "[models.b]\nbatch = 1", r"\[models.b\] needs a target"),
        ("app:double", "[models.double]\nbackend = 'litert'", "backend does not apply to 'double'"),
    ],
)
def test_mistakes_are_named(arguments, settings, cause, capsys):
    write(Path("app.py"), APP)
    write(Path("broken.py"), "\n1 / 0")
    write(Path("serve.toml"), settings)
    assert main(["serve", "--config", "serve.toml", "--port", "0", *arguments.split()]) == 1
    message = capsys.readouterr().err
    assert re.fullmatch(f"dagserve: .*{cause}.*\n", message) and "s3cret" not in message


def test_every_limit_is_a_setting_and_every_setting_is_in_the_manual():
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert {field.name for field in Limits.__attrs_attrs__} <= SERVER.keys()
    assert [name for name in (*SERVER, *TARGET) if f"`--{spelled(name)}" not in page] == []
