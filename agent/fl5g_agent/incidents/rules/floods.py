"""Floods of packets that lead to no conversation: direct, spoofed and reflected."""

from functools import partial

import numpy as np

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope, counted, lasting, without_copies
from fl5g_agent.incidents.limits import Breach, Limit, first_breach
from fl5g_agent.incidents.rows import CHANNEL, DPORT, PACE, SOURCE, SPORT, TARGET, Mask, Rows, commonest
from fl5g_agent.incidents.traits import (
    CONVERSED,
    DATAGRAM,
    FLAGGED,
    FUTILE,
    LATER,
    LONE_SYN_ACK,
    MIDSTREAM,
    PING,
    REFLECTED,
    REPLY,
    SCANNED,
    SMALL,
    SPENT,
    TCP,
)
from fl5g_shared.vocabulary import Proto, State

_ANY_CHANNEL = (
    # By flows: one source, a few dozen, any number, and spoofed.
    Limit(10, 200, each=200, lacks=REPLY),
    Limit(10, 400, each=20, sources=3, lacks=LATER, relative=True),
    Limit(10, 1000, lacks=LATER, relative=True),
    Limit(10, 3000),
    Limit(10, 300, sources=16, lacks=LATER, strangers=True, relative=True),
    # By packets: one source, several, a few dozen that start together, and a few dozen strangers.
    Limit(5, 2500, each=2500, lacks=MIDSTREAM, packets=True),
    Limit(5, 1000, each=1000, needs=SMALL, lacks=MIDSTREAM, packets=True),
    Limit(5, 50_000, each=50_000, needs=SMALL, packets=True),
    Limit(5, 8000, each=300, sources=2, lacks=MIDSTREAM, packets=True),
    Limit(5, 2000, each=20, sources=16, lacks=LATER | MIDSTREAM, packets=True, relative=True),
    Limit(5, 4000, each=100, sources=16, packets=True, strangers=True, relative=True),
)
_PERSISTENT = Limit(60, 1000, each=30, sources=3, lacks=LATER, relative=True)
_REFLECTED = Limit(10, 60, sources=16, needs=REFLECTED, packets=True, strangers=True, relative=True)
_BY_VERDICTS = Limit(180, 300, each=300, needs=FLAGGED, lacks=LATER | REPLY)
LIMITS = {
    DATAGRAM: (*_ANY_CHANNEL, _PERSISTENT, _REFLECTED, _BY_VERDICTS),
    TCP: (
        *_ANY_CHANNEL,
        _PERSISTENT,
        _REFLECTED,
        Limit(300, 24, sources=24, needs=LONE_SYN_ACK, strangers=True),
        _BY_VERDICTS,
    ),
    PING: (*_ANY_CHANNEL, _BY_VERDICTS._replace(total=100, each=100)),
}
ONE_PORT = 0.95
SPEED_TEST_RECORDS = 16
LOSS_SHARE = 0.25  # a working service may leave this much of its traffic unanswered
TUNNEL_PORTS = (2152, 4789)  # GTP-U and VXLAN, whose two directions are separate flows
BROADCAST_SUFFIX = ".255"


def judge(case: Case) -> Finding | None:
    received = case.sharing(TARGET)
    suspect = received.have(FUTILE, SPENT) & case.like(received, CHANNEL)
    suspect &= received.have(0, SCANNED) | case.like(received, DPORT)
    rows = received.take(suspect)
    limits = LIMITS[case.trigger[CHANNEL]]
    breach = first_breach(case, rows, limits, case.settings.flood_scale, partial(_unexcused, case, received))
    if not breach:
        return None
    evidence = breach.evidence
    one_port = commonest(evidence[DPORT])[1] >= ONE_PORT
    scope = Scope((TARGET, CHANNEL, DPORT) if one_port else (TARGET, CHANNEL), FUTILE)
    shape_suffices = not breach.limit.needs & FLAGGED
    attack = _name(case, evidence)
    reason = _reason(breach, attack)
    return Finding(attack, evidence, reason, (TARGET, CHANNEL), scope, breach.least_pace, shape_suffices)


