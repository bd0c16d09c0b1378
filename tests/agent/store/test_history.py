import time

from fl5g_agent.incidents.eve import interrupted
from fl5g_agent.settings import HistorySettings
from fl5g_agent.store import incidents, labelling
from fl5g_agent.store.history import HOUR, History
from fl5g_agent.store.labels import Selection
from fl5g_shared.cli.config import Duration
from tests.agent.store.traffic import alert, flows, judged, record, remember

DAY = 24 * HOUR


def remembered(state_dir, start=0, end=1e11):
    return labelling.search(state_dir, Selection(start, end), time.time()).verdicts


def incident_ids(state_dir):
    with incidents.INCIDENTS.reading(state_dir) as db:
        return [incident.id for incident in incidents.read(db, "TRUE")]


def test_a_flood_leaves_earlier_days_earlier_minutes_and_ordinary_flows_alone(tmp_path):
    hour = (time.time() // HOUR - 1) * HOUR
    with History(tmp_path, HistorySettings(flows_per_hour=1000)) as history:
        for size, moment in (900, hour - 3 * DAY), (150, hour), (100, hour + 1800):
            history.add(flows(size), judged(flows(size)), "sensor", moment)
        for number in range(50):
            flood = flows(8000, first=8000 * number)
            history.add(flood, judged(flood, "SYNFlood"), "sensor", hour + 1800)
    assert remembered(tmp_path, end=hour - DAY) == {"Benign": 900}
    this_hour = remembered(tmp_path, start=hour)
    assert this_hour["Benign"] == 250
    assert 500 <= this_hour["SYNFlood"] <= 750


def test_flows_expire_and_no_retention_keeps_none(tmp_path):
    remember(tmp_path, flows(3), now=time.time() - 7 * DAY - 2 * HOUR)
    remember(tmp_path, flows(5), now=time.time() - 6 * DAY)
    assert remembered(tmp_path) == {"Benign": 5}
    with History(tmp_path, HistorySettings(keep_flows=Duration(0))) as history:
        history.add(flows(2), judged(flows(2)), "sensor", time.time())
    assert not remembered(tmp_path)


def test_incidents_left_open_are_handed_back_until_closed(tmp_path):
    opened = alert(flows(4, StartTime=1.7e9), "left", phase="open")
    record(tmp_path, opened, alert(flows(1), "done", phase="open"), alert(flows(1), "done"))
    with History(tmp_path, HistorySettings()) as history:
        assert history.left_open() == [opened[1]]
        history.record(None, interrupted(opened[1], time.time()))
    with History(tmp_path, HistorySettings()) as history:
        assert history.left_open() == []
    with incidents.INCIDENTS.reading(tmp_path) as db:
        assert len(incidents.find(db, "left")[1]) == 4


def test_incidents_are_bounded_in_number_and_age(tmp_path):
    record(tmp_path, *(alert(flows(1), name) for name in "abcd"), settings=HistorySettings(max_incidents=2))
    assert incident_ids(tmp_path) == ["c", "d"]
    record(tmp_path, settings=HistorySettings(keep_incidents=Duration(0)))
    assert incident_ids(tmp_path) == []
