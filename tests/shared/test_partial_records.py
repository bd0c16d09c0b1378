"""Features, verdicts and scores of flows that lack groups of columns."""

import numpy as np
import pytest
from msgspec import structs

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import NO_VERDICT, Handshake, Missing, Proto, State
from fl5g_shared.model.features import ABSENT, FEATURES, features
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.model.scores import Scores
from fl5g_shared.training.hiding import hide, hide_some
from fl5g_shared.training.synthetic import synthetic_flows

FLOWS = synthetic_flows(np.random.default_rng(0), 100)
TCP = {"Proto": Proto.TCP, "State": State.CON, "SrcPkts": 4, "SrcBytes": 400, "DstPkts": 2, "DstBytes": 900}


def described(**columns):
    return dict(zip(FEATURES, features(Flows.of(1, **TCP | columns))[0].tolist(), strict=True))


def test_a_whole_record_has_the_same_features_among_partial_ones():
    mixed = hide_some(FLOWS, 0.5, np.random.default_rng(0))
    whole, x = mixed.missing == 0, features(mixed)
    assert 0.4 < whole.mean() < 0.6
    assert np.array_equal(x[whole], features(FLOWS)[whole])
    assert np.isfinite(x).all()
    assert np.array_equal((x < 0).any(axis=1), ~whole)


@pytest.mark.parametrize("group", Missing)
def test_a_missing_group_is_marked_in_every_flow(group):
    assert (
        (features(hide(FLOWS.take(FLOWS["SrcPkts"] * FLOWS["DstPkts"] > 0), group, False)) == ABSENT)
        .all(axis=0)
        .any()
    )


def test_flags_stand_in_for_the_times_of_a_handshake():
    steps = {step: described(Missing=Missing.TIMING, Handshake=step, SrcWin=999) for step in Handshake}
    assert [one["log_ack_data"] for one in steps.values()] == [0, -1, -1, -2, -3]
    windows = [one["log_src_window"] for one in steps.values()]
    assert windows == pytest.approx([ABSENT, 0, 0, np.log(1000), np.log(1000)])


def test_ends_are_swapped_only_without_a_handshake():
    silent = {"Missing": Missing.TIMING, "SrcPkts": 0, "SrcBytes": 0}
    assert described(**silent, Handshake=Handshake.NONE)["log_dst_packets"] == 0
    assert described(**silent, Handshake=Handshake.SYNACK)["log_src_packets"] == 0


def test_an_estimated_split_plays_no_part():
    otherwise = {"SrcPkts": 3, "DstPkts": 3, "SrcBytes": 650, "DstBytes": 650}
    assert described(Missing=Missing.SPLIT) == described(Missing=Missing.SPLIT, **otherwise)


def test_a_whole_connection_is_described_by_its_average_five_seconds():
    minute = {name: 12 * TCP[name] for name in ("SrcPkts", "SrcBytes", "DstPkts", "DstBytes")}
    expected = described(Missing=Missing.CAUSE, Dur=5)
    assert described(Missing=Missing.CAUSE, Dur=60, **minute) == pytest.approx(expected)
    assert described(Missing=Missing.CAUSE, Dur=3600)["log_src_size"] == expected["log_src_size"]


@pytest.mark.parametrize("takes_partial", [False, True])
def test_no_verdict_where_the_model_cannot_judge(takes_partial):
    model = Model.load(DEFAULT_MODEL)
    model.info = structs.replace(model.info, takes_partial=takes_partial)
    flows = hide(FLOWS, np.resize([0, Missing.WINDOW, ~Missing(0)], len(FLOWS)), False)
    classes, confidence = model.classify(flows)
    none = np.resize([False, not takes_partial, True], len(flows))
    assert np.array_equal(classes == NO_VERDICT, none)
    assert np.array_equal(np.isnan(confidence), none)
    assert np.array_equal(classes[::3], model.classify(FLOWS).classes[::3])


def test_scores_count_flows_without_a_verdict_apart():
    scores = Scores.of(np.array([0, 0, 1, 1]), np.array([0, NO_VERDICT, 1, NO_VERDICT]))
    assert (scores.rows, scores.accuracy, scores.false_alarm_rate, scores.attack_recall) == (2, 1, 0, 1)
    assert (scores + scores).no_verdict == 4
    assert Scores.of(np.array([1]), np.array([NO_VERDICT])).to_dict()["accuracy"] is None
