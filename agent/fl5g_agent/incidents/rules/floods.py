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
    HTTPS,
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
    WELL_KNOWN,
)
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State

_CLIENT_LIKE = LATER | RETRIED | MIDSTREAM
_crowd = partial(Limit, relative=True)
_strangers = partial(Limit, relative=True, strangers=True)
_BY_FLOWS = (
    Limit(seconds=10, total=200, one_source=True, lacks=REPLY),
    _crowd(seconds=10, total=400, sources=3, each=20, lacks=LATER),
    _crowd(seconds=2, total=250, sources=16, each=5, lacks=_CLIENT_LIKE),
    _crowd(seconds=10, total=1000, lacks=LATER | RETRIED),
    Limit(seconds=10, total=3000, lacks=RETRIED),
    _strangers(seconds=10, total=250, sources=16, lacks=LATER | RETRIED),
    _strangers(seconds=1, total=30, sources=24, lacks=_CLIENT_LIKE),
    _strangers(seconds=60, total=300, sources=24, each=5, lacks=_CLIENT_LIKE),
)
# Here `total` and `each` are packets a second. Limits that leave out LATER records are for sources that start
# together. Established TCP may be one direction of a transfer, so more is asked of it.
_BY_PACKETS = tuple(
    limit._replace(packets=True)
    for limit in (
        Limit(seconds=5, total=1500, one_source=True, lacks=MIDSTREAM),
        Limit(seconds=5, total=1000, one_source=True, needs=SMALL, lacks=MIDSTREAM),
        Limit(seconds=5, total=5000, one_source=True, needs=SMALL, strangers=True),
        Limit(seconds=5, total=50_000, one_source=True, needs=SMALL),
        Limit(seconds=5, total=8000, sources=2, each=300, lacks=MIDSTREAM),
        _crowd(seconds=5, total=2000, sources=16, each=20, lacks=LATER | MIDSTREAM),
        _crowd(seconds=5, total=500, sources=20, each=15, lacks=LATER | MIDSTREAM),
        _strangers(seconds=5, total=2400, sources=6, each=300, lacks=LATER | MIDSTREAM),
        _strangers(seconds=5, total=300, sources=20, each=15, lacks=LATER | MIDSTREAM),
        _strangers(seconds=5, total=4000, sources=16, each=100),
    )
)
_PERSISTENT = _crowd(seconds=60, total=1000, sources=3, each=30, lacks=LATER)
_REFLECTED = (
    _strangers(seconds=10, total=60, sources=16, needs=REFLECTED, packets=True),
    _crowd(seconds=10, total=100, sources=20, needs=REFLECTED, packets=True),
    _crowd(seconds=10, total=2400, sources=6, each=300, needs=REFLECTED, packets=True),
)
_SYN_ACKS = Limit(seconds=300, total=24, sources=24, needs=LONE_SYN_ACK, strangers=True)
_BY_VERDICTS = Limit(seconds=180, total=300, one_source=True, needs=FLAGGED, lacks=LATER | REPLY)
LIMITS = {
    DATAGRAM: (*_BY_FLOWS, *_BY_PACKETS, *_REFLECTED, _PERSISTENT, _BY_VERDICTS),
    TCP: (*_BY_FLOWS, *_BY_PACKETS, *_REFLECTED, _PERSISTENT, _SYN_ACKS, _BY_VERDICTS),
    PING: (*_BY_FLOWS, *_BY_PACKETS, _BY_VERDICTS._replace(total=100)),
}
ONE_PORT = 0.95
REFLECTED_SHARE = 0.25  # the rest may be fragments, which have no ports
SPEED_TEST_RECORDS = 16
LOSS_SECONDS = 10
LOSS_SHARE = 0.4  # a working service may leave this much of its traffic unanswered
TUNNEL_PORTS = (2152, 4789)  # GTP-U and VXLAN, whose two directions are separate flows
# UDP services that never answer: SNMP traps, syslog, NetFlow, IPFIX, sFlow, StatsD, GELF and collectd.
COLLECTOR_PORTS = (162, 514, 2055, 4739, 6343, 8125, 12201, 25826)
FASTEST_DOWNLOAD = 100_000  # packets a second, which is about 1 Gbit/s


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
        if limit.strangers:
            excused |= np.isin(rows[DPORT], COLLECTOR_PORTS) & rows.have(0, REFLECTED)
        if len(rows) == 1:
            excused |= np.isin(rows[DPORT], TUNNEL_PORTS)
        if len(rows) <= SPEED_TEST_RECORDS or limit.strangers or (limit.packets and limit.relative):
            excused |= _agreed(rows, received, sent)
        if limit.one_source and limit.packets:
            excused |= _quic_download(rows)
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


def _quic_download(rows: Rows) -> Mask:
    """Marks a web server's large packets whose acknowledgements take another route."""
    from_web_server: Mask = rows[SPORT] == HTTPS
    return from_web_server & rows.have(REPLY, SMALL) & (rows[PACE] < FASTEST_DOWNLOAD)


def _name(evidence: Rows, flows: Flows) -> Attack:
    if evidence[CHANNEL][0] == TCP:
        # A lone reset looks like a reply too, but only one from a service's port was reflected.
        reflected = evidence.have(REFLECTED) | evidence.have(REPLY) & (evidence[SPORT] < WELL_KNOWN)
        if reflected.mean() >= 0.5:
            return Attack.TCP_REFLECTION
        syn = np.isin(flows.state, (State.REQ, State.ACC)) | (flows["SynAck"] > 0) | (flows["DstPkts"] > 0)
        return Attack.SYN_FLOOD if syn.mean() >= 0.5 else Attack.TCP_FLOOD
    weights = evidence[PACE] + 1
    proto = np.bincount(flows.proto, weights).argmax()
    if proto == Proto.UDP:
        share = np.average(evidence.have(REFLECTED), weights=weights)
        return Attack.UDP_REFLECTION if share >= REFLECTED_SHARE else Attack.UDP_FLOOD
    return Attack.ICMP_FLOOD if proto in (Proto.ICMP, Proto.ICMP6) else Attack.IP_FLOOD


def _reason(breach: Breach, attack: Attack, flows: Flows) -> str:
    evidence = breach.evidence
    if attack in (Attack.UDP_REFLECTION, Attack.TCP_REFLECTION):
        port, _ = commonest(evidence[SPORT][evidence.have(REPLY)])
        what = f"They are replies that the victim never asked for, chiefly from port {port}"
    elif evidence[CHANNEL][0] == PING:
        what = f"They are pings, and the victim answered {np.mean(evidence.have(ANSWERED)):.0%}"
    elif evidence[CHANNEL][0] == TCP:
        what = "No handshake was completed"
    else:
        what = f"The victim answered {'hardly any' if flows['DstPkts'].any() else 'none'}"
    return (
        f"{counted(breach.sources, 'source')} sent {counted(flows['SrcPkts'].sum(), 'packet')} as "
        f"{counted(len(flows), 'flow')} {lasting(evidence, flows['Dur'])}{breach.remarks}. {what}."
    )
