"""A flow as detection holds it: its flags, the hashes that counters are keyed by, and its columns."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_agent.detection.addresses import Address, from_words
from fl5g_shared.flows.batch import CODES, NUMBERS, OPTIONAL_CODES, Flows
from fl5g_shared.rules.flags import *  # noqa: F403  (a record's `flags` and `keys`)
from fl5g_shared.rules.flags import PARTS

Records = NDArray[np.void]

DATAGRAMS, SEGMENTS, PINGS = range(CHANNELS := 3)  # ICMP errors go with UDP, whose floods draw them
IPV6_EXTRA = 20  # taken off each packet, so that both versions are judged alike

RECORD = np.dtype(
    [
        ("flags", np.int64),
        ("keys", np.uint64, PARTS),
        ("clock", np.float64),  # its origin's, which never goes back
        ("time", np.float64),
        ("packets", np.float32),  # sent to the victim
        ("signatures", np.int32),  # a bit for each that it could be evidence of
        ("allowed", np.int32),  # a bit for each that an allow rule excuses it from
        ("codes", np.int8, len(CODES)),
        ("judged", np.bool_),  # it has a verdict
        ("flagged", np.bool_),
        ("turned", np.bool_),  # the input had the victim as its source
        ("session", np.uint32),  # its serial number among the tunnels' sessions, or 0
        ("ends", np.uint64, 4),  # the source's two words, and the victim's
        ("numbers", np.float64, len(NUMBERS)),
    ],
    align=True,
)
MISSING, HANDSHAKE = map(CODES.index, OPTIONAL_CODES)
DUR, SENT, RETURNED, SENT_BYTES, RETURNED_BYTES, TTL, WINDOW, SYN_ACK_TIME, ACK_TIME, START, SPORT, DPORT = (
    map(
        NUMBERS.index,
        "Dur SrcPkts DstPkts SrcBytes DstBytes sTtl SrcWin SynAck AckDat StartTime Sport Dport".split(),  # noqa: SIM905
    )
)


def hosts(records: Records, victims: bool) -> list[Address | None]:
    ends = list(map(tuple, records["ends"][:, 2 * victims : 2 * victims + 2].tolist()))
    known = {words: from_words(*words) for words in set(ends)}
    return [known[words] for words in ends]


def to_flows(records: Records) -> Flows:
    """The flows as they came."""
    names = np.array([[str(host or "") for host in hosts(records, end)] for end in (False, True)])
    src, dst = (
        pa.array(end.tolist(), pa.string()) for end in np.where(records["turned"], names[::-1], names)
    )
    return Flows(records["numbers"].T.copy(), records["codes"].T.copy(), src, dst)
