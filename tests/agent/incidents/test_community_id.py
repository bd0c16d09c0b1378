import math

import pytest

from fl5g_agent.incidents.community_id import community_id
from fl5g_shared.flows.schema import Proto

SIX = "2001:470:e5bf:dead:4957:2174:e82c:4887", 63943, "2607:f8b0:400c:c03::1a", 25
# The specification's baseline values for the default seed.
BASELINE = [
    (Proto.TCP, ("128.232.110.120", 34855, "66.35.250.204", 80), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
    (Proto.UDP, ("192.168.1.52", 54585, "8.8.8.8", 53), "1:d/FP5EW3wiY1vCndhwleRRKHowQ="),
    (Proto.SCTP, ("192.168.170.8", 7, "192.168.170.56", 7), "1:MP2EtRCAUIZvTw6MxJHLV7N7JDs="),
    (Proto.TCP, SIX, "1:/qFaeAR+gFe1KYjMzVDsMv+wgU4="),
]


@pytest.mark.parametrize(("proto", "ends", "expected"), BASELINE)
def test_both_directions_have_the_specified_id(proto, ends, expected):
    assert community_id(proto, *ends) == community_id(proto, *ends[2:], *ends[:2]) == expected


def test_a_flow_without_addresses_or_ports_has_none():
    assert community_id(Proto.TCP, "", 1, "", 2) == ""
    assert community_id(Proto.UDP, "192.0.2.1", math.nan, "192.0.2.2", 2) == ""
    assert community_id(Proto.ICMP, "192.0.2.1", 8, "192.0.2.2", 0) == ""
