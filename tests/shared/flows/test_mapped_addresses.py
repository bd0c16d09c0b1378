from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import decode_table

MAPPED = ["::ffff:10.45.2.254", " ::FFFF:10.45.2.254", "0:0:0:0:0:ffff:10.45.2.254", "::ffff:a2d:2FE"]
OTHERS = [
    "10.0.0.1",
    "",
    "::1",
    "2001:db8::ffff:a2d:2fe",
    "::ffff:1",
    "::ffff:0:a2d:2fe",
    "00:11:22:33:44:55",
]


def test_a_mapped_address_is_read_as_its_ipv4_form():
    written = MAPPED + OTHERS
    flows = decode_table(Flows.of(len(written), SrcAddr=written, DstAddr=MAPPED[0]).to_arrow()).flows
    assert flows.src.to_pylist() == ["10.45.2.254"] * len(MAPPED) + OTHERS
    assert set(flows.dst.to_pylist()) == {"10.45.2.254"}
