"""The sync: what a station's agent posts to its coordinator every few seconds, and gets back.

Up go its health, the incidents that have changed and the results of reviews. Down come the central policy
and operators' reviews. Both sides ignore fields that they do not know.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fl5g_shared.federation.check_in import Number, Text

PATH = "/v1/station/sync"
PERIOD = 2.0
MAX_BYTES = 2**22
MAX_INCIDENTS, MAX_REVIEWS = 500, 20  # in one message
MAX_WORD, MAX_WORDS = 100, 10

Word = Annotated[str, Meta(max_length=MAX_WORD)]
Id = Annotated[str, Meta(pattern=r"^[0-9A-Za-z_-]{1,64}\Z")]
Time = Annotated[float, Meta(ge=0, lt=2**37)]
Rate = Annotated[float, Meta(ge=0, le=1e18)]
Words = Annotated[tuple[Word, ...], Meta(max_length=MAX_WORDS)]
Action = Literal["confirm", "dismiss"]


class IncidentReport(Struct, frozen=True, omit_defaults=True):
    """Times are by the station's clock. It leaves out the fields from `victim` on, unless told to."""

    id: Id
    kind: Word
    class_name: Word
    attack: Word  # the signature's title
    rule: Word
    opened: Time
    updated: Time
    is_open: bool
    reason: Text = ""
    flows: Number = 0
    packets: Number = 0
    bytes: Number = 0
    pps: Rate = 0.0
    bps: Rate = 0.0
    peak_pps: Rate = 0.0
    peak_bps: Rate = 0.0
    judgement: Action | None = None
    victim: Word = ""
    sources: Words = ()
    teids: Words = ()
    subscribers: Words = ()


class Health(Struct, frozen=True):
    """Counters are since the agent started."""

    started: Time = 0.0
    received: Number = 0
    rejected: Number = 0
    dropped: Number = 0  # messages lost on the way in, and alerts and incidents that were not kept
    model_version: Number = 0
    failing: Words = ()  # the parts that report an error; its text may hold an address, and stays


class PolicyState(Struct, frozen=True):
    digest: Word = ""  # of the last policy that the station was sent, whether or not it took it
    version: Number = 0  # of the one in force
    accepts: bool = True
    error: Text = ""  # why the last one is not in force


class Policy(Struct, frozen=True):
    """The central policy for one station, as TOML."""

    version: Number
    digest: Word
    allow: str = ""
    rules: tuple[str, ...] = ()  # each changes the ones before it: the fleet's, then its groups'


class Review(Struct, frozen=True):
    """An operator's confirmation or dismissal, for the station to carry out."""

    number: Number
    incident: Id
    action: Action
    operator: Word
    note: Text = ""
    class_name: Word = ""  # for a confirmation; by default the alert's


class ReviewResult(Struct, frozen=True):
    number: Number
    error: Text = ""


class SyncRequest(Struct, frozen=True):
    health: Health = Health()
    policy: PolicyState = PolicyState()
    incidents: Annotated[tuple[IncidentReport, ...], Meta(max_length=MAX_INCIDENTS)] = ()
    results: Annotated[tuple[ReviewResult, ...], Meta(max_length=MAX_REVIEWS)] = ()


class SyncReply(Struct, frozen=True):
    store: Word = ""  # names the coordinator's store of incidents; a new one is sent them all again
    policy: Policy | None = None  # only if its digest is not the one that the station gave
    reviews: tuple[Review, ...] = ()  # each is sent until its result has arrived
    stored: bool = True  # if not, the station must send its incidents and results again
