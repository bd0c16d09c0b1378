"""The same flows as other tools would have written them, and what `detect` finds there."""

import json

from fl5g_agent.offline import Detector
from fl5g_agent.settings import AgentSettings
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.sources import Source, Sources
from tests.agent.incidents.staging import model
from tests.writers import argus, eve, nfdump, zeek

WRITERS = argus.WRITERS | zeek.WRITERS | eve.WRITERS | nfdump.WRITERS


def found_in(flows):
    return _found(Source("flows", False, map(ParsedBatch, flows.pieces(8192))))


def found_as(name, flows, folder):
    """A tool may have no record of the traffic: Suricata has none of ICMP errors."""
    WRITERS[name](flows, path := folder / name)
    return found_at(path) if path.stat().st_size else set()


def found_at(path):
    return _found(*Sources([path]))


def _found(source):
    """The kind and victim of each incident. A sweep has many victims, so its source stands for them."""
    lines = []
    Detector(AgentSettings(), model(), (), lambda verdicts: None, lines.append).run(source, "test")
    closes = [each for each in map(json.loads, lines) if each["alert"]["metadata"]["phase"] == ["close"]]
    return {
        (
            metadata["kind"][0],
            f"from {each['src_ip']}" if "victim_network" in metadata else each.get("dest_ip"),
        )
        for each in closes
        for metadata in [each["alert"]["metadata"]]
    }
