"""The units under a real systemd, installed from the wheel as docs/deploy.md says.

It needs root and debootstrap, and installs nothing on this host. The tests share one container and run in
order. FL5G_DRILL_CACHE names a folder in which to keep the Debian tree and the wheels between runs.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.drills.container import booted, bootstrap
from tests.processes import wait_for

REPOSITORY = Path(__file__).parents[2]
SERVICES = ("fl5g-agent", "fl5g-sensor", "fl5g-coordinator")
PATIENCE = 240

pytestmark = [
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("debootstrap"), reason="needs root and debootstrap"
    ),
    pytest.mark.timeout(1800),
]

FROM_WHEELS = '-q --no-index --find-links /mnt -c /mnt/constraints.txt "$(ls /mnt/fl5g-*.whl)[train]"'
SET_UP = f"""
    ip link add mirror type veth peer name far
    ip address add 192.0.2.1/24 dev far
    ip link set mirror up
    ip link set far up
    ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev far
    echo "127.0.0.1 localhost $(uname -n)" >> /etc/hosts

    python3 -m venv /opt/fl5g
    /opt/fl5g/bin/pip install {FROM_WHEELS}
    sudo /opt/fl5g/bin/fl5g install agent sensor coordinator --interface mirror --port 9443
    sudo fl5g-coordinator init --address localhost:9443
    printf 'interval = "5s"\\n[learning]\\nrounds = 3\\n' > /etc/fl5g/coordinator.toml
    sudo systemctl enable --now fl5g-agent fl5g-sensor fl5g-coordinator
