"""A coordinator's whole state as one file, and back."""

import gzip
import io
import re
import tarfile
import zlib
from pathlib import Path

from fl5g_coordinator.enrolment import roster, trust
from fl5g_coordinator.learning.ledger import LEDGER_FILE
from fl5g_coordinator.learning.model_store import ModelStore
from fl5g_shared.errors import StateError
from fl5g_shared.process.state import write_atomically

FORMAT = 1
MAX_BYTES = 2**30
FOLDERS = (trust.FOLDER, roster.FOLDER, "models")

_FORMAT_HEADER = "FL5G.format"
_MEMBER = re.compile(rf"({'|'.join(FOLDERS)})/\w[\w.-]*|{re.escape(LEDGER_FILE)}|{re.escape(trust.IDENTITY)}")


def pack(state_dir: Path) -> bytes:
    """A .tar.gz. It holds the authority's key."""
    trust.identity(state_dir)
    packed = io.BytesIO()
    with (
        ModelStore(state_dir).locked(),
        tarfile.open(
            fileobj=packed, mode="w:gz", compresslevel=1, pax_headers={_FORMAT_HEADER: str(FORMAT)}
        ) as archive,
    ):
        for path in sorted([*state_dir.glob("*"), *state_dir.glob("*/*")]):
            if _MEMBER.fullmatch(name := str(path.relative_to(state_dir))):
                content = path.read_bytes()
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(content), 0o600
                archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def unpack(backup: Path) -> dict[str, bytes]:
    """The files in a backup, once all of it has been read and checked."""
    try:
        with gzip.open(backup) as file:
            plain = file.read(MAX_BYTES)
            if file.read(1):
                raise StateError(f"{backup} unpacks to over {MAX_BYTES >> 20} MB, which no backup does")
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as archive:
            if int(archive.pax_headers[_FORMAT_HEADER]) > FORMAT:
                raise StateError(f"{backup} was made by a newer release of fl5g; upgrade this one")
            files = {member.name: _content(archive, member) for member in archive}
        if trust.IDENTITY not in files:
            raise ValueError("it names no federation")
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise StateError(f"{backup} is damaged, or is not from `fl5g-coordinator backup`: {error}") from error
    return files


def restore(files: dict[str, bytes], state_dir: Path) -> int:
    """Give the version under which the backup's model leads again. The identity is written last."""
    trust.require_vacant(state_dir)
    for folder in FOLDERS:
        (state_dir / folder).mkdir(mode=0o700, exist_ok=True)
    for name in files.keys() - {trust.IDENTITY}:
        write_atomically(state_dir / name, files[name])
    version = ModelStore(state_dir).restored()
    write_atomically(state_dir / trust.IDENTITY, files[trust.IDENTITY])
    return version


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member) if member.isfile() and _MEMBER.fullmatch(member.name) else None
    if file is None:
        raise ValueError(f"it holds {member.name!r}")
    return file.read()
