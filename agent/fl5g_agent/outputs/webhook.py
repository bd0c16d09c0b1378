"""Alerts as HTTP POSTs, one EVE record in each."""

import http.client
import ssl
import time
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from urllib.parse import urlsplit

from fl5g_agent.outputs import BusyError, Output, RefusedError
from fl5g_agent.settings import WebhookSettings

# These may be about one alert alone, so the next is tried. Any other failure would meet the next one too.
REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class Webhook(Output):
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
                status, retry_after = response.status, response.getheader("Retry-After", "")
        except http.client.HTTPException as error:
            raise OSError(f"no HTTP answer ({type(error).__name__})") from error
        finally:
            connection.close()
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            answer = f"the server answered HTTP {status}"
            raise (
                RefusedError(answer)
                if status in REFUSALS
                else BusyError(answer, _seconds(retry_after.strip()))
            )

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "http":
            return http.client.HTTPConnection(self._url.netloc, timeout=self._settings.timeout)
        self._tls = self._tls or ssl.create_default_context(cafile=self._settings.ca_file)
        return http.client.HTTPSConnection(
            self._url.netloc, timeout=self._settings.timeout, context=self._tls
        )


def _seconds(retry_after: str) -> float:
    """The header holds a number of seconds or a date. Anything else asks for no wait."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else 0
    except (ValueError, OverflowError):
        return 0
