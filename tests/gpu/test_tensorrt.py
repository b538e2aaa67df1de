"""Models on TensorRT: the double's, or the real one under `python -m tests.gpu`."""

import concurrent.futures
import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dagserve as ds
from dagserve.backends.tensorrt import building
from examples import gpu_pipeline
from tests.gpu.support import SQUARE, WEIGHTS, affine, only_double, rows, same, write_dense, write_onnx

pytestmark = pytest.mark.usefixtures("tensorrt")


def close(got, expected, tolerance=2e-3):
    assert type(got) is np.ndarray
    assert_allclose(got, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max(initial=0)), strict=True)


def on_tensorrt(path, **settings):
    return ds.Model(path, backend="tensorrt", **settings)


def test_an_onnx_file_runs_with_its_inputs_checked(dense):
    with on_tensorrt(dense) as model:
        assert model.inputs == {"x": ds.TensorSpec(np.float32, (None, 3))}
        assert model.outputs == {"y": ds.TensorSpec(np.float32, (None, 4))}
        close(model(rows(5).tolist()), rows(5) @ WEIGHTS)
        same(model(rows(0)), rows(0, 4))
        with pytest.raises(ds.InputError, match="'x' expects"):
            model(rows(2, 5))


@pytest.mark.parametrize("settings", [{}, {"batch": 4, "replicas": 2}, {"cuda_graphs": False, "replicas": 3}])
def test_concurrent_calls_between_device_ops_get_their_own_answers(dense, settings):
    before, model, after = affine(2, batch=8), on_tensorrt(dense, **settings), affine(1, 1, in_place=True)
    inputs = [rows(index % 7, start=index) for index in range(60)]
    with ds.pipeline(lambda x: after(model(x=before(x)))) as pipeline, concurrent.futures.ThreadPoolExecutor(6) as pool:
        for answers in (pipeline.map(inputs), pool.map(pipeline, inputs)):
            for x, answer in zip(inputs, answers, strict=True):
                close(answer, 2 * x @ WEIGHTS + 1)


def test_device_arrays_are_checked_and_cast_like_any_other(dense):
    upload, model = ds.op(lambda x: x, device="cuda:0"), on_tensorrt(dense)
    with ds.pipeline(lambda x: model(upload(x))) as pipeline:
        close(pipeline(rows(2).astype(np.float64)), rows(2) @ WEIGHTS)
        with pytest.raises(ds.InputError, match=r"'x' expects.*\(2, 5\)"):
            pipeline(rows(2, 5))


@only_double
def test_nothing_is_copied_or_awaited_between_an_op_and_a_model(gpu, dense):
    before, model, after = affine(2), on_tensorrt(dense, batch=8), affine(3)
    with ds.pipeline(lambda x: after(model(before(x)))) as pipeline:
        gpu.counts.clear()
        pipeline(rows(4))
        del gpu.counts["allocation"]
        assert gpu.counts == {"upload": 1, "kernel": 2, "inference": 1, "download": 1, "host wait": 1}


@only_double
def test_replicas_share_one_engine_and_close_in_order(gpu, dense):
    on_tensorrt(dense, replicas=3).start().close()  # A new engine is also loaded once to prove it.
    gpu.counts.clear()
    with on_tensorrt(dense, replicas=3) as model:
        assert [gpu.counts[what] for what in ("engine", "context", "profile 1", "profile 2")] == [1, 3, 1, 1]
        for _ in range(5):
            model(rows(2))
    assert gpu.counts["live engine"] == gpu.counts["live graph"] == gpu.used(0) == 0


@pytest.mark.usefixtures("two_gpus")
def test_a_model_spreads_over_gpus(dense):
    inputs = [rows(2, start=index) for index in range(20)]
    with on_tensorrt(dense, device=["cuda:0", "cuda:1"]) as model:
        for x, answer in zip(inputs, model.map(inputs), strict=True):
            close(answer, x @ WEIGHTS)
        assert ds.cuda.memory_use("cuda:0").in_use and ds.cuda.memory_use("cuda:1").in_use


def test_repeated_shapes_replay_a_graph_without_changing_earlier_results(gpu, dense):
    model = on_tensorrt(dense)
    with ds.each(model) as every:
        inputs = [rows(1 + index % 2, start=index) for index in range(12)]
        for x, answer in zip(inputs, every(inputs), strict=True):
            close(answer, x @ WEIGHTS)
    assert gpu is None or gpu.counts["graph"] == 6


