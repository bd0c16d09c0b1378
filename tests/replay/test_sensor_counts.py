from hypothesis import given
from hypothesis import strategies as st

from fl5g_replay.sender import MESSAGE_ROWS
from fl5g_replay.sensor.sensor import Backlog
from fl5g_replay.sensor.sources import ArgusStats, Health
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.schema import State


@given(st.lists(st.integers(0, 2 * MESSAGE_ROWS), max_size=8), st.integers(1, 4 * MESSAGE_ROWS))
def test_the_backlog_keeps_the_newest_flows_and_counts_the_rest(sizes, limit):
    backlog, total, dropped, kept = Backlog(limit), 0, 0, []
    for size in sizes:
        dropped += backlog.put(Flows.of(size, SrcPkts=range(total, total + size)))
        total += size
    while (flows := backlog.take(0)) is not None:
        assert 0 < len(flows) <= MESSAGE_ROWS
        kept += flows["SrcPkts"].tolist()
    assert dropped == max(0, total - limit)
    assert kept == list(range(dropped, total)) and backlog.size == 0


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
