"""The console's routes. Every one passes through `Console._answer`, which decides who may call it."""

import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

import msgspec
from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from fl5g_coordinator.console import rendering
from fl5g_coordinator.console.access import Access, Caller, check_origin, local_path
from fl5g_coordinator.console.pages import ROUTES
from fl5g_coordinator.console.visit import Change, Page, Read, Values, Visit, not_found
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.fleet.policy import Conflict
from fl5g_coordinator.gateway.body import read_body
from fl5g_coordinator.gateway.server import ADMIT
from fl5g_shared.cli.command import explain
from fl5g_shared.errors import ConfigError, Fl5gError

MAX_BODY_BYTES, MAX_SIGN_IN_BYTES = 2**22, 2**13
MAX_FIELDS = 50
WORKERS = 4  # they share the interpreter with the gateway
STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
OPEN_FILES = ("console.css", "icon.svg")  # what the sign-in page needs
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}

log = logging.getLogger(__name__)


class Call(NamedTuple):
    """A request from a known caller."""

    request: Request
    caller: Caller
    given: Values


class Console:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._access = coordinator, Access(coordinator)
        self._workers = CapacityLimiter(WORKERS)

    def app(self) -> Starlette:
        routes = [Route("/sign-in", partial(self._guarded, self._sign_in), methods=["POST"])]

        def add(method: str, path: str, handler: Callable[[Call], Response], changes: bool = False) -> None:
            answer = partial(self._answer, handler, changes)
            routes.append(Route(path, partial(self._guarded, answer), methods=[method]))

        for name, media_type in STATIC.items():
            content = (Path(__file__).with_name("static") / name).read_bytes()
            if name in OPEN_FILES:
                routes.append(Route(f"/static/{name}", Response(content, 200, HEADERS, media_type)))
            else:
                add("GET", f"/static/{name}", partial(_file, content, media_type))
        add("GET", "/sign-in", lambda call: RedirectResponse("/", HTTPStatus.SEE_OTHER))
        add("POST", "/sign-out", self._sign_out)
        for route in ROUTES:
            match route:
                case Page():
                    add("GET", route.path, partial(self._page, route))
                case Read():
                    add("GET", f"/api{route.path}", partial(self._json, route.read))
                case Change():
                    add("POST", route.path, partial(self._form, route), changes=True)
                    add("POST", f"/api{route.path}", partial(self._json, route.make), changes=True)

        async def unrouted(request: Request, error: Exception) -> Response:
            return await self._guarded(partial(self._answer, partial(_refuse, error), False), request)

        app = Starlette(routes=routes, exception_handlers={HTTPException: unrouted})
        app.router.redirect_slashes = False
        return app

    async def _guarded(self, answer: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
        try:
            response = await answer(request)
        except HTTPException as error:
            response = self._refusal(request, error.status_code, error.detail)
        except Fl5gError as error:
            response = self._refusal(request, _status_of(error, request), str(error))
        except OSError as error:
            log.error("the console: %s", explain(error))
            response = self._refusal(request, HTTPStatus.SERVICE_UNAVAILABLE, explain(error))
        response.headers.update(HEADERS)
        return response

    async def _answer(self, handler: Callable[[Call], Response], changes: bool, request: Request) -> Response:
        if (caller := await to_thread.run_sync(self._access.caller, request)) is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "")
        request.scope[ADMIT]()
        request.state.caller = caller
        given: Values = dict(request.query_params)
        if request.method == "POST":
            check_origin(request)
            if changes and caller.token.role != "operator":
                raise HTTPException(HTTPStatus.FORBIDDEN, "a viewer changes nothing; use an operator's token")
            if changes and given:
                raise ConfigError("a change takes its fields in the body, and not in the address")
            given = _decoded(await read_body(request, MAX_BODY_BYTES), _is_api(request))
            caller.check_csrf(given.pop("csrf", ""))
        return await to_thread.run_sync(handler, Call(request, caller, given), limiter=self._workers)

    async def _sign_in(self, request: Request) -> Response:
        check_origin(request)
        given = _decoded(await read_body(request, MAX_SIGN_IN_BYTES), as_json=False)
        request.state.then = local_path(given.get("then", "/"))
        response = RedirectResponse(request.state.then, HTTPStatus.SEE_OTHER)
        if not await to_thread.run_sync(
            self._access.sign_in, request, given.get("token", "").strip(), response
        ):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "That token is not known, or has been revoked.")
        request.scope[ADMIT]()
        return response

    def _sign_out(self, call: Call) -> Response:
        response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
        self._access.sign_out(call.caller, response)
        return response

    def _page(self, page: Page, call: Call) -> Response:
        return self._html(call.request, page.template, page.read(self._visit(call)))

    def _json(self, handler: Callable[[Visit], object], call: Call) -> Response:
        return Response(msgspec.json.encode(handler(self._visit(call))), media_type="application/json")

    def _form(self, change: Change, call: Call) -> Response:
        change.make(self._visit(call))
        named = call.given | call.request.path_params
        parts = defaultdict(str, {name: quote(value, safe="") for name, value in named.items()})
        return RedirectResponse(change.then.format_map(parts), HTTPStatus.SEE_OTHER)

    def _visit(self, call: Call) -> Visit:
        return Visit(self._coordinator, call.caller.token, call.request.path_params, call.given, time.time())

    def _refusal(self, request: Request, status: int, message: str) -> Response:
        unknown = status == HTTPStatus.UNAUTHORIZED
        if _is_api(request):
            body = msgspec.json.encode({"error": message or "send a token, as `Authorization: Bearer TOKEN`"})
            response = Response(body, media_type="application/json")
        elif unknown or not hasattr(request.state, "caller"):
            asked = f"{quote(request.scope['path'])}?{request.scope['query_string'].decode('latin-1')}"
            then = getattr(request.state, "then", asked.rstrip("?") if request.method == "GET" else "/")
            response = HTMLResponse(rendering.render("sign_in", {"message": message, "then": then}))
        else:
            response = self._html(request, "error", {"title": HTTPStatus(status).phrase, "message": message})
        response.status_code = status
        if unknown:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _html(self, request: Request, template: str, values: Values) -> Response:
        caller: Caller = request.state.caller
        common = {
            "user": caller.token,
            "csrf": caller.csrf,
            "may_change": caller.token.role == "operator",
            "federation": self._coordinator.identity.federation,
            "query": dict(request.query_params),
            "now": time.time(),
        }
        return HTMLResponse(rendering.render(template, common | values))


def _status_of(error: Fl5gError, request: Request) -> HTTPStatus:
    if isinstance(error, ConfigError) and not isinstance(error, Conflict):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.CONFLICT if request.method == "POST" else HTTPStatus.SERVICE_UNAVAILABLE


def _is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))


def _decoded(body: bytes, as_json: bool) -> Values:
    try:
        if as_json:
            return msgspec.json.decode(body or b"{}", type=Values)
        fields = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)
        return {name: value.replace("\r\n", "\n") for name, value in fields}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ConfigError(f"the body is not {'a JSON object' if as_json else 'a form'}: {error}") from error


def _file(content: bytes, media_type: str, call: Call) -> Response:
    return Response(content, media_type=media_type)


def _refuse(error: Exception, call: Call) -> Response:
    assert isinstance(error, HTTPException)
    raise not_found("there is no such page") if error.status_code == HTTPStatus.NOT_FOUND else error
