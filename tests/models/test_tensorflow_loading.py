"""Each of TensorFlow's formats loads, however it is named, or is refused with its cause."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dagserve.backends.predictor import TensorSpec
from dagserve.backends.tensorflow import protos
from dagserve.errors import ModelError
from tests.models import builders
from tests.models.builders import DENSE_ANSWER, ROWS, WEIGHTS, frozen, graph_saved_as, new_session, tf, v1
from tests.models.support import LFS_POINTER, answer, call, loaded


def assert_dense(source, **options):
    np.testing.assert_array_equal(answer(source, ROWS, **options), DENSE_ANSWER, strict=True)


def test_nested_message_classes_are_never_collected():
    entry = weakref.ref(protos.new("NodeDef").attr.GetEntryClass())
    gc.collect()
    assert entry() is not None


def test_a_saved_model_describes_itself(dense):
    with loaded(dense) as model:
        assert model.inputs == {"x": TensorSpec("float32", (None, 4))}
        assert model.outputs == {"y": TensorSpec("float32", (None, 2))}
        assert model.metadata["signature"] == "serving_default"
        assert model.metadata["tensorflow_version"] == tf.__version__


@pytest.mark.parametrize("ending", ["", "/", "/saved_model.pb", "/variables/variables.index"])
def test_a_saved_model_by_any_of_its_names(dense, ending):
    assert_dense(f"{dense}{ending}")


@pytest.mark.parametrize("name", ["modèle à moi", "run [1]*?", "back\\slash", "latin-\udce9"])
def test_a_folder_with_an_awkward_name(dense, tmp_path, name):
    assert_dense(shutil.copytree(dense, tmp_path / name))


def test_threads_load_at_once(dense):
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(assert_dense, [dense] * 8))) == 8


def test_assets_and_tables_after_the_model_has_moved(tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    fixed, learnt = (
        tf.lookup.StaticHashTable(words, -1),
        tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0),
    )
    learnt.insert(["dog"], tf.constant([10], tf.int64))
    spec = tf.TensorSpec([None], tf.string)
    builders.saved_model(tmp_path / "old", lambda x: fixed[x] + learnt.lookup(x), spec, fixed=fixed, learnt=learnt)
    (tmp_path / "words.txt").unlink()
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert answer(folder, ["dog", "cat", "emu"]).tolist() == [11, 0, -1]

    (folder / "assets/words.txt").write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match=r"words\.txt is a Git LFS pointer"):
        loaded(folder)
    (folder / "assets/words.txt").unlink()
    with pytest.raises(ModelError, match=r"words\.txt"):
        loaded(folder)


@pytest.mark.parametrize("as_text", [False, True])
def test_tags_and_signatures(tmp_path, as_text):
    with new_session() as session:
        x, y = builders.dense_layer()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        both = {"plus": builders.v1_signature(x, y), "minus": builders.v1_signature(x, -y)}
        builder.add_meta_graph_and_variables(session, ["train"], both)
        builder.add_meta_graph(["serve", "gpu"], {"only": both["plus"]})
        builder.save(as_text)
    folder = tmp_path / "model"
    assert_dense(folder, tags=["gpu", "serve"])
    assert_dense(folder, tags="train", signature="plus")
    assert_dense(folder, tags="train", outputs="y:0")
    with pytest.raises(ModelError, match=r"pass tags= as \['train'\] or \['gpu', 'serve'\]"):
        loaded(folder)
    with pytest.raises(ModelError, match="pass signature= as one of 'minus', 'plus'"):
        loaded(folder, tags="train")
    with pytest.raises(ModelError, match=r"no signature 'times'.*'minus', 'plus'"):
        loaded(folder, tags="train", signature="times")


def test_aliases_for_a_signatures_keys(dense):
    with loaded(dense, inputs={"rows": "x"}, outputs={"a": "y", "b": "y"}) as model:
        assert {name: value.tolist() for name, value in call(model, rows=ROWS).items()} == dict.fromkeys(
            "ab", DENSE_ANSWER.tolist()
        )


@pytest.mark.parametrize(
    "part", ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
)
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "pointer"])
def test_a_damaged_saved_model(dense_copy, part, damage):
    file = dense_copy / part
    content = {"empty": b"", "truncated": file.read_bytes()[: file.stat().st_size // 20], "pointer": LFS_POINTER}
    file.unlink()
    if damage in content:
        file.write_bytes(content[damage])
    cause = {"missing": r"missing|no saved_model\.pb", "truncated": "truncated|restoring"}.get(damage, damage)
    with pytest.raises(ModelError, match=f"{dense_copy}: .*({cause})"):
        loaded(dense_copy)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_checkpoint_by_any_of_its_names(tmp_path, use_resource):
    prefix = builders.dense_checkpoint(tmp_path, use_resource=use_resource)
    for source in (prefix, tmp_path, *tmp_path.iterdir()):
        assert_dense(source)


def test_a_partitioned_variable(tmp_path):
    assert_dense(builders.dense_checkpoint(tmp_path, partitioner=v1.fixed_size_partitioner(2)), outputs="y")


def test_a_checkpoint_in_one_file_with_renamed_variables(tmp_path):
    with new_session() as session:
        builders.dense_layer()
        renamed = {"other": v1.global_variables()[0]}
        builders.save_checkpoint(session, tmp_path / "old", var_list=renamed, write_version=1)
    assert_dense(tmp_path / "old")


def test_a_checkpoints_tables_and_local_variables(tmp_path):
    with new_session() as session:
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        offset = v1.Variable(np.int64(5), collections=[v1.GraphKeys.LOCAL_VARIABLES])
        tf.add(table.lookup(v1.placeholder(tf.string, [None])), offset, name="y")
        session.run(table.insert(["a"], tf.constant([2], tf.int64)))
        builders.save_checkpoint(session, tmp_path / "model")
    assert answer(tmp_path, ["a", "b"], outputs="y").tolist() == [7, 5]


@pytest.mark.parametrize("has_saver", [False, True])
def test_an_unfrozen_graph(tmp_path, has_saver):
    prefix = builders.dense_checkpoint(tmp_path)
    with graph_saved_as(tmp_path / "graph.pb"):
        builders.dense_layer()
        v1.get_variable("absent_from_the_checkpoint", [1])
        if has_saver:
            v1.train.Saver()
    for checkpoint in (prefix, tmp_path, f"{prefix}.index"):
        assert_dense(tmp_path / "graph.pb", checkpoint=checkpoint)
    with pytest.raises(ModelError, match=r"not frozen.*'weights'.*checkpoint=.*model\.ckpt"):
        loaded(tmp_path / "graph.pb")


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize(("name", "shape"), [("weights", [4, 3]), ("other", [4, 2])])
def test_the_checkpoint_of_another_model(tmp_path, name, shape, use_resource):
    prefix = builders.dense_checkpoint(tmp_path)
    graph = frozen(tmp_path, lambda x: x @ v1.get_variable(name, shape, use_resource=use_resource))
    with pytest.raises(ModelError, match=r"restoring the variables from .*model\.ckpt"):
        loaded(graph, checkpoint=prefix)


def test_weights_without_a_graph(tmp_path):
    prefix = builders.dense_checkpoint(tmp_path)
    (tmp_path / "model.ckpt.meta").unlink()
    with pytest.raises(ModelError, match=r"no graph.*checkpoint="):
        loaded(prefix)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_graph_from_windows(tmp_path, encoding):
    text = str(v1.GraphDef.FromString(frozen(tmp_path, lambda x: x @ WEIGHTS + 1).read_bytes()))
    (tmp_path / "graph.pb").write_text(text, encoding, newline="\r\n")
    assert_dense(tmp_path / "graph.pb")
    (tmp_path / "graph.pb").write_text(text[: text.index("tensor_content")], encoding)
    with pytest.raises(ModelError, match="damaged or truncated"):
        loaded(tmp_path / "graph.pb")


def test_likely_inputs_and_outputs(tmp_path):
    with graph_saved_as(tmp_path / "graph.pb"), tf.device("/job:worker/device:GPU:3"):
        scale = v1.placeholder_with_default(2.0, [], name="scale")
        tf.math.top_k(v1.placeholder(tf.float32, [None, 4], name="x") * scale, name="top")
        v1.placeholder(tf.int32, name="labels")
        tf.add(1, 2, name="leftover")
    with loaded(tmp_path / "graph.pb") as model:
        assert list(model.inputs) == ["x"]
        assert model.outputs == {"top": TensorSpec("float32", (None, 1)), "top:1": TensorSpec("int32", (None, 1))}
        assert call(model, ROWS)["top"].tolist() == [[6], [14], [22]]
    assert answer(tmp_path, {"x": ROWS[:1], "scale": 3}, inputs=["x", "scale"], outputs="top") == 9


def test_a_loops_counters_are_not_outputs(tmp_path):
    assert answer(frozen(tmp_path, lambda x: tf.map_fn(tf.negative, x), shape=[None]), [1, 2]).tolist() == [-1, -2]


def test_large_frozen_matrices_keep_their_values(tmp_path):
    matrices = np.random.default_rng(0).normal(size=(10, 512, 512)).astype(np.float32) / 22

    def chain(x):
        for matrix in matrices:
            x = x @ tf.identity(matrix)
        return x

    result = answer(frozen(tmp_path, chain), matrices[0, :2])
    np.testing.assert_allclose(result, np.linalg.multi_dot([matrices[0, :2], *matrices]), atol=1e-4)


def test_any_tensor_can_be_fed_or_fetched(tmp_path):
    graph = frozen(tmp_path, lambda x: tf.split(x, 2, name="halves")[1] * 2)
    assert answer(graph, [1, 2], inputs="halves:1").tolist() == [2, 4]
    assert answer(graph, [1, 2], inputs="x", outputs="x").tolist() == [1, 2]
    assert answer(graph, [1, 2], outputs="halves:1").tolist() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "yy"}, "no tensor 'yy'.*likely outputs are 'y'"),
        ({"inputs": "input"}, "no tensor 'input'.*likely inputs are 'x'"),
        ({"outputs": "y:1"}, "no tensor y:1"),
        ({"inputs": "x:1", "outputs": "y"}, "no tensor x:1"),
        ({"inputs": [], "outputs": "y"}, "also depend on 'x'"),
        ({"inputs": {"a": "x", "b": "x:0"}}, "the same tensor"),
        ({"outputs": []}, "no outputs"),
        ({"signature": "predict"}, "no signature 'predict'"),
        ({"checkpoint": "absent"}, r"absent\.index is missing"),
        ({"op_libraries": "absent.so"}, r"op library .*absent\.so"),
        ({"warmup": {"z": 1}}, "warmup=.*unknown input 'z'"),
    ],
)
def test_options_that_do_not_fit_the_graph(tmp_path, options, message):
    with pytest.raises(ModelError, match=rf"graph\.pb: .*{message}"):
        loaded(frozen(tmp_path, tf.negative), **options)


def test_a_frozen_graphs_table(tmp_path):
    def look_up(x):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1).lookup(x)

    graph = frozen(tmp_path, look_up, tf.string)
    assert answer(graph, ["a", "b"]).tolist() == [7, -1]
    bare = v1.graph_util.extract_sub_graph(v1.GraphDef.FromString(graph.read_bytes()), ["y"])
    graph.write_bytes(bare.SerializeToString())
    with pytest.raises(ModelError, match="nothing in the graph fills the table"):
        loaded(graph)


def test_only_operations_that_will_run_must_be_known(tmp_path):
    graph = frozen(tmp_path, lambda x: tf.negative(tf.square(x, name="odd")))
    graph.write_bytes(graph.read_bytes().replace(b"Square", b"Sqvare"))
    with pytest.raises(ModelError, match=r"Sqvare \(node 'odd'\) is not registered.*op_libraries="):
        loaded(graph)
    assert answer(graph, 3, inputs="odd") == -3


def test_an_operation_with_no_kernel_inside_a_function(tmp_path):
    builders.saved_model(tmp_path, lambda x: tf.nn.selu(x) + tf.math.lgamma(x), tf.TensorSpec([None], tf.bfloat16))
    with pytest.raises(ModelError, match=r"no kernel for the operation Lgamma.*DT_BFLOAT16"):
        loaded(tmp_path)


def test_a_function_compiled_by_xla(tmp_path):
    double = tf.function(lambda x: x * 2, jit_compile=True)
    assert answer(builders.saved_model(tmp_path, lambda x: double(x), tf.TensorSpec([None])), [1, 2]).tolist() == [2, 4]


def test_a_model_that_writes_files_must_be_trusted(tmp_path):
    target = tmp_path / "written"

    def write(x):
        tf.cond(x > 0, lambda: tf.io.write_file(str(target), "hello"), tf.no_op)
        return x

    folder = builders.saved_model(tmp_path / "model", write, tf.TensorSpec([]))
    with pytest.raises(ModelError, match=r"WriteFile\) writes files.*trusted=True"):
        loaded(folder, warmup=[1])
    assert not target.exists()
    assert answer(folder, 1, trusted=True) == 1
    assert target.read_text() == "hello"


def test_python_in_a_graph_is_refused_only_if_it_would_run(tmp_path):
    graph = frozen(tmp_path, lambda x: v1.py_func(np.sqrt, [tf.negative(x, name="before")], tf.float32))
    with pytest.raises(ModelError, match="runs Python code"):
        loaded(graph)
    assert answer(graph, 2, outputs="before") == -2
