import math

import pytest

from fl5g_replay.player import ReplayClock
from fl5g_replay.playlist import MAX_PAUSE, Playlist, Recorded, Steady
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from tests.shared.flows.test_logs import CONN, START, lines


def due(pace, *times, starts_file=False):
    return pace.due(Flows.of(len(times), StartTime=times), starts_file).tolist()


def test_a_set_rate_runs_on_across_batches_and_files():
    pace = Steady(4)
    assert due(pace, 9, 9) + due(pace, 1, 1, starts_file=True) == [0, 0.25, 0.5, 0.75]
    assert due(Steady(math.inf), 1, 2) == [0, 0]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((100, 101, 103), [0, 1, 3]),
        ((100, 103, 102, 104), [0, 3, 3, 4]),
        ((100, math.nan, 102), [0, 0, 2]),
        ((100, 1e9, 1e9 + 1), [0, MAX_PAUSE, MAX_PAUSE + 1]),
        ((1e9, 5, 1e9 + 1, 1e9 + 2), [0, 0, 0, 1]),
    ],
    ids=["in order", "out of order", "blank", "years apart", "one stray"],
)
def test_recorded_times_however_they_are_cut(times, expected):
    assert due(Recorded(1), *times) == expected
    pace = Recorded(2)
    assert [2 * due(pace, time)[0] for time in times] == expected


def test_each_file_starts_where_the_last_one_ended():
    pace = Recorded(1)
    assert due(pace, 100, 105) + due(pace, 7, 8, starts_file=True) == [0, 5, 5, 6]
    with pytest.raises(InputError, match="no StartTime"):
        due(pace, math.nan, starts_file=True)


def test_a_short_delay_is_made_up_and_a_long_one_is_not():
    clock = ReplayClock()
    assert clock.position(50, next_due=0) == 0
    assert clock.position(51.5, next_due=1) == 1.5
    assert clock.position(90, next_due=2) == 2
    assert clock.position(91, next_due=3) == 3


def test_whole_connections_are_played_by_their_start(tmp_path):
    log = tmp_path / "conn.log"
    log.write_text(
        lines(*(CONN | {"ts": START + late} for late in (500, 0, 501, 2)), CONN | {"orig_pkts": -1})
    )
    playlist = Playlist([str(log)], Recorded(1), 1)
    (chunk,) = playlist.chunks()
    assert (chunk.flows["StartTime"] - START).tolist() == [0, 2, 500, 501]
    assert chunk.due.tolist() == [0, 2, 2 + MAX_PAUSE, 3 + MAX_PAUSE]
    assert (playlist.rejected, chunk.file_bytes) == (1, log.stat().st_size)
