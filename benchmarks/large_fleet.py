"""A real coordinator with 200 stations: incident reports, the console, a policy change and a round.

Three stations are real agents. The rest are the light ones of tests/light_stations.py, in this process and
from one address. One update is really trained for them in each round, and each sends it scaled by a factor
of its own. Incidents, labelled flows and the earlier rounds in the history are generated.
"""

import argparse
import http.client
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.fleet import MB, PER_CLASS, family
from benchmarks.measuring import report
from fl5g_coordinator.fleet import queries
from fl5g_coordinator.status import by_reason
from fl5g_coordinator.training import history
from fl5g_lab.study.trials import LocalStation
from fl5g_shared.federation import messages
from fl5g_shared.federation.plan import TrainingPlan
from fl5g_shared.federation.sync import IncidentReport
from fl5g_shared.net import free_port
from fl5g_shared.training.dataset import Dataset
from tests.fleet import Fleet
from tests.learning import generated, shipped
from tests.light_stations import LightFleet, LightStation

REAL = ["real-0", "real-1", "real-2"]
ATTACKS = [
    ("flood", "SYNFlood", "SYN flood", "syn-flood"),
    ("flood", "UDPFlood", "UDP flood", "udp-flood"),
    ("flood", "HTTPFlood", "HTTP flood", "http-flood"),
    ("scan", "SYNScan", "Port scan", "port-scan"),
    ("scan", "UDPScan", "Host sweep", "subnet-sweep"),
    ("slow", "SlowrateDoS", "Slow connections", "slow-connections"),
]
SPAN, OPEN_SHARE = 30 * 86400, 0.002
PAGES = [
    *("/", "/incidents", "/incidents?view=incidents", "/incidents?within=30d", "/incidents?state=open"),
    *("/incidents?kind=scan&reviewed=yes", "/incidents/light-000/0", "/stations/light-000", "/learning"),
    *("/policy", "/audit", "/api/stations", "/api/incidents", "/api/attacks", "/api/learning", "/api/policy"),
    "/api/audit",
]
PAGE_PAUSE, IDLE_SECONDS, PATIENCE = 0.1, 20, 900


