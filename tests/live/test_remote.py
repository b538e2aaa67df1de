import logging
import os
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec.asyn
import numpy as np
import pytest
import s3fs

import dagserve as ds
from dagserve.models.live.downloads import mirror
from dagserve.models.live.downloads.urls import Url
from tests.checkout import python
from tests.formats import builders
from tests.live.servers import Web, s3_server
from tests.live.support import OFTEN, adder, answer, answer_of, publish, versions

# fsspec's event loop keeps its threads for good, so they start before any test.
_loop_helper = ThreadPoolExecutor(1)
_loop_helper.submit(int).result()
fsspec.asyn.get_loop().set_default_executor(_loop_helper)


@pytest.fixture
def web(tmp_path):
    server = Web(tmp_path)
    yield server
    server.stop()


def aged(folder):
    """A date in the past is one that a later write cannot share."""
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def test_a_folder_is_listed_from_its_index_pages(web):
    builders.dense_saved_model(web.folder / "my model" / "007")
    (web.folder / "my model" / "8").write_text("a stray file")
    rows = np.ones((1, 16), np.float32)
    with ds.Model(f"{web.url}/my%20model") as model:
        assert (model.name, model.version) == ("my model", 7)
        builders.assert_close(model(rows), builders.dense_answer(rows))


def test_a_version_at_a_url_converts(web, tmp_path_factory):
    versions(web.folder / "adder", 1, 2)
    result = ds.convert(f"{web.url}/adder", tmp_path_factory.mktemp("converted") / "m.onnx", version=1)
    assert answer_of(result.target) == 1


def test_a_look_at_the_cache_in_place_of_a_remote_that_is_down_says_so(web, warnings):
    adder(web.folder / "m.onnx", 1)
    assert answer_of(url := f"{web.url}/m.onnx") == 1
    web.stop()
    assert list(ds.inspect(url).inputs) == ["x"] and "in the cache" in warnings()[0]


def test_files_archives_and_sealed_files_load_by_url(web, cache):
    key, plain = ds.generate_key(), adder(web.folder / "plain", 5)
    ds.encrypt(plain, web.folder / "model.sealed", key)
    assert answer_of(f"{web.url}/model.sealed", key=key) == 5
    assert not any(plain.read_bytes() in path.read_bytes() for path in cache.rglob("*") if path.is_file())
    shutil.make_archive(web.folder / "model", "gztar", plain.parent)
    for url in (f"{web.url}/plain/model.onnx", f"{web.url}/model.tar.gz", plain.as_uri(), plain.parent.as_uri()):
        assert answer_of(url) == 5


def test_a_url_is_watched_and_rolled_back(web, events):
    versions(web.folder / "m", 1)
    with ds.Model(f"{web.url}/m/", watch=OFTEN, on_reload=events) as model:
        publish(web.folder / "m", 2)
        events.next_is("swapped", 2)
        assert answer(model) == 2
        model.rollback()
        assert (model.reload(), answer(model)) == (False, 1)


def test_a_file_replaced_within_the_same_second_is_noticed(web):
    path = adder(web.folder, 1)
    with ds.Model(f"{web.url}/model.onnx") as model:
        date = path.stat().st_mtime
        os.utime(adder(web.folder, 2), (date, date))
        assert (model.reload(), model.reload(), answer(model)) == (True, False, 2)
        model.rollback()
        assert answer(model) == 1


def test_only_what_the_cache_lacks_is_downloaded(web, cache):
    aged(versions(web.folder, 1, 2))
    assert [answer_of(web.url), answer_of(web.url), web.downloads()] == [2, 2, ["/2/model.onnx"]]
    (copy,) = cache.rglob("model.onnx")
    adder(copy, 99)
    assert (answer_of(web.url), len(web.downloads())) == (2, 2)


