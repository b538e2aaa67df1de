"""Checked by mypy and never run. Each `type: ignore` marks a line that must be an error."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import assert_type

import dagserve as ds


@ds.op
def bare(text: str, *, times: int = 1) -> bytes:
    return text.encode() * times


@ds.op(batch=8, replicas=2, name="lengths")
def fused(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


@ds.op
async def fetch(key: int) -> str:
    return str(key)


@ds.op(retries=2)
async def fetch_again(key: int) -> str:
    return str(key)


class Engine:
    def __call__(self, x: int) -> float:
        return x / 2


class Client:
    async def __call__(self, x: int) -> str:
        return str(x)


class Reader:
    @ds.op
    def read(self, key: int) -> str:
        return str(key)

    @ds.op(replicas=1)
    async def read_later(self, key: int) -> str:
        return str(key)

    @ds.pipeline
    def run(self, key: int) -> bytes:
        return bare(self.read(key))

    @ds.pipeline(workers=2)
    def run_later(self, key: int) -> bytes:
        return bare(self.read_later(key))


@ds.pipeline
def whole(key: int) -> bytes:
    return bare(fetch(key), times=2)


def functions() -> None:
    assert_type(bare("a", times=2), bytes)
    assert_type(fused(["a"]), list[int])
    assert_type(fetch(1), str)
    assert_type(fetch_again(key=1), str)
    assert_type(whole(1), bytes)
    bare(1)  # type: ignore[arg-type]
    bare("a", twice=True)  # type: ignore[call-arg]
    fused("a")  # type: ignore[arg-type]
    fetch("a")  # type: ignore[arg-type]
    fetch_again()  # type: ignore[call-arg]
    whole("a")  # type: ignore[arg-type]
    ds.op(len, replicas="two")  # type: ignore[call-overload]


def classes() -> None:
    assert_type(ds.op(Engine)(1), float)
    assert_type(ds.op(Engine, replicas=2)(1), float)
    assert_type(ds.op(replicas=2)(Engine)(1), float)
    assert_type(ds.op(Engine())(1), float)
    assert_type(ds.op(Client)(1), str)
    ds.op(Engine)("a")  # type: ignore[arg-type]
    ds.op(retries=1)(Client)("a")  # type: ignore[arg-type]


def methods(reader: Reader) -> None:
    assert_type(reader.read(1), str)
    assert_type(reader.read_later.submit(1), Future[str])
    assert_type(reader.run(key=1), bytes)
    assert_type(reader.run_later(1), bytes)
    reader.read("a")  # type: ignore[arg-type]
    reader.run()  # type: ignore[call-arg]


async def ways_to_call() -> None:
    assert_type(bare.submit("a"), Future[bytes])
    assert_type(await fetch.acall(1), str)
    assert_type(whole.map([1]), Iterator[bytes])
    assert_type(whole.map([1], return_exceptions=True), Iterator[bytes | Exception])
    assert_type(bare.options(timeout=1)("a"), bytes)
    with whole as started:
        assert_type(started(1), bytes)
    bare.submit(1)  # type: ignore[arg-type]
    await fetch.acall("a")  # type: ignore[arg-type]
    bare.options(priority=1)(1)  # type: ignore[arg-type]


def combinators() -> None:
    assert_type(ds.each(bare)(["a"], times=2), list[bytes])
    assert_type(ds.each(ds.each(fetch))([[1]]), list[list[str]])
    assert_type(ds.fallback(fetch, fetch_again)(1), str)
    assert_type(ds.switch({"a": fetch}, default=fetch_again)("a", 1), str)
    ds.each(bare)([1])  # type: ignore[list-item]
    ds.fallback(fetch, fetch_again)("a")  # type: ignore[arg-type]


def results() -> None:
    assert_type(whole.stats(), ds.StepStats)
    assert_type(ds.serve(whole), ds.Server)
    assert_type(ds.trace(), ds.Trace)
    assert_type(ds.tune(whole, [1]), ds.Tuning)
    assert_type(ds.inspect("model.onnx"), ds.Inspection)
    assert_type(ds.convert("model", "model.onnx"), ds.Conversion)
