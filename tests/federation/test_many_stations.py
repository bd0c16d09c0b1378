"""A real coordinator with more stations than it has connections to its SuperLink."""

import json
import socket
import time

from fl5g_coordinator.status import by_reason
from fl5g_lab.study.trials import LocalStation
from fl5g_shared.service import status_socket
from fl5g_shared.service.children import in_background
from fl5g_shared.training.dataset import Dataset
from tests.fleet import Fleet
from tests.learning import generated, shipped
from tests.light_stations import LightFleet, LightStation

STATIONS = 12


def test_every_light_station_trains_in_a_round(tmp_path):
    with Fleet(
        tmp_path, config=f"[learning]\nrounds = 1\nquorum = {STATIONS}\n[learning.local]\nsteps = 20"
    ) as fleet:
        light = LightFleet(fleet, STATIONS, LocalStation(Dataset.of(generated(0)), shipped()))
        fleet.start_coordinator()
        fleet.callback(light.close)
        light.start(LightStation.check_in, LightStation.sync, LightStation.supernode, LightStation.heartbeat)
        [record] = fleet.wait(lambda: fleet.status().get("history"))
        assert (record["outcome"], len(record["trained"]), record["failed"]) == ("accepted", STATIONS, {})
    assert "Traceback" not in fleet.log("coordinator")


def test_a_problem_that_many_share_is_given_once():
    problems = {f"s{number}": "late" for number in range(200)} | {"north": "gone"}
    assert by_reason(problems) == ["s0, s1, s2 and 197 more: late", "north: gone"]


def test_a_status_larger_than_the_socket_s_buffer_reaches_a_reader_that_is_slow(tmp_path):
    status = {"history": [[f"station-{number}" for number in range(200)]] * 200}
    with status_socket.listening(tmp_path) as listener, socket.socket(socket.AF_UNIX) as reader:
        reader.connect(listener.getsockname())
        in_background(lambda: status_socket.answer(listener, lambda: status))
        time.sleep(10 * status_socket.HANDOVER_SECONDS)
        with reader.makefile("rb") as reply:
            assert json.load(reply) == status
