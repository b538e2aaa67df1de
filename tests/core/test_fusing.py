"""Batch fusing: what shares a batch, and what each caller gets back."""

import collections
import decimal
import itertools
import threading
import weakref

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    LATER,
    PATIENCE,
    SOON,
    Boom,
    Config,
    Fuser,
    as_async,
    as_class,
    assert_same,
    chain,
    double,
    in_thread,
    meeting,
    notes,
    only_stats,
    outcomes,
    results,
    rows,
    same,
)

Pair = collections.namedtuple("Pair", "left right")


def test_queued_calls_share_one_batch_and_get_their_own_rows():
    fuser = Fuser(double)
    assert_same(fuser.run(rows(1), rows(2, 3, 4), rows(5, 6)), [rows(2), rows(4, 6, 8), rows(10, 12)])
    assert fuser.sizes == [6]


def test_nothing_fuses_without_batch(hold):
    step = ds.op(hold, replicas=1)
    hold.finish([hold.occupy(step, [0]), step.submit([1]), step.submit([2])])
    assert hold.seen == [[0], [1], [2]]


NESTS = {
    "list": lambda x: [f"item {each}" for each in x],
    "list of lists": lambda x: [[each] * int(each) for each in x],
    "list of arrays": lambda x: [np.ones(int(each)) for each in x],
    "dict": lambda x: {"a": x, "b": x.tolist()},
    "tuple": lambda x: (x, -x),
    "named tuple": lambda x: Pair(x, x.tolist()),
    "ordered dict": lambda x: collections.OrderedDict(b=x, a=-x),
    "deep": lambda x: {"a": (x, {"b": x[:, None]})},
    "strided": lambda x: np.stack([x, -x, x, -x], axis=1)[:, ::2],
    "fortran": lambda x: np.asfortranarray(np.stack([x, -x], axis=1)),
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[:, None], (len(x), 3)),
    "no columns": lambda x: np.empty((len(x), 0)),
    "objects": lambda x: np.array([{"x": each} for each in x.tolist()]),
    "text": lambda x: x.astype("U8"),
    "variable text": lambda x: np.array([str(each) * 9 for each in x], np.dtypes.StringDType()),
    "big endian": lambda x: x.astype(">f8"),
    "dates": lambda x: x.astype(int).astype("datetime64[s]"),
    "records": lambda x: np.array([(each, 1) for each in x], [("a", "f4"), ("b", "i1")]),
    "masked": lambda x: np.ma.masked_equal(x, 2),
    "large": lambda x: np.repeat(x[:, None], 300_000, axis=1),
}


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_rows_of_every_kind_fuse_and_come_back_as_they_went(nest):
    fuser = Fuser(same)
    calls = [nest(rows(1, 2)), nest(rows(3)), nest(rows(4, 5))]
    assert_same(fuser.run(*calls), calls)
    assert len(fuser.batches) == 1


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_rows_of_every_kind_are_split_and_put_together(nest):
    value = nest(rows(1, 2, 3, 4, 5))
    assert_same(ds.op(same, batch=ds.Batch(2, sizes=[2]))(value), value)


def test_a_mask_survives_fusing():
    first, second = Fuser(double).run(np.ma.masked_equal([1, 2], 2), np.ma.masked_equal([2, 3], 2))
    assert (first.tolist(), second.tolist()) == ([2, None], [None, 6])


def test_calls_fuse_however_they_name_their_arguments():
    fuser = Fuser(lambda x, y: x - y)
    submit = fuser.step.submit
    futures = [submit(rows(5), rows(1)), submit(rows(5), y=rows(2)), submit(y=rows(3), x=rows(5))]
    assert_same(fuser.finish(futures), [rows(4), rows(3), rows(2)])
    assert fuser.sizes == [3]


def test_dicts_in_another_order_keep_their_meaning():
    answers = Fuser(lambda x: x["a"] - x["b"]).run({"a": rows(5), "b": rows(1)}, {"b": rows(2), "a": rows(9)})
    assert_same(answers, [rows(4), rows(7)])


