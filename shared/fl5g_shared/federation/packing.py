"""Structs that hold arrays, as MessagePack behind a format number. For round messages and checkpoints."""

from typing import Any

import msgspec
import numpy as np

_FLOAT = np.dtype("<f4")


def pack(value: object, format_number: int) -> bytes:
    return msgspec.msgpack.encode((format_number, value), enc_hook=_from_array)


def unpack(data: bytes, kind: Any, format_number: int) -> Any:
    """Decode and validate. A ValueError's text completes a sentence that begins with the data's name."""
    try:
        found, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if found == format_number:
            return msgspec.msgpack.decode(body, type=kind, dec_hook=_to_array)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"is malformed: {error}") from error
    older = "this installation" if found > format_number else "the installation that wrote it"
    raise ValueError(f"is in format {found}, and this release uses format {format_number}; upgrade {older}")


def _from_array(array: Any) -> object:
    return array.shape, array.astype(_FLOAT).tobytes()


def _to_array(_: type, packed: Any) -> object:
    shape, values = msgspec.convert(packed, tuple[list[int], bytes])
    return np.frombuffer(values, _FLOAT).reshape(shape)
