"""Records made from one packet in so many, whose counts the collector has multiplied up again.

Most such flows show one direction by chance. So a flow counts as unanswered only if its destination does.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Cause, Handshake, Missing, Proto, State

LEAST_RATE = 10  # below it, a conversation mostly shows both of its directions
LEAST_SAMPLES = 20  # to one host, before its silence means anything
SILENT_RATIO = 20  # packets received for each one sent; a download's acknowledgements are far more
ACK_BYTES = 66


class SamplingRate:
    """nfdump does not print the rate beside a record, but every count of packets is a multiple of it."""

    def __init__(self, least_counts: int = 1) -> None:
        """It takes so many different counts to be believed, as a generated flood's may all be alike."""
        self._least_counts, self._divisor = least_counts, 0
        self._counts: set[int] = set()

    def after(self, flows: Flows) -> int:
        """The rate of all the records so far, or 1."""
        if self._divisor != 1:
            counts = np.unique([flows["SrcPkts"], flows["DstPkts"]]).astype(np.int64)
            self._divisor = int(np.gcd.reduce(counts, initial=self._divisor))
            if len(self._counts) < self._least_counts:
                self._counts.update(counts[counts > 0][: self._least_counts].tolist())
        believed = self._divisor >= LEAST_RATE and len(self._counts) >= self._least_counts
        return self._divisor if believed else 1


def with_likely_answers(flows: Flows, rate: int) -> Flows:
    """Give an estimated answer to each one-way flow to a host that talks, or of which too little was seen."""
    if rate == 1 or not len(flows):
        return flows
    tcp, udp, sent, returned = (
        flows.proto == Proto.TCP,
        flows.proto == Proto.UDP,
        flows["SrcPkts"],
        flows["DstPkts"],
    )
    hosts = pa.concat_arrays([flows.src, flows.dst]).dictionary_encode().indices.to_numpy()
    ends = 3 * hosts.astype(np.int64) + np.tile(tcp + 2 * udp, 2)  # each protocol apart
    counted = flows.cause != Cause.PAIRED
    refusal = np.isin(flows.state, (State.REQ, State.ACC, State.RST)) & (
        flows.handshake != Handshake.COMPLETE
    )
    received = np.bincount(ends, np.concatenate([returned * counted, sent * counted]))
    talking = counted & ~refusal
    talked = np.bincount(ends, np.concatenate([sent * talking, returned * talking]))
    silent = (received >= LEAST_SAMPLES * rate) & (received > SILENT_RATIO * talked)
    rows = (tcp | udp) & (returned == 0) & ~silent[ends[len(flows) :]]
    flows = replace(flows, numbers=flows.numbers.copy(), codes=flows.codes.copy())
    flows["DstPkts"][rows] = np.ceil(sent[rows] / 2)
    flows["DstBytes"][rows] = ACK_BYTES * flows["DstPkts"][rows]
    flows.missing[rows] |= int(Missing.SPLIT)
    flows.state[rows & (flows.state != State.OTHER)] = State.CON
    flows.handshake[rows & tcp] = Handshake.NONE
    return flows
