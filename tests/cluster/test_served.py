"""A SavedModel on workers, behind a server."""

import dagserve as ds
from tests.serving.calling import serving, values
from tests.serving.test_served_signatures import plus, save, times


def test_a_model_on_workers_does_not_take_new_files_when_a_server_comes(processes, tmp_path, caplog):
    save(tmp_path, {"serving_default": times, "plus": plus}, weight=2.0)
    with ds.Model(tmp_path, pool=processes) as model:
        save(tmp_path, {"serving_default": times, "plus": plus}, weight=5.0)
        with serving(model):
            assert "files differ" in caplog.text


def test_a_server_offers_every_signature_and_labelled_version_of_a_model_on_workers(processes, tmp_path):
    for number in (1, 2):
        save(tmp_path / str(number), {"serving_default": times, "plus": plus}, weight=float(number))
    with ds.Model(tmp_path, pool=processes, batch=4, labels={"old": 1}) as model, serving(model) as served:
        assert (model([[3]]).tolist(), sorted(served.versions)) == ([[6]], [1, 2])
        assert values(served.endpoint(signature="plus"), x=[[3.0]]) == {"y": [[5.0]]}
        assert values(served.endpoint(version=1), x=[[3.0]]) == {"y": [[3.0]]}
