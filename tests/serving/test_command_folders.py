import re
from pathlib import Path

import pytest
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig
from tritonclient.grpc.model_config_pb2 import ModelConfig

import dagserve as ds
from dagserve.cli import main
from dagserve.serving.repository.configs import IGNORED, SCHEMA
from tests.live.support import X, adder, versions
from tests.models.builders import DENSE_ANSWER, ROWS, dense_saved_model, frozen
from tests.serving.commands import declared, write
from tests.serving.support import fetch, infer

pytestmark = pytest.mark.usefixtures("command_folder")

# What is of no concern here has to be skipped, in each way that the format allows.
CONFIG = """
    # A comment.
    name: "adder"
    backend: "onnxruntime"
    max_batch_size : 8
    input [ { name: "x:0", data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 2 ] } ]
    output { name: "y:0" data_type: TYPE_FP32 dims: 2 label_filename: "labels.txt" }
    dynamic_batching {
      preferred_batch_size: [ 4, 8 ]
      max_queue_delay_microseconds: 100
      priority_queue_policy { key: 1 value: { max_queue_size: 3 } }
    }
    instance_group [ { count: 2 kind: KIND_CPU }, { kind: KIND_CPU } ]
    version_policy: { latest: { num_versions: 2 } }
    optimization { execution_accelerators { cpu_execution_accelerator : [ { name : "openvino" } ] } }
    model_warmup [ { name: "zeros" inputs: { key: "x:0" value: { dims: [ -1, 2 ] zero_data: true } } }, { } ]
    model_warmup: [ ]
    parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
    response_cache { enable: True }
"""


def test_a_triton_repository(serve):
    for number in (1, 2, 3):
        adder(Path("repository/adder", str(number)), number, names=("x:0", "y:0"))
        write(Path("repository/adder", str(number), "model.plan"), "ftrt\0")
    Path("repository/adder/config.pbtxt").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    dense_saved_model(Path("repository/dense/1/model.savedmodel"))
    write(
        Path("repository/dense/config.pbtxt"), 'platform: "tensorflow_savedmodel" max_batch_size: 4 input {name: "x"}'
    )
    Path("repository/graph/1").mkdir(parents=True)
    frozen(Path("repository/graph/1"), lambda x: x + 1)
    graph = 'platform: "tensorflow_graphdef" default_model_filename: "graph.pb" output [{name: "add"}]'
    write(Path("repository/graph/config.pbtxt"), graph)
    versions(Path("repository/plain.v2"), 5)
    Path("repository/notes").mkdir()

    steps, _ = declared("repository")
    assert list(steps) == ["adder", "dense", "graph", "plain.v2"]
    assert (steps["adder"].settings.batch, steps["adder"].settings.replicas) == (ds.Batch(8, 0.0001), 3)
    assert steps["dense"].settings.batch is None and all(each.live_options.watch for each in steps.values())
    server = serve(steps)
    assert fetch(server, "/v2/models/adder")[1]["versions"] == ["2", "3"]
    assert infer(server, "adder/versions/2", **{"x:0": X}) == {"y:0": [[2, 2]]}
    assert infer(server, "dense", x=ROWS) == {"y": DENSE_ANSWER.tolist()}
    assert infer(server, "graph", x=[1.0]) == {"add": [2]}
    assert infer(server, "plain.v2", x=X) == {"y": [[5, 5]]}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("version_policy { all {} }", "", {"serve_versions": "all"}),
        ("version_policy { specific { versions: [3, 1] } }", "", {"version": 3, "serve_versions": (1, 3)}),
        ("instance_group { count: 2 gpus: [0, 1] }", "", {"device": ("cuda:0", "cuda:1"), "replicas": 4}),
        ("instance_group { kind: KIND_GPU }", "--device cpu", {"device": ("cpu",), "replicas": 1}),
        ("max_batch_size: 4 dynamic_batching {}", "", {"batch": ds.Batch(4)}),
        ("max_batch_size: 4 dynamic_batching {}", "--batch 0", {"batch": None}),
        ("parameters { key: 'TF_SIGNATURE_DEF' value { string_value: 'b' } }", "", {"signature": "b"}),
        ("platform: 'tensorrt_plan'", "", {"filename": "model.plan"}),
    ],
)
def test_what_a_config_asks_for(config, flags, expected):
    write(Path("m/config.pbtxt"), config)
    model = declared("m", *flags.split())[0]["m"]
    groups = (model.settings, model.load_options, model.live_options)
    assert {name: getattr(each, name) for each in groups for name in expected if hasattr(each, name)} == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('platform: "ensemble" ensemble_scheduling { step [ { model_name: "a" } ] }', "it is an ensemble"),
        ('backend: "python"', "Python backend"),
        (None, "Python backend"),
        ('platform: "pytorch_libtorch"', "needs Triton's pytorch_libtorch backend"),
        ('backend: "onnxruntime" sequence_batching { }', "sequence_batching is not supported"),
        ('backend: "onnxruntime" output { name: "y" dims: 1 reshape { shape: [] } }', "the reshape of 'y'"),
        ('backend: "onnxruntime" input { name: "x" allow_ragged_batch: true }', "ragged"),
        ('backend: "tensorrt" input { name: "x" is_non_linear_format_io: true }', "non-linear"),
        ('backend: "tensorrt" cc_model_filenames [{ key: "7.5" value: "t4.plan" }]', "cc_model_filenames"),
        ('backend: "onnxruntime" runtime: "model.py"', "Python backend"),
        ('backend: "tensorflow" parameters { key: "TF_INIT_OPS_FILE" value { string_value: "a" } }', "TF_INIT_OPS"),
        ('backend: "onnxruntime"', "has no model.onnx"),
        ('backend: "onnxruntime" version_policy { specific {} }', "config.pbtxt names no version"),
        ("max_batch_size: many", "config.pbtxt: 1:17"),
        ("version_polcy { all {} }", "line 1 has the unknown field version_polcy; did you mean version_policy"),
        ("input [{ name: 'a}' }, # b {\n < nme: 'c' >]", "line 2 has the unknown field nme; did you mean name"),
        ("optimization { a { b: 1 } } version_policy { latest { versions: 2 } }", "unknown field versions"),
    ],
)
def test_what_would_answer_differently_is_refused(config, cause, capsys):
    adder(Path("repository/m/1/wrapped.onnx"), 1)
    write(Path("repository/m/1/model.py"), "")
    if config:
        write(Path("repository/m/config.pbtxt"), config)
    assert main(["serve", "repository", "--port", "0"]) == 1
    assert re.fullmatch(f"dagserve: .*{cause}.*\n", capsys.readouterr().err)


