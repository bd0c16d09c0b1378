"""The shipped model, on the rows and captures that took no part in making it."""

import csv

import numpy as np
import pytest

from fl5g_lab.shipped import changed, training_and_test, trials
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, Proto
from fl5g_shared.model.model import DEFAULT_MODEL, load_live


@pytest.fixture(scope="module")
def model():
    return load_live(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def samples(data):
    return training_and_test(data)


def test_it_names_attacks_and_leaves_ordinary_traffic_alone(model, samples):
    scores = trials(model, *samples)
    assert scores["5G-NIDD"].accuracy >= 0.985
    assert scores["5G-NIDD"].attack_recall >= 0.995
    assert scores["5G-NIDD"].false_alarm_rate <= 0.03
    assert scores["ordinary"].false_alarm_rate <= 0.02
    assert scores["ordinary, the attackers' TTLs"].false_alarm_rate <= 0.04


def test_five_hops_change_little(model, samples):
    near = samples[1].rows
    far = changed(near, sTtl=near["sTtl"] - 5, dTtl=near["dTtl"] - 5)
    assert (
        np.mean((model.classify(near).classes == BENIGN) != (model.classify(far).classes == BENIGN)) <= 0.01
    )


def test_bookkeeping_columns_change_no_verdict(model, data, tmp_path):
    original, rng = data / "5g-nidd/station1.csv", np.random.default_rng(0)
    with original.open() as source, (tmp_path / "scrambled.csv").open("w") as target:
        rows = csv.DictReader(source)
        writer = csv.DictWriter(target, rows.fieldnames)
        writer.writeheader()
        writer.writerows(
            row | {name: rng.integers(4096) for name in ("Seq", "Offset", "sVid", "dVid")} for row in rows
        )
    before, after = (model.classify(load_flows([path])) for path in (original, tmp_path / "scrambled.csv"))
    assert np.array_equal(before, after)


def test_ends_swapped_by_debians_ra_change_no_verdict(model, data):
    names = ("reference.csv", "debian-defaults_man-rows_time-of-day.csv")
    reference, swapped = (load_flows([data / "ra-dialects" / name]) for name in names)
    assert not np.array_equal(reference["SrcPkts"], swapped["SrcPkts"])
    assert np.array_equal(model.classify(reference), model.classify(swapped))


def test_the_meter_and_argus_5_give_the_same_verdicts(model, data):
    ours, five = (
        load_flows([data / name]) for name in ("captures/wikipedia.pcap", "ra-dialects/argus5-wikipedia.csv")
    )
    five = five.take(five.proto != Proto.OTHER)  # the meter leaves out frames that are not IP
    assert sorted(model.classify(ours).classes) == sorted(model.classify(five).classes)
