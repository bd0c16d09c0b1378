"""NetFlow and IPFIX records as `nfdump -o csv` prints them. Most hold one direction: see `pairing`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.errors import InputError
from fl5g_shared.flows.layouts.layout import FLOATS, WORDS, Columns, Layout, coded, floats
from fl5g_shared.flows.layouts.states import ETHERNET_BYTES
from fl5g_shared.flows.schema import Handshake, Missing, Proto, State, proto_code

WELL_KNOWN = 1024
RESET_BYTES = 60  # an IPv4 reset, padded; a SYN-ACK that is no longer is taken for one

_MANY_CELLS = 3
_FIN, _SYN, _RST, _PSH, _ACK = 1, 2, 4, 8, 16
_LETTERS = dict(zip("FSRPAU", (1 << bit for bit in range(6)), strict=True))
_ICMP_STATES, _ICMP6_STATES = np.zeros((2, 256), np.int8)
_ICMP_STATES[[3, 4, 5, 11, 12]] = _ICMP6_STATES[[1, 2, 3, 4]] = State.ERROR
_ICMP_STATES[[8, 0, 13]] = State.ECO, State.ECR, State.TST
_ICMP6_STATES[[128, 129]] = State.ECO, State.ECR

Numbers = NDArray[np.float64]
Codes = NDArray[np.int8]


def _convert(columns: Columns) -> None:
    _refuse_day_numbers(floats(columns, "StartTime"))
    proto = coded(columns["Proto"], proto_code)
    packets, returned, sent_bytes, returned_bytes, sport, dport = _from_the_source(columns, proto)
    flags = coded(columns["flg"], _flag_bits) if "flg" in columns else np.zeros(len(proto), np.int8)
    tcp, icmp, icmp6, answered = proto == Proto.TCP, proto == Proto.ICMP, proto == Proto.ICMP6, returned > 0
    to_service = (dport < WELL_KNOWN) & (sport >= WELL_KNOWN)
    state, handshake = _tcp(flags, packets, answered, returned_bytes <= RESET_BYTES * returned, to_service)
    untold = tcp & (flags == 0)  # some exporters give no flags
    kind, code = _icmp(np.where(icmp | icmp6, dport, 0))
    has_ports = tcp | (proto == Proto.UDP) | (proto == Proto.SCTP)
    columns |= {
        "Dur": _duration(floats(columns, "Dur")),
        "SrcPkts": packets,
        "DstPkts": returned,
        "SrcBytes": sent_bytes,
        "DstBytes": returned_bytes,
        "Sport": np.select([has_ports, icmp, icmp6], [sport, 256.0 * code + kind, kind], np.nan),
        "Dport": np.select([has_ports, icmp, icmp6], [dport, 0, code], np.nan),
        "State": np.select(
            [untold, tcp, icmp, icmp6, answered],
            [State.OTHER, state, _ICMP_STATES[kind], _ICMP6_STATES[kind], State.CON],
            State.INT,
        ).astype(np.int8),
        "Handshake": handshake * (tcp & ~untold),
        "Missing": untold * np.int8(Missing.STATE),
    }


def _from_the_source(columns: Columns, proto: Codes) -> tuple[Numbers, ...]:
    """Packets, frames' bytes and ports, each way. Two-way records that begin at the wrong end are turned.

    `nfdump -b` takes whichever end came first for the source, and `-B` turns even an unasked reply round.
    """
    returned = floats(columns, "opkt") if "opkt" in columns else np.zeros(len(proto))
    volume = floats(columns, "obyt") if "obyt" in columns else np.where(returned, np.nan, 0)
    packets, volumes = (
        np.array([floats(columns, "ipkt"), returned]),
        np.array([floats(columns, "ibyt"), volume]),
    )
    volumes += ETHERNET_BYTES * packets * (volumes >= 0)  # or it could hide a count that is out of range
    ports = np.array([floats(columns, "sp"), floats(columns, "dp")])
    _refuse_fractions(np.vstack([volumes, ports * np.isin(proto, (Proto.TCP, Proto.UDP))]))
    from_service = (ports[0] < WELL_KNOWN) & (ports[1] >= WELL_KNOWN)
    turned = (
        (returned > 0) & ((packets[0] == 0) | from_service) & ((proto == Proto.TCP) | (proto == Proto.UDP))
    )
    if turned.any():
        src, dst = columns["SrcAddr"], columns["DstAddr"]
        columns |= {"SrcAddr": pc.if_else(turned, dst, src), "DstAddr": pc.if_else(turned, src, dst)}
        packets, volumes, ports = (np.where(turned, both[::-1], both) for both in (packets, volumes, ports))
    return (*packets, *volumes, *ports)


def _convert_fast(columns: Columns) -> None:
    """`-o csv-fast` has times in milliseconds since 1970."""
    first = floats(columns, "StartTime")
    columns |= {"StartTime": first / 1000, "Dur": np.maximum(floats(columns, "lastSeen") - first, 0) / 1000}
    _convert(columns)


def _refuse_day_numbers(times: Numbers) -> None:
    """As seconds they would be on 1 January 1970, and finer than nfdump's milliseconds."""
    days = times[(times > 30_000) & (times < 80_000)]
    if (abs(days - days.round(3)) > 1e-6).any():
        raise InputError("its times are a spreadsheet's day numbers; give the records as nfdump printed them")


