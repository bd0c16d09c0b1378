"""From a flood's first packet to its alert, beside FastNetMon; and the highest rate that the sensor takes.

The frames are generated, and cross a veth pair in a network namespace of its own. That needs root.
"""

import argparse
import ctypes
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import (
    MEASURED_CORE,
    OTHER_CORE,
    agent_on,
    on_core,
    peak_megabytes,
    report,
    status_of,
)
from fl5g_shared.service.children import in_background
from tests import packets as p
from tests.agent.sending import subscriber
from tests.private_network import add_cable, private_network
from tests.processes import running, wait_for

FLOOD_RATE, FLOOD_SECONDS, TRIALS = 20_000, 2, 10
RATES, RATE_SECONDS = (100_000, 200_000, 400_000, 800_000, 1_600_000), 8
VICTIMS = "198.18"
FASTNETMON = """
disable_usage_report = on
mirror_afpacket = on
interfaces = n3
average_calculation_time = 1
threshold_pps = 1000
enable_ban = on
ban_for_pps = on
ban_time = 600
process_incoming_traffic = on
monitor_local_ip_addresses = off
enable_api = off
prometheus = off
networks_list_path = {0}/networks
white_list_path = {0}/allowed
notify_script_path = {0}/notify
cli_stats_file_path = {0}/stats
cli_stats_ipv6_file_path = {0}/stats6
"""