def test_unequal_rows_in_one_call_are_an_input_error(call):
    with pytest.raises(ds.InputError, match=r"x has 2 and y\['deep'\] has 1"):
        call(ds.op(lambda x, y: x, batch=4), rows(1, 2), {"deep": [1]})


@pytest.mark.parametrize("value", [3, "text", None, np.float32(1), np.array(1.0), {}], ids=repr)
def test_a_call_without_rows_is_an_input_error(value):
    with pytest.raises(ds.InputError, match="no rows"):
        ds.op(same, batch=4)(value)


def test_a_call_of_zero_rows_runs_alone():
    fuser = Fuser(double)
    assert_same(fuser.run(rows(1), rows(), rows(2)), [rows(2), rows(), rows(4)])
    assert sorted(fuser.sizes) == [0, 2]


@pytest.mark.parametrize("calls", [[rows(1, 2)], [rows(1), rows(2)], [rows(*range(9))]], ids=["lone", "fused", "split"])
def test_results_own_their_memory_though_the_op_reuses_a_buffer(calls):
    buffer = np.zeros(4, np.float32)
    answers = Fuser(lambda x: np.negative(x, out=buffer[: len(x)]), 4).run(*calls)
    buffer[:] = 99
    assert_same(answers, [-call for call in calls])
    assert all(answer.flags.owndata and answer.flags.writeable for answer in answers)


HANDED_OVER = {
    "bare": (lambda array: array, lambda result: result),
    "in a dict": (lambda array: {"y": array}, lambda result: result["y"]),
    "in a list in a tuple": (lambda array: ([array],), lambda result: result[0][0]),
}


@pytest.mark.parametrize("nest", HANDED_OVER)
@pytest.mark.parametrize("keep", ["nothing", "the array", "a view", "the result", "a weak reference"])
def test_a_lone_result_is_copied_only_if_the_op_can_still_reach_it(nest, keep, call):
    (wrap, unwrap), kept, addresses = HANDED_OVER[nest], [], []

    def compute(x):
        result = wrap(array := x + 1)
        addresses.append(array.ctypes.data)
        ways = {"the array": array, "a view": array[:], "the result": result, "a weak reference": weakref.ref(array)}
        kept.append(ways.get(keep))
        return result

    answer = unwrap(call(ds.op(compute, batch=4), rows(1)))
    assert_same(answer, rows(2))
    assert (answer.ctypes.data == addresses[0]) == (keep == "nothing")


def test_arrays_in_a_list_result_own_their_memory():
    buffer = np.zeros((4, 2))
    first, second = Fuser(lambda x: list(buffer[: len(x)])).run([1], [2])
    assert not any(np.shares_memory(buffer, answer[0]) for answer in (first, second))


@pytest.mark.parametrize("count", [1, 3])
def test_the_op_may_write_to_its_copy_of_the_rows(count):
    mine = rows(1, 2)
    assert_same(Fuser(lambda x: np.negative(x, out=x)).run(*[mine] * count), [rows(-1, -2)] * count)
    assert_same(mine, rows(1, 2))
    assert mine.flags.writeable


def test_the_limit_counts_rows_and_not_calls():
    fuser = Fuser(same, 32)
    calls = [np.full(32, index) for index in range(11)]
    assert_same(fuser.run(*calls), calls)
    assert fuser.sizes == [32] * 11


def test_a_large_call_is_split_and_put_together_in_order():
    fuser = Fuser(double, 8)
    assert_same(fuser.run(np.arange(100)), [np.arange(100) * 2])
    assert fuser.sizes == [8] * 12 + [4]


def test_parts_that_finish_backwards_are_put_in_order():
    second_done = threading.Event()

    def last_first(items):
        assert items[0] or second_done.wait(PATIENCE)
        second_done.set()
        return items

    assert ds.op(last_first, batch=2, replicas=2)([0, 1, 2, 3]) == [0, 1, 2, 3]


