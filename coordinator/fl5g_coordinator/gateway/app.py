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
from fl5g_coordinator.gateway.upstream import Reply, Unreachable, Upstream
from fl5g_shared.federation import check_in, flower, messages, sync

FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
MAX_BODY_BYTES = messages.MAX_MESSAGE_BYTES + 2**16
LONG_POLL_SECONDS = 8.0
IDLE_POLL_SECONDS = 0.04  # between runs, for each station enrolled: only a large fleet needs slowing
NOT_ENROLLED = "this station is not enrolled, or has been revoked"

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._storing = asyncio.Lock()  # waiting for the disk takes one of the pool's threads, not all
        self._upstream = Upstream(coordinator.supervisor.tls.context)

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
        if fleet.has_news(name, told):
            async with self._storing:
                await run_in_threadpool(fleet.store, name, told)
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

        async def send(call: str = call, body: bytes = body) -> Reply:
            reply = await self._upstream.post(link.address, f"/v1/fleet/{call}", headers, body)
            if reply.is_success:
                self._record_call(name, call, body, reply.body)
            return reply

        try:
            reply = await (self._await_message(request, send) if call == "pull-messages" else send())
            if call == "activate-node" and reply.status == HTTPStatus.PRECONDITION_FAILED:
                # The signature was good. Either the key has no node yet, or its SuperNode was killed, and
                # Flower would count it as online, and refuse its successor, for a minute more.
                if node := await run_in_threadpool(link.control.register, public_key):
                    await send("deactivate-node", flower.deactivation(node))
                reply = await send()
        except (Unreachable, httpx.HTTPError) as error:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE) from error
        self._caller(request)  # it may have been revoked meanwhile
        if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            # A SuperNode retries a 503, but after a 500 it neither works nor exits.
            log.warning("the SuperLink answered %s's %s with %d", name, call, reply.status)
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(reply.body, reply.status, media_type=reply.content_type)

    async def _await_message(self, request: Request, send: Callable[[], Awaitable[Reply]]) -> Reply:
        """Told that there is no message, a SuperNode asks again in 3 s. Hold its request open instead."""
        supervisor = self._coordinator.supervisor
        idle = IDLE_POLL_SECONDS * len(self._coordinator.registry.stations())
        seconds = LONG_POLL_SECONDS if supervisor.run else min(idle, LONG_POLL_SECONDS)
        notices, end = supervisor.notices, asyncio.get_running_loop().time() + seconds
        while True:
            pushed = notices.pushed
            reply = await send()
            if reply.body or not await notices.wait(pushed, end) or await request.is_disconnected():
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
            if connection.working:  # a SuperNode asks for the next message once it has uploaded its reply
                self._coordinator.supervisor.notices.replied(name)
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