def main():
    parts = {"delay": time_alerts, "rate": find_rates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    if os.geteuid():
        raise SystemExit("a network namespace needs root")
    for name in [args.only] if args.only else parts:
        parts[name]()
        report("  load average", f"{os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


class Generator:
    """Sends frames in turn, many to a system call. With `spoof_at`, each gets a new source address there."""

    def __init__(self, cable, frames, spoof_at=None):
        self._cable, self._spoof_at, self._random = cable, spoof_at, np.random.default_rng(0)
        width = max(map(len, frames))
        self._frames = np.array([list(frame.ljust(width, b"\0")) for frame in frames], np.uint8)
        rows = np.arange(len(frames))
        self._vectors = np.stack([self._frames.ctypes.data + width * rows, list(map(len, frames))], axis=1)
        self._messages = np.zeros((len(frames), 8), np.int64)  # struct mmsghdr
        self._messages[:, 2], self._messages[:, 3] = self._vectors.ctypes.data + 16 * rows, 1

    def send(self, rate, seconds):
        """Return how many went out, which is fewer if this core cannot keep the rate."""
        sendmmsg, sent, began = ctypes.CDLL(None).sendmmsg, 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            first = sent % len(self._frames)
            count = min(int(elapsed * rate) + 1 - sent, 1024, len(self._frames) - first)
            if self._spoof_at:
                sources = self._random.integers([11, 0, 0, 1], [100, 256, 256, 255], (count, 4), np.uint8)
                self._frames[first : first + count, self._spoof_at : self._spoof_at + 4] = sources
            done = sendmmsg(
                self._cable.fileno(), ctypes.c_void_p(self._messages[first:].ctypes.data), count, 0
            )
            assert done >= 0
            sent += done
            if elapsed * rate < sent:
                time.sleep(0.0005)
        return sent


def downloads():
    """Frames of 1,000 subscribers' transfers on N3: two full segments down for each acknowledgement up."""
    frames = []
    for subscriber_number in range(1000):
        address = f"10.45.{subscriber_number // 250}.{1 + subscriber_number % 250}"
        down = p.ip(p.SERVER, address, p.TCP, p.tcp(443, 40000, p.ACK, bytes(1360)))
        frames += map(p.tunnelled, [down, down, p.ip(address, p.SERVER, p.TCP, p.tcp(40000, 443, p.ACK))])
    return frames


def syn_flood(cable, victim, wrap):
    syn = p.ip(p.SUBSCRIBER, victim, p.TCP, p.tcp(40000, 80, p.SYN))
    return Generator(cable, [wrap(syn)] * 4096, spoof_at=len(wrap(syn)) - len(syn) + 12)


@contextmanager
def station():
    """The sensor and the agent share one core. The other sends, and does the kernel's work on each packet."""
    with tempfile.TemporaryDirectory() as folder, private_network(), add_cable() as cable:
        scratch = Path(folder)
        program = "fl5g-sensor", "--interface", "n3", "--name", "n3", "--state-dir", scratch
        with agent_on([MEASURED_CORE], scratch), running("taskset", "-c", MEASURED_CORE, *program) as sensor:
            wait_for(lambda: health(scratch), 600)
            yield scratch, cable, psutil.Process(sensor.pid)


def health(scratch):
    return status_of(scratch)["origins"].get("sensor:n3", {}).get("health")


@contextmanager
def fastnetmon(scratch):
    """Its script leaves a file for each address that it bans, with the time in it."""
    if not (program := shutil.which("fastnetmon") or shutil.which("fastnetmon", path="/usr/sbin")):
        print("FastNetMon is not installed: apt install fastnetmon")
        yield
        return
    config, log = scratch / "fastnetmon.conf", scratch / "fastnetmon.log"
    config.write_text(FASTNETMON.format(scratch))
    log.touch()
    (scratch / "networks").write_text("".join(f"{VICTIMS}.{trial}.0/28\n" for trial in range(TRIALS)))
    (scratch / "allowed").touch()
    (scratch / "notify").write_text(f'#!/bin/sh\ndate +%s.%N >> "{scratch}/banned-$1"\ncat > /dev/null\n')
    (scratch / "notify").chmod(0o755)
    options = "--configuration_file", config, "--log_file", log, "--disable_pid_logic"
    with running(program, *options, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as child:
        wait_for(lambda: "AF_PACKET" in log.read_text())
        time.sleep(3)
        yield
        child.kill()


def time_alerts():
    """Both see the same frames at once. They are bare, as FastNetMon does not look inside GTP-U."""

    def time_alert(victim, began):
        while next_alert().get("dest_ip") != victim:
            pass
        ours.append(time.time() - began)

    ours, theirs = [], []
    with station() as (scratch, cable, _), fastnetmon(scratch), subscriber(scratch, "alerts") as next_alert:
        for trial in range(TRIALS):
            victim = f"{VICTIMS}.{trial}.10"  # floods of neighbours would become one incident
            flood = syn_flood(cable, victim, p.framed)
            time.sleep(1 + (trial / TRIALS - time.time()) % 1)  # spread evenly over FastNetMon's second
            began = time.time()
            alerted = in_background(partial(time_alert, victim, began))
            flood.send(FLOOD_RATE, FLOOD_SECONDS)
            alerted.result()
            if (banned := scratch / f"banned-{victim}").exists():
                theirs.append(float(banned.read_text().split()[0]) - began)
    if theirs:
        report(f"FastNetMon, first packet to ban, {len(theirs)} floods", spread(theirs))
    ratio = statistics.median(ours) / statistics.median(theirs) if theirs else None
    report(f"fl5g, first packet to alert, {len(ours)} floods", spread(ours), ratio, "FastNetMon's")


def spread(seconds):
    return f"median {statistics.median(seconds):.3f} s, {min(seconds):.3f} to {max(seconds):.3f}"


def find_rates():
    for name, make in [
        ("downloads", lambda cable: Generator(cable, downloads())),
        ("spoofed SYNs", lambda cable: syn_flood(cable, p.SERVER, p.tunnelled)),
    ]:
        with station() as (scratch, cable, sensor):
            report(f"{name} in GTP-U, most without a drop", highest_rate(make(cable), scratch, sensor))
            report("  the sensor's peak memory", f"{peak_megabytes(sensor.pid):.0f} MB")


def highest_rate(generator, scratch, sensor):
    best = total = 0
    for rate in RATES:
        before = sum(sensor.cpu_times()[:2])
        with on_core(OTHER_CORE):
            sent = generator.send(rate, RATE_SECONDS)
        total += sent
        time.sleep(7)  # for the last records, and a heartbeat after them
        now = health(scratch)
        lost, shed = total - now["packets"], now["records_dropped_by_sensor"]
        share = (sum(sensor.cpu_times()[:2]) - before) / RATE_SECONDS
        report(f"  {sent / RATE_SECONDS:,.0f}/s: {share:.0%} of a core", f"{lost:,} dropped, {shed:,} shed")
        if lost or shed:
            break
        best = max(best, sent / RATE_SECONDS)
        if sent < 0.9 * rate * RATE_SECONDS:
            return f"{best:,.0f} packets/s, all that the generator gives"
    return f"{best:,.0f} packets/s"


if __name__ == "__main__":
    main()