def test_a_large_call_takes_turns_with_small_ones():
    fuser = Fuser(same, 8)
    calls = [["large"] * 200, ["small"], ["small"] * 3]
    assert fuser.run(*calls) == calls
    assert sum(batch.count("small") for batch in fuser.batches[:2]) == 4


def test_other_shapes_and_dtypes_get_batches_of_their_own():
    fuser = Fuser(double)
    calls = [np.ones((1, 5)), np.ones((1, 7)), np.ones((1, 5), np.float32), np.ones((1, 5, 1)), np.ones(1)] * 3
    assert_same(fuser.run(*calls), [call * 2 for call in calls])
    assert fuser.sizes == [3] * 5


def test_a_rare_shape_is_not_starved():
    fuser = Fuser(same, 4)
    fuser.run(*[np.ones((1, 5))] * 4, np.ones((1, 7)), *[np.ones((1, 5))] * 40)
    assert fuser.batches[1].shape == (1, 7)


def test_nothing_is_padded_unasked():
    answers = Fuser(lambda x: x.mean(axis=1)).run(np.ones((1, 3)), np.ones((1, 18)))
    assert_same(answers, [np.ones(1), np.ones(1)])


def test_pad_fuses_other_lengths_and_outputs_stay_as_given():
    fuser = Fuser(lambda ids: ids, ds.Batch(8, pad={"ids": -1}))
    answers = fuser.run(np.array([[1]]), np.array([[2, 3, 4]]))
    assert_same(answers, [np.array([[1, -1, -1]]), np.array([[2, 3, 4]])])


def test_pad_reaches_into_a_dict_and_leaves_other_inputs_strict():
    fuser = Fuser(lambda x: x["ids"].sum(axis=(1, 2)), ds.Batch(8, pad={"ids": 0}))
    shapes = [((1, 2, 1), (1, 1)), ((1, 1, 3), (1, 1)), ((1, 1, 1), (1, 2))]
    answers = fuser.run(*[{"ids": np.ones(ids), "other": np.ones(other)} for ids, other in shapes])
    assert [answer.tolist() for answer in answers] == [[2], [3], [1]]
    assert [batch["ids"].shape for batch in fuser.batches] == [(2, 2, 3), (1, 1, 1)]


def test_a_split_call_with_pad_comes_back_in_one_width():
    large, _ = Fuser(lambda ids: ids, ds.Batch(4, pad={"ids": 0})).run(np.ones((6, 2)), np.ones((1, 5)))
    assert large.sum(axis=1).tolist() == [2] * 6


@pytest.mark.parametrize(("count", "sizes"), [(1, [2]), (2, [2]), (3, [8]), (9, [8, 2])])
def test_sizes_round_a_batch_up_with_real_rows(count, sizes):
    fuser = Fuser(double, ds.Batch(10, sizes=[8, 2]))
    calls = [rows(x + 1) for x in range(count)]
    assert_same(fuser.run(*calls), [call * 2 for call in calls])
    assert fuser.sizes == sizes
    assert set(np.concatenate(fuser.batches)) == set(range(1, count + 1))


def settings_seen(first, second, batch):
    fuser = Fuser(lambda x, setting: [repr(setting)] * len(x), batch)
    answers = fuser.finish([fuser.step.submit([0], first), fuser.step.submit([1], second)])
    return answers, fuser.sizes


@pytest.mark.parametrize(
    "make",
    [lambda: 10**30, lambda: "ab" * 9, lambda: None, lambda: float("nan"), lambda: np.int8(3), lambda: Config(1)],
)
def test_calls_with_equal_settings_fuse(make):
    assert settings_seen(make(), make(), 8) == ([[repr(make())]] * 2, [2])


