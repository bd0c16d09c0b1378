"""Data augmentation: the same flows, as another site would have recorded them."""

from dataclasses import replace

import numpy as np

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, Cause
from fl5g_shared.model.features import STATUS_INTERVAL
from fl5g_shared.training.synthetic import MIN_FRAME, RandomColumns, benign_path

NEAR_HOPS, FAR_HOPS = 5, 20
VLAN_TAG, ETHERNET_HEADER = 4, 14
MIN_PACKET = 20
BRIEF = 0.5  # seconds; a flow shorter than this lasts a few round trips, and a longer one waits on timers


def augment(flows: Flows, rng: np.random.Generator) -> Flows:
    """A copy in which each flow may have another hop distance, link header, round-trip time and window."""
    copy, draw = replace(flows, numbers=flows.numbers.copy()), RandomColumns(rng, len(flows))
    _change_hops(copy, draw)
    _change_link(copy, draw)
    _change_round_trip(copy, draw)
    _change_windows(copy, draw)
    _change_benign_hosts(copy, draw)
    return copy


def _change_hops(flows: Flows, draw: RandomColumns) -> None:
    """A lone benign datagram stays near, since from afar it could not be told from a UDP scan's probe."""
    lone = (flows.label == BENIGN) & (flows.cause == Cause.START) & (flows["SrcPkts"] + flows["DstPkts"] == 1)
    hops = np.where(lone, draw.whole(0, NEAR_HOPS), draw.pick(0, draw.count(1, FAR_HOPS)))
    flows["sTtl"][:] = np.maximum(flows["sTtl"] - hops, 1)


def _change_link(flows: Flows, draw: RandomColumns) -> None:
    """A VLAN tag, a tun device with no link header, or a wire that pads short frames."""
    extra = draw.chance(0.2) * draw.pick(VLAN_TAG, VLAN_TAG, -ETHERNET_HEADER)
    for side in ("Src", "Dst"):
        packets, size = flows[f"{side}Pkts"], flows[f"{side}Bytes"]
        least = np.where(draw.chance(0.1) & (extra >= 0), MIN_FRAME, MIN_PACKET)
        size[:] = np.maximum(size + extra * packets, least * packets)


def _change_round_trip(flows: Flows, draw: RandomColumns) -> None:
    to_server, to_client = draw.pick(1, draw.spread(0.3, 10)), draw.pick(1, draw.spread(0.5, 2))
    flows["SynAck"][:] *= to_server
    flows["AckDat"][:] *= to_client
    duration = flows["Dur"]
    stretched = np.minimum(duration * np.sqrt(to_server * to_client), STATUS_INTERVAL)
    duration[:] = np.where(duration < BRIEF, stretched, duration)


def _change_windows(flows: Flows, draw: RandomColumns) -> None:
    for name in ("SrcWin", "DstWin"):
        flows[name][:] *= draw.pick(1, 1, draw.spread(0.4, 2.5))


def _change_benign_hosts(flows: Flows, draw: RandomColumns) -> None:
    """Benign traffic comes from any TCP stack over any path, the attackers' own included."""
    path = benign_path(draw)
    for name in ("SynAck", "AckDat", "SrcWin", "DstWin"):
        measured = flows[name] > 0
        np.copyto(flows[name], path[name], where=measured & (flows.label == BENIGN) & draw.chance(0.5))
