"""Who is calling, and whether a request that changes something may be theirs."""

import hmac
import time
from http import HTTPStatus
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from fl5g_coordinator import audit
from fl5g_coordinator.console.tokens import SESSION_SECONDS, Token, TokenStore
from fl5g_coordinator.coordinator import Coordinator


class Caller(NamedTuple):
    token: Token
    session: str = ""  # empty if it sent its token in a header, which no other site can make a browser do

    @property
    def csrf(self) -> str:
        """What its forms must send back."""
        return hmac.digest(self.session.encode(), b"csrf", "sha256").hex()

    def check_csrf(self, sent: object) -> None:
        if self.session and not hmac.compare_digest(str(sent).encode(), self.csrf.encode()):
            raise HTTPException(HTTPStatus.FORBIDDEN, "this form is out of date; load the page again")


class Access:
    def __init__(self, coordinator: Coordinator) -> None:
        self._state_dir = coordinator.state_dir
        self._tokens = TokenStore(coordinator.state_dir)
        # Cookies are not kept apart by port, and two consoles may be reached through one host.
        self._cookie = f"fl5g-{coordinator.identity.federation}"

    def caller(self, request: Request) -> Caller | None:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            token, session = self._tokens.with_secret(secret.strip()), ""
        else:
            session = request.cookies.get(self._cookie, "")
            token = self._tokens.with_session(session, time.time()) if session else None
        return Caller(token, session) if token else None

    def sign_in(self, request: Request, secret: str, response: Response) -> bool:
        if (token := self._tokens.with_secret(secret)) is None:
            return False
        audit.record(self._state_dir, token.name, "sign in", f"from {request.client and request.client.host}")
        response.set_cookie(
            self._cookie,
            self._tokens.open_session(secret, token.role, time.time()),
            max_age=SESSION_SECONDS[token.role],
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )
        return True

    def sign_out(self, caller: Caller, response: Response) -> None:
        self._tokens.close_session(caller.session)
        audit.record(self._state_dir, caller.token.name, "sign out")
        response.delete_cookie(self._cookie)


def check_origin(request: Request) -> None:
    """Refuse what a browser posts from another origin, such as another port of this host."""
    if site := request.headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    else:
        origin = request.headers.get("origin")
        is_ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_ours:
        raise HTTPException(HTTPStatus.FORBIDDEN, "this request came from another site")


def local_path(written: str) -> str:
    """Where to go after signing in: a page of this console, and never another site."""
    plain = written.isascii() and written.isprintable() and "\\" not in written
    return written if plain and written.startswith("/") and not written.startswith("//") else "/"