def test_no_graph_is_captured_while_an_op_may_wait_for_the_whole_gpu(gpu, dense):
    began, may_end = threading.Event(), threading.Event()

    def hold():
        began.set()
        may_end.wait()

    with on_tensorrt(dense) as model, ds.op(hold, device="cuda:0") as holding:
        held = holding.submit()
        began.wait()
        try:
            for index in range(6):
                close(model(rows(2, start=index)), rows(2, start=index) @ WEIGHTS)
            assert gpu is None or gpu.counts["live graph"] == 0
        finally:
            may_end.set()
        held.result()
        for index in range(2):
            close(model(rows(2, start=index)), rows(2, start=index) @ WEIGHTS)
        assert gpu is None or gpu.counts["live graph"] == 1


@only_double
def test_an_op_that_begins_during_a_capture_waits_for_its_end(gpu, dense, monkeypatch):
    from tests.gpu.double import bindings, driver

    calls, arrived, begin = [], threading.Event(), bindings.cuStreamBeginCapture
    device = ds.cuda.devices.open_device("cuda:0")

    class Watched:
        def __init__(self, lock):
            self.acquire, self.release, self.owner = lock.acquire, lock.release, threading.get_ident()

        def __enter__(self):
            if threading.get_ident() != self.owner:
                arrived.set()
            self.acquire()

        def __exit__(self, *exception):
            self.release()

    def begin_and_call(*args):
        status = begin(*args)
        calls.append(waiting.submit())
        calls[0].add_done_callback(lambda _: arrived.set())
        arrived.wait()
        return status

    monkeypatch.setattr(bindings, "cuStreamBeginCapture", begin_and_call)
    monkeypatch.setattr(device.captures, "lock", Watched(device.captures.lock))
    with on_tensorrt(dense) as model, ds.op(lambda: driver.Context.synchronize(), device="cuda:0") as waiting:
        for _ in range(4):
            model(rows(2))
        assert calls[0].result() is None


@only_double
def test_a_model_closes_in_order_after_a_fault(gpu, dense, caplog):
    with on_tensorrt(dense, replicas=2) as model:
        for _ in range(8):
            model(rows(2))
        gpu.fault = "an illegal memory access was encountered"
        with pytest.raises(ds.cuda.CudaError, match="illegal memory access"):
            model(rows(2))
    assert gpu.counts["live engine"] == gpu.counts["engine destroyed outside its context"] == 0
    assert not caplog.text


@only_double
def test_an_engine_that_is_refused_is_destroyed_in_its_context(gpu, dense, tmp_path):
    plan = ds.convert(dense, tmp_path / "dense.plan").target
    with pytest.raises(ds.ModelError, match="absent"):
        ds.Model(plan, outputs=["absent"]).start()
    gc.collect()
    assert gpu.counts["live engine"] == gpu.counts["engine destroyed outside its context"] == 0


@only_double
def test_idle_blocks_make_way_for_an_engine(gpu, dense, tmp_path, monkeypatch):
    from tests.gpu.double import tensorrt

    plan, load = ds.convert(dense, tmp_path / "dense.plan").target, tensorrt.Runtime.deserialize_cuda_engine

    def load_if_room(runtime, plan):
        is_full = gpu.used(0) > 1 << 20
        return tensorrt._fail(runtime._logger, "OutOfMemory", None) if is_full else load(runtime, plan)

    monkeypatch.setattr(tensorrt.Runtime, "deserialize_cuda_engine", load_if_room)
    with affine() as step:
        step(rows(1, 300_000))
        with ds.Model(plan) as model:
            close(model(rows(2)), rows(2) @ WEIGHTS)


def test_an_engine_that_cannot_be_captured_runs_without_a_graph(tmp_path):
    graph = """branching (float[n, 3] x, bool flip) => (float[n, 3] y) {
        y = If(flip) <then_branch = a () => (float[n, 3] p) { p = Neg(x) },
                      else_branch = b () => (float[n, 3] q) { q = Abs(x) }>
    }"""
    with on_tensorrt(write_onnx(tmp_path / "if.onnx", graph)) as model:
        for index in range(6):
            close(model(x=rows(2), flip=bool(index % 2)), rows(2) * (-1) ** index)


@pytest.fixture
def nonzero(tmp_path):
    graph = "find (float[n] x) => (int64[1, found] at, float[n] negated) { at = NonZero(x) negated = Neg(x) }"
    return write_onnx(tmp_path / "find.onnx", graph)


def test_an_output_whose_shape_depends_on_the_data(nonzero):
    with on_tensorrt(nonzero) as model:
        for x in np.float32([[0, 1, 0, 2], [0, 0, 0, 0], [1, 1, 1, 1]] * 2):
            result = model(x)
            same(result["at"], np.array(x.nonzero()))
            same(result["negated"], -x)


