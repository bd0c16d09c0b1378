from fl5g_shared import wire
from fl5g_shared.flows.batch import Flows
from tests.agent.sending import pusher, status_when
from tests.processes import agent


def test_an_early_report_is_in_no_count_of_flows(tmp_path):
    flows = Flows.of(50, SrcPkts=1, SrcBytes=54, sTtl=64, SrcAddr="192.0.2.1", DstAddr="192.0.2.2")
    with agent(tmp_path), pusher(tmp_path) as socket:
        socket.send_multipart(wire.encode(flows, wire.Metadata("n3", "run", 0, early=True)))
        socket.send_multipart(wire.encode(flows.take(slice(20)), wire.Metadata("n3", "run", 1)))
        now = status_when(tmp_path, classified=20)
    assert (now["received"], now["origins"]["n3"]["flows"]) == (20, 20)
    assert (now["messages"]["total"], now["messages"]["lost"]) == (2, 0)
