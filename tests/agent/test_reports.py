import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl5g_agent.federation.reports import report_of, without_addresses
from fl5g_agent.store.incidents import StoredIncident

METADATA = {
    "incident_id": "0123456789ab",
    "phase": "update",
    "kind": "flood",
    "class": "UDPFlood",
    "rule": "one-source-packets",
    "origin": "probe-at-10.9.9.9",
    "reason": "New victims: 10.2.2.3. When it opened: reached 1,200 for 2001:db8::1, with a limit.",
    "flows": "7",
    "peak_pps": "1200",
    "top_sources": "2001:db8::1",
    "teid": "0x0000002a",
    "gnb": "10.3.3.3",
    "subscriber": "001010000000001",
    "sample_flows": "UDP [2001:db8::1]:53 > 10.2.2.2:5353",
}
ALERT = {"signature": "FL5G UDP flood", "metadata": {key: [value] for key, value in METADATA.items()}}
INCIDENT = StoredIncident(1, 2, {"src_ip": "2001:db8::1", "dest_ip": "10.2.2.2", "alert": ALERT})
SHARED = {
    "victim": "10.2.2.2",
    "sources": "2001:db8::1",
    "teids": "0x0000002a",
    "subscribers": "001010000000001",
}


@pytest.mark.parametrize("share", [[], *([key] for key in SHARED)])
def test_a_report_holds_only_what_is_shared(share):
    report = report_of(INCIDENT, None, share)
    sent = msgspec.json.encode(report).decode()
    assert [key for key, value in SHARED.items() if value in sent] == share
    assert not any(address in sent for address in ("10.9.9.9", "10.3.3.3", "10.2.2.3"))
    assert (report.flows, report.peak_pps, report.is_open) == (7, 1200, True)
    assert report.reason == "reached 1,200 for one host, with a limit."


@settings(derandomize=True, max_examples=200)
@given(st.ip_addresses(), st.sampled_from(["for {}, and", "to {}.", "({})"]))
def test_no_spelling_of_an_address_stays_in_a_text(address, text):
    mapped = [f"::ffff:{address}"] if address.version == 4 else []
    for spelling in str(address), address.exploded.upper(), *mapped:
        assert without_addresses(text.format(spelling)) == text.format("one host")
