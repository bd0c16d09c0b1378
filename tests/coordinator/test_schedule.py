import pytest

from fl5g_coordinator.coordinator import ASKS_WITHIN, ONLINE_WITHIN, StationConnection
from fl5g_coordinator.schedule import MAX_BACKOFF, Schedule, ScheduleState, StationNeeds

INTERVAL = 900
NOW = 10_000


def need(trained_revision="1", new=False, behind=False):
    return {"a": StationNeeds(trained_revision, new, behind)}


def after_a_run(before, after, run_type="train"):
    schedule = Schedule(ScheduleState())
    schedule.started(run_type, before, NOW)
    schedule.ended(after, NOW + 20)
    return schedule


@pytest.mark.parametrize(
    ("needs", "since_last_run", "run_type"),
    [
        ({}, 10 * INTERVAL, None),
        (need(), 10 * INTERVAL, None),
        (need(trained_revision=""), 10 * INTERVAL, None),
        (need(trained_revision="", new=True), 1, "train"),
        (need(new=True), INTERVAL - 1, None),
        (need(new=True), INTERVAL, "train"),
        (need(new=True), -INTERVAL, "train"),  # the clock was put back
        (need(behind=True), 1, "deliver"),
        (need(new=True, behind=True), 1, "deliver"),
    ],
)
def test_what_is_due(needs, since_last_run, run_type):
    assert Schedule(ScheduleState(last_run=NOW - since_last_run)).due(needs, NOW, INTERVAL) == run_type


@pytest.mark.parametrize("reported", [True, False], ids=["its own run", "a run that another station started"])
def test_labels_that_come_during_the_first_run_get_one_more_and_no_third(reported):
    schedule = after_a_run(need("", new=reported), need("1", new=True))
    assert schedule.due(need("1", new=True), NOW + 20, INTERVAL) == "train"
    schedule.started("train", need("1", new=True), NOW + 20)
    schedule.ended(need("2", new=True), NOW + 40)
    assert schedule.due(need("2", new=True), NOW + 41, INTERVAL) is None
    assert schedule.due(need("2", new=True), NOW + 20 + INTERVAL, INTERVAL) == "train"


def test_labels_that_come_after_the_first_run_wait():
    schedule = after_a_run(need("", new=True), need("1"))
    assert schedule.due(need("1", new=True), NOW + 30, INTERVAL) is None


def test_a_run_that_was_cut_short_is_owed_even_after_a_restart(tmp_path):
    after_a_run(need(new=True), {}).state.write(tmp_path / "schedule.json")
    schedule = Schedule(ScheduleState.read(tmp_path / "schedule.json"))
    assert schedule.due(need(new=True), NOW + 30, INTERVAL) == "train"


def test_a_station_that_keeps_failing_is_tried_less_often_and_holds_up_no_other():
    schedule, stuck, starts = Schedule(ScheduleState()), need(behind=True), []
    for now in range(NOW, NOW + 5000):
        if run_type := schedule.due(stuck, now, INTERVAL):
            starts.append(now)
            schedule.started(run_type, stuck, now)
            schedule.ended(stuck, now)
    assert starts[1] - starts[0] == 1 and starts[-1] - starts[-2] == MAX_BACKOFF and len(starts) < 20
    assert schedule.due(stuck | {"b": StationNeeds("", True, False)}, starts[-1] + 1, INTERVAL) == "train"


@pytest.mark.parametrize(
    ("silent_for", "working", "stalled"),
    [(3, False, False), (ASKS_WITHIN + 1, False, True), (119, True, False), (121 + ASKS_WITHIN, True, True)],
)
def test_a_supernode_is_judged_by_its_requests(silent_for, working, stalled):
    connection = StationConnection(checked_in=NOW, asked=NOW - silent_for, working=working)
    assert (connection.stalled(NOW, deadline=120), connection.ready(NOW, deadline=120)) == (
        stalled,
        not stalled,
    )
    assert not connection.ready(NOW + ONLINE_WITHIN, deadline=10**6)
