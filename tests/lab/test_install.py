import re
import stat
import subprocess
import tomllib
from pathlib import Path

import pytest

from fl5g_lab.commands import install as installer
from tests.processes import agent, run, status, wait_for

SYSTEMD = Path(__file__).parents[2] / "systemd"
EVERYTHING = ("agent", "sensor", "coordinator", "--interface", "n3")


def install(root, *args, venv="/srv/ids", check=True):
    return run("fl5g", "install", *args, "--root", root, "--environment", venv, check=check)


def analyze(*args):
    return subprocess.run(["systemd-analyze", *args], capture_output=True, text=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    install(root, *EVERYTHING, "--port", 9443)
    return root


@pytest.mark.needs("systemd-analyze", "nft")
def test_systemd_accepts_the_units_without_a_word(root):
    for folder in SYSTEMD, root / installer.UNITS:
        done = analyze("verify", *folder.glob("*.service"), *folder.glob("*.socket"))
        assert done.returncode == 0 and "fl5g" not in done.stderr, done.stderr


@pytest.mark.parametrize("role", installer.ROLES)
@pytest.mark.needs("systemd-analyze")
def test_exposure_is_at_most_two(role):
    done = analyze("security", "--offline=true", "--threshold=20", SYSTEMD / f"fl5g-{role}.service")
    assert done.returncode == 0, done.stdout


def test_every_file_is_installed_and_names_the_environment(root):
    installed = {path.read_text() for path in root.rglob("*") if path.is_file()}
    for source in SYSTEMD.iterdir():
        text = source.read_text().replace("PATH=/opt/fl5g/", "PATH=/srv/ids/")
        assert text.replace('interface = ""', 'interface = "n3"') in installed, source.name
    assert all(
        "PATH=/srv/ids/bin:" in unit.read_text() for unit in (root / installer.UNITS).glob("*.service")
    )
    assert (root / "usr/local/bin/fl5g-agent").readlink() == Path("/srv/ids/bin/fl5g-agent")


def test_the_firewall_guards_the_address_that_the_unit_uses():
    (address,) = re.findall(r"--runtime-host (\S+)$", (SYSTEMD / "fl5g-agent.service").read_text(), re.M)
    assert set(re.findall(r"daddr (\S+)", (SYSTEMD / "fl5g-agent.nft").read_text())) == {address}


@pytest.mark.parametrize("command", [("agent", "run"), ("coordinator", "run"), ("sensor",)])
def test_examples_are_valid_and_their_commented_keys_exist(root, tmp_path, command):
    role, *words = command
    config = tmp_path / "example.toml"
    example = installer.config_file(role, root).read_text()
    config.write_text(example.replace("/var/log/fl5g", str(tmp_path)).replace('"n3"', '"lo"'))
    run(f"fl5g-{role}", *words, "--config", config, "--check")
    uncommented = tmp_path / "all.toml"
    uncommented.write_text(
        re.sub(r"^# (?=\[|(?!key|listen|rules )\w+ = )", "", config.read_text(), flags=re.M)
    )
    assert tomllib.loads(uncommented.read_text()) != tomllib.loads(config.read_text())
    run(f"fl5g-{role}", *words, "--config", uncommented, "--check")


def test_installing_again_renews_our_files_and_keeps_the_operators(tmp_path):
    install(tmp_path, *EVERYTHING, "--port", 9443)
    for role in installer.ROLES:
        installer.config_file(role, tmp_path).write_text("# mine")
    said = install(tmp_path, *EVERYTHING, venv="/srv/new").stdout
    assert [installer.config_file(role, tmp_path).read_text() for role in installer.ROLES] == ["# mine"] * 3
    assert "--interface is not applied" in said
    assert "ListenStream=9443" in (tmp_path / installer.PORT_DROP_IN).read_text()
    assert "PATH=/srv/new/bin:" in (tmp_path / installer.UNITS / "fl5g-agent.service").read_text()
    assert (tmp_path / "usr/local/bin/fl5g").readlink() == Path("/srv/new/bin/fl5g")


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--follow", "/var/log/eve.json"], {"follow": "/var/log/eve.json"}),
        (
            ["--netflow", "*:2055", "--exporter", "192.0.2.1"],
            {"netflow": "*:2055", "exporters": ["192.0.2.1"]},
        ),
    ],
)
def test_a_new_sensor_can_take_a_log_or_netflow(tmp_path, flags, keys):
    install(tmp_path, "sensor", *flags)
    written = tomllib.loads(installer.config_file("sensor", tmp_path).read_text())
    assert written == keys | {"to": "ipc:///run/fl5g-agent/flows.sock"}


def test_an_interface_name_stays_text(tmp_path):
    install(tmp_path, "sensor", "--interface", 'a"\\b')
    assert tomllib.loads(installer.config_file("sensor", tmp_path).read_text())["interface"] == 'a"\\b'


@pytest.mark.parametrize(
    ("args", "venv", "words"),
    [
        (["agent"], "/home/ada/venv", "hides /home"),
        (["agent"], "/root/venv", "hides /root"),
        (["agent"], "/opt/my venv", "a unit cannot name"),
        (["sensor"], "/opt/fl5g", "needs --interface"),
        (["sensor", "--netflow", "*:2055"], "/opt/fl5g", "--exporter"),
        (["sensor", "--netflow", "2055:x"], "/opt/fl5g", "netflow"),
        (["sensor", "--follow", "/home/ada/conn.log"], "/opt/fl5g", "hides /home"),
        (["agent", "--port", "1"], "/opt/fl5g", "is for the coordinator"),
        (["coordinator", "--port", "70000"], "/opt/fl5g", "from 1 to 65535"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, args, venv, words):
    done = install(tmp_path / "root", *args, venv=venv, check=False)
    assert done.returncode == 1 and words in done.stderr
    assert not (tmp_path / "root").exists()


def test_a_closed_folder_is_unreadable(tmp_path, monkeypatch):
    monkeypatch.setattr(installer, "HIDDEN", ())
    tmp_path.chmod(0o700)
    assert "closed to other users" in installer.why_unreadable(tmp_path / "bin")
    assert installer.why_unreadable(Path("/usr/bin/env")) == ""


@pytest.mark.parametrize(("folder_mode", "group_may_send"), [(0o2750, True), (0o750, False)])
def test_the_agent_binds_through_the_units_link(tmp_path, folder_mode, group_may_send):
    state, shared = tmp_path / "state", tmp_path / "run"
    for folder, mode in (state, 0o700), (shared, folder_mode):
        folder.mkdir()
        folder.chmod(mode)
    (state / "flows.sock").symlink_to(shared / "flows.sock")
    run("fl5g", "generate", "--out", tmp_path / "flows.csv", "--flows", 1000)
    with agent(state, "--metrics", ""):
        mode = (shared / "flows.sock").stat().st_mode
        assert bool(mode & stat.S_IWGRP) == group_may_send and not mode & stat.S_IRWXO
        run("fl5g-replay", tmp_path / "flows.csv", "--state-dir", state, "--rate", "max")
        wait_for(lambda: status(state)["classified"] == 1000)
    assert (state / "flows.sock").is_symlink()
