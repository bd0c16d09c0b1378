import io
import random
import struct

import pytest

from fl5g_shared.errors import InputError
from fl5g_shared.meter import files, merging
from fl5g_shared.meter.files import read_frames
from fl5g_shared.meter.merging import Capture, recordings
from tests import packets as p


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 400)


def capture(name, seconds, tail=b""):
    """Each frame spells its own time."""
    frames = [(second, str(second).encode()) for second in seconds]
    records = (struct.pack("<4I", p.EPOCH + at, 0, len(frame), 60) + frame for at, frame in frames)
    content = p.pcap([]) + b"".join(records) + tail
    return Capture(name, lambda: read_frames(io.BytesIO(content)))


def seconds_in(batches):
    for data, frames in batches:
        for time, start, captured, *_ in frames.tolist():
            assert int(data[start : start + captured].tobytes()) == time // 10**6 - p.EPOCH
            yield time // 10**6 - p.EPOCH


def merged(*captures):
    return [(name, list(seconds_in(batches))) for name, batches in recordings(captures)]


def test_any_files_give_their_packets_in_time_order():
    for seed in range(60):
        rng = random.Random(seed)
        starts = [rng.randrange(200) for _ in range(rng.randint(1, 6))]
        times = [sorted(rng.choices(range(at, at + 50), k=rng.choice([1, 2, 3, 90]))) for at in starts]
        ((_, found),) = merged(*(capture("", seconds) for seconds in times))
        assert found == sorted(second for seconds in times for second in seconds), seed


def test_a_capture_long_after_the_others_is_a_recording_of_its_own():
    found = merged(
        capture("later", [9000]), capture("10", [3000, 3001]), capture("none", []), capture("2", [0])
    )
    assert found == [("2", [0, 3000, 3001]), ("later", [9000])]


@pytest.mark.parametrize("wild", [10**6, -(10**6)])
def test_a_wild_time_anywhere_leaves_the_other_packets_in_order(wild):
    for place in range(40):
        first = list(range(40))
        first[place] = wild
        ((_, found),) = merged(capture("b", range(40, 200)), capture("a", first))
        found.remove(wild)
        assert found == [second for second in range(200) if second != place], place


def test_a_damaged_file_is_an_error_after_the_packets_of_all():
    _, batches = next(recordings([capture("a", [0, 1], b"cut"), capture("b", [2, 3])]))
    found = []
    with pytest.raises(InputError, match="past packet 2"):
        found.extend(seconds_in(batches))
    assert found == [0, 1, 2, 3]


def test_only_files_that_overlap_are_open_together(monkeypatch):
    monkeypatch.setattr(merging, "MAX_OVERLAPPING", 2)
    assert len(merged(*(capture("", [at, at + 1]) for at in range(0, 50, 2)))[0][1]) == 50
    with pytest.raises(InputError, match="give fewer"):
        merged(*[capture("", [0, 9])] * 3)
