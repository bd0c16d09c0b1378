"""Alerts as HTTP POSTs, one EVE record in each."""

import http.client
import ssl
from http import HTTPStatus
from urllib.parse import urlsplit

from fl5g_agent.outputs.settings import WebhookSettings
from fl5g_agent.outputs.sink import Refused, Sink

# These blame the alert. Any other failure blames the server or the settings, which can be put right.
REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class Webhook(Sink):
    """Follows no redirect and uses no proxy, so alerts and tokens reach the configured host alone."""

    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings
        self._url = urlsplit(settings.url)
        self._headers = {"Content-Type": "application/json", "User-Agent": "fl5g"} | settings.headers
        self._tls: ssl.SSLContext | None = None

    def deliver(self, line: bytes) -> None:
        target = (self._url.path or "/") + (f"?{self._url.query}" if self._url.query else "")
        connection = self._connection()
        try:
            connection.request("POST", target, line, self._headers)
            with connection.getresponse() as response:
                status = response.status
        except http.client.HTTPException as error:
            raise OSError(f"no HTTP answer ({type(error).__name__})") from error
        finally:
            connection.close()
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            raise (Refused if status in REFUSALS else OSError)(f"the server answered HTTP {status}")

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "http":
            return http.client.HTTPConnection(self._url.netloc, timeout=self._settings.timeout)
        self._tls = self._tls or ssl.create_default_context(cafile=self._settings.ca_file)
        return http.client.HTTPSConnection(
            self._url.netloc, timeout=self._settings.timeout, context=self._tls
        )
