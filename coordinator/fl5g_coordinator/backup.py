"""A coordinator's whole state as one file, and back."""

import gzip
import io
import logging
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fl5g_coordinator import audit
from fl5g_coordinator.console import tokens
from fl5g_coordinator.enrolment import pki, registry
from fl5g_coordinator.enrolment.bulk_kits import BulkKits, KitRecord
from fl5g_coordinator.fleet import policy
from fl5g_coordinator.fleet.incidents import INCIDENTS
from fl5g_coordinator.schedule import SCHEDULE_FILE, ScheduleState
from fl5g_coordinator.training.history import read_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.database import Damaged, Database
from fl5g_shared.errors import StateError
from fl5g_shared.files import write_atomically
from fl5g_shared.formats import Format

# 2 may hold files that a reader of 1 would refuse, and 3 secrets that a reader of 2 would bring back unasked.
FORMAT = Format[dict[str, bytes]]([lambda files: files] * 2)
MAX_BYTES = 2**28
MAX_FILES = 10_000
MAX_DEPTH = 20
MAX_HEADER_BYTES = 2**13  # of tar's own, for each file
TRANSIENT = ("lock", "control.sock", "scratch", "lost+found")
DATABASES = (audit.AUDIT, tokens.ACCESS)

_JOURNALS = {database.name + ending for database in DATABASES for ending in ("-wal", "-shm", "-journal")}
_FORMAT_HEADER = "FL5G.format"
_KNOWN_HEADERS = {_FORMAT_HEADER, "path", "hdrcharset"}
_LIMITS = f"{MAX_BYTES >> 20} MB or {MAX_FILES:,} files"
_UNREADABLE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, LookupError, ValueError)

log = logging.getLogger(__name__)


class Restored(NamedTuple):
    version: int  # under which the backup's model is now the global model
    closed_kits: list[str]
    revoked_tokens: list[str]


def pack(state_dir: Path) -> bytes:
    """A .tar.gz of every file but the transient ones, once they have been checked. It holds the keys."""
    pki.identity(state_dir)
    with ExitStack() as locks:
        locks.enter_context(ModelStore(state_dir).locked())
        locks.enter_context(registry.StationRegistry(state_dir).locked())
        if (state_dir / policy.FOLDER).exists():
            locks.enter_context(policy.PolicyStore(state_dir).locked())
        try:
            _check_essentials(state_dir)
            pki.check_certificate(state_dir)
            for check in _other_checks(state_dir):
                check()
        except StateError as error:
            raise StateError(f"no backup was written: {error}") from error
        files = {name: _content(state_dir, name) for name in _names(state_dir)}
    packed, headers = io.BytesIO(), {_FORMAT_HEADER: str(FORMAT.version)}
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, pax_headers=headers) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o600
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def unpack(backup: Path) -> dict[str, bytes]:
    """The files in a backup, once all of it has been read."""
    files: dict[str, bytes] = {}
    size = 0
    try:
        with _TarStream(backup) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            version = FORMAT.check(int(archive.pax_headers[_FORMAT_HEADER]), backup)
            for member in archive:
                if member.name in files or not _is_plain(member):
                    raise ValueError(f"it holds {member.name!r}")
                size += member.size
                if size > MAX_BYTES or len(files) == MAX_FILES:
                    raise StateError(f"{backup} unpacks to over {_LIMITS}, which no backup does")
                files[member.name] = stream.content(member.size)
            stream.finish()
        if pki.IDENTITY not in files:
            raise ValueError("it names no federation")
    except _UNREADABLE as error:
        raise StateError(f"{backup} is damaged, or is not from `fl5g-coordinator backup`: {error}") from error
    return FORMAT.upgrade(files, version, backup)


def restore(
    files: dict[str, bytes], state_dir: Path, admitted: Collection[str] | None, keep_tokens: bool
) -> Restored:
    """Stations that are not `admitted` are left pending; None admits all. The identity is written last."""
    pki.require_vacant(state_dir)
    (scratch := state_dir / "scratch").mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as trial:
        files = _checked(files, Path(trial))
        known = registry.StationRegistry(Path(trial))
        names = [*known.stations(), *known.pending()] if admitted is None else admitted
        known.check_known(names)
    _write({name: files[name] for name in files.keys() - {pki.IDENTITY}}, state_dir)
    stations = registry.StationRegistry(state_dir)
    stations.suspend_all()
    stations.admit(names)
    set_aside_damaged(state_dir)
    closed = BulkKits(state_dir, stations).close_restored(time.time())
    revoked = tokens.TokenStore(state_dir).restored(keep_tokens)
    version = ModelStore(state_dir).restored()
    write_atomically(state_dir / pki.IDENTITY, files[pki.IDENTITY])
    return Restored(version, closed, revoked)


def set_aside_damaged(state_dir: Path) -> None:
    for database in DATABASES:
        try:
            _check_database(database, state_dir)
        except Damaged:
            log.warning("%s", database.set_aside(state_dir))


def _content(state_dir: Path, name: str) -> bytes:
    """A database may be in use, with its latest changes in its journal, so SQLite reads it."""
    for database in DATABASES:
        if database.name == name:
            with database.reading(state_dir) as connection:
                return connection.serialize()
    return (state_dir / name).read_bytes()


