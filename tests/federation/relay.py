"""A stand-in for the coordinator's port, with its certificate: it records each request, and may answer it."""

import http.client
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from fl5g_coordinator.enrolment import pki
from fl5g_shared.net import Address, free_port
from tests.fleet import QUICK_ROUNDS, Fleet


class Call(NamedTuple):
    path: str
    headers: dict
    body: bytes


def trusting(fleet):
    return ssl.create_default_context(cafile=pki.authority_file(fleet.home))


def request(fleet, path, body=b"", headers=(), method="POST", address=None):
    """Send a path exactly as it is spelt, and give the status and body."""
    connection = http.client.HTTPSConnection(
        *Address.parse(address or fleet.address), context=trusting(fleet)
    )
    try:
        connection.putrequest(method, path, skip_accept_encoding=True)
        for key, value in [*headers, ("content-length", len(body))]:
            connection.putheader(key, value)
        connection.endheaders(body)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Relay(ThreadingHTTPServer):
    def __init__(self, fleet, upstream):
        super().__init__(Address.parse(fleet.address), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pki.certificate_file(fleet.home))
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.fleet, self.upstream, self.calls = fleet, upstream, []
        self.answer = self.pass_on

    def pass_on(self, call):
        headers = [
            (key, value) for key, value in call.headers.items() if key not in ("host", "content-length")
        ]
        try:
            return request(self.fleet, call.path, call.body, headers, address=self.upstream)
        except OSError:
            return 503, b""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {key.lower(): value for key, value in self.headers.items()}
        call = Call(self.path, headers, self.rfile.read(int(headers["content-length"])))
        self.server.calls.append(call)
        status, body = self.server.answer(call)
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def relayed_fleet(folder, config=QUICK_ROUNDS):
    upstream = f"127.0.0.1:{free_port()}"
    fleet = Fleet(folder, config=f'listen = "{upstream}"\n{config}')
    with Relay(fleet, upstream) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            with fleet:
                yield fleet, relay
        finally:
            relay.shutdown()
