"""`detect` on packets in GTP-U, beside nfpcapd (Debian's nfdump) metering the same packets bare.

All traffic is generated. Both run on one core, from the page cache, and start-up is taken off both.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import captures
from benchmarks.measuring import MEASURED_CORE, cost_of, on_core, report
from fl5g_shared.meter.files import read_frames
from fl5g_shared.meter.parser import Parser
from fl5g_shared.meter.recording import metered
from fl5g_shared.service import runtime
from fl5g_shared.service.children import in_background

TRAFFIC = {"ordinary": captures.ordinary, "flood": captures.flood}
FEW = 1000
WHOLE = 65535


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2_000_000, help="packets in a timed capture")
    parser.add_argument("--long", type=int, default=20_000_000, help="packets for the memory figure, or 0")
    parser.add_argument("--snap", type=int, nargs="+", default=[128, WHOLE], help="bytes kept of a frame")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=TRAFFIC)
    args = parser.parse_args()
    runtime.tune_runtime()
    if not shutil.which("nfpcapd"):
        print("nfpcapd is not installed (apt install nfdump), so there is nothing to compare with")
    for name in [args.only] if args.only else TRAFFIC:
        for snap in args.snap[: 1 if name == "flood" else None]:  # a SYN is never cut
            print(f"{name}, {args.size:,} packets, " + ("whole" if snap == WHOLE else f"cut to {snap} bytes"))
            with tempfile.TemporaryDirectory() as scratch:
                compare(Path(scratch), TRAFFIC[name], args.size, snap, args.runs)
        if args.long:
            report(f"  detect, {args.long:,} packets piped", f"{piped(TRAFFIC[name], args.long):.0f} MB")


def compare(scratch, traffic, size, snap, runs):
    def costs(tunnelled, command):
        """The least of some runs, for a few packets and for all."""
        for count in FEW, size:
            with (scratch / "capture").open("wb") as file:
                captures.write(file, traffic, count, tunnelled, snap)
            every = [cost_of(*command, cores=[MEASURED_CORE]) for _ in range(runs)]
            yield min(every, key=lambda cost: cost.cpu_seconds)

    def rate_of(start, cost):
        return (size - FEW) / (cost.cpu_seconds - start.cpu_seconds)

    peer = None
    if nfpcapd := shutil.which("nfpcapd"):
        start, cost = costs(False, [nfpcapd, "-r", scratch / "capture", "-w", scratch])
        peer = rate_of(start, cost)
        report("  nfpcapd, bare, to flows", f"{peer:,.0f}/CPU s, {cost.megabytes:.0f} MB")
    start, cost = costs(True, ["fl5g-agent", "detect", scratch / "capture"])
    rate = rate_of(start, cost)
    figure = f"{rate:,.0f}/CPU s, {cost.megabytes:.0f} MB"
    report("  detect, in GTP-U, to alerts", figure, peer and rate / peer, "nfpcapd")
    report("  detect's start-up", f"{start.cpu_seconds:.2f} CPU s, {start.seconds:.2f} s")
    with on_core(MEASURED_CORE):
        stages(scratch / "capture", size, runs)


def stages(path, size, runs):
    def parsed(batches):
        return map(Parser().parse, batches)

    def seconds(stage):
        with path.open("rb") as file:
            began = time.process_time()
            for _ in stage(read_frames(file)):
                pass
            return time.process_time() - began

    before = 0
    for name, stage in [
        ("reading", iter),
        ("parsing", parsed),
        ("the table and its records", lambda batches: metered(batches, "", [2152])),
    ]:
        total = min(seconds(stage) for _ in range(runs + 1))
        report(f"    {name}", f"{(total - before) / size * 1e9:.0f} ns a packet")
        before = total


def piped(traffic, count):
    """Peak megabytes."""
    reading, writing = os.pipe()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            captures.write(pipe, traffic, count, True, 128)

    with os.fdopen(reading, "rb") as pipe:
        written = in_background(write)
        cost = cost_of("fl5g-agent", "detect", "-", cores=[MEASURED_CORE], stdin=pipe)
    written.result()
    return cost.megabytes


if __name__ == "__main__":
    main()
