"""The stations' port. It passes their Fleet API calls to the SuperLink, and answers check-ins and syncs.

The SuperLink serves its unauthenticated Control API beside the Fleet API. No part of a request's own path is
passed on: a call is looked up in FLEET_CALLS, and the address upstream is built from the entry.
"""

import asyncio
import base64
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

import httpx
import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.gateway.body import read_body, read_json
from fl5g_coordinator.gateway.joining import Joining
from fl5g_coordinator.gateway.server import ADMIT
from fl5g_coordinator.link.superlink import poll_period
from fl5g_shared.errors import StateError
from fl5g_shared.federation import check_in, flower, messages, sync

FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
MAX_BODY_BYTES = messages.MAX_MESSAGE_BYTES + 2**16
LONG_POLL_SECONDS = 8.0
UPSTREAM_TIMEOUT = 20
UPSTREAM_CONNECTIONS = 256
UPSTREAM_KEEP_ALIVE = 4  # the SuperLink closes an idle connection after 5 s
NOT_ENROLLED = "this station is not enrolled, or has been revoked"

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._storing = (
            asyncio.Lock()
        )  # so that waiting for the disk takes one of the pool's threads, not all
        self._upstream = httpx.AsyncClient(
            verify=coordinator.supervisor.tls.context,
            timeout=UPSTREAM_TIMEOUT,
            limits=httpx.Limits(max_connections=UPSTREAM_CONNECTIONS, keepalive_expiry=UPSTREAM_KEEP_ALIVE),
        )

    def app(self) -> Starlette:
        fleet_api = [
            Route(f"/v1/fleet/{call}", partial(self._forward, call), methods=["POST"]) for call in FLEET_CALLS
        ]
        station_api = [
            Route(sync.PATH, self._sync, methods=["POST"]),
            Route(check_in.PATH, self._check_in, methods=["GET", "POST"]),
            Joining(self._coordinator.state_dir, self._coordinator.registry).route(),
        ]
        app = Starlette(routes=[*station_api, *fleet_api])
        app.router.redirect_slashes = False
        return app

    async def _check_in(self, request: Request) -> Response:
        """A GET only asks for the reply, as a test of the connection."""
        name = self._token_holder(request)
        if request.method == "POST":
            self._coordinator.checked_in(name, await read_json(request, check_in.CheckIn, check_in.MAX_BYTES))
        return _encoded(self._coordinator.answer(name))

    async def _sync(self, request: Request) -> Response:
        name, fleet = self._token_holder(request), self._coordinator.fleet
        told = await read_json(request, sync.SyncRequest, sync.MAX_BYTES)
        try:
            if fleet.has_news(name, told):
                async with self._storing:
                    await run_in_threadpool(fleet.store, name, told)
        except (StateError, OSError) as error:
            self._coordinator.record_error(error)
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE) from error
        return _encoded(fleet.answer(name, told))

    def _token_holder(self, request: Request) -> str:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if (name := self._coordinator.registry.with_token(token)) is None:
            if self._coordinator.registry.is_pending(token):
                raise HTTPException(
                    HTTPStatus.FORBIDDEN, "this station has yet to be admitted after a restore"
                )
            raise HTTPException(HTTPStatus.UNAUTHORIZED, NOT_ENROLLED)
        request.scope[ADMIT]()
        return name

    async def _forward(self, call: str, request: Request) -> Response:
        """The SuperLink checks that the caller holds the key that it names."""
        name, public_key = self._caller(request)
        request.scope[ADMIT]()
        body = await read_body(request, MAX_BODY_BYTES)
        if (link := self._coordinator.supervisor.link) is None:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE)
        headers = [(key, value) for key, value in request.headers.raw if _is_forwarded(key)]

        async def send(call: str = call, body: bytes = body) -> httpx.Response:
            return await self._upstream.post(f"{link.url}/v1/fleet/{call}", content=body, headers=headers)

        try:
            reply = await (self._await_message(request, send) if call == "pull-messages" else send())
            if call == "activate-node" and reply.status_code == HTTPStatus.PRECONDITION_FAILED:
                # The signature was good. Either the key has no node yet, or its SuperNode was killed, and
                # Flower would count it as online, and refuse its successor, for a minute more.
                if node := await run_in_threadpool(link.control.register, public_key):
                    await send("deactivate-node", flower.deactivation(node))
                reply = await send()
        except httpx.HTTPError as error:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE) from error
        self._caller(request)  # it may have been revoked meanwhile
        if reply.is_server_error:  # a SuperNode retries a 503, but after a 500 it neither works nor exits
            log.warning("the SuperLink answered %s's %s with %d", name, call, reply.status_code)
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE)
        if reply.is_success:
            self._record_call(name, call, body, reply.content)
        return Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))

    async def _await_message(
        self, request: Request, send: Callable[[], Awaitable[httpx.Response]]
    ) -> httpx.Response:
        """Told that there is no message, a SuperNode sleeps for 3 s. During a run, hold its request open."""
        end = time.monotonic() + LONG_POLL_SECONDS
        while True:
            reply = await send()
            if reply.content or self._coordinator.supervisor.run is None or time.monotonic() > end:
                return reply
            await asyncio.sleep(poll_period(len(self._coordinator.registry.stations())))
            if await request.is_disconnected():
                return reply

    def _caller(self, request: Request) -> tuple[str, str]:
        public_key = _named_key(request)
        if (name := self._coordinator.registry.with_key(public_key)) is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, NOT_ENROLLED)
        return name, public_key

    def _record_call(self, name: str, call: str, sent: bytes, received: bytes) -> None:
        connection = self._coordinator.connection(name)
        connection.bytes_in += len(sent)
        connection.bytes_out += len(received)
        if call == "pull-messages":
            connection.asked, connection.working = time.monotonic(), bool(received)
        elif call == "deactivate-node":
            connection.disconnect()


def _is_forwarded(header: bytes) -> bool:
    return header.startswith(b"flwr-") or header in (b"content-type", b"accept")


def _named_key(request: Request) -> str:
    """The key must be named once, so that the SuperLink checks the very key that is looked up here."""
    try:
        [named] = request.headers.getlist("flwr-public-key")
        return base64.b64decode(named, validate=True).decode()
    except ValueError:
        return ""


def _encoded(reply: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(reply), media_type="application/json")
