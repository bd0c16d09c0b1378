"""Flows a second through `detect` and `run`, beside the usual pipeline and bare ONNX Runtime."""

import argparse
import tempfile
import time
from pathlib import Path

import zmq

from benchmarks import baseline, workloads
from benchmarks.measuring import (
    CORES,
    MEASURED_CORE,
    OTHER_CORE,
    agent_on,
    best_of,
    cost_of,
    on_core,
    peak_megabytes,
    report,
    status_of,
)
from fl5g_shared import wire
from fl5g_shared.model.features import features
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from tests.agent.sending import pusher
from tests.processes import running

TRIES = 3
ARROW_ROWS = 6000  # about what `fl5g-replay` sends at full speed
LARGEST_CSV_ROWS, LARGEST_ARROW_ROWS = 45_000, 110_000  # just under the limit on a message's size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--data", type=Path, help="build the stream from this folder of real data")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flows = workloads.recorded(args.data, args.rows) if args.data else workloads.mixed(args.rows)
        plain = workloads.saved(flows, Path(scratch) / "mixed.csv")
        detect = time_detect(flows, plain)
        if not args.data:
            time_harder(flows, plain, detect)
            time_run(flows, plain, detect)


def detect_rate(path, rows, cores=(MEASURED_CORE,)):
    cost = best_of(TRIES, "fl5g-agent", "detect", path, cores=cores)
    return rows / cost.seconds, f"{rows / cost.seconds:,.0f}/s, {cost.megabytes:.0f} MB"


def time_detect(flows, plain):
    with on_core(MEASURED_CORE):
        usual = baseline.flows_per_second(plain)
    report("pandas baseline, one core", f"{usual:,.0f}/s")
    one, figure = detect_rate(plain, len(flows))
    report("detect, one core, start-up included", figure, one / usual, "baseline")
    start_up = 1 / detect_rate(workloads.saved(flows.take(slice(1)), plain.with_name("one.csv")), 1)[0]
    warm = len(flows) / (len(flows) / one - start_up)
    report("the same less its start-up, like the baseline", f"{warm:,.0f}/s", warm / usual, "baseline")
    two, figure = detect_rate(plain, len(flows), CORES)
    report(f"detect, {len(CORES)} cores", figure, two / one, "one core")
    return one


def time_harder(flows, plain, detect):
    other = plain.with_name("other.csv")
    for name, write in {
        "spoofed flood": lambda: workloads.saved(workloads.spoofed(len(flows)), other),
        "all labelled": lambda: workloads.saved(flows, other, labels=True),
        "1% bad rows": lambda: workloads.spoiled(plain, other),
    }.items():
        harder, figure = detect_rate(write(), len(flows))
        report(f"detect, one core, {name}", figure, harder / detect, "plain")


def time_run(flows, plain, detect):
    model, x = Model.load(DEFAULT_MODEL), features(flows)
    with on_core(MEASURED_CORE):
        bare = len(x) / min(seconds(lambda: model.probabilities(x)) for _ in range(TRIES))
        int8 = len(x) / min(seconds(lambda: model.int8.probabilities(x)) for _ in range(TRIES))
    report("bare ONNX Runtime on ready features", f"{bare:,.0f}/s")
    report("the same on the 8-bit graph", f"{int8:,.0f}/s", int8 / bare, "that")

    def through_agent(name, feed, reference, to):
        with tempfile.TemporaryDirectory() as scratch, agent_on([MEASURED_CORE], Path(scratch)) as agent:
            with on_core(OTHER_CORE):
                rate = len(flows) / min(drained(Path(scratch), feed, len(flows)) for _ in range(TRIES))
            peak = peak_megabytes(agent.pid)
        report(f"run, one core, {name}", f"{rate:,.0f}/s, {peak:.0f} MB", rate / reference, to)
        return rate

    for size in 100, 1000, 5000, LARGEST_CSV_ROWS:
        through_agent(
            f"CSV messages of {size} rows", pushing(workloads.csv_messages(plain, size)), detect, "detect"
        )
    rates = {}
    for name, batch, size in (
        ("Arrow", flows.labelled(-1), ARROW_ROWS),
        ("Arrow, all labelled", flows, ARROW_ROWS),
        (f"Arrow messages of {LARGEST_ARROW_ROWS} rows", flows.labelled(-1), LARGEST_ARROW_ROWS),
    ):
        messages = [wire.to_ipc(part.to_arrow()) for part in batch.pieces(size)]
        rates[name] = through_agent(name, pushing(messages), bare, "ONNX Runtime")

    def replay(state_dir):
        cost_of("fl5g-replay", plain, "--state-dir", state_dir, cores=[OTHER_CORE])

    through_agent("fed by fl5g-replay from CSV", replay, detect, "detect")
    alone = replay_rate(plain, len(flows))
    report("fl5g-replay from CSV into a bare socket", f"{alone:,.0f}/s", alone / rates["Arrow"], "Arrow")


def replay_rate(plain, rows):
    """From its first message to its last, on one core."""
    with on_core(OTHER_CORE), zmq.Context() as context, context.socket(zmq.PULL) as sink:
        sink.bind(wire.flows_endpoint(plain.parent))
        spans = []
        for _ in range(TRIES):
            with running("taskset", "-c", MEASURED_CORE, "fl5g-replay", plain, "--state-dir", plain.parent):
                sink.poll()
                times = []
                while sink.poll(1000):
                    sink.recv_multipart(copy=False)
                    times.append(time.perf_counter())
            spans.append(times[-1] - times[0])
    return rows / min(spans)


def pushing(messages):
    def feed(state_dir):
        with pusher(state_dir) as socket:
            socket.linger = 120_000  # the queue may hold them all
            for message in messages:
                socket.send(message, copy=False)

    return feed


def drained(state_dir, feed, rows):
    goal = status_of(state_dir)["classified"] + rows

    def feed_and_wait():
        feed(state_dir)
        while status_of(state_dir)["classified"] < goal:
            time.sleep(0.005)

    return seconds(feed_and_wait)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
