"""The console's settings, its socket and certificate, and the commands that go with it."""

import json
import shutil
import socket
import ssl

import pytest

from fl5g_coordinator import audit
from fl5g_coordinator.console import serving
from fl5g_coordinator.console.tokens import TokenStore
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_shared.errors import ConfigError
from fl5g_shared.model.model import DEFAULT_MODEL
from tests.console.site import Site, do


@pytest.fixture
def home(tmp_path, capsys):
    do(tmp_path / "first", "init", "--address", "127.0.0.1:8443")
    capsys.readouterr()
    return tmp_path / "first"


@pytest.mark.parametrize("address", ["0.0.0.0:9467", "*:0", "[::]:9467", "192.0.2.1:443", "noc.example:443"])
def test_off_loopback_it_needs_tls(tmp_path, address):
    with pytest.raises(ConfigError, match="`console_certificate` and `console_key`"):
        do(tmp_path, "run", "--check", "--console", address)


@pytest.mark.parametrize("address", ["", "localhost:9467", "[::1]:0", "127.0.0.2:80"])
def test_on_loopback_it_does_not(tmp_path, address):
    assert do(tmp_path, "run", "--check", "--console", address) is None


def test_the_check_reads_the_certificate_and_key(home, tmp_path):
    def check(key):
        (config := tmp_path / "c.toml").write_text(
            f'console_certificate = "{pki.certificate_file(home)}"\nconsole_key = "{key}"'
        )
        do(home, "run", "--check", "--config", config, "--console", "0.0.0.0:9467")

    check(pki.certificate_file(home))
    with pytest.raises(ConfigError, match="a certificate and its key"):
        check(pki.authority_file(home))
    with pytest.raises(ConfigError, match="absent: No such file"):
        check(tmp_path / "absent")


def test_under_tls_the_cookie_is_secure_and_a_bad_renewal_changes_nothing(home, tmp_path):
    certificate, key = (shutil.copy(pki.certificate_file(home), tmp_path / name) for name in ("crt", "key"))
    trust = ssl.create_default_context(cafile=pki.authority_file(home))
    with Site(tmp_path, console_certificate=certificate, console_key=key) as site:
        reply = site.client(verify=trust).post("/sign-in", data={"token": site.secrets["viewer"]})
        assert site.url.startswith("https://") and "Secure" in reply.headers["set-cookie"]
        shutil.copy(pki.certificate_file(site.home), certificate)
        with pytest.raises(ConfigError):
            site.server.reload_certificate()
        assert site.client(verify=trust).get("/").status_code == 401
        shutil.copy(certificate, key)
        site.server.reload_certificate()
        trust = ssl.create_default_context(cafile=pki.authority_file(site.home))
        assert site.client(verify=trust).get("/").status_code == 401


def test_only_a_busy_default_port_is_passed_over_and_a_passed_socket_comes_first(tmp_path, monkeypatch):
    with Site(tmp_path) as site:
        coordinator, busy = site.coordinator, site.url.removeprefix("http://")
        coordinator.settings = CoordinatorSettings(console=busy)
        with pytest.raises(ConfigError, match="the console cannot listen"):
            site.enter_context(serving.serve(coordinator, None))
        monkeypatch.setattr(serving, "DEFAULT_CONSOLE", busy)
        assert site.enter_context(serving.serve(coordinator, None)) is None
        passed = socket.create_server(("127.0.0.1", 0))
        port = passed.getsockname()[1]
        site.enter_context(serving.serve(coordinator, passed))
        assert coordinator.console_url == f"http://127.0.0.1:{port}"
        coordinator.settings = CoordinatorSettings(console="")
        assert site.enter_context(serving.serve(coordinator, None)) is None


def test_tokens_are_viewers_by_default_and_their_names_are_checked(home, capsys):
    do(home, "token", "add", "wall")
    assert TokenStore(home).with_secret(capsys.readouterr().out.removesuffix("\n")).role == "viewer"
    for words, why in (
        (("add", "wall"), "already"),
        (("add", "a (shell)"), "not a name"),
        (("remove", "x"), "wall"),
    ):
        with pytest.raises(ConfigError, match=why):
            do(home, "token", *words)
    do(home, "token", "list", "--json")
    assert [token["name"] for token in json.loads(capsys.readouterr().out)] == ["wall"]


@pytest.mark.parametrize("flags", [["--admit-all"], ["--keep-tokens"]])
def test_a_restore_keeps_tokens_only_if_told_that_none_was_revoked(home, tmp_path, flags):
    secret = TokenStore(home).add("ann", "operator", 0)
    session = TokenStore(home).open_session(secret, "operator", 0)
    do(home, "backup", "--out", tmp_path / "backup")
    do(tmp_path / "new", "restore", tmp_path / "backup", *flags)
    restored = TokenStore(tmp_path / "new")
    assert bool(restored.with_secret(secret)) == ("--keep-tokens" in flags)
    assert not restored.with_session(session, 1)
    assert [entry.action for entry in audit.latest(tmp_path / "new", 9)] == ["restore", "init"]


def test_every_command_that_changes_something_is_in_the_audit_log(home, capsys):
    changes = {
        **{"model reseed": [DEFAULT_MODEL], "model rollback": [], "model pin": [], "model unpin": []},
        **{"class add": ["Mine", "--kind", "scan"], "renew": [], "token add": ["a"], "token revoke": ["a"]},
    }
    for action, words in changes.items():
        do(home, *action.split(), *words)
    capsys.readouterr()
    do(home, "audit", "--json")
    entries = json.loads(capsys.readouterr().out)[::-1]
    assert [entry["action"] for entry in entries] == ["init", *changes]
    assert all(entry["who"].endswith(" (shell)") for entry in entries)
