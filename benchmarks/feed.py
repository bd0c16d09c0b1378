"""What it costs to get flows to an agent: replay and the live sensor.

All traffic is generated. The live part needs root, for a network namespace.
"""

import argparse
import itertools
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measuring import MEASURED_CORE, OTHER_CORE, agent_on, cost_of, on_core, report, status_of
from fl5g_replay.sender import FlowSender
from fl5g_replay.sensor.sensor import Sensor
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared import wire
from fl5g_shared.capture import libpcap
from fl5g_shared.capture.packets import ETHERNET, Packets
from fl5g_shared.service import runtime
from fl5g_shared.service.children import in_background
from tests import packets as p
from tests.agent.sending import subscriber
from tests.private_network import add_cable, private_network
from tests.processes import running, wait_for
from tests.replay.receiving import receiving

TARGET_PACKETS = 200_000
PACED_RATE = 50_000


def main():
    parts = {"replay": time_replay, "sensor": time_sensor, "alert": time_alert}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000, help="flows or packets in a large input")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    runtime.tune_runtime()
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), args.size)


def cpu_seconds(child):
    process = psutil.Process(child.pid)
    return sum(sum(one.cpu_times()[:4]) for one in [process, *process.children()])


def downloads(count):
    """Frames of 1,000 subscribers' transfers on N3: two full segments down for each acknowledgement up."""
    frames = []
    for subscriber_number in range(1000):
        address = f"10.45.{subscriber_number // 250}.{1 + subscriber_number % 250}"
        down = p.ip(p.SERVER, address, p.TCP, p.tcp(443, 40000, p.ACK, bytes(1360)))
        frames += map(p.tunnelled, [down, down, p.ip(address, p.SERVER, p.TCP, p.tcp(40000, 443, p.ACK))])
    return itertools.islice(itertools.cycle(frames), count)


def time_replay(scratch, size):
    flows = workloads.mixed(size)
    small = workloads.saved(flows.take(slice(1000)), scratch / "small.csv")
    large = workloads.saved(flows, scratch / "large.csv")
    with agent_on([MEASURED_CORE], scratch) as agent:
        cost = cost_of("fl5g-replay", small, "--state-dir", scratch)
        report("replay, 1,000 rows", f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
        for passes in 1, 5:
            before = cpu_seconds(agent)
            cost = cost_of(
                "fl5g-replay", large, "--repeat", passes, "--state-dir", scratch, cores=[OTHER_CORE]
            )
            figure = f"{passes * size / cost.cpu_seconds:,.0f}/CPU s, {cost.megabytes:.0f} MB"
            ratio = (cpu_seconds(agent) - before) / cost.cpu_seconds
            report(f"replay, {size:,} rows x {passes}", figure, ratio, "the agent that it feeds")

    with (
        receiving(f"ipc://{scratch}/paced") as receiver,
        running("fl5g-replay", large, "--rate", PACED_RATE, "--to", receiver.endpoint),
    ):
        arrivals = []
        while receiver.count < min(size, 5 * PACED_RATE):
            receiver.socket.poll()
            arrivals.append(time.perf_counter())
            receiver.take()
    late = np.repeat(arrivals, list(map(len, receiver.batches))) - np.arange(receiver.count) / PACED_RATE
    median, tail = np.percentile(late - late.min(), [50, 99]) * 1000
    report(f"replay at {PACED_RATE:,}/s, behind schedule", f"p50 {median:.2f}, p99 {tail:.2f} ms")


def time_sensor(scratch, size):
    def health():
        return status_of(scratch)["origins"].get("sensor:n3", {}).get("health") or {}

    program = "fl5g-sensor", "--interface", "n3", "--name", "n3", "--state-dir", scratch
    with (
        private_network(),
        add_cable() as cable,
        agent_on([OTHER_CORE], scratch),
        running("taskset", "-c", MEASURED_CORE, *program) as sensor,
        subscriber(scratch, "verdicts") as next_verdicts,
    ):
        wait_for(lambda: health().get("state") == "idle")
        delays, before = [], cpu_seconds(sensor)
        for port in range(40000, 40004):
            began = time.perf_counter()
            cable.send(p.tunnelled(p.ip(p.SUBSCRIBER, p.SERVER, p.UDP, p.udp(port, 53, bytes(30)))))
            next_verdicts()
            delays.append(time.perf_counter() - began)
        report("sensor, quiet link, packet to verdict", f"{min(delays):.2f} to {max(delays):.2f} s")
        report(
            "sensor with argus and ra, quiet link",
            f"{(cpu_seconds(sensor) - before) / sum(delays):.1%} of a core",
        )

        before, began = cpu_seconds(sensor), time.perf_counter()
        with on_core(OTHER_CORE):
            for frame in downloads(2 * size):
                cable.send(frame)
        offered = 2 * size / (time.perf_counter() - began)
        wait_for(lambda: health()["packets"] + health()["packets_dropped_by_kernel"] >= 2 * size)
        rate = health()["packets"] / (cpu_seconds(sensor) - before)
        report(
            "sensor with argus and ra, downloads",
            f"{rate:,.0f} packets/CPU s",
            rate / TARGET_PACKETS,
            "target",
        )
        report(f"  offered {offered:,.0f} packets/s", f"{health()['packets_dropped_by_kernel']:,} dropped")
        report("  memory", f"{psutil.Process(sensor.pid).memory_info().rss / 2**20:.0f} MB")


class ScanFromFile:
    """Stands in for an interface: a scan of 1,000 ports in a second, then silence. No packet is sent."""

    def __init__(self, *_):
        self.frames = [p.tunnelled(packet) for packet in p.scan(1000)]

    def wait(self, seconds):
        time.sleep(seconds)
        due, self.frames = self.frames[: int(1000 * seconds)], self.frames[int(1000 * seconds) :]
        packets = Packets.parse(p.pcap(due)[24:], ETHERNET)
        packets.times[:] = divmod(int(time.time() * 1e6), 10**6)
        return packets

    def newly_dropped(self):
        return 0

    def close(self):
        pass


def time_alert(scratch, _size):
    def wait_for_alert():
        with subscriber(scratch, "alerts") as next_alert:
            next_alert()
        report("sensor, a scan's first packet to its alert", f"{time.perf_counter() - began:.2f} s")
        signal.raise_signal(signal.SIGTERM)

    with (
        agent_on([OTHER_CORE], scratch),
        mock.patch.object(libpcap, "Interface", ScanFromFile),
        FlowSender(wire.flows_endpoint(scratch), None) as sender,
    ):
        began = time.perf_counter()
        in_background(wait_for_alert).add_done_callback(lambda done: done.result())
        Sensor(SensorSettings(interface="file"), sender).run()


if __name__ == "__main__":
    main()
