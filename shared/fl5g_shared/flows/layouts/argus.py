"""Argus's records as `ra` prints them: with every column that the model uses, or with fewer."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.flows.batch import COUNTS, MEASURES
from fl5g_shared.flows.layouts.argus_states import read_state
from fl5g_shared.flows.layouts.layout import FLOATS, GROUPS, WORDS, Columns, Layout, coded, floats, mark
from fl5g_shared.flows.schema import Missing, Proto, State, proto_code

MAX_FRAME, TCP_HEADERS = 1514, 54
DAY = 86400

# What `ra -s` calls the fields, where that is not what it prints above them. Bot-IoT has these for a header.
FIELD_NAMES = {
    **{"stime": "StartTime", "ltime": "LastTime", "saddr": "SrcAddr", "daddr": "DstAddr"},
    **{"pkts": "TotPkts", "spkts": "SrcPkts", "dpkts": "DstPkts", "swin": "SrcWin", "dwin": "DstWin"},
    **{"bytes": "TotBytes", "sbytes": "SrcBytes", "dbytes": "DstBytes"},
}


def convert(columns: Columns) -> None:
    """Work out what follows from the columns that were printed, and mark what does not."""
    if not all(name in columns for name in COUNTS[1:]):
        _split_totals(columns)
    if "Dur" not in columns:
        _find_duration(columns)
    has_times = all(name in columns for name in GROUPS[Missing.TIMING])
    if "State" in columns and "Handshake" not in columns and not has_times:
        columns["Handshake"] = coded(columns["State"], lambda word: read_state(word)[1])
    if "State" in columns:  # Argus has a word for every TCP flow
        unread = coded(columns["State"], lambda word: not read_state(word)[0]) > 0
        mark(columns, Missing.STATE, unread & (coded(columns["Proto"], proto_code) == Proto.TCP))


def _find_duration(columns: Columns) -> None:
    if "StartTime" in columns and "LastTime" in columns:
        start, last = floats(columns, "StartTime"), floats(columns, "LastTime")
        past_midnight = (start < DAY) & (last < start - DAY / 2)
        columns["Dur"] = np.round(last - start + DAY * past_midnight, 6)
    else:
        packets = floats(columns, "SrcPkts") + floats(columns, "DstPkts")
        columns["Dur"] = np.zeros(len(packets))
        mark(columns, Missing.DURATION, packets > 1)


def _split_totals(columns: Columns) -> None:
    (packets, src_packets), (volume, src_bytes) = (
        _source_share(columns, "Pkts"),
        _source_share(columns, "Bytes"),
    )
    if src_packets is not None:
        only_src, only_dst = src_packets == packets, src_packets == 0
    elif src_bytes is not None:
        only_src, only_dst = src_bytes == volume, src_bytes == 0
    else:
        only_src, only_dst = _one_way(columns, packets)
    exact = only_src | only_dst
    if src_packets is None:
        estimate = np.ceil(packets / 2)
        if src_bytes is not None:  # each side needs enough frames for its bytes, and bytes for its frames
            dst_bytes = volume - src_bytes
            headers = np.where(coded(columns["Proto"], proto_code) == Proto.TCP, TCP_HEADERS, 1)
            most = np.minimum(packets - np.ceil(dst_bytes / MAX_FRAME), src_bytes // headers)
            least = np.maximum(np.ceil(src_bytes / MAX_FRAME), packets - dst_bytes // headers)
            estimate = np.where(least <= most, estimate.clip(least, most), estimate)
            exact |= least == most
        src_packets = np.select([only_src, only_dst], [packets, 0], estimate)
    if src_bytes is None:
        src_bytes = np.where(only_src, volume, np.rint(volume * src_packets / np.maximum(packets, 1)))
    for unit, total, share in ("Pkts", packets, src_packets), ("Bytes", volume, src_bytes):
        columns[f"Src{unit}"], columns[f"Dst{unit}"] = share, total - share
    mark(columns, Missing.SPLIT, ~exact)


def _source_share(columns: Columns, unit: str) -> tuple[NDArray[np.float64], NDArray[np.float64] | None]:
    """The total, and the source's part of it if that is known."""
    src, dst = (floats(columns, side + unit) if side + unit in columns else None for side in ("Src", "Dst"))
    if src is not None and dst is not None:
        return src + dst, src
    total = floats(columns, f"Tot{unit}")
    return total, src if dst is None else total - dst


def _one_way(columns: Columns, packets: NDArray[np.float64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether only the source sent, and whether only the destination did."""
    only_src, only_dst = packets <= 1, np.zeros(len(packets), np.bool_)
    if "State" in columns:
        only_src |= coded(columns["State"], _is_unanswered) > 0
        only_dst |= coded(columns["State"], lambda word: word.strip().startswith("_")) > 0
    if "Dir" in columns:
        # For TCP, a plain arrow says who opened the connection. Otherwise arrows say who sent.
        not_tcp = coded(columns["Proto"], proto_code) != Proto.TCP
        only_src |= _is(columns["Dir"], "?>") | (_is(columns["Dir"], "->") & not_tcp)
        only_dst |= _is(columns["Dir"], "<?") | (_is(columns["Dir"], "<-") & not_tcp)
    return only_src & ~only_dst, only_dst


def _is_unanswered(word: str) -> bool:
    return word.strip().endswith("_") or ("_" not in word and read_state(word)[0] in (State.REQ, State.INT))


def _is(column: pa.DictionaryArray, wanted: str) -> NDArray[np.bool_]:
    return coded(column, lambda word: word.strip() == wanted) > 0


_COUNTED = ("Proto", "SrcPkts|TotPkts", "DstPkts|TotPkts", "SrcBytes|TotBytes", "DstBytes|TotBytes")
_OWN = {"TotPkts": FLOATS, "TotBytes": FLOATS, "Dir": WORDS}

WHOLE = Layout("Argus", (*MEASURES, "Proto", "State", "Cause"))
SHORT = Layout("Argus with fewer columns", (*_COUNTED, "Dur"), FIELD_NAMES, _OWN, convert)
NO_DURATION = Layout(SHORT.name, _COUNTED, FIELD_NAMES, _OWN | {"LastTime": FLOATS}, convert)
