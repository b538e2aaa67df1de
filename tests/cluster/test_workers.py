"""Ops, models and pipelines on the two workers of a process pool, and of a Dask cluster."""

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import random
import threading

import numpy as np
import pytest

import dagserve as ds
from dagserve.runtime.workers import agreement
from tests.cluster.support import PATIENCE, Board, Doubler, Engine, Picky, Scaler, cube, cube_and_double, scaler, until
from tests.core.support import (
    WAYS,
    Boom,
    assert_same,
    chain,
    explode,
    in_thread,
    notes,
    only_stats,
    outcomes,
    rows,
    same,
)


def test_every_way_to_call_reaches_a_worker(pool):
    step = ds.op(lambda x: (x, os.getpid()), pool=pool)
    for call, each in itertools.product(WAYS.values(), (step, chain(step))):
        value, process = call(each, 1)
        assert (value, process == os.getpid()) == (1, False)


def test_what_a_decorator_hides_is_found(pool):
    steps = cube.replace(pool=pool), Doubler.replace(pool=pool), ds.op(cube_and_double, pool=pool)
    assert [step(2) for step in steps] == [8, 4, 16]
    assert pool.submit(cube_and_double, 2).result(PATIENCE) == 16


def test_equal_calls_each_run(pool):
    draw = ds.op(lambda _: random.SystemRandom().random(), pool=pool)
    assert len({*draw.map([0] * 12), draw(0)}) == 13


def test_a_rebound_name_reaches_the_workers(pool):
    factor = 2
    step = ds.op(lambda x: x * factor, pool=pool)
    pipeline = chain(step)
    assert step(1) == pipeline(1) == 2
    factor = 3
    assert step(1) == pipeline(1) == 3


@pytest.mark.parametrize("settings", [{}, {"batch": 2}], ids=str)
def test_a_class_is_built_once_in_every_worker_and_closed_with_the_op(pool, board, settings):
    step = ds.op(functools.partial(Engine, board, 2), pool=pool, **settings)
    for cycle in (1, 2):
        with step:
            workers = sorted({process for (process,) in step.map([[0]] * 12)})
        assert len(workers) == 2
        assert board.posters("built") == board.posters("closed") == sorted(workers * cycle)
        for path in board.folder.glob("here.*"):
            path.unlink()


def test_a_dropped_op_closes_its_instances(pool, board):
    worker = ds.op(functools.partial(Engine, board), pool=pool)([0])
    assert board.wait_for("closed") == worker


def test_closing_a_function_waits_for_no_worker(processes, board):
    with ds.op(same, pool=processes) as step:
        step(0)
        held = [processes.submit(board.hold) for _ in range(2)]
        board.wait_for("held", 2)
        in_thread(step.close, None).result(PATIENCE / 4)
    board.post("go")
    assert outcomes(held) == [None, None]


def test_an_instance_that_is_in_a_call_is_closed_after_it(pool, board):
    class Slow(Engine):
        def __call__(self):
            return self.board.hold()

    step = ds.op(functools.partial(Slow, board), pool=pool)
    call = step.submit()
    worker = board.wait_for("held")
    step.close(timeout=0)
    assert (outcomes([call]), board.posters("closed")) == ([ds.Closed], [])
    board.post("go")
    other = ds.op(same, pool=pool)
    assert until(lambda: list(other.map(range(4))) and board.posters("closed")) == worker


def test_a_constructor_that_raises_is_tried_again(pool, board):
    class Fragile:
        def __init__(self):
            assert board.posters("go"), "not yet"

        def __call__(self):
            return 1

    step = ds.op(Fragile, pool=pool)
    with pytest.raises(AssertionError, match="while building 'Fragile'"):
        step()
    board.post("go")
    assert step() == 1


def test_calls_fuse_before_the_hop(pool, board):
    step = ds.op(lambda items: board.hold([len(items)] * len(items)), pool=pool, batch=8)
    first = [step.submit([0]), board.wait_for("held") and step.submit([0])]
    board.wait_for("held", 2)
    rest = [step.submit([0]) for _ in range(8)]
    board.post("go")
    assert [future.result(PATIENCE) for future in first + rest] == [[1]] * 2 + [[8]] * 8
    assert only_stats(step).batch_sizes == {1: 2, 8: 1}


