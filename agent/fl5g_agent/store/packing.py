"""A sample as bytes: a checksum, a length, and an Arrow IPC stream compressed with Zstandard."""

import struct
import zlib

import pyarrow as pa

from fl5g_agent.store.database import Damaged
from fl5g_agent.store.sampling import Sample
from fl5g_shared.reading.decoding import decode_table
from fl5g_shared.wire import to_ipc

_CHECKSUM, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_EXTRA = {"Arrived": pa.float64(), "Ticket": pa.float64()}


def pack(sample: Sample) -> bytes:
    batch = sample.flows.to_arrow()
    for name, values in zip(_EXTRA, (sample.arrived, sample.ticket), strict=True):
        batch = batch.append_column(name, pa.array(values))
    plain = to_ipc(batch)
    body: bytes = _LENGTH.pack(plain.size) + pa.compress(plain, "zstd", asbytes=True)
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def unpack(packed: bytes) -> Sample:
    body = memoryview(packed)[_CHECKSUM.size :]
    if not body or _CHECKSUM.pack(zlib.crc32(body)) != packed[: _CHECKSUM.size]:
        raise Damaged("stored flows fail their checksum")
    plain = pa.decompress(body[_LENGTH.size :], _LENGTH.unpack_from(body)[0], "zstd")
    reading = decode_table(pa.ipc.open_stream(plain).read_next_batch(), _EXTRA)
    assert reading.extra is not None
    arrived, ticket = (reading.extra[name].to_numpy() for name in _EXTRA)
    return Sample(reading.flows, arrived, ticket)
