"""What became of a session, as the meter reports it and a sensor sends it."""

from typing import Annotated, Literal

import msgspec

MAX_RULES, MAX_ADDRESSES, MAX_NAME = 24, 4, 128  # so that an event fits in a message's metadata

Address = Annotated[str, msgspec.Meta(max_length=45)]
Name = Annotated[str, msgspec.Meta(pattern=rf"\A[!-~]{{0,{MAX_NAME}}}\Z")]
Number = Annotated[int, msgspec.Meta(ge=0)]
# A rule's number, and the TEID and addresses of a tunnel's receiving end; no address if the rule has gone.
# Even numbers are rules by which the UPF receives (PDRs), and odd ones those by which it sends (FARs).
Rule = tuple[Number, Number, Annotated[tuple[Address, ...], msgspec.Meta(max_length=2)]]


class Event(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A `gap` says that events are missing, so that no session is known to go on."""

    kind: Literal["start", "change", "end", "gap"]
    time: float  # flow time
    upf: Address = ""
    seid: Number = 0  # the UPF's
    subscriber: Name = ""
    dnn: Name = ""
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)] = ()
    rules: Annotated[tuple[Rule, ...], msgspec.Meta(max_length=MAX_RULES)] = ()