@pytest.mark.parametrize(
    "pair",
    [
        (1, 2),
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        ("a", b"a"),
        (None, 0),
        ((1, 2), (1, 2.0)),
        ({"a": 1}, {"a": True}),
        (np.float32(1), np.float64(1)),
        (np.array(1), np.int64(1)),
        (Config(1), Config(2)),
        (Config(rows(1, 2)), Config(rows(1, 3))),
        (decimal.Decimal(1), 1),
    ],
    ids=repr,
)
def test_calls_whose_settings_differ_in_value_or_type_do_not_fuse(pair):
    assert settings_seen(*pair, 8) == ([[repr(setting)] for setting in pair], [1, 1])


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("kind", [np.array, list])
def test_a_shared_input_goes_whole_and_is_compared_by_value(kind, size):
    batch = ds.Batch(8, shared=["setting"])
    table = list(range(size))
    assert settings_seen(kind(table), kind(table), batch) == ([[repr(kind(table))]] * 2, [2])
    assert settings_seen(kind(table), kind([*table[:-1], -1]), batch)[1] == [1, 1]


def test_a_keyword_only_parameter_is_a_setting_even_if_it_looks_like_rows():
    fuser = Fuser(lambda x, *, table: x + table.sum())
    futures = [fuser.step.submit(rows(x), table=rows(table)) for x, table in [(1, 10), (2, 20), (3, 10)]]
    assert_same(fuser.finish(futures), [rows(11), rows(22), rows(13)])
    assert fuser.sizes == [2, 1]


@pytest.mark.parametrize("anchors", [2, 5], ids=["as many as rows", "more than rows"])
def test_a_shared_output_goes_whole_to_every_caller(anchors):
    fuser = Fuser(
        lambda x: {"scores": x, "anchors": np.arange(anchors), "by": "me"}, ds.Batch(8, shared=["anchors", "by"])
    )
    answers = fuser.run(rows(1), rows(2))
    assert_same(answers, [{"scores": rows(x), "anchors": np.arange(anchors), "by": "me"} for x in (1, 2)])
    assert not np.shares_memory(answers[0]["anchors"], answers[1]["anchors"])
    assert fuser.sizes == [2]


def test_a_shared_output_comes_once_to_a_split_call():
    step = ds.op(lambda x: Pair(x, np.arange(2)), batch=ds.Batch(2, shared="right"))
    assert_same(step(np.arange(5)), Pair(np.arange(5), np.arange(2)))


def test_an_undeclared_output_without_rows_is_named():
    with pytest.raises(ds.BatchError, match=r"anchors.*shared"):
        ds.op(lambda x: {"scores": x, "anchors": np.zeros((5, 4))}, batch=8)(rows(1, 2))


@pytest.mark.parametrize(
    "result", ["ab", b"ab", {"a": 1, "b": 2}, (1, 2), [1], [1, 2, 3], None, {}, np.array(2)], ids=repr
)
def test_a_result_that_is_not_rows_is_never_dealt_out(result):
    assert Fuser(lambda x: result).run([1, 2], [3, 4]) == [ds.BatchError] * 2


def test_a_wrong_row_count_reruns_each_call_alone():
    fuser = Fuser(lambda items: [item for item in items if item])
    assert fuser.run([1], [2, 3], [0], [4]) == [[1], [2, 3], ds.BatchError, [4]]
    assert fuser.sizes == [5, 1, 2, 1, 1]


def test_parts_of_a_large_call_that_do_not_fit_together_are_a_batch_error():
    for function in (lambda x: np.ones((len(x), len(x))), lambda x: {len(x): x}):
        with pytest.raises(ds.BatchError):
            ds.op(function, batch=2)(rows(1, 2, 3))


def refuse_negatives(x):
    if min(x) < 0:
        raise Boom(min(x))
    return x


@pytest.mark.parametrize("faulty", [0, 5, 15])
def test_only_the_call_at_fault_fails_and_few_runs_find_it(faulty):
    fuser = Fuser(refuse_negatives)
    futures = [fuser.step.submit([-1 if x == faulty else x]) for x in range(16)]
    assert fuser.finish(futures) == [Boom if x == faulty else [x] for x in range(16)]
    assert "refuse_negatives" in notes(futures[faulty].exception())
    assert sorted(fuser.sizes) == [1, 1, 2, 2, 4, 4, 8, 8, 16]