def test_tensorflow_servings_list_of_models(serve):
    versions(Path("etc/store/a"), 1, 2, 3)
    config = """
        model_config_list {
          config {
            name: 'first' base_path: 'store/a' model_platform: "tensorflow"
            model_version_policy { specific { versions: 1 versions: 2 } }
            version_labels { key: 'stable' value: 1 }
          },
          config: { name: 'second', base_path: 'store/a' logging_config { sampling_config { sampling_rate: 0.1 } } }
        }
    """
    steps, _ = declared(write(Path("etc/models.config"), config))
    server = serve(steps)
    replies = [
        fetch(server, f"/v1/models/{path}:predict", {"instances": X.tolist()})[1]["predictions"][0][0]
        for path in ("first", "first/labels/stable", "second")
    ]
    assert replies == [2, 1, 3]


def test_every_field_of_the_real_servers_is_read_or_ignored_on_purpose():
    pairs = [
        (SCHEMA.Triton.DESCRIPTOR, ModelConfig.DESCRIPTOR),
        (SCHEMA.Server.DESCRIPTOR, ModelServerConfig.DESCRIPTOR),
    ]
    for ours, theirs in pairs:
        assert {*theirs.fields_by_name} <= {*ours.fields_by_name, *IGNORED.get(ours.name, "").split()}
        inner = [each for each in ours.fields if each.message_type and each.message_type.name != "Anything"]
        pairs += [(each.message_type, theirs.fields_by_name[each.name].message_type) for each in inner]


def test_one_model_is_told_from_a_folder_of_them():
    for path in ("loose/a.onnx", "loose/b.onnx", "lone/a.onnx", "mixed/a.onnx", "mixed/b/model.onnx", "x=y/7/m.onnx"):
        adder(Path(path), 1)
    for target, names in {"loose": "a b", "lone": "lone", "mixed/": "a b", "x=y": "x=y", "z=lone": "z"}.items():
        assert list(declared(target)[0]) == names.split()
    assert not declared("lone")[0]["lone"].live_options.watch
    assert list(declared("https://user:pw@127.0.0.1/a/digits.tar.gz?sig=1")[0]) == ["digits"]


def test_no_model_in_a_folder_is_left_out_in_silence(caplog):
    for name in ("a.ONNX", "b.hdf5", "c/weights.hdf5", "d.tar.gz", "notes/README"):
        write(Path("models", name), "damaged")
    write(Path("models/e/graph.pbtxt"), 'node { name: "x" op: "Placeholder" }')
    write(Path("models/labels.pbtxt"), 'item { id: 1 name: "cat" }')
    assert list(declared("models")[0]) == ["a", "b", "c", "e"]
    assert [record.args[0].name for record in caplog.records] == ["d.tar.gz", "notes"]
