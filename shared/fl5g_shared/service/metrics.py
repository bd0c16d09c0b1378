"""A Prometheus endpoint for either role. Metrics are read off its status at each scrape."""

import io
import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fl5g_shared.net import metrics_address
from fl5g_shared.service.connections import LimitedListener

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 1 << 16
SCRAPE_SECONDS = 20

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
    with _Server(listener, registry) as server:
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield "{}:{}".format(*server.socket.getsockname())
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


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, registry: CollectorRegistry) -> None:
        super().__init__(("", 0), _Handler.factory(registry), bind_and_activate=False)
        self.socket.close()
        self.socket = self.listener = LimitedListener(listener, "metrics server", MAX_CONNECTIONS)
        self.socket.listen(socket.SOMAXCONN)

    def service_actions(self) -> None:
        self.listener.cut_overdue()


class _Handler(MetricsHandler):
    server: _Server
    rbufsize = 0

    def handle(self) -> None:
        with _Request(self.rfile) as self.rfile, suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        self.server.listener.keep(self.client_address[:2], SCRAPE_SECONDS)
        super().do_GET()


class _Request(io.BufferedReader):
    """Ends after MAX_REQUEST_BYTES. The standard library would hold 6 MB of headers for each connection."""

    _left = MAX_REQUEST_BYTES

    def readline(self, _size: int | None = -1, /) -> bytes:
        line = super().readline(self._left)
        self._left -= len(line)
        return line


class _Scrape(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()
