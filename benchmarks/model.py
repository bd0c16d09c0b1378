"""What features, verdicts, `fl5g train` and `fl5g evaluate` cost, on generated flows."""

import os
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from pyarrow import csv

from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.features import features
from fl5g_shared.model.model import DEFAULT_MODEL, load_live
from fl5g_shared.training.synthetic import synthetic_flows
from tests.processes import run

BATCHES = (1, 8000)
FILES = (6_000, 1_200_000)


def generated(size):
    rng = np.random.default_rng(0)
    flows = synthetic_flows(rng, size // len(CLASSES) + 1)
    return flows.take(rng.permutation(len(flows))[:size])


def microseconds(function, argument):
    """Processor time for each row, in the best of many runs."""
    calls = 1 + 200 // len(argument)
    runs = timeit.repeat(partial(function, argument), timer=time.thread_time, number=calls, repeat=50)
    return 1e6 * min(runs) / calls / len(argument)


def cost_of(*args):
    before = os.times()
    run("fl5g", *args)
    after = os.times()
    spent = after.children_user + after.children_system - before.children_user - before.children_system
    return f"{spent:.1f} s of processor time"


def main():
    model, lines = load_live(DEFAULT_MODEL), []
    for size in BATCHES:
        flows = generated(size)
        bare, whole = microseconds(model.probabilities, features(flows)), microseconds(model.classify, flows)
        lines.append(
            f"batch of {size:,}: features {microseconds(features, flows):.3g} us a row, ONNX Runtime "
            f"{bare:.3g}, verdicts {whole:.3g} ({whole / bare:.2f}x ONNX Runtime alone)"
        )
    with tempfile.TemporaryDirectory() as folder:
        rows, out = Path(folder, "rows.csv"), Path(folder, "model.onnx")
        for size in FILES:
            csv.write_csv(generated(size).to_arrow(), rows, csv.WriteOptions(quoting_style="none"))
            lines.append(f"train, {size:,} rows: {cost_of('train', rows, '--out', out)}")
            lines.append(f"evaluate, {size:,} rows: {cost_of('evaluate', rows, '--model', out)}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