def test_running_out_of_memory_is_an_error_and_the_next_call_works(nonzero):
    with on_tensorrt(nonzero, profile={"x": ([1], [4], [100_000])}) as model:
        ds.cuda.set_memory_limits(memory=ds.cuda.memory_use().in_use + (1 << 20))
        with pytest.raises(ds.cuda.OutOfMemory):
            model(np.ones(100_000, np.float32))
        same(model([0, 3])["at"], np.array([[1]]))


@pytest.fixture
def sequences(tmp_path):
    graph = "sums (float[n, t] a, float[n, t] b) => (float[n, t] c, float[n, t] d) { c = Add(a, b) d = Sub(a, b) }"
    return write_onnx(tmp_path / "sums.onnx", graph)


def test_a_shape_outside_the_profile_is_named(dense):
    with on_tensorrt(dense) as model:
        with pytest.raises(ds.InputError, match=r"'x' has shape \(33, 3\).*\(1, 3\) to \(32, 3\)"):
            model(rows(33))
        close(model(rows(32)), rows(32) @ WEIGHTS)


def test_the_profile_follows_the_batch_settings(dense):
    with on_tensorrt(dense, batch=100) as model:
        close(model(rows(250)), rows(250) @ WEIGHTS)
        assert model.stats()["dense"].batch_sizes == {100: 2, 50: 1}


def test_other_free_axes_need_a_profile_or_samples(sequences):
    with pytest.raises(ds.ModelError, match=r"range for axis 1 of input 'a'.*profile="):
        on_tensorrt(sequences).start()
    samples = [{"a": rows(1, width), "b": rows(1, width)} for width in (2, 6)]
    with on_tensorrt(sequences, samples=samples) as model:
        close(model(a=rows(3, 4), b=rows(3, 4))["c"], rows(3, 4) * 2)
        with pytest.raises(ds.InputError, match=r"\(1, 2\) to \(32, 6\)"):
            model(a=rows(1, 7), b=rows(1, 7))
        with pytest.raises(ds.InputError, match="shape"):
            model(a=rows(1, 3), b=rows(1, 4))
        close(model(a=rows(1, 3), b=rows(1, 3))["d"], rows(1, 3) * 0)


def test_inputs_and_outputs_take_other_names(sequences, tmp_path):
    profile = dict.fromkeys("ab", ([1, 2], [2, 2], [4, 2]))
    plan = ds.convert(sequences, tmp_path / "sums.plan", profile=profile, samples={"a": rows(1, 2), "b": rows(1, 2)})
    names = {"inputs": {"right": "b", "left": "a"}, "outputs": {"difference": "d"}}
    renamed = {"right": profile["b"], "left": profile["a"]}
    for model in (ds.Model(plan.target, **names), on_tensorrt(sequences, profile=renamed, **names)):
        with model:
            close(model(left=rows(2, 2) * 3, right=rows(2, 2)), rows(2, 2) * 2)


def test_a_plan_is_compared_when_built_and_batched_within_its_profile(dense, tmp_path):
    result = ds.convert(dense, tmp_path / "dense.plan", profile={"x": ([1, 3], [4, 3], [4, 3])})
    assert result.differences["y"] < 0.01
    with ds.Model(result.target, batch=64, replicas=2, warmup={"x": rows(2)}) as model:
        close(model(rows(10)), rows(10) @ WEIGHTS)


def test_a_plan_from_another_version_says_what_to_do(dense, tmp_path):
    plan = ds.convert(dense, tmp_path / "dense.plan").target
    content = plan.read_bytes()
    plan.write_bytes(content[:8] + bytes(24) + content[32:])
    with pytest.raises(ds.ModelError, match=r"dense.plan.*tied to the TensorRT version.*TensorRT says: ."):
        ds.Model(plan).start()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cpu"}, "only on a GPU"),
        ({"precision": "fp16"}, "already built"),
        ({"backend": "litert"}, "only on"),
    ],
)
def test_a_plan_refuses_what_it_cannot_honour(dense, tmp_path, settings, message):
    with pytest.raises(ds.ModelError, match=message):
        ds.Model(ds.convert(dense, tmp_path / "dense.plan").target, **settings).start()


def test_an_unsupported_layer_is_named(tmp_path):
    path = write_onnx(tmp_path / "det.onnx", "det (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    with pytest.raises(ds.ModelError, match=r"cannot run it: Det node"):
        on_tensorrt(path).start()


def test_a_missing_tensorrt_names_its_extra(dense, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(ds.ModelError, match=r"dagserve\[tensorrt\]"):
        on_tensorrt(dense).start()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("int8", 0.05)])
