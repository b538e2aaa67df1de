import functools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dagserve as ds
from tests.core.support import eventually
from tests.live.support import PATIENCE, Scripted, X, adder, publish, scripted, versions
from tests.serving.calling import ask, refusal, serving, values
from tests.serving.support import fetch, infer, infer_body


def answered_by(endpoint):
    answer = ask(endpoint, x=X)
    assert answer.outputs["y"][0, 0] == answer.version
    return answer.version


def test_a_lone_file_is_version_one(tmp_path):
    with serving(ds.Model(adder(tmp_path / "one.onnx", 1), labels={"stable": 1})) as served:
        assert served.versions == [1]
        assert answered_by(served.endpoint(1)) == answered_by(served.endpoint(label="stable")) == 1
        assert refusal(served.endpoint, 0) == (404, "'m' has no version 0; it serves [1]")


def test_labelled_versions_serve_beside_the_current_one(tmp_path):
    loaded, closed = [], []
    for number in (0, 1, 2):
        scripted(tmp_path, number)
    hooks = {"on_load": lambda each: loaded.append(each.amount), "on_close": lambda each: closed.append(each.amount)}
    model = ds.Model(tmp_path, labels={"old": 0, "new": 2}, backend=functools.partial(Scripted, **hooks))
    with serving(model) as served:
        assert (served.versions, loaded) == ([0, 2], [2, 0])
        scripted(tmp_path, 3)
        model.reload()
        assert served.versions == [0, 2, 3]
        assert [answered_by(served.endpoint(label=label)) for label in ("old", "new", None)] == [0, 2, 3]
        assert answered_by(served.endpoint(0)) == 0
        assert refusal(served.endpoint, 1)[0] == refusal(served.endpoint, label="newest")[0] == 404
        assert loaded == [2, 0, 3]
    eventually(lambda: sorted(closed) == [0, 2, 3])  # A version that the server drops closes on another thread.


def test_closing_the_server_frees_the_labelled_versions_alone(serve, tmp_path):
    freed = threading.Event()
    backend = functools.partial(Scripted, on_close=lambda _: freed.set())
    with ds.Model(scripted(scripted(tmp_path, 1), 2), labels={"old": 1}, backend=backend) as model:
        first, second = serve({"m": model}), serve({"m": model})
        first.close()
        assert fetch(second, "/v2/models/m/versions/1/infer", infer_body(x=X))[1]["model_version"] == "1"
        second.close()
        assert freed.wait(PATIENCE)
        assert model(X)[0, 0] == 2


def test_a_label_for_a_missing_version_stops_the_start(tmp_path):
    model = ds.Model(versions(tmp_path, 1), labels={"canary": 2})
    with pytest.raises(ds.ModelError, match=r"no version 2; the versions are \[1\]"), serving(model):
        pass


def test_a_swap_after_a_request_was_read_never_misreports_or_substitutes(tmp_path):
    model = ds.Model(versions(tmp_path, 1))
    with serving(model) as served:
        current, first = served.endpoint(), served.endpoint(1)
        adder(tmp_path / "2", 2, shape=(None, 2))
        model.reload()
        assert answered_by(current) == served.endpoint().version == 2
        assert refusal(ask, first, x=X) == (404, f"{model.name!r} no longer serves version 1")


def test_answers_name_their_version_under_traffic(tmp_path):
    model = ds.Model(versions(tmp_path, 1), batch=4, labels={"first": 1})
    done = threading.Event()

    def traffic(label):
        seen = set()
        while not done.is_set():
            seen.add(answered_by(served.endpoint(label=label)))
        return seen | {answered_by(served.endpoint(label=label))}

    with serving(model) as served, ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(traffic, label) for label in ("first", None, None)]
        try:
            for number in range(2, 7):
                publish(tmp_path, number)
                model.reload()
        finally:
            done.set()
        assert [max(each.result()) for each in callers] == [1, 6, 6]


@pytest.mark.parametrize(
    ("policy", "at_first", "later"), [(2, [2, 3], [4, 5]), ("all", [1, 2, 3], [1, 3, 4, 5]), ([1], [1, 3], [1, 5])]
)
def test_serve_versions(tmp_path, policy, at_first, later):
    model = ds.Model(versions(tmp_path, 1, 2, 3), serve_versions=policy)
    with serving(model) as served:
        assert served.versions == at_first
        shutil.rmtree(versions(tmp_path, 4, 5) / "2")
        model.reload()
        assert [answered_by(served.endpoint(number)) for number in served.versions] == later
        model.rollback()
        assert max(served.versions) == 3


def test_a_model_that_its_owner_closes_is_unavailable_until_it_starts(tmp_path):
    model = ds.Model(versions(tmp_path, 1, 2), labels={"old": 1})
    with serving(model) as served:
        model.close()
        assert not served.is_ready and refusal(ask, served.endpoint(), x=X)[0] == 503
        model.start()
        assert answered_by(served.endpoint(label="old")) == 1


def test_an_overridden_model_never_loads(serve, tmp_path):
    model = ds.Model(tmp_path / "missing")
    with ds.testing.override(model, lambda rows: rows + 5):
        assert infer(serve({"m": model}), "m", x=X) == {"output": [[5, 5]]}


def test_a_served_model_can_be_overridden_for_a_while(tmp_path):
    model = ds.Model(versions(tmp_path, 3))
    with serving(model) as served:
        with ds.testing.override(model, lambda rows: rows + 5):
            assert values(served.endpoint(), x=X) == {"y": [[5, 5]]}
        assert answered_by(served.endpoint()) == 3
