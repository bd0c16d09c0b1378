"""Port scans (one host, many ports) and host sweeps (one port, many hosts)."""

from collections import Counter

import numpy as np

from fl5g_agent.incidents.addresses import neighbourhood
from fl5g_agent.incidents.alert import Attack
from fl5g_agent.incidents.case import Case, Finding, Scope, counted, lasting, span
from fl5g_agent.incidents.rows import CHANNEL, DPORT, SOURCE, SPORT, TARGET, Rows, count_distinct
from fl5g_agent.incidents.traits import (
    ANSWERED,
    CONVERSED,
    DATAGRAM,
    LATER,
    PING,
    PROBE,
    REPLY,
    SCANNED,
    SPENT,
    TCP,
)
from fl5g_shared.flows.schema import State

SCAN_SECONDS = 900
SWEEP_SECONDS = 600
SCATTERED_SECONDS = 60
BRISK_SECONDS = 20
DNS = 53
WEB_PORTS = (80, 443)  # a phone without a route fails to reach many hosts on these
TRACEROUTE_PORTS = (33434, 33690)
SERVICE_PORTS = 10_000  # media, FTP data and NAT traversal wander among the ports above this
HIGH_PORT_FACTOR = 3
ANSWERED_FACTOR = 3
SCATTERED_FACTOR = 4
SCATTERED_FAILURES = 0.75  # peer-to-peer clients reach more of their peers than this leaves
FLOODING_SOURCES = 12
FLOODING_PACE = 2000
SYN_WITH_OPTIONS = 66  # bytes; an operating system's SYN has options, and a scanner's own has few
HOSTS_NAMED = 512

_NOT_EVIDENCE = REPLY | SCANNED | SPENT


def judge_ports(case: Case) -> Finding | None:
    received = case.sharing(TARGET)
    probing = received.have(PROBE, _NOT_EVIDENCE) & case.like(received, CHANNEL)
    probing &= case.ages(received) < SCAN_SECONDS
    if case.trigger[CHANNEL] == DATAGRAM:
        probing &= (received[DPORT] < TRACEROUTE_PORTS[0]) | (received[DPORT] > TRACEROUTE_PORTS[1])
    probes = received.take(probing & case.like(received, SOURCE))
    ports = count_distinct(probes[DPORT])
    if ports < case.settings.scan_ports:
        return None
    service_ports = count_distinct(probes[DPORT][probes[DPORT] < SERVICE_PORTS])
    if 10 * service_ports < ports < HIGH_PORT_FACTOR * case.settings.scan_ports:
        return None
    if _flood_on_random_ports(case, probes, received.take(probing)):
        return None
    reason = f"One source probed {counted(ports, 'port')} {lasting(probes)}; {_answers(probes)}."
    scope = Scope((SOURCE, TARGET, CHANNEL), PROBE)
    return Finding(_name(case, probes), probes, reason, (TARGET, CHANNEL), scope, _least_pace(probes))


def _flood_on_random_ports(case: Case, probes: Rows, everybodys: Rows) -> bool:
    """A scan has one source or a few decoys. A UDP scan also keeps its source port, or takes its time."""
    attempts = everybodys.take(case.ages(everybodys) < SCATTERED_SECONDS).distinct((SOURCE, DPORT))
    _, ports_each = np.unique(attempts[SOURCE], return_counts=True)
    if np.count_nonzero(2 * ports_each >= case.settings.scan_ports) >= FLOODING_SOURCES:
        return True
    return bool(
        case.trigger[CHANNEL] == DATAGRAM
        and len(probes) > FLOODING_PACE * span(probes)
        and 2 * count_distinct(probes[SPORT]) > len(probes)
        and np.median(probes[DPORT]) > SERVICE_PORTS
    )


