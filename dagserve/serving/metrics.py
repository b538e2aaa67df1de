"""A server's `/metrics`: the stats of its steps, and how its requests ended."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from dagserve.observe.exporters.prometheus import PrometheusCollector
from dagserve.serving.gateway import Gateway
from dagserve.serving.http.messages import Request, Response, Route


class _Metrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._steps = gateway, PrometheusCollector()
        for name, served in gateway.served.items():
            self._steps.add(served.step, name)

    def collect(self) -> Iterator[Metric]:
        replies = CounterMetricFamily("dagserve_replies", "Replies, by status.", labels=["transport", "status"])
        for (transport, status), count in dict(self._gateway.replies).items():
            replies.add_metric([transport, str(status)], count)
        yield replies
        yield from self._steps.collect()
        yield from prometheus_client.PROCESS_COLLECTOR.collect()

    async def scrape(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self)
        return Response([text], 200, [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")])


def route(gateway: Gateway, path: str) -> Route | None:
    return Route("GET", _Metrics(gateway).scrape) if path == "/metrics" else None