def _refuse_fractions(whole: Numbers) -> None:
    if np.count_nonzero(np.modf(whole)[0] > 0) >= _MANY_CELLS:
        raise InputError(
            "its ports or bytes are not whole: they may have a spreadsheet's thousands separators"
        )


def _duration(seconds: Numbers) -> Numbers:
    """An exporter's rounding can put the end before the start, and nfdump subtracts milliseconds unsigned."""
    return np.where((abs(seconds - 2**64 / 1000) < 10) | (abs(seconds - 2**32 / 1000) < 10), 0, seconds)


def _flag_bits(text: str) -> int:
    """From `...AP.SF`, from the six letters of nfdump 1.6, or from a number such as `0xdb`."""
    if re.fullmatch(r"0x[0-9a-f]+|\d+", text := text.strip(), re.IGNORECASE | re.ASCII):
        return int(text, 16 if "x" in text.lower() else 10) & 63
    return sum(_LETTERS.get(letter, 0) for letter in set(text.upper()))


def _tcp(
    flags: Codes,
    packets: Numbers,
    answered: NDArray[np.bool_],
    bare_answer: NDArray[np.bool_],
    to_service: NDArray[np.bool_],
) -> tuple[Codes, Codes]:
    """State and handshake. The flags are those of all the packets, and `nfdump -b` keeps one side's."""
    fin, syn, reset, push, ack = (flags & bit != 0 for bit in (_FIN, _SYN, _RST, _PSH, _ACK))
    # SYN and ACK alone are a server's answer, or a client's two packets.
    complete = syn & ack & (push | fin | ((answered | to_service) & (packets > 1)))
    accepted = syn & (ack | (answered & (reset | ~bare_answer)))
    handshake = np.select(
        [complete, accepted, syn], [Handshake.COMPLETE, Handshake.SYNACK, Handshake.SYN], Handshake.NONE
    )
    state = np.select(
        [reset | (syn & answered & ~accepted), fin, complete | ~syn, accepted],
        np.array([State.RST, State.FIN, State.CON, State.ACC]),
        State.REQ.value,
    )
    return state.astype(np.int8), handshake.astype(np.int8)


def _icmp(port: Numbers) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Type and code, from a destination port that is `256 * type + code` or `type.code`."""
    hundredths = np.rint(100 * np.nan_to_num(port).clip(0, 65535)).astype(np.int64)
    whole, decimals = np.divmod(hundredths, 100)
    code = np.where(decimals % 10, decimals, decimals // 10)
    return np.where(whole < 256, whole, whole >> 8), np.where(whole < 256, code, whole & 255)


_ENDS = ("Proto", "SrcAddr", "sp", "DstAddr", "dp")
_RENAMED = {
    **{"ts": "StartTime", "td": "Dur", "pr": "Proto", "sa": "SrcAddr", "da": "DstAddr"},
    # Later releases of 1.7.
    **{"firstSeen": "StartTime", "duration": "Dur", "srcPort": "sp", "dstPort": "dp", "flags": "flg"},
    **{"packets": "ipkt", "inPackets": "ipkt", "bytes": "ibyt", "inBytes": "ibyt"},
    **{"outPackets": "opkt", "outBytes": "obyt"},
}
_OWN = {**dict.fromkeys(("ipkt", "ibyt", "opkt", "obyt", "sp", "dp"), FLOATS), "flg": WORDS}
_TRAILER = re.compile(rb'"?(Summary|No ?matching ?flows|flows\W+bytes\W|\d+("?[,;\t]"?\d+){5}[",;\t]*$)')

CSV = Layout(
    "nfdump",
    ("ipkt", "ibyt", "StartTime", "Dur", *_ENDS),
    _RENAMED,
    _OWN,
    _convert,
    signs=("ts", "firstSeen", "ipkt"),
    trailer=_TRAILER,
    one_way=True,
)
FAST = replace(
    CSV,
    needed=("ipkt", "ibyt", "StartTime", "lastSeen", *_ENDS),
    own=_OWN | {"lastSeen": FLOATS},
    convert=_convert_fast,
    signs=("af",),
)
