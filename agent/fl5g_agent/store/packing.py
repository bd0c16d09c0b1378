"""A sample as bytes: a checksum, a length, and an Arrow IPC stream compressed with Zstandard.

The format's version is in the stream's metadata; a stream without one is of version 1. Stored flows were
checked when they arrived, and are not checked again: a stricter release must not lose them.
"""

import struct
import zlib

import numpy as np
import pyarrow as pa

from fl5g_agent.store.database import Damaged
from fl5g_agent.store.sampling import Sample
from fl5g_shared.errors import FormatError
from fl5g_shared.flows import ADDRESSES, CODES, NUMBERS, Flows
from fl5g_shared.formats import Format
from fl5g_shared.vocabulary import cause_code, class_code, proto_code, state_code
from fl5g_shared.wire import to_ipc

FORMAT: Format[pa.RecordBatch] = Format()

_VERSION_KEY = b"fl5g.format"
_CHECKSUM, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_EXTRA = ("Arrived", "Ticket")


def pack(sample: Sample) -> bytes:
    batch = sample.flows.to_arrow()
    for name, values in zip(_EXTRA, (sample.arrived, sample.ticket), strict=True):
        batch = batch.append_column(name, pa.array(values))
    plain = to_ipc(batch.replace_schema_metadata({_VERSION_KEY: str(FORMAT.version)}))
    body: bytes = _LENGTH.pack(plain.size) + pa.compress(plain, "zstd", asbytes=True)
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def unpack(packed: bytes) -> Sample:
    body = memoryview(packed)[_CHECKSUM.size :]
    if not body or _CHECKSUM.pack(zlib.crc32(body)) != packed[: _CHECKSUM.size]:
        raise Damaged("stored flows fail their checksum")
    try:
        plain = pa.decompress(body[_LENGTH.size :], _LENGTH.unpack_from(body)[0], "zstd")
        batch = pa.ipc.open_stream(plain).read_next_batch()
        version = int((batch.schema.metadata or {}).get(_VERSION_KEY, 1))
        return _sample(FORMAT.upgrade(batch, version, "a batch of stored flows"))
    except (pa.ArrowException, OSError, KeyError, ValueError, struct.error) as error:
        raise FormatError(f"this release cannot read some stored flows: {error}") from error


def _sample(batch: pa.RecordBatch) -> Sample:
    numbers = np.array([batch[name].to_numpy() for name in NUMBERS])
    codes = np.empty((len(CODES), batch.num_rows), np.int8)
    for row, code in enumerate((proto_code, state_code, cause_code, class_code)):
        words = batch[CODES[row]]
        codes[row] = np.take(list(map(code, words.dictionary.to_pylist())), words.indices.to_numpy())
    flows = Flows(numbers, codes, *(batch[name] for name in ADDRESSES))
    return Sample(flows, *(batch[name].to_numpy() for name in _EXTRA))
