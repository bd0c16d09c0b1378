"""Structs that hold arrays, as MessagePack behind a format number. For round messages and checkpoints."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fl5g_shared.errors import StateError
from fl5g_shared.formats import Format

_FLOAT = np.dtype("<f4")


def pack(value: object, format_number: int) -> bytes:
    return msgspec.msgpack.encode((format_number, value), enc_hook=_from_array)


def unpack(data: bytes, kind: Any, format_number: int) -> Any:
    """Decode a message, whose two ends must speak the same format.

    A ValueError's text completes a sentence that begins with the data's name.
    """
    found, body = _decode(data, tuple[int, msgspec.Raw])
    if found == format_number:
        return _decode(body, kind)
    older = "this installation" if found > format_number else "the installation that wrote it"
    raise ValueError(f"is in format {found}, and this release uses format {format_number}; upgrade {older}")


def read(path: Path, kind: Any, stored_format: Format[Any]) -> Any:
    """Decode a file of this or any earlier version."""
    try:
        found, body = _decode(path.read_bytes(), tuple[int, Any])
        return _decode(msgspec.msgpack.encode(stored_format.upgrade(body, found, path)), kind)
    except ValueError as error:
        raise StateError(f"{path} {error}") from error


def _decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"is malformed: {error}") from error


def _from_array(array: Any) -> object:
    return array.shape, array.astype(_FLOAT).tobytes()


def _to_array(_: type, packed: Any) -> object:
    shape, values = msgspec.convert(packed, tuple[list[int], bytes])
    return np.frombuffer(values, _FLOAT).reshape(shape)