def _unexcused(case: Case, received: Rows, rows: Rows, limit: Limit) -> Rows:
    if not limit.packets and limit.each == 1 and _ordinary_loss(case, received, rows, limit):
        return rows.take(slice(0))
    rows = without_copies(rows)
    sent = case.sent_by_target()
    excused = rows.have(REPLY) & np.isin(rows[SOURCE], sent[TARGET].compress(sent.have(0, REPLY)))
    if case.trigger[CHANNEL] == DATAGRAM:
        excused |= _two_way_apart(rows, sent) | _broadcast(case, rows)
        if len(rows) == 1:
            excused |= np.isin(rows[DPORT], TUNNEL_PORTS)
        if len(rows) <= SPEED_TEST_RECORDS:
            excused |= _agreed(rows, received, sent)
    return rows.take(~excused)


def _ordinary_loss(case: Case, received: Rows, rows: Rows, limit: Limit) -> bool:
    """Whether these are just the failures among the many flows that a busy service answers."""
    port, _ = commonest(rows[DPORT])
    served = received.have(CONVERSED, LATER) & (received[DPORT] == port) & case.like(received, CHANNEL)
    served &= case.ages(received) < limit.seconds
    share = len(rows) / (len(rows) + np.count_nonzero(served))
    return bool(share < (2 * LOSS_SHARE if limit.relative else LOSS_SHARE))


def _two_way_apart(rows: Rows, sent: Rows) -> Mask:
    """Marks flows that are answered by another one-way flow, as in a tunnel or under asymmetric routing."""
    answers = sent.have(FUTILE) & (sent[CHANNEL] == DATAGRAM) & ((sent[DPORT] > 0) | sent.have(0, REPLY))
    return np.isin(rows[SOURCE], sent[TARGET].compress(answers))


def _agreed(rows: Rows, received: Rows, sent: Rows) -> Mask:
    """Marks streams of large packets between hosts that also converse: a speed test, or video."""
    partners = np.concatenate(
        [received[SOURCE][received.have(CONVERSED)], sent[TARGET][sent.have(CONVERSED)]]
    )
    return rows.have(0, SMALL) & np.isin(rows[SOURCE], partners)


def _broadcast(case: Case, rows: Rows) -> Mask:
    """Marks announcements to a subnet, which go from a service's port to the same port."""
    address: str = case.recent.flows(rows.take(slice(1))).dst[0].as_py()
    announced: Mask = (rows[SPORT] == rows[DPORT]) & address.endswith(BROADCAST_SUFFIX)
    return announced


def _name(case: Case, evidence: Rows) -> Attack:
    if case.trigger[CHANNEL] == PING:
        return Attack.ICMP_FLOOD
    flows, weights = case.recent.flows(evidence), evidence[PACE] + 1
    if case.trigger[CHANNEL] == TCP:
        if np.mean(evidence.have(REPLY)) >= 0.5:
            return Attack.TCP_REFLECTION
        syn = np.isin(flows.state, (State.REQ, State.ACC)) | (flows["SynAck"] > 0) | (flows["DstPkts"] > 0)
        return Attack.SYN_FLOOD if syn.mean() >= 0.5 else Attack.TCP_FLOOD
    proto = np.bincount(flows.proto, weights).argmax()
    if proto == Proto.UDP:
        reflected = np.average(evidence.have(REFLECTED), weights=weights) >= 0.25  # fragments have no ports
        return Attack.UDP_REFLECTION if reflected else Attack.UDP_FLOOD
    return Attack.ICMP_FLOOD if proto in (Proto.ICMP, Proto.ICMP6) else Attack.IP_FLOOD


def _reason(breach: Breach, attack: Attack) -> str:
    evidence = breach.evidence
    if attack in (Attack.UDP_REFLECTION, Attack.TCP_REFLECTION):
        port, _ = commonest(evidence[SPORT][evidence.have(REPLY)])
        what = f"replies that the victim never asked for, chiefly from port {port}"
    elif evidence[CHANNEL][0] == PING:
        what = "ICMP messages"
    else:
        what = "unanswered, refused or half open" if evidence[CHANNEL][0] == TCP else "all unanswered"
    pace = f", {breach.amount:,.0f} packets a second" if breach.limit.packets else ""
    sent = f"{counted(breach.sources, 'source')} sent {counted(len(evidence), 'flow')} {lasting(evidence)}"
    return f"{sent}{pace}{breach.remarks}: {what}."