def _name(case: Case, probes: Rows) -> Attack:
    if case.trigger[CHANNEL] == DATAGRAM:
        return Attack.UDP_SCAN
    flows = case.recent.flows(probes)
    if np.mean(np.isin(flows.state, (State.CON, State.FIN)) & ~(flows["SynAck"] > 0)) > 0.5:
        return Attack.STEALTH_SCAN
    ipv6_extra = 20 * (":" in flows.dst[0].as_py())
    with_options = flows["SrcBytes"] >= (SYN_WITH_OPTIONS + ipv6_extra) * flows["SrcPkts"]
    return Attack.CONNECT_SCAN if np.mean(with_options | (flows["AckDat"] > 0)) > 0.5 else Attack.SYN_SCAN


def judge_hosts(case: Case) -> Finding | None:
    """Clients reach many hosts too, but those answer and are scattered; a sweep fails, or walks a subnet."""
    sent = case.sharing(SOURCE)
    sent = sent.take(case.like(sent, CHANNEL, DPORT) & (case.ages(sent) < SWEEP_SECONDS))
    probing = sent.have(PROBE, _NOT_EVIDENCE)
    if count_distinct(sent[TARGET][probing]) < case.settings.sweep_hosts:
        return None
    # A server that calls its own clients, each in its own time, is not sweeping them.
    probing &= (case.ages(sent) < BRISK_SECONDS) | case.strangers(sent[TARGET], case.settings.lookback)
    reached = sent.have(ANSWERED if case.trigger[CHANNEL] == PING else CONVERSED)
    failed = probing & ~np.isin(sent[TARGET], sent[TARGET][reached])
    seconds = SCATTERED_SECONDS if case.trigger[DPORT] in WEB_PORTS else SWEEP_SECONDS
    fresh = sent.have(0, LATER) & (case.ages(sent) < seconds)
    tried, missed = count_distinct(sent[TARGET][fresh]), count_distinct(sent[TARGET][fresh & failed])
    if missed >= max(SCATTERED_FACTOR * case.settings.sweep_hosts, SCATTERED_FAILURES * tried):
        probes = sent.take(fresh & probing)
    else:
        probes = _in_one_subnet(case, sent.take(probing), failed[probing].tolist())
    if not len(probes):
        return None
    channel, port = case.trigger[CHANNEL], case.trigger[DPORT]
    reason = (
        f"One source {'pinged' if channel == PING else f'probed port {port} of'} "
        f"{counted(count_distinct(probes[TARGET]), 'host')} {lasting(probes)}; {_answers(probes)}."
    )
    attack = {TCP: Attack.TCP_SWEEP, DATAGRAM: Attack.UDP_SWEEP, PING: Attack.PING_SWEEP}[channel]
    return Finding(
        attack, probes, reason, (SOURCE,), Scope((SOURCE, CHANNEL, DPORT), PROBE), _least_pace(probes)
    )


def _in_one_subnet(case: Case, probes: Rows, failed: list[bool]) -> Rows:
    """The probes of a subnet in which enough hosts were tried.

    A host that answers counts for less. A name server that answers counts against, as a resolver asks
    whole farms of them.
    """
    probes = probes.take(slice(-HOSTS_NAMED, None))
    hosts = case.recent.flows(probes).dst.to_pylist()
    points: Counter[str] = Counter()
    for_answer = -1 if case.trigger[DPORT] == DNS and case.trigger[CHANNEL] == DATAGRAM else 1
    for host, missed in dict(zip(hosts, failed[-HOSTS_NAMED:], strict=True)).items():
        points[neighbourhood(host)] += ANSWERED_FACTOR if missed else for_answer
    subnet, most = points.most_common(1)[0]
    if most < ANSWERED_FACTOR * case.settings.sweep_hosts:
        return probes.take(slice(0))
    return probes.take(np.array([neighbourhood(host) == subnet for host in hosts]))


def _answers(probes: Rows) -> str:
    share = np.mean(probes.have(ANSWERED))
    return f"{share:.0%} of the probes were answered or refused" if share else "no probe was answered"


def _least_pace(probes: Rows) -> float:
    """Low enough for the scan to slow down, and above the odd failure of the source's other traffic."""
    return min(len(probes) / max(span(probes), 1) / 4, 0.1)