def incident(number, rng, now):
    is_open = rng.random() < OPEN_SHARE
    opened = now - rng.uniform(0, 600 if is_open else SPAN)
    packets, seconds = rng.randrange(10**3, 10**7), rng.uniform(1, 600)
    pps = packets / seconds
    return IncidentReport(
        *(str(number), *rng.choice(ATTACKS), opened, min(opened + seconds, now), is_open),
        f"{pps:,.0f} packets a second from {rng.randrange(1, 10**4):,} sources, and under 1% are answered",
        *(packets // 3, packets, 90 * packets, pps, 720 * pps, 2 * pps, 1440 * pps),
    )


def fill_history(home, names):
    """As many rounds as are kept, each with every name."""
    now, count = time.time(), history.KEPT_ROUNDS
    rounds = [
        history.RoundRecord(now - 900 * (count - n), 1, "fedavg", "accepted", trained=names, accuracy=0.99)
        for n in range(count)
    ]
    history.write_history(home, history.RoundHistory(rounds=rounds, total_rounds=count), now)


def fetch(port, token, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        began = time.perf_counter()
        connection.request("GET", path, headers={"authorization": f"Bearer {token}"})
        response = connection.getresponse()
        body = response.read()
    assert response.status == 200, (path, response.status, body[:500])
    return time.perf_counter() - began


class Console:
    """Asks from a process of its own, so that the light stations' threads are not in its times."""

    def __init__(self, process, port, token):
        self._get = lambda path: process.submit(fetch, port, token, path).result()

    def browse(self, until):
        """Every page in turn, again and again. Gives each one's times."""
        times = defaultdict(list)
        while not (times and until()):
            for path in PAGES:
                times[path].append(self._get(path))
                time.sleep(PAGE_PAUSE)
        return times


class Watch(threading.Thread):
    """The peaks of the coordinator's processes together, sampled twice a second."""

    def __init__(self, coordinator):
        super().__init__(daemon=True)
        self._coordinator = coordinator
        self.rss = self.pss = self.descriptors = 0
        self.start()

    def run(self):
        while self._coordinator.poll() is None:
            with suppress(psutil.Error):  # one has just ended
                processes = family(self._coordinator)
                memory = [one.memory_full_info() for one in processes]
                self.rss = max(self.rss, sum(one.rss for one in memory))
                self.pss = max(self.pss, sum(one.pss for one in memory))
                self.descriptors = max(self.descriptors, processes[0].num_fds())
            time.sleep(0.5)

    def cpu_seconds(self):
        return sum(sum(one.cpu_times()[:4]) for one in family(self._coordinator))

    def megabytes(self):
        return " + ".join(f"{one.memory_info().rss / MB:.0f}" for one in family(self._coordinator)) + " MB"


def report_incidents(fleet, light, count):
    rng, now = random.Random(0), time.time()
    made = [incident(number, rng, now) for number in range(count)]
    began = time.monotonic()
    for index, station in enumerate(light.stations):
        station.unreported += made[index :: len(light.stations)]
    fleet.wait(lambda: not any(one.unreported for one in light.stations), PATIENCE)
    report(f"{count:,} incidents reported in", f"{time.monotonic() - began:.1f} s")
    with queries.reading(fleet.home) as found:
        stored = sum(found.count(queries.Filter(one.name)) for one in light.stations)
    size = sum(path.stat().st_size for path in fleet.home.glob("incidents.db*"))
    report("  stored", f"{stored:,} in {size / MB:.0f} MB")


def change_policy(fleet, light, version, when):
    """From the start of the command until every light station holds it, and every agent has it in force."""
    began = time.monotonic()
    fleet.command("allow", "add", f"192.0.2.{version}", "--direction", "source")
    fleet.wait(
        lambda: (
            all(one.policy.version == version for one in light.stations)
            and all(fleet.agent(name).get("policy", {}).get("version") == version for name in REAL)
        )
    )
    report(f"a policy change reaches all, {when}", f"{time.monotonic() - began:.1f} s")


def run_rounds(fleet, light, console, watch, count):
    """Gives the pages' times meanwhile."""
    began, cpu, last = time.monotonic(), watch.cpu_seconds(), history.KEPT_ROUNDS + count
    fleet.command("model", "unpin")

    def ended():
        assert time.monotonic() - began < count * PATIENCE, fleet.log("coordinator")[-4000:]
        return history.read_history(fleet.home).total_rounds >= last

    times = console.browse(until=lambda: any(one.answered > 1 for one in light.stations) or ended())
    change_policy(fleet, light, 2, "in a round")
    for path, more in console.browse(until=ended).items():
        times[path] += more
    seconds, cpu = time.monotonic() - began, watch.cpu_seconds() - cpu
    status = fleet.status()
    for record in status["history"][history.KEPT_ROUNDS - status["rounds"] :][:count]:
        what = f"round {record['number']}: {record['outcome']}, {len(record['trained'])} trained"
        report(what, f"{record['seconds']:.1f} s")
        report(
            "  sent; received", f"{record['bytes_sent'] / MB:.0f} MB; {record['bytes_received'] / MB:.0f} MB"
        )
        for problem in by_reason(record["failed"] | record["dropped"] | record["refusals"]):
            print(f"  {problem}")
    report("the coordinator in a run, with the console in use", f"{cpu / seconds:.0%} of a core")
    report("  its process + SuperLink + ServerApp", watch.megabytes())
    return times


def measure(folder, options, asking):
    port = free_port()
    with Fleet(folder, config="") as fleet:
        state = LocalStation(Dataset.of(generated(len(REAL), PER_CLASS)), shipped())
        light = LightFleet(fleet, options.stations - len(REAL), state)
        # Load TensorFlow now: among the light stations' threads it would take far longer than at a station.
        light.answers.answer(
            messages.encode(messages.TrainRequest(state.model, TrainingPlan(), 0, 0, True)), 1
        )
        names = [*REAL, *(one.name for one in light.stations)]
        fill_history(fleet.home, names)
        fleet.command("model", "pin")  # no round until it is wanted
        console = Console(asking, port, fleet.command("token", "add", "wall").stdout.strip())
        watch = Watch(fleet.start_coordinator("--console", f"127.0.0.1:{port}"))
        for name in REAL:
            fleet.enroll(name)
            fleet.start_station(name)
        for seed, name in enumerate(REAL):
            fleet.label(name, seed, PER_CLASS)
        fleet.wait_online(*REAL)
        report(f"the coordinator + SuperLink with {len(REAL)} stations", watch.megabytes())
        began = time.monotonic()
        fleet.callback(light.close)
        light.start(LightStation.check_in, LightStation.sync, LightStation.supernode, LightStation.heartbeat)
        fleet.wait(
            lambda: all(one["online"] and one["new_labels"] for one in fleet.status()["stations"].values())
        )
        report(f"{len(names)} stations are online after", f"{time.monotonic() - began:.1f} s")
        cpu = watch.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        report("  idle", f"{(watch.cpu_seconds() - cpu) / IDLE_SECONDS:.0%} of a core, {watch.megabytes()}")
        report_incidents(fleet, light, options.incidents)
        change_policy(fleet, light, 1, "between runs")
        end = time.monotonic() + IDLE_SECONDS
        syncing = console.browse(until=lambda: time.monotonic() > end)
        training = run_rounds(fleet, light, console, watch, options.rounds)
        report("peak memory of its processes: RSS; PSS", f"{watch.rss / MB:.0f} MB; {watch.pss / MB:.0f} MB")
        report("peak open files of the coordinator", watch.descriptors)
        report("light stations' requests that failed", light.failures.total())
        for failure, count in light.failures.items():
            print(f"  {count} x {failure}")
        for line in [line for line in fleet.log("coordinator").splitlines() if "warning" in line][:5]:
            print(line)
    print(f"\n{'median and worst, in ms':<40}{'syncing':>18}{'in a run':>18}")
    for path in PAGES:
        cells = (
            f"{1000 * statistics.median(t):.0f}, {1000 * max(t):.0f}" for t in (syncing[path], training[path])
        )
        print(f"{path:<40}" + "".join(f"{cell:>18}" for cell in cells))
    print(f"{'requests for each':<40}{len(syncing['/']):>18}{len(training['/']):>18}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stations", type=int, default=200, help=f"{len(REAL)} of them real")
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=1, choices=(1, 2, 3))
    options = parser.parse_args()
    if options.stations <= len(REAL) or options.incidents < 1:
        parser.error(f"it takes more than {len(REAL)} stations, and an incident")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as asking:
        measure(Path(folder), options, asking)


if __name__ == "__main__":
    main()