def test_only_the_call_at_fault_fails_in_a_batch(pool):
    step = ds.op(lambda items: [1 // item for item in items], pool=pool, batch=ds.Batch(4, wait=PATIENCE))
    assert outcomes([step.submit([x]) for x in (1, 0, 1, 1)]) == [[1], ZeroDivisionError, [1], [1]]


def test_a_model_loads_once_in_every_worker_and_never_here(pool, board, tmp_path):
    with scaler(tmp_path, board, 2, pool=pool, batch=4) as model:
        assert (list(model.inputs), model.metadata, model.version) == (["x"], {"factor": 3}, None)
        with pytest.raises(ds.InputError, match="shape"):
            model([[1.0]])
        assert [answer["y"].tolist() for answer in model.map([x] for x in range(20))] == [[3 * x] for x in range(20)]
    assert board.posters("built") == board.posters("closed") == sorted(set(board.posters("here")) - {os.getpid()})


def publish(folder, number, factor=None):
    (folder / "versions" / str(number)).mkdir(parents=True, exist_ok=True)
    (folder / "versions" / str(number) / "factor").write_text(str(factor or number))
    return folder / "versions"


def test_a_worker_that_loads_later_takes_the_same_version(pool, board, tmp_path):
    with ds.Model(publish(tmp_path, 1), backend=functools.partial(Scaler, board=board, parties=2), pool=pool) as model:
        publish(tmp_path, 2)
        assert ({answer["y"][0] for answer in model.map([[1]] * 8)}, model.version) == ({1}, 1)


def test_a_worker_that_loads_later_refuses_files_that_were_overwritten(pool, board, tmp_path):
    with scaler(tmp_path, board, 2, pool=pool) as model:
        (tmp_path / "factor").write_text("4")
        futures = [model.submit([1]) for _ in range(8)]
        assert "files differ" in str(next(concurrent.futures.as_completed(futures, PATIENCE)).exception())
        board.post("here")
        assert {future.result()["y"][0] for future in futures if not future.exception(PATIENCE)} <= {3}
        model.close()
        assert model.start()([1])["y"] == 4


def answers_after(change, step, board):
    """One worker answers before `change`. Afterwards each call waits until the other one has come too."""
    (first,) = step(None)["y"]
    change()
    futures = [step.submit(board) for _ in range(8)]
    return {first} | {str(error) if (error := each.exception(PATIENCE)) else each.result()["y"][0] for each in futures}


def once_both_are_here(board):
    if board is not None:
        board.meet(2)
    return [1]


def in_a_pipeline(declare):
    return chain(once_both_are_here, declare())


def in_a_batch(declare):
    model = declare()
    return chain(once_both_are_here, ds.op(lambda x: model(x), batch=2))


def in_a_class(declare):
    class Holder:
        def __init__(self):
            self.model = declare()

        def __call__(self, board):
            return self.model(once_both_are_here(board))

    return Holder


@pytest.mark.parametrize(
    ("holder", "version", "cause"),
    [(in_a_pipeline, 2, "version 2"), *((each, 1, "other files") for each in (in_a_pipeline, in_a_batch, in_a_class))],
)
def test_workers_never_answer_from_different_models_inside_an_op(pool, board, tmp_path, holder, version, cause):
    declare = functools.partial(
        ds.Model, publish(tmp_path, 1), backend=functools.partial(Scaler, board=Board(tmp_path))
    )
    with ds.op(holder(declare), pool=pool) as step:
        (refusal,) = answers_after(lambda: publish(tmp_path, version, 5), step, board) - {1}
        assert cause in str(refusal)
        step.close()
        assert step.start()(None)["y"] == 5


def for_each_call(declare):
    def evaluate(board):
        with declare() as model:
            return model(once_both_are_here(board))

    return evaluate


def reloading(declare):
    model = declare()

    def answer(board):
        model.reload()
        return model(once_both_are_here(board))

    return answer


@pytest.mark.parametrize("holder", [for_each_call, reloading])
def test_an_op_that_loads_its_model_anew_is_not_held_to_the_first(processes, board, tmp_path, holder):
    declare = functools.partial(
        ds.Model, publish(tmp_path, 1), backend=functools.partial(Scaler, board=Board(tmp_path))
    )
    with ds.op(holder(declare), pool=processes) as step:
        assert answers_after(lambda: publish(tmp_path, 2), step, board) == {1, 2}


def test_models_that_an_op_has_closed_do_not_pile_up_in_its_replies(processes, tmp_path):
    def evaluate(count):
        for number in range(count):
            folder = publish(tmp_path / str(number), 1)
            ds.Model(folder, backend=functools.partial(Scaler, board=Board(tmp_path))).start().close()
        return len(agreement.current_record.get())

    with ds.op(evaluate, pool=processes) as step:
        assert step(agreement._MOST_EXEMPT + 5) == agreement._MOST_EXEMPT


def test_tuning_leaves_the_number_of_calls_to_the_workers(processes, board, tmp_path):
    tuning = ds.tune(scaler(tmp_path, board, pool=processes), [[1.0]], budget=0.3, batch=[2], progress=False)
    assert "replicas" not in tuning.settings["factor"]


def test_a_model_that_cannot_load_says_why_at_the_start(pool, tmp_path):
    with pytest.raises(ds.ModelError, match="absent"):
        ds.Model(tmp_path / "absent", pool=pool).start()


def test_a_pipeline_maps_over_chunks_and_fuses_in_each_worker(pool, board, tmp_path):
    model = scaler(tmp_path, board, 2, batch=ds.Batch(5, wait=PATIENCE))
    prepare = ds.op(rows)
    pipeline = ds.pipeline(lambda x: model(prepare(x)))
    read = []

    def chunks():
        for start in itertools.count(0, 5):
            read.append(start)
            yield range(start, start + 5)

    with ds.op(ds.each(pipeline), pool=pool, max_pending=8) as on_cluster:
        answers = list(itertools.islice(itertools.chain.from_iterable(on_cluster.map(chunks())), 100))
    assert [(each["y"][0], each["rows"][0]) for each in answers] == [(3 * x, 5) for x in range(100)]
    assert len(read) <= 20 + 8
    assert until(lambda: board.posters("closed") == board.posters("built") == sorted(set(board.posters("here"))))


def test_every_kind_of_step_travels(pool):
    seen = []

    @ds.op
    def factorial(n):
        return n * patient(n - 1) if n else 1

    async def later(x):
        return x

    class Holder:
        @ds.pipeline
        def method(self, x):
            return cube(x)

    patient = factorial.options(timeout=PATIENCE)
    graph = ds.Graph("x")
    graph.add("y", ds.op(abs, pool=ds.Pool(1), cache=4, retries=1), "x")
    threads = concurrent.futures.ThreadPoolExecutor(1)
    parts = [
        patient,
        graph.compile("y"),
        ds.fallback(explode, later),
        ds.shadow(cube, Doubler),
        ds.op(same, pool=pool),
        ds.op(same, pool=threads),
        Holder().method,
        chain(lambda x: seen.append(x), lambda _: seen.pop()),
    ]
    keyed = [ds.switch({3: cube}), ds.Experiment({"a": cube, "b": Doubler}, weights={"a": 0, "b": 1})]
    pipeline = ds.pipeline(lambda x: [step(x) for step in parts] + [step(x, x) for step in keyed])
    with threads:
        assert pipeline(3) == ds.op(pipeline, pool=pool)(3) == pool.submit(pipeline, 3).result(PATIENCE)


def test_a_step_that_the_executor_itself_is_given_is_built_once_in_each_worker(pool, board):
    step = chain(ds.op(functools.partial(Engine, board, 2)))
    workers = {process for (process,) in pool.map(step, [[x] for x in range(10)])}
    assert board.posters("built") == sorted(workers)


def test_a_step_is_pickled_with_the_names_as_they_were(pool):
    step = ds.op(lambda: factor)
    futures = []
    for factor in range(4):  # noqa: B007
        futures.append(pool.submit(step))
        if isinstance(pool, concurrent.futures.ProcessPoolExecutor):  # It pickles later, on a thread.
            futures[-1].result(PATIENCE)
    assert [future.result(PATIENCE) for future in futures] == [0, 1, 2, 3]


def test_large_code_is_unpickled_once_in_each_worker(pool, board):
    class Table(bytes):
        def __reduce__(self):
            return lambda content: board.post("unpickled") or content, (bytes(self),)

    table = Table(bytes(range(256)) * 4096)
    assert list(ds.op(lambda x: table[x], pool=pool).map(range(20))) == list(range(20))
    assert len(board.posters("unpickled")) == len(set(board.posters("unpickled")))


def test_an_op_keeps_its_own_copy_of_a_class_that_another_op_has_too(pool, board):
    class Scale:
        factor = 1

        def __call__(self, other, folder):
            Board(folder).meet(2)
            return self.factor, type(other) is Scale, self

    with ds.op(Scale, pool=pool) as early:
        Scale.factor = 2
        with ds.op(Scale, pool=pool) as late:
            for turn, (step, factor) in enumerate([(late, 2), (early, 1), (late, 2)]):
                (folder := board.folder / str(turn)).mkdir()
                answers = step.map([Scale()] * 8, [folder] * 8)
                assert {(found, is_same, type(back)) for found, is_same, back in answers} == {(factor, True, Scale)}


def test_a_local_class_comes_back_as_itself_and_unharmed(pool):
    @dataclasses.dataclass
    class Box:
        size: int

        def scaled(self):
            return self.size * factor

    factor = 2
    assert ds.op(lambda box: Box(box.scaled()), pool=pool)(Box(1)) == ds.op(same, pool=pool)(Box(2)) == Box(2)
    assert pool.submit(ds.op(lambda: Box(1).scaled())).result(PATIENCE) == 2
    factor = 5
    assert Box(1).scaled() == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: Boom("why", 2),
        lambda: Picky(5, where="home"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "odd"),
        lambda: ExceptionGroup("both", [Boom(1), Picky(5, where="home")]),
        lambda: SystemExit(3),
        lambda: concurrent.futures.CancelledError("its own"),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_error_arrives_as_itself(pool, make):
    def fail():
        raise make()

    error = ds.op(fail, pool=pool).submit().exception(PATIENCE)
    assert (type(error), str(error), getattr(error, "where", "home")) == (type(make()), str(make()), "home")
    assert "'fail'" in notes(error)
    assert "raise make()" in str(error.__cause__)


def test_a_frozen_error_arrives_too(pool):
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception):
        why: str

    def refuse():
        raise Refusal("no")

    assert ds.op(refuse, pool=pool).submit().exception(PATIENCE) == Refusal("no")


def test_what_cannot_cross_fails_its_own_call_alone(pool):
    class Trap(Exception):
        def __reduce__(self):
            return explode, ()

    def spring():
        raise Trap("the reason")

    lock = threading.Lock()
    step = ds.op(lambda make: make(), pool=pool)
    for attempt, kind, words in [
        (lambda: step(lock), TypeError, "pickling the arguments"),
        (lambda: step(threading.Lock), TypeError, "pickling the result"),
        (lambda: step(Trap()), Boom, "in '<lambda>'"),
        (lambda: step(Trap), Boom, "unpickling a result"),
        (lambda: step(spring), ds.Error, "Trap: the reason"),
        (ds.op(lambda: lock, pool=pool).start, TypeError, "a class op is built there"),
    ]:
        with pytest.raises(kind, match=words):
            attempt()
    assert step(int) == 0


@pytest.mark.parametrize("size", [4, 100_000])
def test_arrays_are_read_only_there_if_they_would_be_here(pool, size):
    is_writable = ds.op(lambda x: x.flags.writeable and x.flags.aligned, pool=pool)
    assert is_writable(np.zeros(size))
    assert ds.pipeline(lambda x: [is_writable(x), is_writable(x)])(np.zeros(size)) == [False, False]
    assert ds.op(np.zeros, pool=pool)(size).flags.writeable


def test_arrays_of_every_layout_keep_their_values(pool):
    grid = np.arange(120_000).reshape(300, -1)
    arrays = [grid, grid.T, grid[::2], grid[:0], grid[0, :3], np.array(1.5), grid > 5, grid.astype(">i4")]
    arrays += [np.array(["a", "bc"]), np.array([None, 1]), np.zeros(3, "M8[s]"), np.zeros(2, "i4,f8"), np.ones(2, "g")]
    assert_same(ds.op(same, pool=pool)(arrays), arrays)


def test_a_buffer_that_an_instance_reuses_is_not_shared(pool):
    class Reuser:
        def __init__(self):
            self.buffer = np.empty(100_000)

        def __call__(self, x):
            self.buffer[:] = x
            return self.buffer

    assert [(each.min(), each.max()) for each in ds.op(Reuser, pool=pool).map(range(20))] == [(x, x) for x in range(20)]


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_40_megabytes_cross(pool):
    value = np.arange(10_000_000, dtype=np.float32).reshape(1000, -1).T
    assert np.array_equal(ds.op(np.negative, pool=pool)(value), -value)


def test_waiting_calls_can_be_cancelled_time_out_or_go_first(pool, board):
    order = []
    step = ds.op(lambda x: board.post(x) or board.hold(x), pool=pool, replicas=1)
    first = step.submit("first")
    board.wait_for("held")
    assert step.submit("cancelled").cancel()
    assert outcomes([step.options(timeout=0.03).submit("late")]) == [TimeoutError]
    futures = [first, step.submit("last"), step.options(priority=1).submit("urgent")]
    for future in futures:
        future.add_done_callback(lambda done: order.append(done.result()))
    board.post("go")
    until(lambda: len(order) == 3)
    assert (order, board.posters("cancelled"), board.posters("late")) == (["first", "urgent", "last"], [], [])


def test_a_call_whose_deadline_passes_inside_the_executor_never_starts(pool, board):
    slots = 2 if isinstance(pool, concurrent.futures.ProcessPoolExecutor) else 4
    hold = ds.op(board.hold, pool=pool)
    held = [hold.submit() for _ in range(slots)]
    board.wait_for("held", slots)
    with ds.op(board.post, pool=pool) as post:
        assert outcomes([post.options(timeout=0.2).submit("late")]) == [TimeoutError]
        if slots == 4:
            until(lambda: not any(key.startswith("post") for key in list(pool._client.cluster.scheduler.tasks)))
            pool._client.run(os.getpid)
        board.post("go")
        assert outcomes(held) == [None] * slots
        list(post.map(["after"] * slots))
    assert board.posters("late") == []


def test_the_advice_for_a_queue_is_more_workers(processes):
    step = ds.op(same, pool=processes)
    assert sum(step.map([1] * 200)) == 200
    assert "give its pool more workers" in step.stats().advice[0]


def test_serial_keeps_an_op_and_a_model_in_this_process(pool, board, tmp_path):
    with ds.testing.serial():
        assert ds.op(functools.partial(Engine, board), pool=pool)([0]) == [os.getpid()]
        assert scaler(tmp_path, board, pool=pool)([1])["y"] == 3


def test_a_worker_with_threads_has_one_instance_unless_replicas_asks_for_more(client, board):
    class Slow(Engine):
        def __call__(self, _):
            self.board.hold()
            return os.getpid(), id(self)

    def instances(held, **settings):
        with ds.op(functools.partial(Slow, board), pool=client.get_executor(), **settings) as step:
            futures = [step.submit(x) for x in range(8)]
            board.wait_for("held", held)
            board.post("go")
            return len({future.result(PATIENCE) for future in futures})

    assert (instances(4, replicas=4), instances(0)) == (4, 2)


def test_dask_collections_take_steps(client, board):
    import dask.bag

    pipeline = chain(lambda x: [x], ds.op(functools.partial(Engine, board), batch=4), len)
    assert dask.bag.from_sequence(range(24), npartitions=6).map_partitions(ds.each(pipeline)).compute() == [1] * 24
    assert len(board.posters("built")) == len(set(board.posters("built")))


def test_a_client_that_leaves_takes_its_instances_along(client, board):
    from distributed import Client

    with Client(client.cluster, set_as_default=False) as guest:
        step = ds.op(functools.partial(Engine, board), pool=guest.get_executor())
        worker = step([0])
    assert board.wait_for("closed") == worker
    with pytest.raises(ds.Closed, match="Dask client is closed"):
        step([0])


def test_the_executors_own_settings_and_shutdown_apply(client):
    address, process = next(iter(client.run(os.getpid).items()))
    with client.get_executor(workers=[address]) as executor:
        step = ds.op(lambda _: os.getpid(), pool=executor)
        assert set(step.map(range(8))) == {process}
    with pytest.raises(RuntimeError, match="shutdown"):
        step(0)


def test_the_cluster_keeps_nothing_of_finished_calls(client):
    with ds.op(same, pool=client.get_executor()) as step:
        assert list(step.map(range(20))) == list(range(20))
        assert until(lambda: not client.cluster.scheduler.tasks and not client.futures)
