"""Argus's State and a flow's Handshake, from what other tools record: TCP's flags and ICMP's type."""

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.schema import Handshake, Proto, State

FIN, SYN, RST, ACK = 1, 2, 4, 16
ETHERNET_BYTES = 14

ICMP_STATES, ICMP6_STATES = np.zeros((2, 256), np.int8)
ICMP_STATES[[3, 4, 5, 11, 12]] = ICMP6_STATES[[1, 2, 3, 4]] = State.ERROR
ICMP_STATES[[8, 0, 13]] = State.ECO, State.ECR, State.TST
ICMP6_STATES[[128, 129]] = State.ECO, State.ECR

Codes = NDArray[np.int8]


def tcp_states(sent: Codes, returned: Codes) -> tuple[Codes, Codes]:
    """State and Handshake, from the flags of all the source's packets and of all the destination's."""
    both = sent | returned
    began = (sent & SYN > 0) & (sent & ACK == 0)
    accepted = returned & (SYN | ACK) == SYN | ACK
    lone_answer = (sent & ~RST == SYN | ACK) & ~accepted
    complete = accepted & (sent & ACK > 0)
    handshake = np.select(
        [complete, accepted | lone_answer, sent & SYN > 0],
        [Handshake.COMPLETE, Handshake.SYNACK, Handshake.SYN],
        Handshake.NONE,
    )
    state = np.select(
        [both & RST > 0, both & FIN > 0, handshake == Handshake.SYNACK, began],
        [State.RST, State.FIN, State.ACC, State.REQ],
        State.CON,
    )
    return state.astype(np.int8), handshake.astype(np.int8)


def other_states(proto: Codes, icmp_type: NDArray[np.float64], answered: NDArray[np.bool_]) -> Codes:
    """State for every protocol but TCP."""
    kind = np.where((icmp_type >= 0) & (icmp_type < 256), icmp_type, 255).astype(np.uint8)
    state = np.select(
        [proto == Proto.ICMP, proto == Proto.ICMP6, answered],
        [ICMP_STATES[kind], ICMP6_STATES[kind], State.CON],
        State.INT,
    )
    return state.astype(np.int8)
