"""Each feature through REST and gRPC. Its floor is the same call in process, plus a bare echo of the same bytes."""

import functools
import json
import random
import select
import time

import numpy as np
import orjson

from tests.benchmarks.clients import (
    binary_request,
    connect,
    echo,
    first_reply,
    for_echo,
    grpc_calls,
    grpc_request,
    post,
    round_trip,
    running,
)
from tests.benchmarks.harness import costs, per_call
from tests.benchmarks.served_steps import REQUESTS, SMALL, steps

ARRIVALS = 2000  # A second.


def features(ours, bare, calls):
    local = steps()
    for work, (name, inputs) in REQUESTS.items():
        rest, rpc = binary_request(name, inputs), grpc_request(name, inputs)
        args, kwargs = ((inputs["x"],), {}) if "x" in inputs else ((), inputs)
        in_process, over_rest, over_socket, over_grpc, over_grpcio = per_call(
            functools.partial(local[name], *args, **kwargs),
            round_trip(ours, rest, len(first_reply(ours, rest))),
            echo(bare, rest),
            *(functools.partial(call, rpc) for call in calls),
            rounds=5,
        )
        yield costs(f"{work}, REST", over_rest, "the call and a socket", in_process + over_socket)
        yield costs(f"{work}, gRPC", over_grpc, "the call and grpcio", in_process + over_grpcio)


def image_as_json(ours):
    image = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    body = json.dumps({"instances": image.tolist()}).encode()
    request = post("/v1/models/echo:predict", [body])
    seconds, least = per_call(
        round_trip(ours, request, len(first_reply(ours, request))), lambda: orjson.dumps(orjson.loads(body)), rounds=5
    )
    return costs("An image of 224 by 224 as nested JSON", seconds, "orjson alone", least)


def p99(connection, request, size):
    """Requests leave on a Poisson schedule, pipelined, and each is timed from when it was due."""
    rng, latencies, received = random.Random(0), [], 0
    due = time.perf_counter() + np.cumsum([rng.expovariate(ARRIVALS) for _ in range(2 * ARRIVALS)])
    unsent = list(due[::-1])
    while len(latencies) < len(due):
        if select.select([connection], [], [], max(unsent[-1] - time.perf_counter(), 0) if unsent else None)[0]:
            received += len(connection.recv(2**16))
            latencies += list(time.perf_counter() - due[len(latencies) : received // size])
        elif unsent:
            unsent.pop()
            connection.sendall(request)
    return np.percentile(latencies, 99)


def run():
    with (
        running("dagserve") as server,
        running("floors") as floor,
        grpc_calls(server, floor) as calls,
        connect(server) as ours,
        connect(floor) as bare,
    ):
        yield from features(ours, bare, calls)
        yield image_as_json(ours)
        request = binary_request("echo", {"x": SMALL})
        seconds = p99(ours, request, len(first_reply(ours, request)))
        least = p99(bare, for_echo(request), len(request))
        yield costs(f"Open loop at {ARRIVALS:,} a second, REST: p99", seconds, "a socket", least)
