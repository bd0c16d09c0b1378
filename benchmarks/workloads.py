"""Streams to time. All rows are distinct, so that no cache can answer for the model."""

import numpy as np

from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.station import background_traffic, station_stream
from fl5g_replay.scenarios.traffic import START, in_time_order
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.training.synthetic import synthetic_class
from tests.records import row, text

NUMERIC_FIELDS = (0, 8, 19, 25, 26, 28, 29, 46, 53, 54)
ONE_ROW = text(row())


def mixed(size, seed=0):
    """Half ordinary traffic and half attacks."""
    return station_stream(np.random.default_rng(seed), size)


def spoofed(size):
    """A SYN flood in which every flow has a source of its own."""
    rng = np.random.default_rng(0)
    flood = synthetic_class("SYNFlood", rng, size)
    octets = (rng.choice(200 << 24, size, replace=False) + (11 << 24)).astype(">u4").view(np.uint8)
    sources = ["{}.{}.{}.{}".format(*source) for source in octets.reshape(-1, 4).tolist()]
    ends = Flows.of(size, SrcAddr=sources, DstAddr="198.51.100.10")
    flood["StartTime"][:] = 1.7e9 + np.arange(size) / 20_000
    flood["Sport"][:], flood["Dport"][:] = rng.integers(1024, 65536, size), 443
    return Flows(flood.numbers, flood.codes, ends.src, ends.dst)


def recorded(data, size):
    """Half a crowd that plays real ordinary captures, and half the recorded attacks, over an hour."""
    captures = [load_flows([path]) for path in sorted(data.glob("flows/benign/*.csv"))]
    subscribers = round(size / 2 / np.mean([len(capture) for capture in captures]))
    ordinary = background_traffic(captures, np.random.default_rng(0), subscribers, 3600)
    attacks = load_flows(sorted(data.glob("flows/attacks/*.csv")))
    attacks = attacks.take(np.arange(size - len(ordinary)) % len(attacks))
    attacks["StartTime"][:] = np.linspace(START, START + 3600, len(attacks))
    return in_time_order([ordinary, attacks])


def saved(flows, path, labels=False):
    with path.open("wb") as file:
        write_csv(flows, file, labels=labels)
    return path


def spoiled(source, path):
    """A copy in which 1% of the rows are cut short, or have a word in one of ten numeric columns."""
    rng = np.random.default_rng(0)
    lines = source.read_bytes().splitlines()
    for number in rng.choice(np.arange(1, len(lines)), len(lines) // 100, replace=False):
        fields = lines[number].split(b",")
        if rng.random() < 0.5:
            fields[rng.choice(NUMERIC_FIELDS)] = b"oops"
        else:
            del fields[rng.integers(5, 50) :]
        lines[number] = b",".join(fields)
    path.write_bytes(b"\n".join([*lines, b""]))
    return path


def csv_messages(path, rows):
    header, *lines = path.read_bytes().splitlines(keepends=True)
    return [b"".join([header, *lines[start : start + rows]]) for start in range(0, len(lines), rows)]
