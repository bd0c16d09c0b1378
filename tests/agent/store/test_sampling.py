import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fl5g_agent.store.sampling import HALF_LIFE, Sample, downsample, fair_share, flow_hashes, vector_hashes
from fl5g_shared.flows.batch import Flows
from tests.agent.store.traffic import flows


def sample(batch, arrived=0.0, seed=0):
    return Sample(batch, np.full(len(batch), arrived), np.random.default_rng(seed).random(len(batch)))


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(0, 5000))
def test_the_fair_share_is_the_largest_that_fits(sizes, room):
    share = fair_share(sizes, room)
    assert sum(min(size, share) for size in sizes) <= room
    assert share == max(sizes) or sum(min(size, share + 1) for size in sizes) > room


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(0, 100))
def test_downsampling_fills_the_capacity_and_gives_half_to_variety(vectors, room):
    kept, _ = downsample(sample(flows(len(vectors), SrcBytes=vectors)), room, 0)
    assert len(kept) == min(room, len(vectors))
    assert len(set(kept.flows["SrcBytes"])) >= min(room // 2, len(set(vectors)))


def test_a_common_vector_stays_common_among_many_rare_ones():
    kept, _ = downsample(sample(Flows.concat([flows(20_000, SrcBytes=7), flows(20_000, first=100)])), 2000, 0)
    assert 400 < (kept.flows["SrcBytes"] == 7).sum() < 600


def test_old_flows_have_half_the_chance_after_a_half_life():
    both = Sample.concat([sample(flows(20_000), 0), sample(flows(20_000, first=20_000), HALF_LIFE, seed=1)])
    kept, _ = downsample(both, 3000, HALF_LIFE)
    assert 900 < (kept.arrived == 0).sum() < 1100


def test_flows_from_a_clock_that_was_far_ahead_are_not_immortal():
    both = Sample.concat([sample(flows(5000), 1e10), sample(flows(5000, first=5000), 0, seed=1)])
    assert 400 < (downsample(both, 1000, 0)[0].arrived == 0).sum() < 600


def test_hashes_part_whole_numbers_and_spread_evenly():
    packets, size = np.divmod(np.arange(250_000), 500)
    hashes = vector_hashes(flows(len(size), SrcPkts=packets, SrcBytes=size))
    assert len(np.unique(hashes)) == len(size)
    assert np.histogram(hashes / 2.0**64, 10, (0, 1))[0].min() > 24_000


def test_addresses_and_ports_tell_flows_apart_but_not_vectors():
    batch = flows(4, SrcBytes=1, SrcAddr=["a", "a", "b", "a"], Sport=[1, 1, 1, 2], Class=[0, 1, 0, 0])
    assert len(set(vector_hashes(batch))) == 1
    first, relabelled, *others = flow_hashes(batch)
    assert first == relabelled
    assert len({first, *others}) == 3
