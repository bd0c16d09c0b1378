"""Like write_fixture.py, for what 67c94d0 was the first to store: host windows and models, and blocks.

    python tests/upgrade/write_host_fixture.py RELEASE/.venv/bin tests/upgrade/NAME.tar.xz

The flow model is not trained, which keeps the fixture small.
"""

import json
from contextlib import ExitStack
from pathlib import Path

from write_fixture import ADDRESS, ask, run, start, wait_for, write

AT, SCRAPER = "--state-dir north", "10.46.0.9"
AGENT = """metrics = ""
[history]
keep_flows = "36500d"
keep_incidents = "36500d"
[federation]
nice = 0
[response]
command = [
    "fl5g-agent", "block", "--no-nftables", "--blocklist", "blocklist.txt", "--keep", "--expiry", "7d",
]
timeout = "60s"
"""
FAINT_ATTACK = f"""
import time, numpy as np
from fl5g_lab.teaching_demo import START, faint_attack, write_csv
flows = faint_attack(np.random.default_rng(0), "{SCRAPER}", "192.0.2.1")
flows["StartTime"][:] += round(time.time() - 60 - START)
with open("faint.csv", "wb") as file:
    write_csv(flows.take(flows.label > 0), file)
"""
WINDOWS = """
from pathlib import Path
import json
from fl5g_agent.store import window_samples
from fl5g_agent.store.buffer import BUFFER
from fl5g_agent.store.history import HISTORY
from fl5g_agent.store.labels import LABELS
from fl5g_agent.store.windows import labelled_windows
from fl5g_shared.model.model import Model
host = Model.load(Path("north/models/current.onnx")).host.parameters
x, y = labelled_windows(Path("north"), host.classes)
said = {"x": x.tolist(), "y": y.tolist(), "probabilities": host.probabilities(x).tolist()}
for name, database in {"buffer": BUFFER, "history": HISTORY, "labels": LABELS}.items():
    with database.reading(Path("north")) as db:
        said[name] = [x for _, some in window_samples.read(db) for x in some["x"].tolist()]
print(json.dumps(said))
"""


def prepare():
    Path("north.toml").write_text(AGENT)
    Path("coordinator.toml").write_text('metrics = ""\n[learning]\nrounds = 2\n')
    run(f"fl5g-coordinator init --state-dir hub --address {ADDRESS}")
    run("fl5g-coordinator class add Scraper --kind abuse --state-dir hub")
    run("fl5g-coordinator enroll north --state-dir hub --out north.kit")
    run(f"fl5g-agent join north.kit {AT}")
    run("python -c", FAINT_ATTACK)


def teach():
    """The federation learns a class of the operator's own."""
    with ExitStack() as stack:
        start(stack, "fl5g-coordinator run --state-dir hub --config coordinator.toml")
        run(f"fl5g-replay faint.csv {AT} --rate max --no-labels")
        wait_for(lambda: ask(f"fl5g-agent model list {AT}")["in_use"])
        run(f"fl5g-agent label range --from 1h --address {SCRAPER} --class Scraper {AT}")
        wait_for(lambda: ask(f"fl5g-agent label list {AT}")[0]["learnt"])
        wait_for(lambda: not ask("fl5g-coordinator status --state-dir hub")["training"])
    run("fl5g-coordinator backup --state-dir hub --out backup.tar.gz")


def operate():
    """Labelled input, a block, and the labels and rule that reviews make."""
    for name in "http-flood-14-a-second", "ssh-sweep":
        run(f"fl5g generate --out {name}.csv --scenario {name}")
        run(f"fl5g-replay {name}.csv {AT} --rate max")
    wait_for(lambda: len(ask(f"fl5g-agent incidents list {AT}")) == 2)
    for each in ask(f"fl5g-agent incidents list {AT}"):
        action = "confirm" if each["class"] == "HTTPFlood" else "dismiss"
        run(f"fl5g-agent incidents {action} {each['id']} {AT}")
    run(f"fl5g-agent allow add 2001:db8::7 --direction source --signature 1550001 --note monitor {AT}")
    wait_for(lambda: (path := Path("north/blocklist.txt")).exists() and path.read_text())


def store():
    prepare()
    with ExitStack() as stack:
        start(stack, f"fl5g-agent run {AT} --config north.toml --alerts alerts.json")
        teach()
        operate()


def reports():
    shown = [f"incidents show {each['id']}" for each in ask(f"fl5g-agent incidents list {AT}")]
    north = ["incidents list", *shown, "label list", "allow list", "buffer show", "model list"]
    return {
        "north": {one: ask(f"fl5g-agent {one} {AT}") for one in north},
        "hub": {one: ask(f"fl5g-coordinator {one} --state-dir hub") for one in ("model list", "class list")},
        "windows": json.loads(run("python -c", WINDOWS)),
    }


if __name__ == "__main__":
    write(store, reports)