def test_lower_precisions(dense, precision, tolerance):
    with on_tensorrt(dense, precision=precision, samples=[{"x": rows(4)}]) as model:
        answer = model(rows(4))
    close(answer, rows(4) @ WEIGHTS, tolerance)
    assert not np.array_equal(answer, rows(4) @ WEIGHTS)


def test_a_tensorflow_model_goes_by_way_of_onnx(tmp_path):
    pytest.importorskip("tf2onnx")
    (tmp_path / "graph.pbtxt").write_text(SQUARE)
    with on_tensorrt(tmp_path / "graph.pbtxt") as model:
        close(model(x=rows(2)), rows(2) ** 2)


def test_engines_are_cached_by_content_and_options(dense, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(building, "REPORT_SECONDS", 0)

    def builds(expected=WEIGHTS, **settings):
        with on_tensorrt(dense, **settings) as model:
            close(model(rows(2)), rows(2) @ expected)
        return "building an engine for" in capsys.readouterr().err

    assert [builds(), builds(), builds(batch=4), builds(batch=4)] == [True, False, True, False]
    for entry in (tmp_path / "cache").rglob("*.plan"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert [builds(), builds()] == [True, False]
    write_dense(dense, -WEIGHTS)
    assert builds(-WEIGHTS)


@only_double
def test_another_gpu_or_version_gets_an_engine_of_its_own(gpu, dense, monkeypatch):
    from dagserve.backends.tensorrt.library import find_library

    for owner, name in ((None, ""), (ds.cuda.devices.open_device("cuda:0"), "model"), (find_library(), "title")):
        if owner is not None:
            monkeypatch.setattr(owner, name, "another")
        on_tensorrt(dense).start().close()
    assert gpu.counts["build"] == 3


@only_double
def test_plugin_libraries_are_registered_once(gpu, dense, tmp_path):
    plugin = tmp_path / "plugin.so"
    with pytest.raises(ds.ModelError, match=r"plugin library .*plugin.so cannot be loaded"):
        on_tensorrt(dense, plugins=plugin).start()
    subprocess.run(["cc", "-shared", "-xc", "-o", plugin, "-"], input=b"void getCreators() {}", check=True)
    on_tensorrt(dense, plugins=plugin, replicas=2).start().close()
    assert gpu.counts["plugin library"] == 1


def test_versions_of_a_plan_reload_between_device_ops(tmp_path):
    def publish(number):
        source = write_dense(tmp_path / f"{number}.onnx", WEIGHTS * number)
        ds.convert(source, tmp_path / "versions" / str(number) / "model.plan")

    publish(1)
    double, model = affine(2), ds.Model(tmp_path / "versions", batch=4)
    with ds.pipeline(lambda x: double(model(double(x)))) as pipeline:
        close(pipeline(rows(2)), rows(2) @ WEIGHTS * 4)
        publish(2)
        assert model.reload()
        close(pipeline(rows(2)), rows(2) @ WEIGHTS * 8)
        model.rollback()
        close(model(rows(2)), rows(2) @ WEIGHTS)
    assert ds.inspect(tmp_path / "versions" / "1").format == "TensorRT plan"


def test_a_cached_model_answers_from_the_host(dense):
    double, model = affine(2), on_tensorrt(dense, cache=2)
    with ds.pipeline(lambda x: model(double(x))) as pipeline:
        for _ in range(2):
            close(pipeline(rows(2)), rows(2) @ WEIGHTS * 2)


def test_the_engine_of_a_sealed_model_is_never_on_a_disk(dense, tmp_path, monkeypatch):
    pytest.importorskip("cryptography")
    from dagserve.models.conversion import plans

    opened, open_plan = [], plans._open
    monkeypatch.setattr(plans, "_open", lambda path, *rest: opened.append(path) or open_plan(path, *rest))
    ds.encrypt(dense, tmp_path / "sealed", key := ds.generate_key())
    with on_tensorrt(tmp_path / "sealed", key=key) as model:
        close(model(rows(2)), rows(2) @ WEIGHTS)
    assert {path.is_relative_to("/dev/shm") and not path.exists() for path in opened} == {True}
    assert not list(tmp_path.rglob("*.plan"))


def test_the_example(capsys):
    pytest.importorskip("onnx")
    gpu_pipeline.main()
    assert capsys.readouterr().out.split() == ["blue", "red", "green"]
