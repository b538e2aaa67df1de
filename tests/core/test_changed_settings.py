"""A caller whose call has ended may change its settings and its result. No other call may notice."""

import collections
import dataclasses
import random
import threading
import types

import numpy as np
import pytest
from werkzeug.datastructures import ImmutableDict, MultiDict

import dagserve as ds
from tests.core.support import FOREVER, PATIENCE, Config, Fuser, Token, only_stats, results, rows, same


@dataclasses.dataclass(slots=True)
class Slotted:
    level: object
    lock: object = dataclasses.field(default_factory=threading.Lock, compare=False)


WRAPPERS = [
    (lambda inner: {"level": inner}, lambda outer: outer["level"]),
    (lambda inner: collections.OrderedDict(level=inner), lambda outer: outer["level"]),
    (lambda inner: [inner], lambda outer: outer[0]),
    (lambda inner: [inner, *range(300)], lambda outer: outer[0]),
    (lambda inner: (inner, "unit"), lambda outer: outer[0]),
    (lambda inner: types.SimpleNamespace(level=inner), lambda outer: outer.level),
    (Config, lambda outer: outer.level),
    (Slotted, lambda outer: outer.level),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_running_batch_keeps_its_settings_when_a_caller_leaves(seed, hold):
    rng = random.Random(seed)
    wrappers = rng.choices(WRAPPERS, k=rng.randrange(4))
    kind = rng.choice([list, bytearray, np.array])
    cores = [kind([1]) for _ in range(3)]

    def wrap(value):
        for make, _ in wrappers:
            value = make(value)
        return value

    def read(x, *, setting):
        hold()
        for _, unwrap in reversed(wrappers):
            setting = unwrap(setting)
        return [setting[0]] * len(x)

    fuser = Fuser(read)
    leaving, *staying = (fuser.step.submit([0], setting=wrap(core)) for core in cores)
    fuser.finish([])
    hold.wait_for()
    leaving.abandon()
    cores[0][0] = 100
    assert hold.finish(staying) == [[1], [1]]
    if kind is not np.array or not any(make in (Config, Slotted) for make, _ in wrappers):
        assert fuser.sizes == [3]  # On Python 3.13, `==` of a dataclass that holds an array gives no plain yes.


def test_what_the_calls_share_is_not_copied():
    table, log, token = np.ones(3), [], Token()
    fuser = Fuser(lambda x, *, setting: [(setting["table"].base is table, setting["log"] is log, setting["token"])] * 2)
    futures = [fuser.step.submit([0], setting={"table": table, "log": log, "token": token}) for _ in range(2)]
    assert fuser.finish(futures) == [[(True, True, token)]] * 2


def test_calls_run_apart_if_their_setting_cannot_be_copied():
    class Uncopyable(Config):
        def __copy__(self):
            raise TypeError

    fuser = Fuser(lambda x, *, setting: [setting.level] * len(x))
    assert fuser.finish([fuser.step.submit([0], setting=Uncopyable(7)) for _ in range(2)]) == [[7], [7]]
    assert fuser.sizes == [1, 1]
    assert only_stats(fuser.step).unfused == {"their settings cannot be copied": 1}


class AdoptsItsState(Config):
    def __setstate__(self, state):
        self.__dict__ = state


@pytest.mark.parametrize(
    "make",
    [
        lambda: {10, 20, 30, 40, 50} | {60},
        lambda: set(range(0, 200, 10)),
        lambda: Slotted(1, lock={Token(): []}),
        lambda: AdoptsItsState([1]),
        lambda: MultiDict([("a", 1), ("a", 2)]),
    ],
)
def test_unusual_settings_fuse_and_are_left_as_they_were(make):
    fuser, setting = Fuser(lambda x, *, setting: [setting == make()] * len(x)), make()
    level = getattr(setting, "level", None)
    assert fuser.finish([fuser.step.submit([0], setting=each) for each in (setting, make())]) == [[True]] * 2
    assert fuser.sizes == [2]
    assert getattr(setting, "level", None) is level


class Span(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


@pytest.mark.parametrize("settings", [{"batch": 4}, {"cache": 4}], ids=str)
@pytest.mark.parametrize("item", [MultiDict([("a", 1), ("a", 2)]), ImmutableDict(a=[1]), Span(1, [2])], ids=repr)
def test_a_container_with_its_own_way_to_store_items_arrives_whole(item, settings):
    assert repr(ds.op(lambda x: [item], **settings)([0])) == repr([item])


@pytest.mark.parametrize("settings", [{"batch": 4}, {"cache": 4}], ids=str)
def test_the_copy_of_a_result_that_holds_itself_holds_itself(settings):
    tree = {"children": []}
    tree["children"].append({"parent": tree})
    (got,) = ds.op(lambda x: [tree], **settings)([0])
    assert got["children"][0]["parent"] is got is not tree


def test_each_caller_has_the_containers_of_its_result_to_itself():
    fuser = Fuser(lambda x: {"rows": [{"tags": ["a"]}] * len(x), "labels": ["b"]}, ds.Batch(8, shared=["labels"]))
    first, second = fuser.run([0], [1])
    first["rows"][0]["tags"].clear()
    first["labels"].clear()
    assert second == {"rows": [{"tags": ["a"]}], "labels": ["b"]}


def test_a_cache_keeps_no_result_of_an_object_that_changed_meanwhile(hold):
    level_of = ds.op(lambda setting: hold(setting).level, cache=8)
    step, mine = ds.op(lambda x, *, setting: [level_of(setting)], batch=4), types.SimpleNamespace(level=1)
    leaving = step.submit([0], setting=mine)
    hold.wait_for()
    leaving.abandon()
    mine.level = 100
    hold.release()
    assert step([0], setting=types.SimpleNamespace(level=1)) == [1]


@pytest.mark.parametrize("wrap", [Config, same])
def test_a_setting_changed_after_its_call_ended_is_not_taken_for_its_old_value(wrap):
    def scale(x, *, table):
        return x * getattr(table, "level", table)[0]

    kind = list if wrap is Config else np.array
    mine, theirs = kind([1] * 300), kind([1] * 300)
    step, setting = ds.op(scale, batch=ds.Batch(4, wait=FOREVER)), wrap(mine)
    first, other = step.submit(rows(1, 1, 1), table=setting), step.submit(rows(1, 1), table=wrap(theirs))
    first.result(PATIENCE)
    mine[0] = 100
    changed = step.submit(rows(1, 1), table=setting)
    step.close()
    assert [answer.tolist() for answer in results([other, changed])] == [[1, 1], [100, 100]]


def test_a_setting_is_not_matched_with_one_whose_call_ends_meanwhile(hold):
    class Level:
        def __init__(self, level, before_comparing=None):
            self.level, self.before_comparing = level, before_comparing

        def __eq__(self, other):
            for each in self, other:
                if action := vars(each).pop("before_comparing", None):
                    action()
            return self.level == other.level

    def end_the_call_and_reuse_its_setting():
        ending.abandon()
        reused.level = 2

    with ds.op(lambda x, *, setting: [hold(setting.level)] * len(x), batch=4) as step:
        busy, reused = step.submit([0], setting=Level(0)), Level(1)
        hold.wait_for()
        ending, staying = step.submit([0], setting=reused), step.submit([0], setting=Level(1))
        different = step.submit([0], setting=Level(2, end_the_call_and_reuse_its_setting))
        assert hold.finish([busy, staying, different]) == [[0], [1], [2]]
