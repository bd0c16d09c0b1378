"""From a CSV message in to its verdicts out, beside a bare Python ZeroMQ relay."""

import gc
import multiprocessing
import select
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import zmq

from benchmarks import workloads
from benchmarks.measuring import CORES, agent_on, report
from fl5g_shared import wire
from tests.fleet import Fleet

PINGS, TURNS = 4000, 5
RATE, ROWS_PER_MESSAGE, SECONDS = 50_000, 50, 60
COLD_SECONDS = 20  # in which the history fills, and is thinned most often


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path = workloads.saved(workloads.mixed(RATE * SECONDS), folder / "mixed.csv")
        one_row_at_a_time(folder, workloads.csv_messages(path, 1)[:: RATE * SECONDS // (PINGS * TURNS)])
        messages = workloads.csv_messages(path, ROWS_PER_MESSAGE)
        with agent_on(CORES, folder / "steady"), ends(folder / "steady") as sockets:
            delays = paced(*sockets, messages)
        report_delays(f"{RATE:,} flows/s for {SECONDS} s", delays)
        report_delays(f"the first {COLD_SECONDS} s of that", delays[: len(delays) * COLD_SECONDS // SECONDS])
        through_training(folder, messages)


def one_row_at_a_time(folder, messages):
    """The relay and the agent take turns, so that both meet the same machine."""
    (folder / "relay").mkdir()
    bare = multiprocessing.get_context("spawn").Process(target=relay, args=[folder / "relay"], daemon=True)
    bare.start()
    delays = {"relay": [], "agent": []}
    with agent_on(CORES, folder / "agent"):
        for turn in range(TURNS):
            for name, found in delays.items():
                with ends(folder / name) as sockets:
                    found += [
                        round_trip(*sockets, one) for one in messages[turn * PINGS : (turn + 1) * PINGS]
                    ]
    bare.kill()
    for name, share in ("median", 50), ("99th percentile", 99):
        relayed, classified = (np.percentile(found, share) * 1e6 for found in delays.values())
        report(
            f"one row, {name}", f"{classified:.0f} us (relay {relayed:.0f})", classified / relayed, "relay"
        )


def through_training(folder, messages):
    """Only the delays from the start of a run of rounds to the end of it count."""
    with Fleet(folder, config="") as fleet:
        fleet.enroll("station")
        fleet.start_coordinator()
        fleet.start_station("station", config="")
        fleet.wait_online("station")
        with ends(folder / "station") as sockets:
            paced(*sockets, messages[:2000])
            fleet.label("station", seed=1, per_class=1000)
            sockets[1].poll()
            while sockets[1].poll(100):
                sockets[1].recv_multipart()
            delays, sent = [], 2000
            while not fleet.agent("station")["swaps"] or fleet.status()["training"]:
                delays += paced(*sockets, [messages[(sent + n) % len(messages)] for n in range(3000)])
                sent += 3000
        report_delays(f"the same through training and {fleet.agent('station')['swaps']} swaps", delays)


def relay(state_dir):
    context = zmq.Context()
    pull, pub = context.socket(zmq.PULL), context.socket(zmq.PUB)
    pull.bind(wire.flows_endpoint(state_dir))
    pub.bind(wire.publish_endpoint(state_dir))
    while True:
        pub.send_multipart([b"verdicts", pull.recv()])


@contextmanager
def ends(state_dir):
    with zmq.Context() as context, context.socket(zmq.PUSH) as push, context.socket(zmq.SUB) as sub:
        push.linger = sub.linger = 0
        sub.subscribe(b"verdicts")
        push.connect(wire.flows_endpoint(state_dir))
        sub.connect(wire.publish_endpoint(state_dir))
        while not sub.poll(500):
            push.send(workloads.ONE_ROW)
        while sub.poll(100):
            sub.recv_multipart()
        gc.disable()
        yield push, sub
        gc.enable()


def round_trip(push, sub, message):
    began = time.perf_counter()
    push.send(message)
    sub.recv_multipart()
    return time.perf_counter() - began


def paced(push, sub, messages):
    """Each message's delay from when it was due to be sent, whether or not it was."""
    due = time.perf_counter() + 0.01 + np.arange(len(messages)) * ROWS_PER_MESSAGE / RATE
    delays, sent, classified = [], 0, 0
    while len(delays) < len(messages):
        wait = due[sent] - time.perf_counter() if sent < len(messages) else 1
        if wait <= 0:
            push.send(messages[sent])
            sent += 1
        elif sub.poll(0 if sent < len(messages) else None):
            classified += len(msgspec.json.decode(sub.recv_multipart()[1])["class"])
            delays += (time.perf_counter() - due[len(delays) : classified // ROWS_PER_MESSAGE]).tolist()
        else:
            select.select([sub.FD], [], [], wait)  # ZeroMQ waits only whole milliseconds
    return delays


def report_delays(what, delays):
    median, high = np.percentile(delays, [50, 99]) * 1000
    report(what, f"median {median:.2f}, p99 {high:.2f} ms")


if __name__ == "__main__":
    main()
