"""The gateway's route for stations that enrol themselves with a bulk kit."""

import asyncio
import logging
import time
from http import HTTPStatus
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fl5g_coordinator import audit
from fl5g_coordinator.enrolment.bulk_kits import BulkKits, Refused
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.gateway.body import read_json
from fl5g_coordinator.gateway.server import ADMIT
from fl5g_shared.errors import StateError
from fl5g_shared.federation import join, keys

log = logging.getLogger(__name__)


class Joining:
    def __init__(self, state_dir: Path, registry: StationRegistry) -> None:
        self._state_dir, self._kits = state_dir, BulkKits(state_dir, registry)
        self._turn = asyncio.Lock()  # so that waiting joins do not hold every thread of the pool

    def route(self) -> Route:
        return Route(join.PATH, self._serve, methods=["POST"])

    async def _serve(self, request: Request) -> Response:
        secret = request.headers.get("authorization", "").removeprefix("Bearer ")
        refusal = HTTPStatus.UNAUTHORIZED
        try:
            record = await run_in_threadpool(self._kits.with_secret, secret)
            refusal = HTTPStatus.FORBIDDEN
            if record.state(time.time()) == "open":  # with any other, the caller has a stranger's limits
                request.scope[ADMIT]()
            asked = await read_json(request, join.JoinRequest, join.MAX_BYTES)
            if not keys.is_public_key(asked.public_key):
                raise HTTPException(HTTPStatus.BAD_REQUEST, "the public key is not a P-384 key in PEM")
            async with self._turn:
                await run_in_threadpool(self._enrol, secret, asked, request.client and request.client.host)
        except Refused as error:
            raise HTTPException(refusal, str(error)) from error
        except (StateError, OSError) as error:
            log.error("a station could not join: %s", error)
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE, "it cannot read or write its records, and its log says why"
            ) from error
        return Response(status_code=HTTPStatus.NO_CONTENT)

    def _enrol(self, secret: str, asked: join.JoinRequest, peer: str | None) -> None:
        if self._kits.join(secret, asked, time.time()):
            kit = f"kit {join.kit_id(secret)}"
            log.info("%s has joined with %s", asked.name, kit)
            try:
                audit.record(self._state_dir, kit, "join", f"{asked.name}, from {peer}")
            except (StateError, OSError) as error:
                log.error("the join of %s is not in the audit log: %s", asked.name, error)
