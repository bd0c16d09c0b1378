"""What the buffer, the history and the alert outputs cost the stream, on generated flows.

Each stream is paced, fully labelled, and made of flows that are all distinct unless it says otherwise. Costs
are those of its second half, when the stores are full.
"""

import argparse
import os
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from fl5g_agent.outputs.dispatch import Outputs
from fl5g_agent.settings import BufferSettings, HistorySettings, OutputSettings, SyslogSettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import Verdicts
from fl5g_shared.service import runtime

STREAMS = {  # flows a second, flows in a batch as the agent gathers them, whether they differ
    "trickle": (20, 1, True),
    "steady": (50_000, 2500, True),
    "fast": (1_000_000, 8192, True),
    "repeated": (1_000_000, 8192, False),
}
ALERT = b'{"event_type":"alert","padding":"%s"}' % (b"x" * 2000)


def generated(rng, size, distinct):
    return Flows.of(
        size,
        Dur=rng.random(size) * distinct,
        SrcPkts=1 + distinct * rng.integers(100, size=size),
        SrcBytes=42 + distinct * rng.integers(10**5, size=size),
        StartTime=time.time() + rng.random(size),
        Sport=rng.integers(65536, size=size),
        SrcAddr=[f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in rng.integers(2**24, size=size).tolist()],
        DstAddr="192.0.2.1",
        Class=rng.integers(len(CLASSES), size=size),
    )


def resident_megabytes():
    """Without the libraries' code, which the agent has loaded anyway."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e6


def stream(name, seconds, state_dir):
    rate, size, distinct = STREAMS[name]
    rng = np.random.default_rng(0)
    source = generated(rng, 16_000, distinct)
    source.take(np.arange(10)).to_arrow()  # loads what the agent has loaded anyway
    batches, before = int(seconds * rate / size), resident_megabytes()
    calls, own = np.empty(batches), np.empty(batches)
    with (
        TrainingBuffer(state_dir, BufferSettings()) as buffer,
        History(state_dir, HistorySettings()) as history,
    ):
        history.left_open()
        began, others = time.perf_counter(), time.process_time() - time.thread_time()
        for number in range(batches):
            if number == batches // 2:
                midway = time.process_time() - time.thread_time()
            flows = source.take(rng.integers(len(source), size=size))
            flows["Dur"][:] *= rng.random(size)
            verdicts = Verdicts(flows.label, flows["Dur"])
            time.sleep(max(0.0, began + number * size / rate - time.perf_counter()))
            wall, cpu = time.perf_counter(), time.thread_time()
            buffer.add(flows, "benchmark")
            history.add(flows, verdicts, "benchmark", time.time())
            own[number] = time.thread_time() - cpu
            calls[number] = time.perf_counter() - wall
        filling, background = midway - others, time.process_time() - time.thread_time() - midway
        memory = resident_megabytes() - before
        disk = sum(path.stat().st_size for path in state_dir.iterdir()) / 1e6
        time.sleep(1.5)
        idle = time.process_time()
        time.sleep(2)
        idle = (time.process_time() - idle) / 2
    settled = slice(batches // 2, None)
    rows = len(calls[settled]) * size
    median, p99 = np.percentile(calls[settled], [50, 99]) * 1e6
    print(
        f"{name}: {rate:,} flows/s in batches of {size:,}\n"
        f"  in the stream {own[settled].sum() / rows * 1e6:.3f} us a flow;"
        f" a call takes {median:.0f} us, p99 {p99:.0f} us\n"
        f"  in the background {background / rows * 1e6:.3f} us a flow,"
        f" {2 * background / seconds:.1%} of a core ({2 * filling / seconds:.1%} while filling)\n"
        f"  memory +{memory:.0f} MB,"
        f" disk {disk:.1f} MB, idle {idle:.2%} of a core, shed {buffer.status()['shed']:,}"
    )


def alerts(state_dir):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as collector:
        collector.bind(str(state_dir / "log"))
        settings = OutputSettings(syslog=SyslogSettings(str(state_dir / "log")))
        delays = []
        with Outputs(state_dir, settings) as outputs:
            for _ in range(500):
                time.sleep(0.002)
                began = time.perf_counter()
                outputs.send(ALERT)
                collector.recv(4096)
                delays.append(time.perf_counter() - began)
    median, p99 = np.percentile(delays, [50, 99]) * 1e6
    print(f"alerts: from send to a syslog socket {median:.0f} us, p99 {p99:.0f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--only", choices=[*STREAMS, "alerts"])
    args = parser.parse_args()
    runtime.tune_runtime()
    pa.set_memory_pool(pa.system_memory_pool())  # as in the agent
    for name in [args.only] if args.only else [*STREAMS, "alerts"]:
        if child := os.fork():  # a process of its own, so that each memory figure starts afresh
            os.waitpid(child, 0)
            continue
        with tempfile.TemporaryDirectory() as folder:
            alerts(Path(folder)) if name == "alerts" else stream(name, args.seconds, Path(folder))
        return


if __name__ == "__main__":
    main()
