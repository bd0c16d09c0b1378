"""Which rules cannot work on an input, for lack of the columns that their counters need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fl5g_agent.detection import records as r
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import NO_VERDICT, Proto
from fl5g_shared.rules.language import Branch

_PORTS = 1 << r.PORT | 1 << r.SOURCE_PORT
_BY_PORT = r.CONTROL | r.CORE | r.LOGIN | r.WEB | r.DNS | r.HIGH_PORT
_ANONYMOUS = r.ATTACK_VERDICT | r.SYN_VERDICT | r.ICMP_VERDICT
_FURTHER = {
    "ports": "A scan will look like a flood",
    "times": "Flows are taken to come at 50 a second, so the rules on rates can be wrong",
}


def limits(flows: Flows, verdicts: Any, branches: Sequence[Branch]) -> str:
    """What to tell the operator, or "" for Argus's or the meter's records as the docs ask for them."""
    ported = (flows.proto == Proto.TCP) | (flows.proto == Proto.UDP)
    addressed = pc.any(pc.not_equal(flows.dst, "")).as_py()
    lacks = {
        "addresses": not addressed,
        "ports": addressed and ported.any() and np.isnan(flows["Dport"][ported]).all(),
        "times": addressed and np.isnan(flows["StartTime"]).all(),
        "verdicts": (verdicts == NO_VERDICT).all(),
        "tunnels": flows.tunnels is None,
    }
    if not lacks["ports"] and not flows.missing.any():
        return ""
    lacking = [name for name, absent in lacks.items() if absent]
    working = {each.rule.name for each in branches if _needs(each).isdisjoint(lacking)}
    # The rule for flows without addresses is not missed where there are some.
    unable = {each.rule.name for each in branches if "addresses" in _needs(each) or not addressed} - working
    if not unable:
        return ""
    if len(working) >= len(unable):
        said = f"these rules cannot work: {', '.join(sorted(unable))}"
    else:
        said = (
            f"the only rules that can work are: {', '.join(sorted(working))}"
            if working
            else "no rule can work"
        )
    further = [_FURTHER[name] for name in lacking if name in _FURTHER]
    return ". ".join([f"have no {' or '.join(lacking)}, so {said}", *further])


def _needs(branch: Branch) -> set[str]:
    quantity = branch.counter.quantity
    needs = {
        "addresses": not quantity.needs & _ANONYMOUS,
        "ports": quantity.distinct & _PORTS or quantity.needs & _BY_PORT,
        "verdicts": branch.by_verdicts,
        "tunnels": quantity.needs & (r.TUNNELLED | r.FORGERY),
    }
    return {name for name, needed in needs.items() if needed}
