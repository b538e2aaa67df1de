"""`ds.Remote` beside tritonclient and a bare socket, with the server in another process."""

import asyncio
import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc
import tritonclient.http

import dagserve as ds
from tests.benchmarks.clients import connect, echo, running
from tests.benchmarks.harness import costs, faster, interleave, per_call, rate
from tests.benchmarks.servers import HOST

CALLERS = 64
SECONDS = 0.3
ROW = np.arange(256, dtype=np.float32)[None]


def through_triton(package, client, x=ROW):
    tensor = package.InferInput("x", x.shape, "FP32")
    tensor.set_data_from_numpy(x)
    return client.infer("echo", [tensor]).as_numpy("output")


def from_threads(make_call):
    """Seconds per call. Each thread makes its own function, since a REST client of Triton's serves one thread."""

    def caller(_):
        count = 0
        with make_call() as call:
            while time.perf_counter() < began + SECONDS:
                count += call() is not None
        return count

    began = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as threads:
        calls = sum(threads.map(caller, range(CALLERS)))
    return (time.perf_counter() - began) / calls


def from_tasks(remote):
    async def caller():
        count = 0
        while time.perf_counter() < began + SECONDS:
            count += await remote.acall(ROW) is not None
        return count

    async def callers():
        return sum(await asyncio.gather(*(caller() for _ in range(CALLERS))))

    began = time.perf_counter()
    calls = asyncio.run(callers())
    return (time.perf_counter() - began) / calls


def small_calls(name, url, package):
    @contextlib.contextmanager
    def triton():
        with package.InferenceServerClient(url.partition("://")[2]) as client:
            yield functools.partial(through_triton, package, client)

    with ds.Remote(url, "echo") as remote, ds.Remote(url, "echo", batch=CALLERS) as fusing, triton() as theirs:
        ours = functools.partial(remote, ROW)
        np.testing.assert_array_equal(ours(), theirs())
        seconds, beside = per_call(ours, theirs)
        yield faster(
            f"Remote over {name}, a small call", seconds, "tritonclient", beside, 1 if name == "REST" else None
        )
        loads = {
            f"{CALLERS} threads": functools.partial(from_threads, lambda: contextlib.nullcontext(ours)),
            f"{CALLERS} tasks": functools.partial(from_tasks, remote),
            f"{CALLERS} tasks and batch={CALLERS}": functools.partial(from_tasks, fusing),
        }
        beside, *found = interleave([functools.partial(from_threads, triton), *loads.values()], 5)
        for load, seconds in zip(loads, found, strict=True):
            yield faster(f"Remote over {name}, {load}", seconds, "tritonclient on threads", beside, show=rate)


def large_round_trips(urls, floor):
    """The socket receives into memory that is already there, and a `Remote` gives a new array each time."""
    x = np.arange(10_000_000, dtype=np.float32)
    with connect(floor) as bare:
        through_socket = echo(bare, x.tobytes())
        for name, url in urls.items():
            with ds.Remote(url, "echo") as remote:
                np.testing.assert_array_equal(remote(x), x)
                seconds, least = per_call(functools.partial(remote, x), through_socket, rounds=7)
            work = f"Remote over {name}, 40 MB there and back"
            yield costs(work, seconds, "a bare socket", least, 3 if name == "REST" else None)


def run():
    with running("dagserve") as server, running("floors") as floor:
        urls = {"REST": f"http://{HOST}:{server.port}", "gRPC": f"grpc://{HOST}:{server.grpc_port}"}
        yield from small_calls("REST", urls["REST"], tritonclient.http)
        yield from small_calls("gRPC", urls["gRPC"], tritonclient.grpc)
        yield from large_round_trips(urls, floor)