def test_when_all_are_at_fault_each_gets_its_own_error():
    fuser = Fuser(refuse_negatives)
    futures = [fuser.step.submit([-x]) for x in range(1, 8)]
    fuser.finish(futures)
    assert [future.exception().args for future in futures] == [(-x,) for x in range(1, 8)]
    assert len(fuser.batches) < 14


def test_a_fault_in_a_split_call_spares_the_calls_beside_it():
    assert Fuser(refuse_negatives, 4).run([1, 2, 3, 4, -5, 6], [7], [8]) == [Boom, [7], [8]]


def test_a_rerun_sees_the_rows_as_they_were_sent():
    def negate_then_check(x):
        return -refuse_negatives(-np.negative(x, out=x))

    assert_same(Fuser(negate_then_check).run(rows(1), rows(-2), rows(3)), [rows(-1), Boom, rows(-3)])


def test_a_batched_op_is_retried():
    attempts = itertools.count()
    step = ds.op(lambda x: refuse_negatives([next(attempts) - 2]), batch=4, retries=2)
    assert step(["row"]) == [0]


def test_a_lone_call_on_an_idle_op_does_not_wait(call):
    assert call(ds.op(same, batch=1000), [1]) == [1]


def test_a_full_batch_goes_at_once_and_a_partial_one_waits():
    step = ds.op(lambda x: [len(x)] * len(x), batch=ds.Batch(3, wait=FOREVER))
    first = step.submit([0])
    with pytest.raises(TimeoutError):
        first.result(SOON)
    assert results([first, step.submit([1, 2])]) == [[3], [3, 3]]


def test_a_partial_batch_goes_when_its_wait_is_over(call):
    assert call(chain(ds.op(same, batch=ds.Batch(64, wait=SOON))), [1]) == [1]


def test_the_wait_is_no_deadline(hold):
    step = ds.op(hold, batch=ds.Batch(8, wait=0.001))
    futures = [hold.occupy(step, [0]), step.submit([1])]
    with pytest.raises(TimeoutError):
        futures[1].result(SOON)
    assert hold.finish(futures) == [[0], [1]]


def test_a_cancelled_call_does_not_count_towards_a_full_batch():
    step = ds.op(lambda x: [tuple(x)] * len(x), batch=ds.Batch(2, wait=FOREVER))
    assert step.submit(["gone"]).cancel()
    assert results([step.submit(["a"]), step.submit(["b"])]) == [[("a", "b")]] * 2


def test_cancelling_half_leaves_the_batcher_sound():
    fuser = Fuser(same, 4, max_pending=21)
    futures = [fuser.step.submit([x]) for x in range(20)]
    assert all(future.cancel() for future in futures[::2])
    kept = futures[1::2] + [fuser.step.submit([x]) for x in range(21, 40, 2)]
    assert fuser.finish(kept) == [[x] for x in range(1, 40, 2)]
    assert fuser.sizes == [4] * 5


def test_one_deadline_does_not_fail_the_rest_of_a_running_batch(hold):
    step = ds.op(hold, batch=ds.Batch(2, wait=LATER)).start()
    patient, hasty = step.submit([1]), step.options(timeout=SOON).submit([2])
    assert outcomes([hasty]) == [TimeoutError]
    assert hold.finish([patient]) == [[1]]


def test_higher_priorities_fill_the_first_batch():
    fuser = Fuser(same, 2)
    fuser.finish([fuser.step.options(priority=priority).submit([priority]) for priority in (0, 1, 3, 2)])
    assert fuser.batches == [[3, 2], [1, 0]]


def test_replicas_run_batches_at_once():
    step = ds.op(meeting(3), batch=ds.Batch(2, wait=FOREVER), replicas=3)
    assert results([step.submit([x]) for x in range(6)]) == [[x] for x in range(6)]


