"""The header of a table of flow records: which column is which, and why some tables cannot be used."""

import csv
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import TUNNEL, UNCORRECTED_LABEL
from fl5g_shared.flows.layouts import ARGUS_LAYOUTS, LAYOUTS
from fl5g_shared.flows.layouts.argus import WHOLE
from fl5g_shared.flows.layouts.layout import OTHER_LABELS, Layout, bare

RA_FIELDS = (
    "stime,ltime,saddr,sport,dir,daddr,dport,seq,dur,runtime,mean,sum,min,max,proto,stos,dtos,sdsb,ddsb,"
    "sttl,dttl,shops,dhops,cause,pkts,spkts,dpkts,bytes,sbytes,dbytes,offset,smeansz,dmeansz,load,sload,"
    "dload,loss,sloss,dloss,ploss,sgap,dgap,rate,srate,drate,state,swin,dwin,svid,dvid,stcpb,dtcpb,"
    "tcprtt,synack,ackdat"
)
RA_ADVICE = f"Print the records with: ra -X -n -u -c , -r FILE.argus -s {RA_FIELDS}"
MAX_COLUMNS = 512

_DELIMITERS = ",\t;|"
_NAMES_IN_A_HEADER = 4


@dataclass(frozen=True)
class Header:
    delimiter: str
    layout: Layout
    names: tuple[str, ...]


def delimiter_of(header: str) -> str:
    return max(_DELIMITERS, key=header.count)


def parse_header(line: bytes, extra: Sequence[str] = ()) -> Header | None:
    """Read a line as a header. None if it is something else; an error if it is a header of no use."""
    text = line.decode("utf-8-sig", "replace").replace("\0", "\ufffd").removeprefix("#fields\t")
    delimiter = delimiter_of(text)
    if text.count(delimiter) >= MAX_COLUMNS:
        text = text.rstrip(delimiter)  # a spreadsheet may save every one of its empty columns
    written = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    if _count_known(written) >= _NAMES_IN_A_HEADER:
        return Header(delimiter, *column_names(written, extra))
    if _count_known(text.split()) >= len(WHOLE.needed) // 2:
        raise InputError(f"the columns are of fixed width, in which ra cuts values short. {RA_ADVICE}")
    return None


def column_names(written: Sequence[str], extra: Sequence[str] = ()) -> tuple[Layout, tuple[str, ...]]:
    """Give each column that we use its usual spelling, and each other one a name of its own."""
    if len(written) > MAX_COLUMNS:
        raise InputError(f"it has {len(written)} columns, and the limit is {MAX_COLUMNS}")
    bare_names, lacks = list(map(bare, written)), dict[Layout, list[str]]()
    for layout in LAYOUTS:
        if layout.signs and set(map(bare, layout.signs)).isdisjoint(bare_names):
            continue
        usual = layout.spellings | {bare(name): name for name in extra}
        names = tuple(usual.get(name, f"#{place}") for place, name in enumerate(bare_names))
        names = _without_idle_labels(names, extra)
        if missing := _lacking(layout, names) + [name for name in extra if name not in names]:
            lacks[layout] = missing
        elif twice := sorted(name for name, count in Counter(names).items() if count > 1):
            raise InputError(f"more than one column is named {', '.join(twice)}; keep one of each")
        else:
            return layout, names
    raise InputError(_refusal(lacks, bare_names))


def _refusal(lacks: Mapping[Layout, Sequence[str]], written: Sequence[str]) -> str:
    """In the terms of the tool whose names the columns have."""
    known = {layout: len(layout.spellings.keys() & written) for layout in lacks}
    if not max(known.values()):
        return (
            "needed columns are missing: none has a name from Argus, Zeek, Suricata or nfdump. "
            "Check the separator and the header with which the table was read"
        )
    layout = max(known, key=known.__getitem__)
    if layout not in ARGUS_LAYOUTS:
        theirs = {ours: name for name, ours in reversed(list(layout.renamed.items()))}
        names = ", ".join(theirs.get(name, name) for name in lacks[layout])
        return f"needed columns are missing: {names}. It seems to be {layout.name}"
    fewest = min((missing for layout, missing in lacks.items() if layout in ARGUS_LAYOUTS), key=len)
    hint = _why_missing(lacks[WHOLE], set(written))
    return f"needed columns are missing: {', '.join(fewest)}.{hint} {RA_ADVICE}"


def _lacking(layout: Layout, names: Sequence[str]) -> list[str]:
    choices = (needed.split("|") for needed in layout.needed)
    return [choice[0] for choice in choices if not any(name in names for name in choice)]


def _without_idle_labels(names: tuple[str, ...], extra: Sequence[str]) -> tuple[str, ...]:
    """Other data sets' label columns do not count beside ours, or where two have one name."""
    has_ours = "Class" in names or UNCORRECTED_LABEL in names
    idle = {name for name in OTHER_LABELS if name not in extra and (has_ours or names.count(name) > 1)}
    return tuple(f"#{place}" if name in idle else name for place, name in enumerate(names))


def used_columns(written: Sequence[str], extra: Sequence[str] = ()) -> dict[int, str]:
    """The usual name of each column that we use, by its place."""
    return {place: name for place, name in enumerate(column_names(written, extra)[1]) if name != f"#{place}"}


def tunnel_columns(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Those of TUNNEL if all are there just so. Columns that are only named alike are somebody else's."""
    places = [schema.get_field_index(name) for name in TUNNEL.names]
    if -1 in places or [schema.field(place).type for place in places] != TUNNEL.types:
        return {}
    return dict(zip(TUNNEL.names, TUNNEL.types, strict=True))


def may_be_header(line: bytes) -> bool:
    """A quick test, which every usable header passes."""
    bare = line.translate(None, _NO_PART_OF_A_NAME).lower()
    return any(all(any(name in bare for name in choice) for choice in needed) for needed in _NEEDED_BYTES)


def _why_missing(missing: Sequence[str], written: set[str]) -> str:
    if "Proto" in missing and {"tcp", "udp"} <= written:
        return " They are one-hot encoded, as in Encoded.csv; use BTS_1.csv, BTS_2.csv or Combined.csv."
    if sum(name[:4].lower() in written for name in missing) > len(missing) / 2:
        return " The header's names are truncated, as by a field width given to ra."
    return ""


def _count_known(names: Iterable[str]) -> int:
    return len(set(map(bare, set(names))) & _BARE_NAMES)


_BARE_NAMES = {name for layout in LAYOUTS for name in layout.spellings}
_NO_PART_OF_A_NAME = bytes(code for code in range(256) if not bytes([code]).isalpha())
_NEEDED_BYTES = [
    [
        [
            written.encode().translate(None, _NO_PART_OF_A_NAME)
            for written, name in layout.spellings.items()
            if name in needed.split("|")
        ]
        for needed in layout.needed
    ]
    for layout in LAYOUTS
]
