"""Floods of packets that lead to no conversation: direct, spoofed and reflected."""

from functools import partial

import numpy as np

from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope, counted, lasting, without_copies
from fl5g_agent.incidents.limits import Breach, Limit, first_breach, within_reach
from fl5g_agent.incidents.rows import CHANNEL, DPORT, PACE, SOURCE, SPORT, TARGET, Mask, Rows, commonest
from fl5g_agent.incidents.traits import (
    ANSWERED,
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
    RETRIED,
    SCANNED,
    SMALL,
    SPENT,
    TCP,
)
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import Proto, State

_CLIENT_LIKE = LATER | RETRIED | MIDSTREAM
_ANY_CHANNEL = (
    # By flows: one source, a few dozen, any number, and strangers, who may be spoofed.
    Limit(10, 200, each=200, lacks=REPLY),
    Limit(10, 400, each=20, sources=3, lacks=LATER, relative=True),
    Limit(10, 1000, lacks=LATER | RETRIED, relative=True),
    Limit(10, 3000, lacks=RETRIED),
    Limit(10, 250, sources=16, lacks=LATER | RETRIED, strangers=True, relative=True),
    Limit(1, 30, sources=24, lacks=_CLIENT_LIKE, strangers=True, relative=True),
    Limit(60, 300, each=5, sources=24, lacks=_CLIENT_LIKE, strangers=True, relative=True),
    # By packets: one source, several, a few dozen that start together, and a few dozen strangers.
    Limit(5, 1500, each=1500, lacks=MIDSTREAM, packets=True),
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
LOSS_SECONDS = 10
LOSS_SHARE = 0.4  # a working service may leave this much of its traffic unanswered
TUNNEL_PORTS = (2152, 4789)  # GTP-U and VXLAN, whose two directions are separate flows


def judge(case: Case) -> Finding | None:
    received = case.sharing(TARGET)
    suspect = received.have(FUTILE, SPENT) & case.like(received, CHANNEL)
    suspect &= received.have(0, SCANNED) | case.like(received, DPORT)
    rows = received.take(suspect)
    limits = within_reach(case, rows, LIMITS[case.trigger[CHANNEL]], case.settings.flood_scale)
    if not limits:
        return None
    sent = case.sent_by_target()
    if _ordinary_loss(case, received, sent, rows):
        limits = [limit for limit in limits if limit.one_source or limit.packets]
    breach = first_breach(case, rows, limits, partial(_unexcused, case, received, sent))
    if not breach:
        return None
    evidence = breach.evidence
    one_port = commonest(evidence[DPORT])[1] >= ONE_PORT
    fields = (TARGET, CHANNEL, DPORT) if one_port else (TARGET, CHANNEL)
    scope = Scope(fields, FUTILE, breach.limit.lacks & RETRIED)
    shape_suffices = not breach.limit.needs & FLAGGED
    flows = case.recent.flows(evidence)
    attack = _name(evidence, flows)
    reason = _reason(breach, attack, flows)
    return Finding(attack, evidence, reason, (TARGET, CHANNEL), scope, breach.least_pace, shape_suffices)


def _ordinary_loss(case: Case, received: Rows, sent: Rows, futile: Rows) -> bool:
    """Whether the futile flows are just the failures among the many that a busy service answers."""
    ports = futile[DPORT][case.ages(futile) < LOSS_SECONDS]
    if not len(ports):
        return False
    port, _ = commonest(ports)
    served = received.have(CONVERSED, LATER) & (received[DPORT] == port) & case.like(received, CHANNEL)
    answers = np.count_nonzero(served & (case.ages(received) < LOSS_SECONDS))
    if port and case.trigger[CHANNEL] == DATAGRAM:  # asymmetric routing makes each answer a flow of its own
        apart = (sent[SPORT] == port) & case.like(sent, CHANNEL) & (case.ages(sent) < LOSS_SECONDS)
        if 2 * np.count_nonzero(apart) > len(ports):
            return True
    return bool(len(ports) < LOSS_SHARE * (len(ports) + answers))


def _unexcused(case: Case, received: Rows, sent: Rows, rows: Rows, limit: Limit) -> Rows:
    by_ports = limit.one_source and not limit.packets and case.trigger[CHANNEL] != PING
    rows = rows.distinct((SOURCE, SPORT, DPORT)) if by_ports else without_copies(rows)
    excused = rows.have(REPLY) & np.isin(rows[SOURCE], sent[TARGET].compress(sent.have(0, REPLY)))
    if case.trigger[CHANNEL] == DATAGRAM:
        excused |= _two_way_apart(rows, sent)
        if len(rows) == 1:
            excused |= np.isin(rows[DPORT], TUNNEL_PORTS)
        if len(rows) <= SPEED_TEST_RECORDS:
            excused |= _agreed(rows, received, sent)
    return rows.take(~excused)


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


def _name(evidence: Rows, flows: Flows) -> Attack:
    if evidence[CHANNEL][0] == TCP:
        if np.mean(evidence.have(REPLY)) >= 0.5:
            return Attack.TCP_REFLECTION
        syn = np.isin(flows.state, (State.REQ, State.ACC)) | (flows["SynAck"] > 0) | (flows["DstPkts"] > 0)
        return Attack.SYN_FLOOD if syn.mean() >= 0.5 else Attack.TCP_FLOOD
    weights = evidence[PACE] + 1
    proto = np.bincount(flows.proto, weights).argmax()
    if proto == Proto.UDP:
        reflected = np.average(evidence.have(REFLECTED), weights=weights) >= 0.25  # fragments have no ports
        return Attack.UDP_REFLECTION if reflected else Attack.UDP_FLOOD
    return Attack.ICMP_FLOOD if proto in (Proto.ICMP, Proto.ICMP6) else Attack.IP_FLOOD


def _reason(breach: Breach, attack: Attack, flows: Flows) -> str:
    evidence = breach.evidence
    if attack in (Attack.UDP_REFLECTION, Attack.TCP_REFLECTION):
        port, _ = commonest(evidence[SPORT][evidence.have(REPLY)])
        what = f"They are replies that the victim never asked for, chiefly from port {port}"
    elif evidence[CHANNEL][0] == PING:
        what = f"They are pings, and the victim answered {np.mean(evidence.have(ANSWERED)):.0%}"
    elif evidence[CHANNEL][0] == TCP:
        what = "None of them completed a handshake"
    else:
        what = "None of them was answered"
    return (
        f"{counted(breach.sources, 'source')} sent {counted(flows['SrcPkts'].sum(), 'packet')} as "
        f"{counted(len(flows), 'flow')} {lasting(evidence, flows['Dur'])}{breach.remarks}. {what}."
    )