"""


@pytest.fixture
def host(tmp_path_factory):
    cache = Path(os.environ.get("FL5G_DRILL_CACHE") or tmp_path_factory.mktemp("cache"))
    tree, wheels, work = cache / "tree", cache / "wheels", tmp_path_factory.mktemp("overlay")
    if not tree.exists():
        bootstrap(tree)
    constraints = REPOSITORY / "constraints.txt"
    building = [sys.executable, "-m", "pip", "wheel", "-q", "-c", constraints, "-f", wheels, "-w", wheels]
    subprocess.run([*building, f"{REPOSITORY}[train]"], check=True)
    shutil.copy(constraints, wheels)
    with booted(tree, wheels, work) as container:
        try:
            container.sh(SET_UP)
            yield container
        finally:
            print(container.sh("journalctl --no-hostname -u 'fl5g-*'"))


def show(host, unit, name):
    return host.sh(f"systemctl show --value --property {name} {unit}")


def status(host, role="agent"):
    done = host.attempt(f"sudo fl5g-{role} status --json")
    return json.loads(done.stdout) if done.returncode == 0 else {}


def journal(host, unit):
    return host.sh(f"journalctl --output cat --unit {unit}")


def eventually(condition):
    return wait_for(condition, PATIENCE, every=1)


def replay(host, seed):
    """Generated flows with labels, sent with no flags. Returns once they are classified."""
    before = status(host)["classified"]
    host.sh(
        f"fl5g generate --out {seed}.csv --flows 20000 --seed {seed}; sudo fl5g-replay {seed}.csv --rate max"
    )
    eventually(lambda: status(host)["classified"] >= before + 20000)


def python(host, user, code):
    return host.attempt(f'runuser -u {user} -- python3 -c "import socket, urllib.request; {code}"')


def can_connect(host, user, address):
    name, _, port = address.rpartition(":")
    done = python(host, user, f"socket.create_connection(('{name}', {port}), 5)")
    assert done.returncode == 0 or "ConnectionRefusedError" in done.stderr, done.stderr
    return done.returncode == 0


def listeners(host, program, within=""):
    return [line.split()[3] for line in host.sh(f"{within} ss -Hltnp").splitlines() if program in line]


def sensor_flows(host):
    return sum(origin["flows"] for origin in status(host)["origins"].values() if origin["health"])


def send_packets(host):
    before = sensor_flows(host)
    sending = "[socket.socket(type=socket.SOCK_DGRAM).sendto(b'drill', ('192.0.2.2', 9)) for _ in range(5)]"
    assert python(host, "nobody", sending).returncode == 0
    eventually(lambda: sensor_flows(host) >= before + 5)


def services_are_ready_when_systemd_says_so(host):
    assert host.sh(f"systemctl is-active {' '.join(SERVICES)}").split() == ["active"] * 3
    assert status(host)["pid"] == int(show(host, "fl5g-agent", "MainPID"))
    assert status(host, "coordinator")["rounds"] == 0
    host.sh(f"systemd-analyze verify {' '.join(f'{name}.service' for name in SERVICES)}")
    for port, metric in (9465, "fl5g_flows_total"), (9466, "fl5g_coordinator_rounds_total"):
        scrape = f"print(urllib.request.urlopen('http://127.0.0.1:{port}/metrics').read())"
        assert metric in python(host, "nobody", scrape).stdout
    token = host.sh("fl5g-coordinator token add drill").strip()
    asked = f"'http://127.0.0.1:9467/api/learning', headers=dict(Authorization='Bearer {token}')"
    read = f"print(urllib.request.urlopen(urllib.request.Request({asked})).read())"
    assert "model_version" in python(host, "nobody", read).stdout


def only_the_sensor_captures_and_it_cannot_see_the_state(host):
    send_packets(host)
    capabilities = {
        name: int(host.sh(f"grep CapBnd /proc/{show(host, name, 'MainPID')}/status").split()[1], 16)
        for name in SERVICES
    }
    assert capabilities == {"fl5g-agent": 0, "fl5g-sensor": 1 << 13, "fl5g-coordinator": 0}
    for user in "fl5g-sensor", "nobody":
        assert "Permission denied" in host.attempt(f"runuser -u {user} -- ls /var/lib/fl5g-agent/").stderr
        assert "Permission denied" in host.attempt(f"runuser -u {user} -- cat /etc/fl5g/agent.toml").stderr
    assert "Permission denied" in host.attempt("runuser -u nobody -- ls /run/fl5g-agent/").stderr


def sudo_replay_finds_the_agent_and_alerts_reach_the_file(host):
    replay(host, seed=1)
    eventually(lambda: host.attempt("test -s /var/log/fl5g/eve.json").returncode == 0)
    assert json.loads(host.sh("head -n 1 /var/log/fl5g/eve.json"))["event_type"] == "alert"


def reload_takes_a_good_file_and_refuses_a_bad_one(host, role):
    unit, config = f"fl5g-{role}", f"/etc/fl5g/{role}.toml"
    pid = show(host, unit, "MainPID")
    host.sh(f"sed -i '1i colour = 1' {config}")
    refused = host.attempt(f"systemctl reload {unit}")
    host.sh(f"sed -i 1d {config}")
    assert refused.returncode != 0
    eventually(lambda: "colour" in journal(host, unit))
    host.sh(f"systemctl reload {unit}")
    eventually(lambda: "\nreloaded" in journal(host, unit).replace("\nReloaded", ""))
    assert show(host, unit, "MainPID") == pid


def a_training_round_reaches_the_station(host):
    host.sh("sudo fl5g-coordinator enroll north --out north.kit; sudo fl5g-agent join north.kit")
    eventually(lambda: status(host)["model_version"] > 0)
    eventually(lambda: not status(host, "coordinator")["training"])
    assert status(host, "coordinator")["rounds"] > 0
    assert status(host)["federation"]["restarts"] == 0
    assert host.sh("ps -o nice= -p $(pgrep -f 'federation[.]trainer')") == "5"


def other_users_cannot_reach_flower(host):
    (supernode,) = eventually(lambda: listeners(host, "flower-supernod"))
    assert can_connect(host, "fl5g-agent", supernode)
    assert not can_connect(host, "nobody", supernode)
    assert not can_connect(host, "fl5g-sensor", supernode)
    for verb in "start", "reload", "stop":
        host.sh(f"systemctl {verb} nftables")
        assert not can_connect(host, "nobody", supernode)
    assert can_connect(host, "fl5g-agent", supernode)

    inside = f"nsenter --net --target {show(host, 'fl5g-coordinator', 'MainPID')}"
    (superlink,) = listeners(host, "flower-superlin", inside)
    assert not listeners(host, "flower-superlin")
    assert not can_connect(host, "nobody", superlink)


def sudo_commands_leave_the_state_usable_and_doctor_agrees(host):
    host.sh("sudo fl5g-agent model pin; sudo fl5g-agent model unpin; sudo fl5g-agent incidents list")
    host.sh("sudo fl5g-agent keys add far --out far.key; sudo fl5g-coordinator backup --out fleet.tar.gz")
    host.sh("sudo fl5g-coordinator renew; sudo fl5g-agent buffer show")
    for name in "fl5g-agent", "fl5g-coordinator":
        assert host.sh(f"find /var/lib/{name} ! -user {name}") == ""
    send_packets(host)
    print(host.sh("sudo fl5g-agent doctor"))
    host.sh("nft delete table ip fl5g")
    assert "FAIL firewall" in host.attempt("sudo fl5g-agent doctor").stdout
    host.sh("sudo systemctl reload-or-restart fl5g-agent; sudo fl5g-agent doctor")


def the_journal_holds_no_warning_but_the_refused_files(host):
    lines = host.sh(
        "journalctl --quiet --output cat -t fl5g-agent -t fl5g-sensor -t fl5g-coordinator -p warning"
    )
    assert [line for line in lines.splitlines() if "colour" not in line] == []


def the_sensor_holds_its_messages_through_a_restart(host):
    """One may be on its way at the moment that the agent hangs up."""
    host.sh("systemctl restart fl5g-agent")
    send_packets(host)
    assert status(host)["messages"]["lost"] <= 1


def a_restart_compiles_nothing(host):
    listing = "find /var/cache/fl5g-agent /var/cache/fl5g-sensor -name '*.nb?' -printf '%p %T@\\n' | sort"
    before = host.sh(listing)
    host.sh("systemctl restart fl5g-agent fl5g-sensor")
    send_packets(host)
    assert "/fl5g-sensor/" in before and "/fl5g-agent/" in before and host.sh(listing) == before


def the_watchdog_restarts_frozen_services(host):
    frozen = {unit: show(host, unit, "MainPID") for unit in SERVICES}
    host.sh(f"kill -STOP {' '.join(frozen.values())}")
    for unit, pid in frozen.items():
        eventually(lambda unit=unit, pid=pid: show(host, unit, "MainPID") not in (pid, "0"))
        eventually(lambda unit=unit: show(host, unit, "ActiveState") == "active")
        assert "Watchdog timeout" in journal(host, unit)
    send_packets(host)
    assert status(host)["model_version"] > 0
    eventually(lambda: status(host, "coordinator")["stations"]["north"]["online"])


def running_out_of_memory_kills_the_trainer_and_not_the_detector(host):
    """The limit leaves room for what runs between rounds, but not for TensorFlow."""
    host.sh("systemctl restart fl5g-agent")
    eventually(lambda: listeners(host, "flower-supernod"))
    before = status(host)
    sizes = host.sh("for pid in $(pgrep -u fl5g-agent); do grep RssAnon /proc/$pid/status; done")
    used = sum(int(line.split()[1]) for line in sizes.splitlines())
    host.sh(f"systemctl set-property --runtime fl5g-agent MemoryMax={used + 100_000}K")
    replay(host, seed=2)
    eventually(lambda: "killed by signal 9" in (status(host)["federation"]["last_failure"] or ""))
    files = "find /sys/fs/cgroup -regex '.*/fl5g-agent.service/memory.\\(events\\|oom_control\\)'"
    counts = host.sh(f"grep 'oom_kill ' $({files})")
    assert int(counts.split()[-1]) > 0
    replay(host, seed=3)
    assert status(host)["pid"] == before["pid"]

    host.sh("systemctl set-property --runtime fl5g-agent MemoryMax=4G")
    eventually(lambda: status(host)["model_version"] > before["model_version"])


def commands_under(heading):
    page = (REPOSITORY / "docs/upgrades.md").read_text()
    return page.partition(f"## {heading}\n")[2].partition("```sh\n")[2].partition("```")[0]


def the_manuals_backup_and_restore(host):
    labels = host.sh("sudo fl5g-agent buffer show --json")
    host.sh(commands_under("Back up a station"))
    host.sh("sudo fl5g-agent leave")
    host.sh(commands_under("Restore a station"))
    assert host.sh("sudo fl5g-agent buffer show --json") == labels
    assert status(host)["model_version"] > 0
    eventually(lambda: status(host)["federation"].get("connected"))
    send_packets(host)


def the_manuals_upgrade(host):
    commands = commands_under("Upgrade").replace("-c constraints.txt '.[train]'", FROM_WHEELS)
    *steps, doctor = commands.splitlines()
    host.sh("echo '# mine' >> /etc/fl5g/agent.toml\n" + "\n".join(steps))
    send_packets(host)
    host.sh(doctor)
    assert host.sh("tail -n 1 /etc/fl5g/agent.toml") == "# mine"
    assert "/opt/fl5g-new/" in host.sh(f"ps -o args= -p {status(host)['pid']}")


def stopping_leaves_nothing_running(host):
    host.sh(f"systemctl stop {' '.join(SERVICES)}")
    assert [show(host, unit, "Result") for unit in SERVICES] == ["success"] * 3
    assert host.attempt(f"pgrep -u {','.join(SERVICES)}").stdout == ""
    assert not can_connect(host, "nobody", "127.0.0.1:9443")


@pytest.mark.timeout(3600)
def test_an_installed_host_through_its_life(host):
    """One test, since each step starts from what the last one left."""
    services_are_ready_when_systemd_says_so(host)
    only_the_sensor_captures_and_it_cannot_see_the_state(host)
    sudo_replay_finds_the_agent_and_alerts_reach_the_file(host)
    for role in ["agent", "coordinator"]:
        reload_takes_a_good_file_and_refuses_a_bad_one(host, role)
    a_training_round_reaches_the_station(host)
    other_users_cannot_reach_flower(host)
    sudo_commands_leave_the_state_usable_and_doctor_agrees(host)
    the_journal_holds_no_warning_but_the_refused_files(host)
    the_sensor_holds_its_messages_through_a_restart(host)
    a_restart_compiles_nothing(host)
    the_watchdog_restarts_frozen_services(host)
    running_out_of_memory_kills_the_trainer_and_not_the_detector(host)
    the_manuals_backup_and_restore(host)
    the_manuals_upgrade(host)
    stopping_leaves_nothing_running(host)
