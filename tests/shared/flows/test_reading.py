import gzip
import io
import zipfile
import zlib
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_shared import wire
from fl5g_shared.errors import InputError
from fl5g_shared.flows import reader
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows, read_flows, read_stream
from fl5g_shared.flows.schema import CLASSES, UNLABELLED, Proto, State
from fl5g_shared.flows.text import MAX_LINES_AT_ONCE, TextReader
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from tests.records import EMPTY_UDP, HEADER, row, same, text

CLEAN = text(row(), row(**EMPTY_UDP), row(Sport=40001, SrcBytes=12000))


def read(content):
    readings = list(read_stream(io.BytesIO(content), "sample"))
    faults = {line: fault.cause for one in readings for line, fault in one.errors.items()}
    return Flows.concat([one.flows for one in readings]), faults


def by_line(change):
    return b"\n".join(change(line) for line in CLEAN.splitlines())


def reverse(line):
    return b",".join(reversed(line.split(b",")))


def european(content):
    lines = [line.split(b",") for line in content.splitlines()]
    return b"\n".join(
        b";".join(c.replace(b".", b",") if c.count(b".") == 1 else c for c in line) for line in lines
    )


def test_values_and_blanks():
    flows, faults = read(CLEAN)
    assert not faults
    assert flows["SrcBytes"].tolist() == [1541, 42, 12000]
    assert flows["StartTime"][0] == 1700000000.25
    assert np.isnan(flows["dTtl"][1]) and flows["DstPkts"][1] == 0
    assert flows.proto.tolist() == [Proto.TCP, Proto.UDP, Proto.TCP]
    assert flows.dst[0].as_py() == "198.51.100.7"