def test_the_cache_serves_what_last_served_while_the_remote_is_down(web, warnings):
    with ds.Model(f"{web.url}/{versions(web.folder / 'm', 1).name}") as model:
        adder(web.folder / "m" / "2", 2, names=("other", "y"))
        with pytest.raises(ds.ModelError, match="its inputs are"):
            model.reload()
    web.stop()
    assert (answer_of(f"{web.url}/m"), answer_of(f"{web.url}/m", version=1)) == (1, 1)
    assert "serves its copy in the cache" in warnings()[-1]
    for url, version in ((f"{web.url}/m", 2), (f"{web.url}/other", None)):
        with pytest.raises(ds.ModelError, match="Cannot connect"):
            answer_of(url, version=version)


def test_an_outage_is_reported_once_and_outlived(web, events, warnings):
    assert answer_of(f"{web.url}/{versions(web.folder / 'm', 1).name}") == 1
    web.status = 503
    with ds.Model(f"{web.url}/m", watch=OFTEN, on_reload=events) as model:
        with pytest.raises(ds.ModelError, match="503"):
            model.reload()
        assert answer(model) == 1
        publish(web.folder / "m", 2)
        web.status = None
        events.next_is("swapped", 2)
    assert len(warnings()) == 1


@pytest.mark.parametrize(("status", "message"), [(404, "no such file"), (403, "403")])
def test_the_cache_does_not_stand_in_for_a_remote_that_says_no(web, status, message):
    assert answer_of(f"{web.url}/{adder(web.folder, 1).name}") == 1
    web.status = status
    with pytest.raises(ds.ModelError, match=message):
        answer_of(f"{web.url}/model.onnx")


def test_a_broken_download_leaves_nothing_and_is_tried_again(web, cache, events):
    with ds.Model(f"{web.url}/{versions(web.folder / 'm', 1).name}", watch=OFTEN, on_reload=events) as model:
        aged(adder(web.folder / "staged", 2).parent)
        web.breaks_off = True
        (web.folder / "staged").rename(web.folder / "m" / "2")
        events.next_is("refused", 2)
        assert (answer(model), len(list(cache.glob("remote/*/copies/*")))) == (1, 1)
        web.breaks_off = False
        while (event := events.next()).kind == "refused":
            assert event.version == 1  # Its date was too fresh to trust, so it was downloaded again.
        assert answer(model) == 2


def test_a_full_disk_leaves_the_old_version_serving(web):
    script = """
import pathlib, resource, sys, dagserve as ds
from tests.live.support import *
folder = versions(pathlib.Path(sys.argv[2]), 1)
with ds.Model(sys.argv[1]) as model:
    versions(folder, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        model.reload()
    except ds.ModelError as error:
        print(answer(model), "too large" in str(error))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    print(model.reload(), answer(model))
"""
    done = python("-c", script, web.url, web.folder)
    assert done.stdout == "1 True\nTrue 2\n", done.stderr


def test_a_download_stops_at_the_limit(web):
    with pytest.raises(ds.ModelError, match="larger than max_bytes=10"):
        answer_of(f"{web.url}/{adder(web.folder, 1).name}", max_bytes=10)
    assert not web.downloads()


def test_an_index_page_cannot_lead_outside_its_folder(web, cache):
    adder(web.folder / "m", 3)
    links = ["./model.onnx", "../", "/", "?C=N;O=D", "#top", "..%2Fescaped", "%2e%2e/", "a/../../escaped", "mailto:a"]
    (web.folder / "m" / "index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    assert answer_of(f"{web.url}/m") == 3
    assert [path.name for path in cache.glob("remote/*/copies/*/*")] == ["model.onnx"]


def test_old_copies_are_removed_but_not_one_that_serves(web, cache, monkeypatch):
    monkeypatch.setattr(mirror, "IN_USE_SECONDS", 0)
    assert answer_of(f"{web.url}/{versions(web.folder / 'm', 1).name}", version=1) == 1
    for number in range(2, 10):
        assert answer_of(f"{web.url}/{versions(web.folder / 'm', number).name}") == number
    assert len(list(cache.glob("remote/*/copies/*"))) == 5
    web.stop()
    assert answer_of(f"{web.url}/m", version=1) == 1


def test_processes_share_one_cache(web, cache):
    versions(web.folder, 4)
    script = "import sys; from tests.live.support import answer_of; print({answer_of(sys.argv[1]) for _ in range(15)})"
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: python("-c", script, web.url), range(2)))
    assert [(done.stdout, done.stderr) for done in results] == [("{4}\n", "")] * 2
    assert len(list(cache.glob("remote/*/copies/*"))) == 1


