import json
import os
import resource
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from fl5g_agent.outputs import dispatch
from fl5g_agent.outputs.dispatch import Outputs
from fl5g_agent.outputs.spool import SPOOL
from fl5g_agent.settings import OutputSettings
from fl5g_shared.cli import config
from fl5g_shared.errors import ConfigError
from tests.processes import wait_for


def settings(**values):
    return config.load(OutputSettings, None, values)


def line(number, size=0):
    return msgspec.json.encode({"n": number, "padding": "x" * size})


def numbers(text):
    return [json.loads(each)["n"] for each in text.splitlines()]


def until(outputs, name, **expected):
    wait_for(lambda: outputs.status()[name].items() >= expected.items(), every=0.01)


@contextmanager
def web_server(*answers, tls=None, otherwise=lambda number: 204, retry_after=None):
    """Gives these answers and then `otherwise`. Yields its URL and the requests that it has had."""
    answers, requests = list(answers), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((json.loads(body)["n"], self.path, self.headers["Authorization"]))
            self.send_response(answers.pop(0) if answers else otherwise(requests[-1][0]))
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/hook?key=secret", requests
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/secret"


def test_stdout_is_the_default_until_another_output_is_set(tmp_path, capfd):
    for number, values in enumerate([{}, {"file": {}}, {"file": {}, "stdout": True}]):
        with Outputs(tmp_path, settings(**values)) as outputs:
            outputs.send(line(number) + b"\n")
    assert numbers(capfd.readouterr().out) == [0, 2]
    assert numbers((tmp_path / "eve.json").read_text()) == [1, 2]


@pytest.mark.parametrize(("shared", "mode"), [(False, 0o600), (True, 0o640)])
def test_the_file_rotates_by_size_and_keeps_whole_lines(tmp_path, shared, mode):
    file = {"max_megabytes": 0.001, "backups": 2, "group_readable": shared}
    with Outputs(tmp_path, settings(file=file)) as outputs:
        for number in range(20):
            outputs.send(line(number, 200))
    files = sorted(tmp_path.glob("eve.json*"), reverse=True)
    assert [numbers(path.read_text()) for path in files] == [
        [8, 9, 10, 11],
        [12, 13, 14, 15],
        [16, 17, 18, 19],
    ]
    assert {path.stat().st_mode & 0o777 for path in files} == {mode}


