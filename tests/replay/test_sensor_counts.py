from hypothesis import given
from hypothesis import strategies as st

from fl5g_replay.sender import MESSAGE_ROWS
from fl5g_replay.sensor.attached import ArgusStats
from fl5g_replay.sensor.backlog import Backlog
from fl5g_replay.sensor.health import Health
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.schema import State


def drained(backlog):
    messages = list(iter(lambda: backlog.take(0, 0), None))
    assert all(0 < len(message.flows) <= MESSAGE_ROWS for message in messages) and backlog.size == 0
    return Flows.concat([message.flows for message in messages])


@given(st.lists(st.integers(0, 2 * MESSAGE_ROWS), max_size=8), st.integers(1, 4 * MESSAGE_ROWS))
def test_the_backlog_keeps_a_hosts_newest_flows_and_counts_the_rest(sizes, limit):
    backlog, total, dropped = Backlog(limit), 0, 0
    for size in sizes:
        dropped += backlog.put(Flows.of(size, SrcPkts=range(total, total + size)))
        total += size
        assert backlog.size <= limit
    assert bool(dropped) == (total > limit)
    assert drained(backlog)["SrcPkts"].tolist() == list(range(dropped, total))


def test_the_busiest_victims_are_shed_first():
    backlog = Backlog(4000)
    dropped = backlog.put(Flows.of(500, DstAddr="scanned"))
    for _ in range(20):
        dropped += backlog.put(Flows.of(3000, DstAddr="flooded")) + backlog.put(
            Flows.of(1001, DstAddr="second")
        )
    kept = drained(backlog).dst.to_pylist()
    assert [kept.count(host) for host in ("scanned", "flooded", "second")] == [500, 1250, 1250]
    assert dropped == 500 + 20 * 4001 - 3000


def test_a_flood_over_many_hosts_does_not_make_a_scanned_host_the_busiest():
    backlog = Backlog(6400)
    backlog.put(Flows.of(6400, DstAddr=list(map(str, range(6400)))))
    backlog.put(Flows.of(100, DstAddr="scanned"))
    assert drained(backlog).dst.to_pylist().count("scanned") == 100


def test_early_reports_go_first_unless_they_are_stale():
    backlog = Backlog(100)
    backlog.put(Flows.of(1))
    backlog.put_early(Flows.of(2), now=0)
    backlog.put_early(Flows.of(3), now=10)
    assert backlog.size == 1
    assert [(len(flows), early) for flows, early in iter(lambda: backlog.take(0, 10.5), None)] == [
        (3, True),
        (1, False),
    ]


def test_records_that_argus_wrote_and_we_never_got_are_counted():
    def report(records, dropped=0):
        management = Flows.of(1, State=State.CON, SrcPkts=100, DstPkts=records, Sport=dropped)
        return ParsedBatch(Flows.of(0), management=management)

    health = Health()
    stats = ArgusStats(health)
    for reading in ParsedBatch(Flows.of(3)), report(900), ParsedBatch(Flows.of(5)), report(5, dropped=7):
        stats.note(reading)
    assert (health.packets, health.packets_dropped_by_kernel, health.records_dropped_by_argus) == (100, 7, 0)
    for reading in ParsedBatch(Flows.of(4)), report(10):
        stats.note(reading)
    assert health.records_dropped_by_argus == 6
