import gzip
import json
import subprocess
import sys

from tests.processes import SCRIPTS, run, running
from tests.records import EMPTY_UDP, row, text

FLOOD = text(*(row(**EMPTY_UDP, StartTime=1700000000 + n / 2000, Sport=1024 + n) for n in range(5000)))


def phases(lines):
    return [json.loads(line)["alert"]["metadata"]["phase"][0] for line in lines]


def test_a_flood_is_two_alerts_and_every_flow_gets_a_verdict(tmp_path):
    (tmp_path / "flood.csv.gz").write_bytes(gzip.compress(FLOOD + b"bad row\n"))
    done = run("fl5g-agent", "detect", tmp_path / "flood.csv.gz", "--verdicts", tmp_path / "out.csv")
    assert phases(done.stdout.splitlines()) == ["open", "close"]
    assert "line 5002 skipped" in done.stderr and "5000 flows classified, 1 rejected" in done.stderr
    header, *verdicts = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "class,confidence" and len(verdicts) == 5000


def test_a_pipe_alerts_at_once_and_closes_when_it_falls_silent(tmp_path):
    (tmp_path / "agent.toml").write_text('[incidents]\nidle = "1s"')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running("fl5g-agent", "detect", "-", "--config", tmp_path / "agent.toml", **pipes) as child:
        child.stdin.write(FLOOD)
        child.stdin.flush()
        assert phases([child.stdout.readline(), child.stdout.readline()]) == ["open", "close"]
        assert child.communicate()[0] == b"" and child.returncode == 0


def test_nothing_is_overwritten_by_mistake(tmp_path):
    (flows := tmp_path / "flows.csv").write_bytes(FLOOD)
    (other := tmp_path / "other.csv").write_text("not flows")
    assert "overwrite" in run("fl5g-agent", "detect", flows, "--verdicts", flows, check=False).stderr
    refused = run("fl5g-agent", "detect", other, "--verdicts", flows, check=False)
    assert refused.returncode == 1 and "no header" in refused.stderr and "Traceback" not in refused.stderr
    assert flows.read_bytes() == FLOOD


def test_detection_imports_nothing_from_the_train_extra(tmp_path):
    (tmp_path / "flows.csv").write_bytes(FLOOD)
    probe = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); "
    probe += f"runpy.run_path({str(SCRIPTS / 'fl5g-agent')!r}, run_name='__main__')"
    modules = set(
        subprocess.check_output([sys.executable, "-c", probe, "detect", tmp_path / "flows.csv"]).split()
    )
    assert b"onnxruntime" in modules
    assert not modules & {b"pandas", b"tensorflow", b"keras", b"flwr", b"sklearn"}


def test_stdin_is_not_overwritten_either(tmp_path):
    (flows := tmp_path / "flows.csv").write_bytes(FLOOD)
    with flows.open("rb") as stdin:
        refused = run("fl5g-agent", "detect", "-", "--verdicts", flows, stdin=stdin, check=False)
    assert "overwrite" in refused.stderr and flows.read_bytes() == FLOOD


def test_sigterm_closes_incidents_and_gives_the_summary():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with running("fl5g-agent", "detect", "-", **pipes) as child:
        child.stdin.write(FLOOD)
        child.stdin.flush()
        assert phases([child.stdout.readline()]) == ["open"]
        child.terminate()
        assert child.wait(60) == 130
        assert phases(child.stdout)[-1] == "close" and b"flows classified" in child.stderr.read()


def test_generated_flows_can_be_piped_in(tmp_path):
    generated = run("fl5g", "generate", "--out", "-", "--scenario", "slowloris", cwd=tmp_path).stdout
    assert "open" in phases(run("fl5g-agent", "detect", "-", input=generated).stdout.splitlines())
    assert not list(tmp_path.iterdir())


def test_control_characters_in_an_address_reach_no_alert(tmp_path):
    (tmp_path / "flows.csv").write_bytes(FLOOD.replace(b"192.0.2.1", "a\x9b\u202eb".encode()))
    lines = run("fl5g-agent", "detect", tmp_path / "flows.csv").stdout.splitlines()
    assert all(line.isprintable() for line in lines)
    assert "src_ip" not in json.loads(lines[0])