FORMS = {
    "tabs": CLEAN.replace(b",", b"\t"),
    "semicolons": CLEAN.replace(b",", b";"),
    "decimal commas": european(CLEAN),
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "BOM at the end": CLEAN + b"\xef\xbb\xbf",
    "CR": CLEAN.replace(b"\n", b"\r"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "padding": CLEAN.replace(b",", b" , "),
    "quotes": by_line(lambda line: b'"' + line.replace(b",", b'","') + b'"'),
    "other order": by_line(reverse),
    "title": b"Flows at the north mast \xe9\n\nexported today,,,\n" + CLEAN,
    "empty rows": CLEAN.replace(b"\n", b"\n\n,,,\n" + b"," * 54 + b"\n  \n"),
    "trailing commas": HEADER.encode() + b"\n" + b",\n".join([*CLEAN.splitlines()[1:], b""]),
    "repeated header": text(row()) + text(row(**EMPTY_UDP)) + text(row(Sport=40001, SrcBytes=12000)),
    "new header": text(row()) + b"\n".join(map(reverse, [HEADER.encode(), *CLEAN.splitlines()[2:]])),
    "man rows": CLEAN + text(row(Proto="man", State="STP", Dur="", Dport=10**7), header=" Totalrecords 4"),
    "written by pandas": CLEAN.replace(b",443,", b",443.0,").replace(b"INT,,,", b"INT,NaN,nan,"),
    "service names": CLEAN.replace(b",443,", b",https,"),
    "typed by hand": CLEAN.replace(b",Start,", b",start.,").replace(b"1541", "\uff11541".encode()),
    "protocol numbers": CLEAN.replace(b",tcp,", b",6,").replace(b",udp,", b",17,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_read_like_the_clean_one(form):
    flows, faults = read(FORMS[form])
    assert not faults
    assert same(flows, read(CLEAN)[0])


def test_tabs_may_drop_trailing_blanks():
    def windows_last(line):
        cells = line.split(b",")
        return b"\t".join(cells[:46] + cells[48:] + cells[46:48]).rstrip(b"\t")

    assert same(read(by_line(windows_last))[0], read(CLEAN)[0])


def test_odd_but_good_records():
    flows, faults = read(
        text(
            row(Proto="icmp", State="URP", Sport="0x0303", Dport="0xd16e", SynAck=0),
            row(Proto="34969", State="XYZ", SrcAddr="00:11:22:33:44:55", Sport="", Dport=""),
            row(Proto="esp", Dport="0x8badf00d", AckDat="-0.000002"),
        )
    )
    assert not faults
    assert flows["Sport"][0] == 0x0303 and np.isnan(flows["Dport"][1:]).all()
    assert flows.state.tolist() == [State.ERROR, State.OTHER, State.CON]
    assert flows["AckDat"][2] == 0


BAD_ROWS = {
    row(Dur="soon"): "Dur: 'soon' is not a number",
    row(SrcPkts=""): "SrcPkts is blank",
    row(SrcBytes=-5): "SrcBytes -5 is out of range",
    row(Dur="inf"): "Dur",
    row(sTtl=300): "sTtl 300 is out of range",
    row(SrcBytes="5.004.739"): "thousands separators",
    row(SrcAddr="9" * 100): "address is too long",
    row()[:60]: "fields and the header has 55",
    row() + ",1": "56 fields",
    '"stray': "1 fields",
    "\0\udcff": "1 fields",
}


@pytest.mark.parametrize(("bad", "cause"), BAD_ROWS.items(), ids=range(len(BAD_ROWS)))
def test_a_bad_row_is_named_and_costs_no_other(bad, cause, caplog):
    flows, faults = read(
        text(row(Sport=1), "") + bad.encode(errors="surrogateescape") + b"\n" + row(Sport=2).encode()
    )
    assert flows["Sport"].tolist() == [1, 2]
    assert list(faults) == [4] and cause in faults[4]
    assert "sample: line 4" in caplog.text


@given(st.lists(st.sampled_from([None, None, *list(BAD_ROWS)[:5], ""]), max_size=30), st.integers(20, 2000))
def test_block_size_changes_nothing(kinds, block):
    rows = [row(Sport=line) if kind is None else kind for line, kind in enumerate(kinds, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block)
        flows, faults = read(text(*rows))
    assert flows["Sport"].tolist() == [line for line, kind in enumerate(kinds, 2) if kind is None]
    assert list(faults) == [line for line, kind in enumerate(kinds, 2) if kind]


def test_an_endless_line_is_not_kept(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 4096)
    flows, faults = read(text(row(), "x" * 300_000, row(), row(Dur="x")))
    assert len(flows) == 2
    assert "longer than" in faults[3] and list(faults) == [3, 5]


MOMENT = datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC).timestamp()
LOCAL = datetime(2023, 11, 14, 22, 13, 20).timestamp()


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("2023-11-14T22:13:20.5Z", MOMENT + 0.5),
        ("2023-11-14T23:13:20+0100", MOMENT),
        ("2023/11/14 22:13:20.000000", LOCAL),
        ("14.11.2023 22:13:20", LOCAL),
        ("11/14/2023 10:13:20 PM", LOCAL),
        ("14 Nov 2023 22:13", LOCAL - 20),
        ("10:46:09.5", 38769.5),
        ("30:16.5", 1816.5),
    ],
)
def test_times(written, seconds):
    assert read(text(row(StartTime=written), row()))[0]["StartTime"].tolist() == [seconds, 1700000000.25]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (text(), "no flow records"),
        (text(row(Dur="x")), "no row can be used"),
        (CLEAN.partition(b"\n")[2], "no header"),
        (CLEAN.decode().encode("utf-16"), "UTF-8"),
        (CLEAN.replace(b"Proto", b"More"), "missing: Proto.*ra -X -n"),
        (CLEAN.replace(b"Proto", b"tcp").replace(b"Seq", b"udp"), "Encoded.csv"),
        (CLEAN.replace(b"RunTime", b"dur"), "more than one column is named Dur"),
        (text(*[row(StartTime="01/02/2024 10:00:00")] * 3), "day first or month first"),
        (european(text(*[row(SrcBytes="1.541")] * 3)), "thousands separators"),
        (gzip.compress(CLEAN, mtime=0)[:-20], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    (tmp_path / "flows").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_flows([tmp_path / "flows"])


def test_archives(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(CLEAN))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "about")
        archive.writestr("__MACOSX/._one.csv", "\0")
        archive.writestr("one.csv", CLEAN)
        archive.writestr("folder/TWO.CSV", CLEAN)
    assert same(load_flows([tmp_path / "a.gz", tmp_path / "a.zip"]), Flows.concat([read(CLEAN)[0]] * 3))


@pytest.mark.parametrize(
    ("column", "first", "changed"), [("Attack Type", "UDPFlood", 1), ("Class", "Benign", 0)]
)
def test_only_the_data_sets_labels_are_corrected(column, first, changed):
    rows = [
        row(**EMPTY_UDP) + ",Benign",
        row() + ",benign",
        row() + ",syn flood",
        row() + ",",
        row() + ",Worm",
    ]
    flows, count = read(text(*rows, header=f"{HEADER},{column}"))[0].corrected()
    assert count == changed
    assert flows.label.tolist() == [
        CLASSES.index(first),
        0,
        CLASSES.index("SYNFlood"),
        UNLABELLED,
        UNLABELLED,
    ]


@pytest.mark.parametrize("bad", [[], [row(Dur="x")]])
def test_extra_columns_stay_beside_their_flows(tmp_path, bad):
    (tmp_path / "a.csv").write_bytes(text(row(Seq=7), *bad, row(Seq=8, Proto="udp")))
    (one,) = read_flows(tmp_path / "a.csv", {"Seq": pa.float64(), "Proto": pa.string()})
    assert one.extra.to_pydict() == {"Seq": [7, 8], "Proto": ["tcp", "udp"]}


DIALECTS = {
    "KM-suffixes.csv": "K/M suffix",
    "debian-defaults_man-rows_time-of-day.csv": None,
    "fixed-width-truncated.txt": "fixed width",
    "header-every-10.csv": None,
    "no-header.csv": "no header",
    "numeric-proto.csv": None,
    "summary-trailer.csv": None,
    "tabs-short-rows.tsv": "missing: SrcBytes",
    "tcp-flag-states.csv": None,
    "truncated-header.csv": "truncated",
}


@pytest.mark.parametrize(("name", "refusal"), DIALECTS.items())
def test_ra_dialects(data, name, refusal, caplog):
    paths = [data / "ra-dialects" / one for one in (name, "reference.csv")]
    if refusal:
        with pytest.raises(InputError, match=refusal):
            load_flows(paths[:1])
    else:
        found, reference = (Model.load(DEFAULT_MODEL).classify(load_flows([path])) for path in paths)
        assert np.array_equal(found.classes, reference.classes)
        assert np.array_equal(found.confidence, reference.confidence)
        assert not caplog.text


def test_argus_5(data, caplog):
    assert len(load_flows([data / "ra-dialects/argus5-wikipedia.csv"])) == 42
    assert not caplog.text


def test_5g_nidd(data):
    flows, relabelled = load_flows([data / "5g-nidd/station1.csv"]).corrected()
    assert (len(flows), relabelled) == (3228, 373)
    assert set(flows.src.to_pylist()) == {""} and np.isnan(flows["StartTime"]).all()


def test_an_archive_that_is_cut_short_gives_every_whole_row_before_the_cut(tmp_path):
    cut = gzip.compress(text(*(row(Sport=port) for port in range(3000))))[:-1000]
    (tmp_path / "cut.gz").write_bytes(cut)
    ports = []
    with pytest.raises(InputError, match="cut short"):
        for one in read_flows(tmp_path / "cut.gz"):
            ports += one.flows["Sport"].tolist()
    assert ports == list(range(zlib.decompressobj(31).decompress(cut).count(b"\n") - 1))


def test_a_block_of_very_short_lines_is_read_in_parts():
    junk = MAX_LINES_AT_ONCE + 10_000
    readings = list(TextReader().feed(text(row(), *["x"] * junk, row())))
    assert max(one.rejected for one in readings) <= MAX_LINES_AT_ONCE
    assert [line for one in readings for line in one.errors] == list(range(3, 3 + junk))
    assert sum(len(one.flows) for one in readings) == 2


def test_names_cannot_act_on_a_terminal_or_forge_a_line_of_the_log(tmp_path, caplog):
    with zipfile.ZipFile(path := tmp_path / "a\x1b[2J.zip", "w") as archive:
        archive.writestr("b\nall is well.csv", text(row(), "bad row"))
    load_flows([path])
    (message,) = caplog.messages
    assert message.isprintable() and r"a\x1b[2J.zip:b\nall is well.csv: line 3" in message


@pytest.mark.parametrize("block", [100, 300, 1 << 20])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("note", ['"two\nlines"', '"a, ""b""\r\n\r\nc,\nd"'])
def test_a_quoted_line_break_is_part_of_its_row(monkeypatch, block, first, note):
    def beside(line, cell):
        return f"{cell},{line}" if first else f"{line},{cell}"

    monkeypatch.setattr(reader, "BLOCK_BYTES", block)
    rows = [beside(row(Sport=port), note if port == 4 else '"a, b"') for port in range(10)]
    flows, faults = read(text(*rows, "bad", header=beside(HEADER, "Note")))
    assert flows["Sport"].tolist() == list(range(10))
    assert list(faults) == [12 + note.count("\n")]


def test_stray_quotes_cost_no_row():
    notes = ['"a, b"', '"stray', '"a, b"', 'stray"', '"a, b"', '"stray']
    flows, faults = read(text(*(f"{row()},{note}" for note in notes), header=f"{HEADER},Note"))
    assert (len(flows), faults) == (6, {})


def test_names_may_have_points_for_spaces_as_r_writes_them():
    flows, _ = read(text(row() + ",SYNFlood", header=f"{HEADER},Attack.Type"))
    assert flows.uncorrected and flows.label.tolist() == [CLASSES.index("SYNFlood")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"SrcPkts": 0.002, "SrcBytes": 0.0004}, "not whole.*scaled"),
        ({"Proto": 6, "State": 1, "Cause": 0}, "label-encoded"),
        ({"Proto": 2, "SynAck": 0.02}, "label-encoded"),
        ({"Cause": "1.0"}, "label-encoded"),
    ],
)
def test_copies_prepared_for_machine_learning_are_refused(changes, cause):
    content = text(*[row(**changes)] * 20)
    with pytest.raises(InputError, match=cause):
        read(content)
    with pytest.raises(InputError, match=cause):
        list(wire.decode_body(content))


def test_a_file_of_like_rows_is_read_however_well_it_compresses(tmp_path):
    (path := tmp_path / "flood.csv.gz").write_bytes(gzip.compress(text(*[row()] * 100_000)))
    assert path.stat().st_size < 100_000
    assert len(load_flows([path])) == 100_000
