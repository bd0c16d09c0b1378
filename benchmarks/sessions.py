"""The memory and CPU time of 100,000 generated sessions, and the cost of parsing their PFCP."""

import time

import psutil

from fl5g_agent.subscribers.sessions import SessionTable
from fl5g_shared.sessions import pfcp
from fl5g_shared.sessions.events import Event
from tests import pfcp as n4

SESSIONS = 100_000

if __name__ == "__main__":
    table, before = SessionTable(), psutil.Process().memory_info().rss
    for turn in range(3):  # the later turns replace every session
        began = time.process_time()
        for seid in range(SESSIONS):
            teid, address = turn * SESSIONS + seid, f"10.{seid >> 16}.{seid >> 8 & 255}.{seid & 255}"
            rules = (2, teid, ("192.0.2.2",)), (1, teid, ("192.0.2.1",))
            table.apply(Event("start", turn, n4.UPF, seid, f"{teid:015}", "internet", (address,), rules))
        each, grown = (time.process_time() - began) / SESSIONS, psutil.Process().memory_info().rss - before
        print(f"turn {turn}: {grown / 1e6:.0f} MB, {each * 1e6:.0f} us a session")
    request, began = n4.establishment(1, n4.ALICE)[0][42:], time.process_time()
    for _ in range(10_000):
        list(pfcp.parse(request))
    print(f"parsing: {(time.process_time() - began) * 100:.0f} us for {len(request)} bytes")