def test_local_syslog_gets_a_tagged_record_and_an_oversized_one_does_not_block_the_next(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind(str(tmp_path / "log"))
        with Outputs(tmp_path, settings(syslog={"address": str(tmp_path / "log")})) as outputs:
            outputs.send(line(0, 7_000_000))
            outputs.send(line(1))
            message = daemon.recv(4096)
    assert message.startswith(b"<28>")
    assert message.endswith(b" fl5g: " + line(1))
    assert outputs.status()["syslog"] == {"sent": 1, "waiting": 0, "dropped": 1, "error": None}


def test_udp_syslog_waits_while_its_port_is_known_to_be_closed(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.bind(("127.0.0.1", 0))
        host, port = collector.getsockname()
        collector.connect((host, port))  # hears only itself, so that others are refused
        with Outputs(tmp_path, settings(syslog={"address": f"udp://{host}:{port}"})) as outputs:
            outputs.send(line(1))
            wait_for(lambda: outputs.status()["error"])
            collector.close()
            with socket.socket(type=socket.SOCK_DGRAM) as listening:
                listening.bind((host, port))
                assert listening.recv(4096).endswith(f"{socket.gethostname()} fl5g: ".encode() + line(1))


def test_tcp_syslog_loses_nothing_when_the_collector_restarts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as collector:
        address = f"tcp://127.0.0.1:{collector.getsockname()[1]}"
        with Outputs(tmp_path, settings(syslog={"address": address})) as outputs:
            for number in range(2):
                outputs.send(line(number))
                with collector.accept()[0] as connection, connection.makefile("rb") as stream:
                    assert stream.readline().endswith(line(number) + b"\n")


def test_a_webhook_retries_in_order_and_follows_no_redirect(tmp_path):
    with web_server(503, 307) as (url, requests):
        webhook = {"url": url, "headers": {"Authorization": "Bearer t"}}
        with Outputs(tmp_path, settings(webhook=webhook)) as outputs:
            for number in range(3):
                outputs.send(line(number))
            until(outputs, "webhook", sent=3, dropped=0, waiting=0)
    assert requests == [(number, "/hook?key=secret", "Bearer t") for number in (0, 0, 0, 1, 2)]


@pytest.mark.parametrize("refusal", [400, 413, 422])
def test_refused_alerts_are_sent_once_the_receiver_is_mended(tmp_path, refusal):
    answer = [refusal]
    with (
        web_server(otherwise=lambda _: answer[0]) as (url, requests),
        Outputs(tmp_path, settings(webhook={"url": url})) as outputs,
    ):
        for number in range(3):
            outputs.send(line(number))
        wait_for(lambda: len(requests) >= 3, every=0.01)
        assert outputs.status()["webhook"].items() >= {"waiting": 3, "dropped": 0}.items()
        assert f"HTTP {refusal}" in outputs.status()["error"]
        answer[0] = 204
        until(outputs, "webhook", sent=3, waiting=0, dropped=0, error=None)


def test_an_alert_that_is_always_refused_blocks_none_and_outlives_a_restart(tmp_path):
    with (
        web_server(otherwise=lambda number: 400 if number in (0, 2) else 204) as (url, _),
        Outputs(tmp_path, settings(webhook={"url": url})) as outputs,
    ):
        for number in range(5):
            outputs.send(line(number))
        until(outputs, "webhook", sent=3)
        assert outputs.status()["webhook"].items() >= {"waiting": 2, "dropped": 0}.items()
    with web_server() as (url, requests), Outputs(tmp_path, settings(webhook={"url": url})) as outputs:
        until(outputs, "webhook", sent=2, waiting=0)
    assert [number for number, *_ in requests] == [0, 2]


def test_refused_alerts_stay_within_the_spool(tmp_path):
    with (
        web_server(otherwise=lambda _: 400) as (url, requests),
        Outputs(tmp_path, settings(webhook={"url": url}, spool_megabytes=0.0035)) as outputs,
    ):
        for number in range(6):
            outputs.send(line(number, 1000))
            wait_for(lambda sent=number: any(one[0] == sent for one in requests), every=0.01)
        assert outputs.status()["webhook"].items() >= {"waiting": 3, "dropped": 3}.items()


@pytest.mark.parametrize("asked", ["60", "9" * 5000, formatdate(2**32, usegmt=True)], ids=lambda one: one[:9])
def test_a_webhook_waits_as_long_as_it_is_told_up_to_a_cap(tmp_path, monkeypatch, asked):
    monkeypatch.setattr(dispatch, "LONGEST_WAIT_SECONDS", 0.7, raising=False)
    with (
        web_server(429, retry_after=asked) as (url, _),
        Outputs(tmp_path, settings(webhook={"url": url})) as outputs,
    ):
        began = time.monotonic()
        outputs.send(line(0))
        until(outputs, "webhook", sent=1)
        assert time.monotonic() - began >= 0.7


@pytest.mark.parametrize("asked", ["soon", "-5", "\xb2", "Mon, 04 Jan 99999999999 00:00:00 GMT"])
def test_a_retry_after_that_makes_no_sense_is_ignored(tmp_path, asked):
    with (
        web_server(503, retry_after=asked) as (url, _),
        Outputs(tmp_path, settings(webhook={"url": url})) as outputs,
    ):
        outputs.send(line(0))
        until(outputs, "webhook", sent=1)


@pytest.mark.parametrize(("shared", "mode"), [(False, 0o600), (True, 0o640)])
def test_the_file_is_there_before_the_first_alert(tmp_path, shared, mode):
    with Outputs(tmp_path, settings(file={"group_readable": shared})):
        made = (tmp_path / "eve.json").stat()
    assert (made.st_size, made.st_mode & 0o777) == (0, mode)


@pytest.mark.needs("openssl")
def test_a_webhook_sends_nothing_to_a_server_that_it_does_not_trust(tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hook -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "key", "-out", "certificate"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with web_server(tls=tls) as (url, requests), Outputs(tmp_path, settings(webhook={"url": url})) as outputs:
        outputs.send(line(0))
        assert "certificate verify failed" in wait_for(lambda: outputs.status()["error"])
        assert not requests
        outputs.replace(settings(webhook={"url": url, "ca_file": tmp_path / "certificate"}))
        until(outputs, "webhook", sent=1)


def test_a_dead_output_keeps_its_newest_alerts_over_a_restart_and_spares_the_others(tmp_path, dead_url):
    with Outputs(tmp_path, settings(webhook={"url": dead_url}, file={}, spool_megabytes=0.0035)) as outputs:
        for number in range(6):
            outputs.send(line(number, 1000))
            until(outputs, "file", sent=number + 1)
        until(outputs, "webhook", waiting=3, dropped=3)
        assert "refused" in wait_for(lambda: outputs.status()["error"])
        assert "secret" not in json.dumps(outputs.status())
    with web_server() as (url, requests):
        for number in 6, 7:
            with Outputs(tmp_path, settings(webhook={"url": url})) as outputs:
                outputs.send(line(number))
                until(outputs, "webhook", waiting=0)
    assert [number for number, *_ in requests] == [0, 4, 5, 6, 7]


def test_a_reload_moves_waiting_alerts_from_a_stuck_output_to_its_replacement(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, web_server() as (url, requests):
        stuck = {"url": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with Outputs(tmp_path, settings(webhook=stuck, file={"path": "old"})) as outputs:
            outputs.send(line(0))
            until(outputs, "file", sent=1)
            outputs.replace(settings(webhook={"url": url}, file={"path": "new"}))
            outputs.send(line(1))
            until(outputs, "webhook", waiting=0)
    assert [number for number, *_ in requests] == [0, 1]
    assert [numbers((tmp_path / name).read_text()) for name in ("old", "new")] == [[0], [1]]


SENDER = """
import json, sys
from pathlib import Path
from fl5g_agent.outputs.dispatch import Outputs
from fl5g_agent.settings import FileSettings, OutputSettings
from tests.processes import wait_for

with Outputs(Path(sys.argv[1]), OutputSettings(stdout=True, file=FileSettings())) as outputs:
    for number in range(int(sys.argv[2])):
        outputs.send(json.dumps({"n": number, "padding": "x" * 1000}).encode())
    sys.stdin.read()
    wait_for(lambda: eval(sys.argv[3], outputs.status()))
"""


def sender(state_dir, count, condition, **options):
    arguments = [sys.executable, "-c", SENDER, state_dir, str(count), condition]
    return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize("killed", [False, True])
def test_a_blocked_stdout_stalls_neither_the_file_nor_the_exit_and_loses_nothing(tmp_path, killed):
    def spooled():
        with SPOOL.reading(tmp_path) as db:
            return [
                json.loads(line)["n"]
                for (line,) in db.execute("SELECT line FROM waiting WHERE output = 'stdout'")
            ]

    with sender(tmp_path, 300, "file['sent'] == 300") as first:
        if killed:
            wait_for(
                lambda: 299 in spooled() and len((tmp_path / "eve.json").read_text().splitlines()) == 300
            )
            first.kill()
        first.stdin.close()
        assert first.wait() == (-signal.SIGKILL if killed else 0)
        before = numbers(first.stdout.read())
    after = numbers(sender(tmp_path, 0, "not stdout['waiting']").communicate()[0])
    assert 0 < len(before) < 300
    assert list(dict.fromkeys(before + after)) == list(range(300))


def test_a_disk_that_takes_no_more_stops_only_the_file_and_leaves_no_half_line(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))

    condition = "stdout['sent'] == 10 and file['error'] and 'spool.db' in error"
    with sender(tmp_path, 10, condition, preexec_fn=limit, stderr=subprocess.PIPE) as child:
        out, err = child.communicate()
    assert child.returncode == 0, err
    assert numbers(out) == list(range(10))
    assert numbers((tmp_path / "eve.json").read_text()) == [0, 1]


@pytest.mark.parametrize(
    "values",
    [
        {"webhook": {"url": "ftp://127.0.0.1/"}},
        {"webhook": {"url": "http://127.0.0.1:99999/"}},
        {"webhook": {"url": "http://a..b/"}},
        {"webhook": {"url": "http://127.0.0.1/a b"}},
        {"webhook": {"url": "http://me:secret@127.0.0.1/"}},
        {"webhook": {"url": "http://127.0.0.1/", "headers": {"A": "b\r\nC: d"}}},
        {"webhook": {"url": "https://127.0.0.1/", "ca_file": os.devnull + "/none"}},
        {"syslog": {"address": "127.0.0.1:514"}},
        {"file": {"max_megabytes": 0}},
    ],
)
def test_settings_that_cannot_work_are_refused(values):
    with pytest.raises(ConfigError):
        settings(**values)


def test_rotation_leaves_a_link_in_place(tmp_path):
    (target := tmp_path / "elsewhere.json").touch()
    (tmp_path / "eve.json").symlink_to(target)
    with Outputs(tmp_path, settings(file={"max_megabytes": 0.001})) as outputs:
        for number in range(6):
            outputs.send(line(number, 200))
    assert numbers((tmp_path / "elsewhere.json.1").read_text() + target.read_text()) == list(range(6))
    assert (tmp_path / "eve.json").is_symlink()


def test_each_webhook_gets_the_alerts_that_it_matches(tmp_path, dead_url):
    with web_server() as (every, all_got), web_server() as (some, some_got):
        match = {"kind": ["flood", "slow"], "phase": ["open"]}
        hooks = {"pager": {"url": some, "match": match}, "dead": {"url": dead_url}}
        with Outputs(tmp_path, settings(webhook={"url": every}, webhooks=hooks)) as outputs:
            for number, (kind, phase) in enumerate([("scan", "open"), ("flood", "close"), ("slow", "open")]):
                alert = {"metadata": {"kind": [kind], "phase": [phase]}}
                outputs.send(msgspec.json.encode({"n": number, "alert": alert}))
            until(outputs, "webhook", sent=3)
            until(outputs, "webhook.pager", sent=1, waiting=0)
        with Outputs(tmp_path, settings(webhooks={"dead": {"url": some}})) as outputs:
            until(outputs, "webhook.dead", sent=3)
    assert [[each[0] for each in got] for got in (all_got, some_got)] == [[0, 1, 2], [2, 0, 1, 2]]


@pytest.mark.parametrize("match", [{"kinds": ["flood"]}, {"kind": ["floods"]}, {"kind": []}])
def test_a_filter_that_could_match_nothing_is_refused(match):
    with pytest.raises(ConfigError, match="match"):
        settings(webhooks={"pager": {"url": "http://127.0.0.1/", "match": match}})
