from fl5g_agent.subscribers import sessions
from fl5g_agent.subscribers.sessions import SessionTable, address_key
from fl5g_agent.transport.messages import MessageDecoder, RawMessage
from fl5g_agent.transport.origins import GapCounter, Origins
from fl5g_replay.sensor.backlog import MAX_EVENTS, Backlog
from fl5g_shared import wire
from fl5g_shared.sessions.events import Event

UP, DOWN, MOVED = ("upf", 1), ("gnb", 1), ("other gnb", 1)


def start(time, seid, name, teid=1, upf="n4"):
    rules = (2, teid, ("upf",)), (1, teid, ("gnb",))
    return Event("start", time, upf, seid, name, "", (f"2001:db8:{teid}::1",), rules)


def table_after(*events, **options):
    table = SessionTable(**options)
    for event in events:
        table.apply(event)
    return table


def names(table, key, *spans):
    return ["".join(one.subscriber for one in table.holders(key, *span) or ()) for span in spans]


def test_a_teid_or_address_that_is_used_again_is_each_holders_in_turn():
    table = table_after(start(10, 1, "a"), Event("end", 20, "n4", 1), start(30, 1, "b"))
    for key in UP, DOWN, address_key("2001:db8:1::abcd"):
        assert names(table, key, (5, 15), (11, 19), (21, 29), (15, 35), (31, 99)) == ["", "a", "", "", "b"]


def test_after_handover_the_old_tunnel_is_no_longer_the_subscribers():
    table = table_after(start(10, 1, "a"), Event("change", 20, "n4", 1, rules=((1, 1, ("other gnb",)),)))
    found = [names(table, key, (11, 19), (21, 29)) for key in (UP, DOWN, MOVED)]
    assert found == [["a", "a"], ["a", ""], ["", "a"]]


def test_a_missed_deletion_a_gap_or_a_rival_claim_blames_nobody_else():
    assert names(table_after(start(10, 1, "a"), start(20, 2, "b")), UP, (11, 19), (21, 29)) == ["a", "b"]
    assert names(table_after(start(10, 1, "a"), Event("gap", 20)), UP, (11, 19), (21, 29)) == ["a", ""]
    assert names(table_after(start(10, 1, "a"), start(20, 2, "b", upf="stranger")), UP, (21, 29)) == [""]


def test_a_full_table_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_ENDED", 30)
    table = table_after(*(start(n, n, str(n), teid=n) for n in range(1000)), max_sessions=100)
    known = [n for n in range(1000) if table.holders(("upf", n), n, n) is not None]
    assert len(table) == 100 and known == list(range(890, 1000))


def test_a_sensor_that_restarts_or_loses_messages_leaves_a_gap(tmp_path):
    seen = []
    with GapCounter(tmp_path / "senders") as gaps:
        decoder = MessageDecoder(gaps, Origins(tmp_path))
        decoder.on_sessions = seen.extend
        for origin, sender, number in (
            ("n4", "a", 0),
            ("n3", "b", 0),
            ("n4", "a", 1),
            ("n4", "a", 3),
            ("n4", "c", 0),
        ):
            events = (start(1, 1, "a"),) if origin == "n4" else ()
            frames = wire.encode(None, wire.Metadata(origin, sender, number, {}, sessions=events))
            assert not list(decoder.decode([RawMessage(*frames)], 5))
    assert [event.kind for event in seen] == ["start", "start", "gap", "start", "gap", "start"]


def test_a_sensors_events_go_in_order_within_the_limit_or_give_way_to_a_gap():
    backlog, events, sent = Backlog(100), [start(n, n, "a" * 128) for n in range(100)], []
    backlog.put_sessions(events)
    while some := backlog.take_sessions():
        sent += wire.decode_metadata(wire.encode(None, wire.Metadata("a" * 300, sessions=some))[1]).sessions
    assert sent == events
    backlog.put_sessions(events[5:6] * (MAX_EVENTS + 1))
    assert backlog.take_sessions() == (Event("gap", 5),)
