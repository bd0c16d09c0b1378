from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import csv

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto
from tests.records import EMPTY_UDP, HEADER, row, same, text

CSV = text(row() + ",", row(**EMPTY_UDP, SrcAddr="") + ",Benign", header=HEADER + ",Attack Type")


def decode(body):
    return Flows.concat([reading.flows for reading in wire.decode_body(bytes(body))])


ARROW = bytes(wire.encode(decode(CSV), wire.Metadata("test"))[0])


def test_flows_cross_the_wire_unchanged():
    assert same(decode(ARROW), decode(CSV))
    assert decode(ARROW).corrected()[1] == 1


def test_another_programs_arrow_table():
    table = csv.read_csv(pa.BufferReader(CSV))
    (batch,) = table.rename_columns([name.upper() for name in table.column_names]).to_batches()
    assert same(decode(wire.to_ipc(batch)), decode(CSV))


def test_messages_under_one_header_are_read_as_one():
    frames = [text(row(Sport=1)), text(row(Sport=2)).rstrip(), text(), text(row(Sport=3), row(Sport=4))]
    header = wire.header_line(frames[0])
    assert wire.decode_together(frames, header)[0].flows["Sport"].tolist() == [1, 2, 3, 4]
    assert wire.decode_together([*frames, text("rubbish")], header) is None
    assert wire.decode_together([b"title\n" + frame for frame in frames], b"title\n") is None


@pytest.mark.parametrize("body", [CSV, ARROW], ids=["csv", "arrow"])
@settings(max_examples=400)
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_gives_usable_flows_or_a_refusal(body, damage):
    damaged = bytearray(body)
    for place, value in damage:
        damaged[int(place * len(body))] = value
    with suppress(InputError):
        flows = decode(damaged)
        assert (flows["SrcPkts"] >= 0).all() and len(flows.src.to_pylist()) == len(flows) <= 2


@pytest.mark.parametrize(
    "frame", [b"x", b"{}", b'{"origin": "a", "number": -1}', b'{"origin": "a", "format": 2}']
)
def test_bad_metadata_frames(frame):
    with pytest.raises(InputError):
        wire.decode_metadata(frame)


def test_text_of_too_many_lines_is_refused_unread():
    with pytest.raises(InputError, match="more than"):
        next(wire.decode_body(CSV + b"x\n" * 2 * wire.MAX_MESSAGE_ROWS))


def test_a_counter_that_would_break_the_metrics_page_is_refused():
    with pytest.raises(InputError, match="not valid metadata"):
        wire.decode_metadata(b'{"origin": "mast", "health": {"packets_dropped": %d}}' % 10**400)


@pytest.mark.parametrize("unused", [0, 125, 126, 5000])
def test_words_are_read_whatever_else_their_dictionary_holds(unused):
    batch = next(wire.decode_body(text(row(), row(), row()))).flows.to_arrow()
    words = pa.DictionaryArray.from_arrays(
        pa.array([1, None, 0], pa.int8()), ["udp", "tcp", *["man"] * unused]
    )
    batch = batch.set_column(batch.schema.get_field_index("Proto"), "Proto", words)
    (reading,) = wire.decode_body(wire.to_ipc(batch).to_pybytes())
    assert reading.flows.proto.tolist() == [Proto.TCP, Proto.OTHER, Proto.UDP]
