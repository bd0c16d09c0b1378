import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_shared.flows.batch import COUNTS, MEASURES, Flows
from fl5g_shared.flows.schema import Cause, Proto, State
from fl5g_shared.model.features import FEATURES, features
from fl5g_shared.training.synthetic import synthetic_flows

WEB = {"Proto": Proto.TCP, "State": State.CON, "Dur": 0.25, "SrcPkts": 6, "DstPkts": 4, "SrcBytes": 1500}
WEB |= {
    "DstBytes": 240,
    "sTtl": 64,
    "dTtl": 49,
    "SrcWin": 64256,
    "DstWin": 8192,
    "SynAck": 0.05,
    "AckDat": 0.02,
}
amounts = st.floats(min_value=0, allow_infinity=False)


def named(**columns):
    return dict(zip(FEATURES, features(Flows.of(1, **columns))[0].tolist(), strict=True))


def test_each_feature_is_what_its_name_says():
    logs = {"duration": 250, "src_packets": 6, "dst_packets": 4, "src_size": 250, "dst_size": 60}
    logs |= {
        "src_payload": 1500 - 6 * 66,
        "src_window": 64256,
        "dst_window": 8192,
        "syn_ack": 50,
        "ack_data": 20,
    }
    expected = dict.fromkeys(FEATURES, 0) | {f"log_{name}": np.log1p(value) for name, value in logs.items()}
    expected |= {
        "small_src_size": 90,
        "small_dst_size": 60,
        "usual_src_window": 64256,
        "usual_dst_window": 61440,
    }
    expected |= {"radio_ack_data": 20, "tcp": 1, "connected": 1, "continued": 1}
    assert named(**WEB, Cause=Cause.STATUS) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@given(
    st.fixed_dictionaries(
        {name: amounts if name in COUNTS else amounts | st.just(np.nan) for name in MEASURES}
    ),
    st.sampled_from(Proto),
    st.sampled_from(State),
)
def test_any_amounts_give_finite_features(measures, proto, state):
    assert np.isfinite(features(Flows.of(1, Proto=proto, State=state, **measures))).all()


def test_features_ignore_the_batch_and_leave_it_unchanged():
    flows = synthetic_flows(np.random.default_rng(0), 40)
    before = flows.numbers.copy()
    singly = [features(flows.take(slice(row, row + 1))) for row in range(len(flows))]
    assert np.array_equal(np.concatenate(singly), features(flows))
    assert np.array_equal(flows.numbers, before, equal_nan=True)
    assert features(Flows.of(0)).shape == (0, len(FEATURES))


def test_a_one_way_record_is_described_from_the_side_that_spoke():
    closing = {"Proto": Proto.TCP, "State": State.FIN, "Dur": 1.5}
    as_sent = named(**closing, SrcPkts=2, SrcBytes=108, sTtl=46, SrcWin=1066)
    assert named(**closing, DstPkts=2, DstBytes=108, dTtl=46) == as_sent


def test_ttl_counts_only_for_unanswered_probes():
    assert named(**WEB) == named(**WEB | {"sTtl": 41, "dTtl": 250})
    assert named(Proto=Proto.UDP, SrcPkts=1, SrcBytes=42, sTtl=44)["log_probe_hops"] == pytest.approx(
        np.log(21)
    )
