from fl5g_lab.connections import whole_connections
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Cause, State


def test_records_are_joined_until_their_ports_begin_another_connection():
    flows = Flows.of(
        4,
        StartTime=[0, 1, 10, 20],
        Sport=[1, 2, 1, 1],
        Cause=[Cause.START, Cause.START, Cause.STATUS, Cause.START],
        State=[State.CON, State.CON, State.FIN, State.REQ],
        Dur=2,
        SrcPkts=3,
        SrcAddr="192.0.2.1",
        DstAddr="192.0.2.2",
    )
    joined = whole_connections(flows)
    assert joined["StartTime"].tolist() == [1, 0, 20]
    assert (joined["Dur"].tolist(), joined["SrcPkts"].tolist()) == ([2, 12, 2], [3, 6, 3])
    assert joined.state.tolist() == [State.CON, State.FIN, State.REQ]
