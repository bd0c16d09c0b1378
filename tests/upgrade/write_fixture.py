"""Runs a small fleet on generated traffic with one release's commands, and packs all that it stored.

    python tests/upgrade/write_fixture.py RELEASE/.venv/bin tests/upgrade/NAME.tar.xz

Add a fixture when a release changes a stored format, and never rewrite one. The keys in it guard nothing.
`reports.json` holds what that release's own commands said of the files.
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

BIN, OUT = (Path(word).absolute() for word in sys.argv[1:])
ADDRESS = "127.53.71.1:28443"
STATIONS = ("north", "south")
AGENT = """host = "{name}"
metrics = ""
[history]
keep_flows = "36500d"
keep_incidents = "36500d"
[outputs.file]
path = "eve.json"
[outputs.webhook]
url = "http://127.53.71.1:28444/alerts"
[federation]
nice = 0
"""
COORDINATOR = """interval = "1h"
metrics = ""
[learning]
strategy = "fedadam"
quorum = 2
rounds = 4
min_rounds = 4
whiten = true
steering = 1.0
[learning.local]
steps = 100
rehearsal = 0.25
emphasis = 0.15
"""
REPORTS = ["incidents list --json", "label list --json", "allow list --json", "buffer show --json"]
REPORTS += [
    "model list --json",
    "label range --from 2020-01-01 --address 0.0.0.0/0 --class Benign --dry-run --json",
    "keys list",
]


def run(command, *more):
    program, *words = command.split()
    return subprocess.run(
        [BIN / program, *words, *more], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def ask(command):
    return json.loads(run(f"{command} --json"))


def start(stack, command):
    program, *words = command.split()
    child = stack.enter_context(subprocess.Popen([BIN / program, *words]))
    stack.callback(child.terminate)
    return child


def wait_for(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.2)
    raise TimeoutError


def prepare():
    Path("coordinator.toml").write_text(COORDINATOR)
    run(f"fl5g-coordinator init --state-dir hub --address {ADDRESS}")
    for seed, name in enumerate(STATIONS):
        Path(f"{name}.toml").write_text(AGENT.format(name=name))
        run(f"fl5g generate --out {name}.csv --flows 3000 --seed {seed}")
        run(f"fl5g-coordinator enroll {name} --state-dir hub --out {name}.kit")
        run(f"fl5g-agent join {name}.kit --state-dir {name}")
    run("fl5g-agent keys add sensor --state-dir north --out sensor.key")


def operate():
    """One of each kind of label and rule."""
    at = "--state-dir north"
    first, second, *_ = wait_for(lambda: len(found := ask(f"fl5g-agent incidents list {at}")) > 1 and found)
    run(f"fl5g-agent incidents dismiss {first['id']} {at} --note", 'a "drill", née test')
    run(f"fl5g-agent incidents confirm {second['id']} {at}")
    run(f"fl5g-agent label range --from 1h --address {second['victim']} --class {second['class']} {at}")
    normal = f"--origin replay:north.csv --address {first['victim']} --note quiet"
    run(f"fl5g-agent label normal --from 1h {normal} {at}")
    run(f"fl5g-agent allow add 192.0.2.0/28 --direction source --port 5201 --class UDPFlood --for 3650d {at}")
    run(f"fl5g-agent allow add 2001:db8::7 --direction either --peer 2001:db8:1::/48 --note monitor {at}")
    Path("exported.toml").write_text(run(f"fl5g-agent allow export {at}"))


def run_fleet():
    """The coordinator stops in mid-run, so that its checkpoint holds an optimiser's state."""
    with ExitStack() as stack:
        agents = {}
        for name in STATIONS:
            agents[name] = start(stack, f"fl5g-agent run --state-dir {name} --config {name}.toml")
            run(f"fl5g-replay {name}.csv --state-dir {name} --rate max")
        time.sleep(5)
        operate()
        hub = start(stack, "fl5g-coordinator run --state-dir hub --config coordinator.toml")
        ledger = Path("hub/ledger.json")
        wait_for(lambda: ledger.exists() and ledger.read_text().count('"accepted"') >= 2)
        hub.terminate()
        hub.wait()
        run("fl5g-agent model pin --state-dir south")
        run("fl5g generate --out last.csv --scenario slowloris")
        run("fl5g-replay last.csv --state-dir south --rate max")
        time.sleep(3)
        agents["south"].send_signal(signal.SIGKILL)  # with an incident open
    run("fl5g-coordinator backup --state-dir hub --out backup.tar.gz")


def study():
    for profile in "live", "paper":
        run(f"fl5g train north.csv --profile {profile} --out {profile}.onnx")
    flags = "--strategy fedavg --rounds 1 --steps 10 --no-baselines --one-profile"
    run(f"fl5g compare north.csv south.csv --out study {flags}")
    for path in Path("study").iterdir():
        if path.suffix not in ("", ".json"):
            path.unlink()


def reports():
    said = {name: {one: run(f"fl5g-agent {one} --state-dir {name}") for one in REPORTS} for name in STATIONS}
    said["hub"] = ask("fl5g-coordinator model list --state-dir hub")
    models = ["live.onnx", "paper.onnx", "north/models/current.onnx", "north/models/previous.onnx"]
    said["evaluate"] = {model: ask(f"fl5g evaluate south.csv --model {model}") for model in models}
    return said


def pack(out):
    unused = "--exclude=scratch", "--exclude=*.sock"
    subprocess.run(["tar", "-cJf", out, "--owner=0", "--group=0", "--sort=name", *unused, "."], check=True)


def store():
    prepare()
    run_fleet()
    study()


def write(store, reports):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        store()
        pack(OUT)
        with tempfile.TemporaryDirectory() as copy, chdir(copy):
            shutil.unpack_archive(OUT)
            said = reports()  # of a copy: reading a database folds in the log that the crash has left
        Path("reports.json").write_text(json.dumps(said, indent=1))
        pack(OUT)


if __name__ == "__main__":
    write(store, reports)
