"""A Prometheus endpoint for either role. Metrics are read off its status at each scrape."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fl5g_shared.process.ports import metrics_address

Values = float | Mapping[str, float | None] | None
log = logging.getLogger(__name__)


def counter(name: str, meaning: str, values: Values, by: str = "") -> Metric:
    """One value, or a value for each value of the label `by`. None is left out."""
    return _filled(CounterMetricFamily(name, meaning, labels=[by] if by else []), values)


def gauge(name: str, meaning: str, values: Values, by: str = "") -> Metric:
    return _filled(GaugeMetricFamily(name, meaning, labels=[by] if by else []), values)


@contextmanager
def serve(listen: str | socket.socket, collect: Callable[[], Iterable[Metric]]) -> Iterator[str | None]:
    """Serve on HOST:PORT or on a listening socket, and give the address. It is None when "" or busy."""
    listener = _listener(listen) if isinstance(listen, str) else listen
    if listener is None:
        yield None
        return
    registry = CollectorRegistry()
    registry.register(_Scrape(collect))
    handler = MetricsHandler.factory(registry)
    handler.timeout = 10  # type: ignore[attr-defined]
    with ThreadingHTTPServer(("", 0), handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield "{}:{}".format(*listener.getsockname())
        finally:
            server.shutdown()


def _listener(written: str) -> socket.socket | None:
    if not (address := metrics_address(written)):
        return None
    try:
        return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    except OSError as error:
        log.warning("no metrics are served: %s", error)
        return None


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    labelled = (
        [([key], one) for key, one in values.items()] if isinstance(values, Mapping) else [([], values)]
    )
    for labels, value in labelled:
        if value is not None:
            family.add_metric(labels, value)
    return family


class _Scrape(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()
