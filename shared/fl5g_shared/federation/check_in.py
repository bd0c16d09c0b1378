"""The check-in: a few bytes that a station posts to its coordinator when its labels change, and regularly.

Flower lets only the coordinator send a request, and only within a run. The check-in is how the coordinator
learns, without one, that a run is needed, and how a station learns that it is revoked or that its
SuperNode hangs. Both sides ignore fields that they do not know, so it works between any two releases.
"""

from importlib.metadata import version
from typing import Annotated

from msgspec import Meta, Struct

PATH = "/v1/station/check-in"
PERIOD = 10.0
MAX_BYTES = 8192
MAX_TEXT = 500
MAX_NUMBER = 2**53 - 1

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]


class Version(Struct, frozen=True):
    name: Text
    format: Number  # of the rounds' messages

    def conflict(self, coordinator: "Version") -> str:
        """Why a station of this release cannot train with that coordinator, or "" if it can."""
        if self.format == coordinator.format:
            return ""
        return (
            f"the station (fl5g {self.name}) speaks message format {self.format} and the coordinator "
            f"(fl5g {coordinator.name}) format {coordinator.format}; upgrade the "
            + ("station" if self.format < coordinator.format else "coordinator")
        )


class CheckIn(Struct, frozen=True):
    release: Version
    labels: dict[Text, Number] = {}
    revision: Text = ""  # changes whenever the labels do
    model_version: Number | None = None  # None until the station runs a model of this federation
    pinned: bool = False
    error: Text = ""
    windows: Number = 0  # labelled, for the host model
    has_host: bool | None = None  # whether its model file holds a host model; None if its release has none


class CheckInReply(Struct, frozen=True):
    release: Version
    time: float
    training: bool = False
    stalled: bool = False  # the station's SuperNode has stopped asking for messages
    labels_refused: Text = ""  # why the update from its present labels was dropped


def this_version() -> Version:
    from fl5g_shared.federation import messages

    return Version(version("fl5g"), messages.FORMAT)
