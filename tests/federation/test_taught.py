"""What one station is taught, another detects: real processes, with the default learning settings."""

import json
import time

import pytest

from tests.fleet import Fleet
from tests.teaching import attack, monitor, recent


@pytest.mark.timeout(600)
def test_an_attack_labelled_and_a_monitor_dismissed_at_one_station_are_known_at_the_other(tmp_path):
    with Fleet(tmp_path, config="") as fleet:

        def incidents(name):
            return json.loads(fleet.at(name, "incidents", "list", "--json").stdout)

        for name in "a", "b":
            fleet.enroll(name)
            fleet.start_station(name)
        fleet.send("a", recent(attack(0), monitor(0)))
        (scan,) = fleet.wait(lambda: incidents("a"))
        fleet.at("a", "incidents", "dismiss", scan["id"])
        fleet.at("a", "label", "range", "--class", "HTTPFlood", "--address", "10.46.0.9", "--from", "1h ago")
        labelled = time.monotonic()
        fleet.start_coordinator()  # only now, so that one run has both labels
        status = fleet.settle("a", "b")
        assert not any(status["stations"]["b"]["labels"].values())
        monitors = monitor(1, 60, 20), monitor(2, 120, 60), monitor(3, 100, 15)
        fleet.send("b", recent(*map(attack, range(1, 8)), *monitors))
        fleet.wait(lambda: fleet.agent("b")["alerts"] >= 6)
        print(f"{time.monotonic() - labelled:.0f} s from the labels to the alerts", status["history"])
        raised = fleet.wait(lambda: len(listed := incidents("b")) >= 6 and listed)
        assert "10.47." not in json.dumps(raised) and len(raised) <= 7
