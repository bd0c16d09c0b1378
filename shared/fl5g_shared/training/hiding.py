"""The same flows, as a format with fewer columns would have recorded them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.layouts.layout import GROUPS
from fl5g_shared.flows.schema import Cause, Handshake, Missing, Proto, State


class Hidden(NamedTuple):
    groups: Missing
    flags: bool  # TCP's flags tell how far the handshake got


_COUNTS_ONLY = Missing.TTL | Missing.WINDOW | Missing.TIMING | Missing.CAUSE
FORMATS = {
    "Zeek, EVE, NetFlow": Hidden(_COUNTS_ONLY, True),
    "Bot-IoT": Hidden(_COUNTS_ONLY, False),
    "binetflow": Hidden(_COUNTS_ONLY | Missing.SPLIT, True),
    "binetflow without flags": Hidden(_COUNTS_ONLY | Missing.SPLIT, False),
    "UNSW-NB15": Hidden(Missing.WINDOW | Missing.CAUSE, False),
}
ANY_GROUPS_SHARE = 0.3  # `ra` prints whichever columns it is asked for


def hide(flows: Flows, groups: ArrayLike, flags: ArrayLike) -> Flows:
    """A copy without these groups. Its counts stay, as the features of a SPLIT flow use only their totals."""
    copy = replace(flows, numbers=flows.numbers.copy(), codes=flows.codes.copy())
    hidden = np.asarray(groups, np.int8) & ~flows.missing
    one_way = (flows["SrcPkts"] * flows["DstPkts"] == 0) & (hidden & Missing.STATE.value == 0)
    hidden &= ~(one_way * np.int8(Missing.SPLIT))  # the state shows that one side has the totals
    lacks = {group: hidden & group.value != 0 for group in Missing}
    step = np.select(
        [flows["AckDat"] > 0, flows["SynAck"] > 0, (flows.state == State.REQ) | (flows["SrcPkts"] == 1)],
        [Handshake.COMPLETE, Handshake.SYNACK, Handshake.SYN],
        Handshake.NONE,
    )
    told = lacks[Missing.TIMING] & np.asarray(flags) & (flows.proto == Proto.TCP)
    copy.handshake[told] = step[told]
    for group in Missing.TTL, Missing.WINDOW, Missing.TIMING:
        for name in GROUPS[group]:
            copy[name][lacks[group]] = np.nan
    copy["Dur"][lacks[Missing.DURATION]] = 0
    copy.state[lacks[Missing.STATE]] = State.OTHER
    copy.cause[lacks[Missing.CAUSE]] = Cause.START
    copy.missing[:] |= hidden
    return copy


def hide_some(flows: Flows, share: ArrayLike, rng: np.random.Generator) -> Flows:
    """A copy in which that share of the flows lacks what one of FORMATS does, or any groups but DURATION."""
    size = len(flows)
    groups, flags = np.array(list(FORMATS.values()))[rng.integers(len(FORMATS), size=size)].T
    groups = np.where(rng.random(size) < ANY_GROUPS_SHARE, rng.integers(Missing.DURATION, size=size), groups)
    return hide(flows, groups * (rng.random(size) < np.asarray(share)), flags != 0)
