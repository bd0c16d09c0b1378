import numpy as np
import pytest

from fl5g_agent.incidents.eve import to_eve
from fl5g_replay.scenarios.traffic import Traffic, generate, in_time_order
from tests.agent.incidents.staging import ATTACKER, VICTIM, feed, new_stage, shifted


def test_an_alert_has_the_current_and_the_peak_rate():
    rng, parts = np.random.default_rng(0), []
    for number, rate in enumerate((500, 2000, 300)):
        flows = generate(Traffic(ATTACKER, VICTIM, 20 * rate, 20, dport=80, state="REQ"), rng)
        for name, value in {"SrcPkts": 1, "SrcBytes": 60, "DstPkts": 0, "DstBytes": 0, "Dur": 0}.items():
            flows[name][:] = value
        parts.append(shifted(flows, 20 * number))
    engine = new_stage()
    (opening,) = feed(engine, in_time_order(parts))
    (incident,) = engine.tracker.open.values()
    assert opening.rates.pps == pytest.approx(500, rel=0.25)
    latest = engine.tracker.current(incident, 0)
    assert latest.rates == pytest.approx((300, 300 * 480, 2000, 2000 * 480), rel=0.1)
    metadata = to_eve(engine.close_all(0)[0], "host")["alert"]["metadata"]
    assert (metadata["pps"], int(*metadata["peak_pps"])) == (["0"], round(latest.rates.peak_pps))
    assert len(set(metadata["community_id"])) == len(metadata["sample_flows"])
