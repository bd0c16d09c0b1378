"""The audit log."""

from typing import Annotated

from msgspec import Meta

from fl5g_coordinator import audit
from fl5g_coordinator.console.visit import Fields, Page, Read, Values, Visit


class Paging(Fields, frozen=True):
    before: Annotated[int, Meta(ge=0, le=2**62)] = 2**62  # an entry's number
    limit: Annotated[int, Meta(ge=1, le=5000)] = 100


def entries(visit: Visit) -> list[Values]:
    paging = visit.fields(Paging)
    return [entry._asdict() for entry in audit.latest(visit.state_dir, paging.limit, paging.before)]


def page(visit: Visit) -> Values:
    shown = entries(visit)
    return {"entries": shown, "more": bool(shown and audit.latest(visit.state_dir, 1, shown[-1]["number"]))}


ROUTES: list[Page | Read] = [Page("/audit", "audit", page), Read("/audit", entries)]
