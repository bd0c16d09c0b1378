"""Every example, in one new process, which they must leave as they found it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fl5g_shared.model.model import load_live

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAM = """
import contextlib, gc, io, json, logging, os, random, runpy, signal, sys, threading

os.environ.pop("OPENBLAS_NUM_THREADS", None)
import fl5g

seen = {"imported": sorted({"numpy", "pyarrow", "pandas"} & sys.modules.keys())}
import numpy, pandas, pyarrow

def state():
    return repr([
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
        [(log.level, log.handlers) for log in map(logging.getLogger, ("", "fl5g_shared", "fl5g_lab"))],
        [os.environ.get(name) for name in ("OPENBLAS_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "KERAS_BACKEND")],
        hash(random.getstate()), numpy.random.get_state()[1][:4], numpy.random.get_state()[2],
        pyarrow.cpu_count(), gc.get_threshold(), threading.active_count(), sys.path,
    ])

seen["before"], folder = state(), sys.argv.pop()
for name in "read", "detect", "train", "evaluate", "compare", "own_strategy":
    seen["after"], seen["heavy"] = state(), sorted({"tensorflow", "flwr"} & sys.modules.keys())
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(f"{folder}/{name}.py", run_name="__main__")
    seen[name] = printed.getvalue()
print(json.dumps(seen))
"""


@pytest.mark.timeout(600)
def test_the_examples_run_and_leave_the_process_alone(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, EXAMPLES], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    seen = json.loads(done.stdout)
    assert {path.stem for path in EXAMPLES.glob("*.py")} <= seen.keys()
    assert seen["before"] == seen["after"] and not seen["imported"] and not seen["heavy"]

    def percents(name):
        return [float(figure) for figure in re.findall(r"accuracy\D*([\d.]+)%", seen[name])]

    assert seen["read"].startswith("2000 flows") and "SYN scan on 192.0.2.10" in seen["detect"]
    assert percents("train")[0] > 80 and load_live(tmp_path / "model.onnx")
    assert percents("evaluate")[0] > 90
    assert len(percents("compare")) == 2 and (tmp_path / "study/report.html").is_file()
    assert "__main__:Damped_2" in seen["own_strategy"] and len(set(percents("own_strategy"))) == 3
