"""Every decoder has a bound on what it expands to, and takes what is within it."""

import bz2
import gzip
import lzma
import re
import struct
import zipfile

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import csv

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows, read_flows
from tests import oversized
from tests.oversized import as_parquet, feather, ipc, zipped
from tests.records import EMPTY_UDP, HEADER, row, same, text

SIZE = 20_000_000
CLEAN = text(row(), row(**EMPTY_UDP), row(Sport=40001))
TABLE = csv.read_csv(pa.BufferReader(CLEAN))


def decode(body):
    return Flows.concat([reading.flows for reading in wire.decode_body(body)])


def encoded(encode, table=TABLE):
    for name in ("SrcAddr", "Proto", "State"):
        table = table.set_column(table.column_names.index(name), name, encode(table[name].combine_chunks()))
    return table


@pytest.mark.parametrize("kind", oversized.MESSAGES)
def test_an_oversized_message_is_refused(kind):
    make, cause = oversized.MESSAGES[kind]
    with pytest.raises(InputError, match=cause):
        decode(make(SIZE))


@pytest.mark.parametrize("kind", oversized.FILES)
def test_an_oversized_file_is_refused(tmp_path, kind):
    make, cause = oversized.FILES[kind]
    (path := tmp_path / "flows").write_bytes(make(SIZE))
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}:.*{cause}"):
        load_flows([path])


STREAMS = {
    "zstd": ipc(TABLE, compression="zstd"),
    "dictionaries": ipc(encoded(pc.dictionary_encode), compression="lz4"),
    "a dictionary for each batch": ipc(*(encoded(pc.dictionary_encode, TABLE[n : n + 1]) for n in range(3))),
    "views": ipc(encoded(lambda column: column.cast(pa.string_view()))),
    "run ends": ipc(encoded(pc.run_end_encode)),
    "an unused nested column": ipc(TABLE.add_column(0, "Tags", pa.array([[{"a": 1}], [], None]))),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_each_arrow_encoding_is_read(kind):
    assert same(decode(STREAMS[kind]), decode(CLEAN))


FORMATS = {
    "gzip": gzip.compress(CLEAN),
    "bzip2": bz2.compress(CLEAN[:500]) + bz2.compress(CLEAN[500:]),
    "xz": lzma.compress(CLEAN[:500], preset=0) + bytes(4) + lzma.compress(CLEAN[500:], preset=0),
    "Parquet": as_parquet(TABLE, row_group_size=2),
    "Feather": feather(encoded(pc.dictionary_encode)),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_file_format_is_read_and_is_named_if_cut_short(tmp_path, kind):
    (path := tmp_path / "flows").write_bytes(FORMATS[kind])
    assert same(load_flows([path]), decode(CLEAN))
    path.write_bytes(FORMATS[kind][:-20])
    with pytest.raises(InputError, match=r"flows: .*cut short"):
        load_flows([path])


def test_a_bad_row_of_a_table_is_named_by_its_number(tmp_path, caplog):
    (path := tmp_path / "flows").write_bytes(as_parquet(oversized.table(9000, Dur=[[*range(8999), -1]])))
    assert sum(len(reading.flows) for reading in read_flows(path)) == 8999
    assert "flows: row 9000 skipped: Dur -1" in caplog.text


def damaged(archive, at, change):
    return archive[:at] + change + archive[at + len(change) :]


DAMAGED = {
    "LZMA member": damaged(zipped(CLEAN, zipfile.ZIP_LZMA), 50, b"\xff" * 9),
    "name": zipped(CLEAN, name="\xe9.csv").replace("\xe9".encode(), b"\xff\xff"),
    "directory offset": damaged(zipped(CLEAN), -6, struct.pack("<I", 1 << 30)),
    "later bzip2 stream": bz2.compress(CLEAN) + damaged(bz2.compress(CLEAN), 4, b"junk"),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_archive_is_named(tmp_path, kind):
    (path := tmp_path / "flows").write_bytes(DAMAGED[kind])
    with pytest.raises(InputError, match=r"flows: .*(damaged|LZMA)"):
        load_flows([path])


def test_any_number_of_empty_columns_may_end_the_header():
    commas = "," * 65_000
    flows = decode(text(row(), row() + commas, header=HEADER + commas))
    assert same(flows, decode(text(row(), row())))


def test_a_very_long_number_is_a_bad_row():
    (reading,) = wire.decode_body(text(row(), row(Dur="1" * 60_000 + "x")))
    assert len(reading.flows) == 1 and "not a number" in reading.errors[3].cause


def test_an_endless_line_in_a_message_is_skipped_unparsed():
    readings = list(wire.decode_body(text(row(), '"' * 3_000_001, row())))
    assert sum(len(reading.flows) for reading in readings) == 2
    assert [(line, "longer" in why.cause) for one in readings for line, why in one.errors.items()] == [
        (3, True)
    ]