def _names(state_dir: Path) -> list[str]:
    """What goes into a backup.

    Incidents do not, as stations send them again; nor earlier backups, or each would double in size.
    """
    sizes: dict[str, int] = {}
    folders = [state_dir]
    while folders:
        for path in folders.pop().iterdir():
            name = str(path.relative_to(state_dir))
            if _is_transient(name) or name in _JOURNALS or name.startswith(INCIDENTS.name):
                continue
            if name.count("/") > MAX_DEPTH:
                raise StateError(f"no backup was written: {path} is over {MAX_DEPTH} folders deep")
            if path.is_dir():
                folders.append(path)
            elif path.is_file() and not _is_backup(path):
                sizes[name] = path.stat().st_size
    if sum(sizes.values()) > MAX_BYTES or len(sizes) > MAX_FILES:
        raise StateError(
            f"no backup was written: {state_dir} holds over {_LIMITS}, and "
            f"{max(sizes, key=sizes.__getitem__)} is the largest; move out what is not the coordinator's"
        )
    return sorted(sizes)


def _is_transient(name: str) -> bool:
    """A name that starts with a dot is a file that is still being written."""
    parts = name.split("/")
    return parts[0] in TRANSIENT or any(part.startswith(".") for part in parts)


def _is_backup(path: Path) -> bool:
    try:
        with _TarStream(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            return _FORMAT_HEADER in archive.pax_headers
    except _UNREADABLE:
        return False


def _is_plain(member: tarfile.TarInfo) -> bool:
    """Whether `pack` could write it. An absolute name has an empty part, and `..` starts with a dot."""
    parts = member.name.split("/")
    named_well = all(parts) and len(parts) <= MAX_DEPTH + 1 and "\0" not in member.name
    simple = member.type == tarfile.REGTYPE and member.pax_headers.keys() <= _KNOWN_HEADERS
    return named_well and simple and member.size >= 0 and not _is_transient(member.name)


class _TarStream(gzip.GzipFile):
    """Bounds what tarfile reads: it would take in a header of any size that the file claims."""

    _allowance = MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self._allowance:
            raise ValueError("a file's header is too long")
        self._allowance -= size
        return super().read(size)

    def content(self, size: int) -> bytes:
        self._allowance = MAX_HEADER_BYTES
        return super().read(size)

    def finish(self) -> None:
        """Read tar's padding, and so reach gzip's checksum."""
        super().read(2 * tarfile.RECORDSIZE)
        if super().read(1):
            raise ValueError("it goes on after its last file")


def _checked(files: dict[str, bytes], trial: Path) -> dict[str, bytes]:
    """Try the files in a folder of their own. Small damage only warns: a backup may be all that is left."""

    def in_backup(error: Exception) -> str:
        return str(error).replace(f"{trial}/", "the backup's ")

    try:
        _write(files, trial)
        _check_essentials(trial)
    except (StateError, OSError) as error:
        raise StateError(f"nothing was restored: {in_backup(error)}") from error
    for check in _other_checks(trial):
        try:
            check()
        except StateError as error:
            log.warning("%s", in_backup(error))
    try:
        pki.check_certificate(trial)
    except (StateError, FileNotFoundError):
        log.warning("the gateway's certificate in the backup is damaged, so it gets a new one")
        pki.renew(trial)
    certificate = pki.certificate_file(trial)
    return files | {str(certificate.relative_to(trial)): certificate.read_bytes()}


def _check_essentials(state_dir: Path) -> None:
    """What a federation cannot do without."""
    pki.identity(state_dir)
    pki.authority(state_dir)
    ModelStore(state_dir).global_model()


def _other_checks(state_dir: Path) -> Iterator[Callable[[], object]]:
    yield from ModelStore(state_dir).checks()
    for suffix in (registry.ADMITTED, registry.PENDING):
        for path in sorted((state_dir / registry.FOLDER).glob(f"*{suffix}")):
            yield partial(registry.Enrolment.read, path)
    for path in BulkKits(state_dir, registry.StationRegistry(state_dir)).files():
        yield partial(KitRecord.read, path)
    for database in DATABASES:
        yield partial(_check_database, database, state_dir)
    yield partial(read_history, state_dir)
    yield policy.PolicyStore(state_dir).current
    if (schedule := state_dir / SCHEDULE_FILE).exists():
        yield partial(ScheduleState.read, schedule)


def _check_database(database: Database, state_dir: Path) -> None:
    with database.reading(state_dir) as connection:
        database.check(connection, state_dir)


def _write(files: dict[str, bytes], state_dir: Path) -> None:
    (state_dir / registry.FOLDER).mkdir(mode=0o700, exist_ok=True)
    for name in _JOURNALS:  # SQLite would apply one that was left there to the restored database
        (state_dir / name).unlink(missing_ok=True)
    for name, content in files.items():
        for folder in reversed(Path(name).parents):
            (state_dir / folder).mkdir(mode=0o700, exist_ok=True)
        write_atomically(state_dir / name, content)
