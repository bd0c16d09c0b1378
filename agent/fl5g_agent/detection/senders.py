"""Who sent enough of an incident to answer for it, judged by its sample flows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from fl5g_agent.detection import records as r
from fl5g_agent.detection.flags import HEADER_BYTES
from fl5g_agent.detection.records import Records
from fl5g_shared.flows.schema import Handshake, Proto

MAIN_SHARE, PROVEN_SHARE = 0.1, 0.5

Sender = TypeVar("Sender", bound=Hashable)


def main_senders(samples: Records, senders: Sequence[Sender | None]) -> dict[Sender, bool]:
    """Those with a tenth of the packets, the largest first, and whether handshakes prove each.

    A reply counts for nobody, as its sender may be a reflector. A blind forger can send a SYN and an ACK,
    so a handshake is proof only where the server went on to send data.
    """
    numbers, packets = samples["numbers"], samples["packets"].astype(float)
    own = packets * (samples["flags"] & r.REPLY == 0)
    shaken = (numbers[:, r.ACK_TIME] > 0) | (samples["codes"][:, r.HANDSHAKE] == Handshake.COMPLETE)
    proven = (samples["codes"][:, 0] == Proto.TCP) & shaken
    proven &= numbers[:, r.RETURNED_BYTES] > (HEADER_BYTES + r.IPV6_EXTRA) * numbers[:, r.RETURNED]
    sent: dict[Sender, float] = defaultdict(float)
    shown: dict[Sender, float] = defaultdict(float)
    for row in np.flatnonzero(own > 0).tolist():
        if (sender := senders[row]) is not None:
            sent[sender] += own[row]
            shown[sender] += own[row] * proven[row]
    least = MAIN_SHARE * packets.sum()
    return {
        sender: bool(shown[sender] > PROVEN_SHARE * sent[sender])
        for sender in sorted(sent, key=lambda sender: -sent[sender])
        if sent[sender] >= least
    }
