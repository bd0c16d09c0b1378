"""Checks of the way to the coordinator: its reach, its certificate, its clock and its release."""

import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path

from fl5g_agent.doctor.finding import Finding, fail, ok, warn
from fl5g_agent.federation import membership
from fl5g_shared.errors import StateError
from fl5g_shared.federation import check_in

WARN_DAYS = 14  # a coordinator renews its certificate well before this


def findings(state_dir: Path) -> Iterator[Finding]:
    try:
        kit = membership.joined(state_dir)
        if kit and importlib.util.find_spec("cryptography"):  # a base install has none, and does not train
            membership.check_keys(kit, membership.kit_file(state_dir))
    except (StateError, OSError) as error:
        yield fail("coordinator", error, "enrol the station again, and `fl5g-agent join` with the new kit")
        return
    if kit is None:
        yield ok("coordinator", "none: this station has joined no federation, and only detects")
        return
    try:
        contact = membership.contact(kit)
    except (membership.ContactError, OSError) as error:
        fix = f"see `fl5g-coordinator status` there, and that {kit.address} is open to this host"
        yield fail("coordinator", error, fix)
        return
    yield ok("coordinator", f"{kit.address} admits this station as {kit.name}")
    yield from judge(contact, time.time())


def judge(contact: membership.Contact, now: float) -> Iterator[Finding]:
    days = (contact.certificate_expires - now) / 86400
    detail = f"the coordinator's expires in {days:.0f} days"
    if days < WARN_DAYS:
        yield warn("certificate", detail, "sudo fl5g-coordinator renew, on the coordinator")
    else:
        yield ok("certificate", detail)
    if contact.clock_problem:
        yield fail(
            "clock", contact.clock_problem, "sudo apt install systemd-timesyncd, or another NTP client"
        )
    else:
        yield ok("clock", f"{contact.clock_offset:+.1f} s from the coordinator's")
    if conflict := check_in.this_release().conflict(contact.answer.release):
        yield fail("release", conflict, "install the same release of fl5g on both")