@pytest.mark.parametrize("kind", ["async", "class", "pool", "executor"])
def test_every_kind_of_op_fuses_and_finds_the_fault(kind, executor):
    function = {"async": as_async, "class": as_class}.get(kind, same)(refuse_negatives)
    pool = {"pool": ds.Pool(1), "executor": executor}.get(kind)
    step = ds.op(function, batch=ds.Batch(4, wait=FOREVER), pool=pool)
    assert outcomes([step.submit([x]) for x in (1, -2, 3, 4)]) == [[1], Boom, [3], [4]]
    assert only_stats(step).batch_sizes[4] == 1


def test_one_op_fuses_across_nodes_pipelines_and_direct_calls():
    step = ds.op(double, batch=ds.Batch(4, wait=FOREVER))
    twice = ds.pipeline(lambda x, y: [step(x), step(y)])
    futures = [twice.submit(rows(1), rows(2)), in_thread(chain(step), rows(3)), in_thread(step, rows(4))]
    assert_same(results(futures), [[rows(2), rows(4)], rows(6), rows(8)])


def test_a_request_that_waits_for_a_batch_holds_no_worker():
    step = chain(same, ds.op(same, batch=ds.Batch(100, wait=FOREVER)), same, workers=1)
    assert results([step.submit([x]) for x in range(100)]) == [[x] for x in range(100)]


def test_crops_fuse_across_images_and_regroup_in_order():
    classify = ds.op(double, batch=ds.Batch(204, wait=FOREVER))
    step = chain(lambda count: np.arange(count) + count, classify)
    counts = (1, 200, 0, 3)
    assert_same(results([step.submit(count) for count in counts]), [(np.arange(n) + n) * 2 for n in counts])


def test_an_array_resized_while_queued_fails_only_its_own_call():
    fuser = Fuser(double)
    changed = np.ones((4, 2))
    futures = [fuser.step.submit(changed), fuser.step.submit(np.ones((1, 2)))]
    changed.resize((1, 2), refcheck=False)
    assert_same(fuser.finish(futures), [ValueError, np.full((1, 2), 2.0)])


def test_an_input_that_holds_itself_is_an_error():
    loop = {"rows": [1]}
    loop["again"] = loop
    with pytest.raises((RecursionError, ds.InputError)):
        ds.op(same, batch=2)(loop)


def test_a_function_without_a_signature_or_with_star_arguments_fuses():
    assert_same(ds.op(np.negative, batch=2)(rows(1, 2, 3)), rows(-1, -2, -3))
    step = ds.op(lambda *columns, **named: sum(columns) + named["last"], batch=2)
    assert_same(step(rows(1, 2, 3), rows(1, 1, 1), 10, last=rows(0, 0, 100)), rows(12, 13, 114))


def test_an_op_that_changes_its_list_harms_no_caller():
    def drain(items):
        return [items.pop(0) for _ in range(len(items))]

    calls = [[1, 2], [3]]
    assert Fuser(drain).run(*calls) == calls == [[1, 2], [3]]


def test_a_split_call_whose_parts_differ_in_dtype_loses_nothing():
    step = ds.op(lambda words: np.array(words), batch=2)
    assert step(["a", "b", "longer"]).tolist() == ["a", "b", "longer"]


def test_a_padding_value_that_the_dtype_cannot_hold_is_never_changed_silently():
    fuser = Fuser(lambda ids: ids.max(axis=1), ds.Batch(8, pad={"ids": -np.inf}))
    assert_same(fuser.run(np.int8([[-5]]), np.int8([[2, 3]])), [np.int8([-5]), np.int8([3])])


def test_a_call_that_only_looks_like_the_one_before_is_read_afresh():
    step = ds.op(lambda x, y: x + y, batch=8)
    one = np.ones((1, 2), np.float32)
    for other in (
        one.astype("f8"),
        np.ones((1, 1), "f4"),
        np.ma.array(one, mask=[[0, 1]]),
        np.float32(1),
        one[:, ::-1],
    ):
        assert_same(ds.each(step)([one, one], one)[1], one * 2)
        assert_same(step(one, other), one + other)
    step(one, one)
    with pytest.raises(ds.InputError, match="same number of rows"):
        step(one, np.ones((2, 2), "f4"))