@pytest.mark.parametrize("status", [401, 404, 500, "down"])
def test_credentials_reach_the_server_and_nothing_else(web, cache, caplog, events, status):
    caplog.set_level(logging.DEBUG)
    versions(web.folder / "m", 1)
    url = web.url.replace("://", "://ann:s3cret%2Fword@") + "/m?token=s3cret-token"
    with ds.Model(url, storage_options={"headers": {"X-Key": "s3cret-header"}}, on_reload=events) as model:
        assert all(path.endswith("?token=s3cret-token") for _, path, _ in web.requests)
        assert {authorization for *_, authorization in web.requests} == {"Basic YW5uOnMzY3JldC93b3Jk"}
        web.stop() if status == "down" else setattr(web, "status", status)
        with pytest.raises(ds.ModelError, match=f"{web.url}/m") as caught:
            model.reload()
    said = [caplog.text, *traceback.format_exception(caught.value), repr(events.next()), repr(model), model.name]
    said += [repr(model.live_options), repr(model.load_options), *map(str, cache.rglob("*"))]
    assert "s3cret" not in "".join(said)


def test_renewed_credentials_find_the_same_copies_and_other_sources_do_not():
    def identity(url, **options):
        return Url.parse(url).identity(options)

    assert identity("https://a:b@host/m?X-Amz-Date=1&sig=1") == identity("https://a:c/d@host/m?X-Amz-Date=2&sig=2")
    assert identity("s3://bucket/m", key="a", secret="b") == identity("s3://bucket/m/", key="c", secret="d")
    assert identity("https://host/m?id=1") != identity("https://host/m?id=2")
    assert identity("s3://bucket/m", endpoint_url="a") != identity("s3://bucket/m", endpoint_url="b")
    assert Url.parse("hf://team/model@v2/onnx").shown == "hf://team/model@v2/onnx"
    assert Url.parse("http://host:80/a@b").shown == "http://host:80/a@b"


def test_an_unknown_scheme_is_named():
    with pytest.raises(ds.ModelError, match="Protocol not known: nosuch"):
        answer_of("nosuch://place/model")


def test_a_bucket_is_watched_and_outlived(tmp_path, events, monkeypatch, caplog):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with s3_server() as (endpoint, process):
        options = {"endpoint_url": endpoint, "key": "dummy-id", "secret": "dummy-s3cret"}
        bucket = s3fs.S3FileSystem(skip_instance_cache=True, **options)
        bucket.mkdir("models")
        bucket.pipe({"models/m/1/model.onnx": adder(tmp_path, 1).read_bytes(), "models/m/config.pbtxt": b"stray"})
        bucket.call_s3("put_object", Bucket="models", Key="m/1/")  # As a console makes folders.
        with ds.Model("s3://models/m", storage_options=options, watch=0.1, on_reload=events) as model:
            assert answer(model) == 1
            bucket.pipe("models/m/2/model.onnx", adder(tmp_path, 2).read_bytes())
            events.next_is("swapped", 2)
        assert answer_of("s3://models/m/1/model.onnx", storage_options=options) == 1
        with pytest.raises(ds.ModelError, match="s3://models/absent: there is no such file"):
            answer_of("s3://models/absent", storage_options=options)
        process.kill()
        process.wait()
        assert answer_of("s3://models/m", storage_options=options) == 2
    assert "s3cret" not in caplog.text
