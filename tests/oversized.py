"""Small messages and files that stand for much more. `size` is roughly what each expands to."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
import zlib

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from tests.records import HEADER, row, text

ONE = csv.read_csv(pa.BufferReader(text(row()))).combine_chunks()
NEEDED = "Dur,SrcPkts,DstPkts,SrcBytes,DstBytes,sTtl,dTtl,SrcWin,DstWin,SynAck,AckDat,Proto,State,Cause"
NARROW = ONE.select([*NEEDED.split(","), "SrcAddr"])
SHARING = 4000


def table(rows, **columns):
    result = NARROW.take(np.zeros(rows, int))
    for name, column in columns.items():
        result = result.drop_columns([name] * (name in result.column_names)).append_column(name, column)
    return result


def nulls(rows):
    return pa.table(dict.fromkeys(NEEDED.split(","), pa.Array.from_buffers(pa.null(), rows, [None])))


def ipc(*tables, new=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with new(sink, tables[0].schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True, **options)) as writer:
        for one in tables:
            writer.write_table(one)
    return sink.getvalue().to_pybytes()


def feather(one):
    return ipc(one, new=pa.ipc.new_file, compression="zstd")


def as_parquet(one, **options):
    parquet.write_table(one, sink := io.BytesIO(), compression="zstd", store_schema=False, **options)
    return sink.getvalue()


def zipped(content, method=zipfile.ZIP_DEFLATED, name="a.csv"):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, content)
    return sink.getvalue()


def word(size):
    return pa.array(["x" * size])


def dictionary(size):
    return pa.DictionaryArray.from_arrays(np.zeros(SHARING, np.int32), word(size // SHARING))


def shared_views(size):
    _, view, data = word(size // SHARING).cast(pa.string_view()).buffers()
    return pa.Array.from_buffers(pa.string_view(), SHARING, [None, pa.py_buffer(bytes(view) * SHARING), data])


def run_ends(size):
    return pa.RunEndEncodedArray.from_arrays(pa.array([SHARING], pa.int32()), word(size // SHARING))


def growing_dictionary(size):
    words = pa.array(["x" * (size // 500), *map(str, range(500))])
    columns = (pa.DictionaryArray.from_arrays([count], words[: count + 1]) for count in range(1, 501))
    return ipc(*(table(1, SrcAddr=column) for column in columns), emit_dictionary_deltas=True)


def shared_names(size):
    """A schema whose notes are all one long text."""
    count, long = 1500, b"x" * min(size // 1500, 180_000)
    notes = {b"long": long, **{b"%d" % n: b"short" for n in range(count)}}
    stream = bytearray(ipc(NARROW.replace_schema_metadata(notes)))
    target = stream.index(long) - 4
    for at in range(0, target, 4):
        to = at + struct.unpack_from("<I", stream, at)[0]
        if stream[to : to + 9] == b"\5\0\0\0short":
            struct.pack_into("<I", stream, at, target - at)
    return bytes(stream)


def large_xz_dictionary(_):
    packed = bytearray(lzma.compress(text(row())))
    packed[16] = 38  # 2 GiB
    packed[20:24] = struct.pack("<I", zlib.crc32(packed[12:20]))
    return bytes(packed)


def endless(size):
    return text(row()) + b"x" * size


def in_streams(compress, size, filler=b"x"):
    return compress(text(row())) + compress(filler * (size // 8 // len(filler))) * 8


MESSAGES = {
    "zstd": (lambda size: ipc(table(1, SrcAddr=word(size)), compression="zstd"), "unpacks"),
    "lz4": (lambda size: ipc(table(1, SrcAddr=word(size)), compression="lz4"), "unpacks"),
    "unused column": (lambda size: ipc(table(1, Note=word(size)), compression="zstd"), "unpacks"),
    "compressed dictionary": (
        lambda size: ipc(table(1, Proto=word(size).dictionary_encode()), compression="zstd"),
        "unpacks",
    ),
    "dictionary": (lambda size: ipc(table(SHARING, SrcAddr=dictionary(size))), "unpacks"),
    "dictionary of words": (lambda size: ipc(table(SHARING, Proto=dictionary(size))), "unpacks"),
    "growing dictionary": (lambda size: growing_dictionary(4 * size), "unpacks"),
    "views": (lambda size: ipc(table(SHARING, SrcAddr=shared_views(size))), "unpacks"),
    "run ends": (lambda size: ipc(table(SHARING, SrcAddr=run_ends(size))), "unpacks"),
    "nested": (
        lambda size: ipc(table(1, SrcAddr=pa.ListArray.from_arrays([0, size], pa.nulls(size)))),
        "cannot be of type",
    ),
    "nulls": (lambda size: ipc(nulls(size)), "rows"),
    "many batches": (lambda size: ipc(*[table(1)] * 10_000), "batches"),
    "many columns": (lambda size: ipc(pa.table({str(n): pa.nulls(1) for n in range(50_000)})), "metadata"),
    "shared names": (shared_names, "metadata"),
    "named columns": (lambda size: text(row(), header=HEADER + ",x" * 30_000), "limit is 512"),
    "carriage returns": (lambda size: text(row()) + b"\r" * min(size // 32, 15 << 20), "rows"),
    "changing headers": (
        lambda size: "".join(f"{NEEDED}{',x' * (n % 2)}\n" for n in range(size // 5000)).encode(),
        "changes too often",
    ),
}
FILES = {
    "gzip": (lambda size: in_streams(gzip.compress, size), "hardly a flow"),
    "gzip of line ends": (lambda size: in_streams(gzip.compress, size, b"\n"), "hardly a flow"),
    "bzip2": (lambda size: in_streams(bz2.compress, size), "hardly a flow"),
    "xz": (lambda size: in_streams(lambda part: lzma.compress(part, preset=0), size), "hardly a flow"),
    "xz dictionary": (large_xz_dictionary, "dictionary needs"),
    "zip": (lambda size: zipped(endless(size)), "hardly a flow"),
    "zip with bzip2": (lambda size: zipped(endless(size), zipfile.ZIP_BZIP2), "compressed with bzip2"),
    "zip with LZMA": (lambda size: zipped(endless(size // 8), zipfile.ZIP_LZMA), "compressed with LZMA"),
    "named columns": MESSAGES["named columns"],
    "changing headers": MESSAGES["changing headers"],
    "Parquet cell": (lambda size: as_parquet(table(1, SrcAddr=word(size))), "unpacks"),
    "Parquet dictionary": (
        lambda size: as_parquet(table(SHARING, SrcAddr=dictionary(max(size, 500_000_000)))),
        "unpacks",
    ),
    "Parquet nulls": (lambda size: as_parquet(nulls(size // 25)), "unpacks"),
    "Feather cell": (lambda size: feather(table(1, SrcAddr=word(size))), "unpacks"),
    "Feather run ends": (lambda size: feather(table(SHARING, SrcAddr=run_ends(size))), "unpacks"),
    "Feather nulls": (lambda size: feather(nulls(size)), "unpacks"),
}
