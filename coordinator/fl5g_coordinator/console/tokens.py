"""The console's tokens, and the browser sessions that were opened with them.

Both are 256 random bits, so SHA-256 is enough to keep them. Nothing is cached: a revocation counts at once.
"""

import secrets
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fl5g_shared.cli.config import checked_name
from fl5g_shared.database import Database
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.join import digest

Role = Literal["viewer", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)
SESSION_SECONDS: dict[Role, int] = {"viewer": 90 * 86400, "operator": 12 * 3600}
MAX_SESSIONS = 100  # for each token; a further one ends the oldest

ACCESS = Database(
    "access.db",
    """CREATE TABLE IF NOT EXISTS tokens (name TEXT PRIMARY KEY, role TEXT, made REAL, digest TEXT UNIQUE);
    CREATE TABLE IF NOT EXISTS sessions (digest TEXT PRIMARY KEY, name TEXT, expires REAL)""",
)


class Token(NamedTuple):
    name: str
    role: Role
    made: float


class TokenStore:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir

    def add(self, name: str, role: Role, now: float) -> str:
        """Return the secret, which cannot be had again."""
        secret, name = f"fl5g_{secrets.token_hex(32)}", checked_name(name)
        with ACCESS.writing(self._state_dir) as db:
            row = name, role, now, digest(secret)
            if not db.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?)", row).rowcount:
                raise ConfigError(
                    f"there is already a token {name}; for a new one, `fl5g-coordinator token revoke {name}`"
                )
        return secret

    def revoke(self, name: str) -> None:
        if checked_name(name) not in (names := [token.name for token in self.tokens()]):
            raise ConfigError(f"no token is named {name}; there are: {', '.join(names) or 'none'}")
        with ACCESS.writing(self._state_dir) as db:
            db.execute("DELETE FROM tokens WHERE name = ?", (name,))
            db.execute("DELETE FROM sessions WHERE name = ?", (name,))

    def restored(self, keep_tokens: bool) -> list[str]:
        """A backup cannot know what has been revoked since. Returns the tokens that are revoked for that."""
        revoked = [] if keep_tokens else [token.name for token in self.tokens()]
        with ACCESS.writing(self._state_dir) as db:
            db.executemany("DELETE FROM tokens WHERE name = ?", zip(revoked))
            db.execute("DELETE FROM sessions")
        return revoked

    def tokens(self) -> list[Token]:
        return self._select("ORDER BY name")

    def with_secret(self, secret: str) -> Token | None:
        return next(iter(self._select("WHERE digest = ?", digest(secret))), None)

    def with_session(self, session: str, now: float) -> Token | None:
        clause = "JOIN sessions USING (name) WHERE sessions.digest = ? AND expires > ?"
        return next(iter(self._select(clause, digest(session), now)), None)

    def open_session(self, secret: str, role: Role, now: float) -> str:
        session = secrets.token_hex(32)
        with ACCESS.writing(self._state_dir) as db:
            db.execute(  # by the secret, as the token may have been revoked or replaced meanwhile
                "INSERT INTO sessions SELECT ?, name, ? FROM tokens WHERE digest = ?",
                (digest(session), now + SESSION_SECONDS[role], digest(secret)),
            )
            db.execute(
                """DELETE FROM sessions WHERE expires <= ? OR digest IN (
                    SELECT sessions.digest FROM sessions JOIN tokens USING (name) WHERE tokens.digest = ?
                    ORDER BY expires DESC LIMIT -1 OFFSET ?)""",
                (now, digest(secret), MAX_SESSIONS),
            )
        return session

    def close_session(self, session: str) -> None:
        with ACCESS.writing(self._state_dir) as db:
            db.execute("DELETE FROM sessions WHERE digest = ?", (digest(session),))

    def _select(self, clause: str, *values: object) -> list[Token]:
        with ACCESS.reading(self._state_dir) as db:
            return [
                Token(*row) for row in db.execute(f"SELECT name, role, made FROM tokens {clause}", values)
            ]
