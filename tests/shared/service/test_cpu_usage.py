import subprocess

import pytest

from fl5g_shared.service.cpu_usage import WINDOW, CpuMonitor, Usage, UsageWindow
from tests.processes import wait_for


@pytest.mark.parametrize(
    ("ran", "waited", "counted"),
    [(0, 0, 100), (100, 0, 100), (3, 97, 3), (3, 40, 60), (3, 250, 3), (180, 20, 100)],
    ids=["frozen", "spinning", "starved", "starved, then asleep", "several wait", "several run"],
)
def test_only_waiting_for_a_core_is_left_out_of_the_time(ran, waited, counted):
    assert Usage(1100, 7 + ran, 9 + waited).since(Usage(1000, 7, 9)) == counted


def starved_seconds(shares):
    """`shares` has, for each second, the parts of it spent running and waiting."""
    history = UsageWindow(Usage(0))
    for ran, waited in shares:
        last = history.latest
        history.add(Usage(last.time + 1, last.ran + ran, last.waited + waited))
        if history.starved:
            yield history.latest.time


def test_starvation_is_named_once_it_has_lasted_and_no_longer_than_it_does():
    assert list(starved_seconds([(0.03, 0.97)] * 30 + [(1, 0)] * 30)) == list(range(int(WINDOW), 34))


@pytest.mark.parametrize("share", [(0, 0), (1, 0), (0.5, 0.5), (0.001, 0.03)])
def test_an_idle_process_or_one_with_a_fair_share_is_not_starved(share):
    assert not list(starved_seconds([share] * 60))


def test_what_a_process_used_is_kept_when_it_ends():
    with subprocess.Popen(["sh", "-c", "ulimit -t 10; while :; do :; done"]) as child:
        monitor = CpuMonitor(child.pid)
        wait_for(lambda: monitor.sample().ran > 0.05)
        child.kill()
    used = monitor.latest
    assert monitor.sample()[1:] == used[1:]
