import json
from dataclasses import replace

import jsonschema
import numpy as np
import pyarrow as pa
import pytest

from fl5g_agent.incidents.eve import interrupted, to_eve
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.rules.attacks import Attack
from tests.agent.incidents.staging import (
    ATTACKER,
    SCENARIOS,
    VICTIM,
    called,
    feed,
    new_stage,
    scenario,
    shifted,
)

NOW = 1_800_000_000.0


def records(flows, verdicts=None):
    stage = new_stage()
    alerts = feed(stage, flows, verdicts, now=NOW) + stage.close_all(NOW)
    return [json.loads(json.dumps(to_eve(alert, "station"), allow_nan=False)) for alert in alerts]


def renamed(flows, source, target):
    return replace(flows, src=pa.repeat(source, len(flows)), dst=pa.repeat(target, len(flows)))


def test_every_kind_of_alert_passes_the_schema(data):
    validator = jsonschema.Draft202012Validator(json.loads((data / "eve-schema.json").read_text()))
    found = [record for name, each in SCENARIOS.items() if each.expect for record in records(scenario(name))]
    found += [interrupted(found[0], NOW), *records(renamed(scenario("syn-flood"), "", ""))]
    assert (
        len({record["alert"]["signature_id"] for record in found}) == len(Attack) - 1
    )  # no scenario has a tunnel
    for record in found:
        validator.validate(record)
        for values in record["alert"]["metadata"].values():
            assert isinstance(values, list)
            assert {type(value) for value in values} == {str}


def test_an_alert_says_who_what_and_why():
    opening, closing = records(scenario("syn-scan"))
    metadata = closing["alert"]["metadata"]
    assert (opening["src_ip"], opening["dest_ip"], opening["proto"]) == (ATTACKER, VICTIM, "TCP")
    assert opening["timestamp"] == "2027-01-15T08:00:00.000000+0000"
    assert opening["alert"]["metadata"]["reason"][0].startswith(
        "One source probes many ports of a host: pair.ports_15m reached 20 "
    )
    assert "dest_port" not in opening
    assert [metadata[key] for key in ("phase", "kind", "class")] == [["close"], ["scan"], ["SYNScan"]]
    assert [metadata[key] for key in ("origin", "model_version", "flows")] == [["test"], ["0"], ["1000"]]
    assert (metadata["mitre_technique_id"], metadata["top_sources"]) == (["T1046"], [ATTACKER])
    assert metadata["sample_flows"][0].startswith(f"TCP {ATTACKER}:52144 > {VICTIM}:")
    assert closing["flow"]["bytes_toserver"] == 58_000


@pytest.mark.parametrize("names", [("", ""), ("02:42:ac:11:00:02", "02:42:ac:11:00:03"), ("phone", "server")])
def test_no_address_is_invented(names):
    flows = renamed(scenario("syn-flood"), *names)
    opening, _ = records(flows, called(flows, CLASSES.index("SYNFlood")))
    assert not {"src_ip", "dest_ip"} & opening.keys()


@pytest.mark.parametrize("shift", [-1_767_225_600 + 3600, 5e11, np.nan])
def test_a_time_that_is_no_date_is_left_out(shift):
    opening, *_ = records(shifted(scenario("syn-scan"), shift))
    assert not {"start", "end"} & opening["flow"].keys()


def test_an_interrupted_incident_closes_under_its_own_id():
    opening, _ = records(scenario("syn-scan"))
    before, after = opening["alert"]["metadata"], interrupted(opening, NOW + 60)["alert"]["metadata"]
    assert (before["phase"], after["phase"], after["incident_id"]) == (
        ["open"],
        ["close"],
        before["incident_id"],
    )
