"""Who may call what, over every route."""

import re
import time

import pytest

from fl5g_coordinator import audit
from fl5g_coordinator.console import app, tokens
from fl5g_coordinator.console.pages import ROUTES
from fl5g_coordinator.console.visit import Change, Page, Read
from tests.console.site import Site, do, report


def paths(kind, prefix=""):
    return [prefix + one.path.format(station="north", incident="a1") for one in ROUTES if type(one) is kind]


PAGES, READS = paths(Page), paths(Read, "/api")
FORMS, CALLS = paths(Change), paths(Change, "/api")
OTHERS = ["/nowhere", "/api/nowhere", "/static/console.js", "/static/../app.py", "/sign-out", "/incidents/"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("console")) as site:
        site.enroll("north")
        site.sync("north", report("a1"))
        yield site


def logged(site):
    return audit.latest(site.home, 1000)


@pytest.mark.parametrize("secret", [None, "wrong"])
def test_without_a_token_everything_is_refused(site, secret):
    client, before = site.client(secret), logged(site)
    for path in PAGES + READS + FORMS + CALLS + OTHERS:
        for method in "GET", "POST", "DELETE":
            reply = client.request(method, path)
            assert reply.status_code == 401, (method, path)
            assert "error" in reply.json() if path.startswith("/api/") else 'name="token"' in reply.text
            assert "UDP" not in reply.text
    assert logged(site) == before


def test_what_the_sign_in_page_needs_is_open(site):
    needed = set(re.findall(r'(?:href|src)="([^"]+)"', site.client().get("/").text))
    assert needed == {f"/static/{name}" for name in app.OPEN_FILES}
    assert all(site.client().get(path).status_code == 200 for path in needed)


def test_a_viewer_reads_everything_and_changes_nothing(site):
    (browser, csrf), program = site.signed_in(site.secrets["viewer"]), site.client(site.secrets["viewer"])
    before = logged(site)
    for client in browser, program:
        for path in PAGES + READS:
            reply = client.get(path)
            assert reply.status_code == 200, path
            assert set(re.findall(r'method="post" action="(.*?)"', reply.text)) <= {"/sign-out"}
        for path in FORMS + CALLS:
            assert client.post(path, data={"csrf": csrf}).status_code == 403, path
    assert logged(site) == before


def test_a_forged_request_changes_nothing(site):
    browser, csrf = site.signed_in(site.secrets["operator"])
    _, anothers = site.signed_in(site.secrets["operator"])
    before = logged(site)
    for path in [*FORMS, "/sign-out"]:
        for sent in {}, {"csrf": anothers}, {"csrf": "é"}:
            assert browser.post(path, data=sent).status_code == 403, path
        for headers in {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}:
            assert browser.post(path, data={"csrf": csrf}, headers=headers).status_code == 403, path
    for path in CALLS:
        assert browser.post(path, json={}).status_code == 403, path
    for path in FORMS + CALLS:
        assert browser.get(path, params={"csrf": csrf}).status_code in (404, 405), path
    signing_in = {"data": {"token": site.secrets["viewer"]}, "headers": {"Sec-Fetch-Site": "cross-site"}}
    assert site.client().post("/sign-in", **signing_in).status_code == 403
    assert logged(site) == before


def test_every_reply_has_the_policy_and_no_page_has_inline_code(site):
    for client in site.client(), site.client(site.secrets["operator"]):
        for path in [*PAGES, *READS, *OTHERS, "/static/console.css"]:
            reply = client.get(path)
            assert "default-src 'none'" in reply.headers["content-security-policy"]
            assert reply.headers["cache-control"] == "no-store"
            assert not re.search(r"<style|<script(?! src)| style=| on\w+=|(src|href)=\"(?![/#])", reply.text)


def test_signing_in_and_out(site):
    client = site.client()
    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert 'value="/incidents?kind=scan"' in client.get("/incidents?kind=scan").text
    reply = client.post("/sign-in", data={"token": f" {site.secrets['viewer']}\n", "then": "/audit"})
    assert (reply.status_code, reply.headers["location"]) == (303, "/audit")
    cookie = reply.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and site.secrets["viewer"] not in cookie
    csrf = re.search(r'name="csrf" value="(\w+)"', client.get("/").text)[1]
    assert client.post("/sign-out", data={"csrf": csrf}).status_code == 303
    assert site.client().get("/", headers={"Cookie": cookie.partition(";")[0]}).status_code == 401
    assert [(one.who, one.action) for one in logged(site)[:2]] == [
        ("viewer", "sign out"),
        ("viewer", "sign in"),
    ]


@pytest.mark.parametrize(
    "then", ["//example.net", "https://example.net", "/\\example.net", "/\t/example.net"]
)
def test_signing_in_leads_to_no_other_site(site, then):
    reply = site.client().post("/sign-in", data={"token": site.secrets["viewer"], "then": then})
    assert reply.headers["location"] == "/"


def test_revoking_counts_at_once_and_a_new_token_of_that_name_revives_nothing(site, capsys):
    do(site.home, "token", "add", "ann", "--role", "operator")
    secret = capsys.readouterr().out.removesuffix("\n")
    clients = site.signed_in(secret)[0], site.client(secret)
    assert [client.get("/").status_code for client in clients] == [200, 200]
    assert not any(secret.encode() in path.read_bytes() for path in site.home.rglob("*") if path.is_file())
    do(site.home, "token", "revoke", "ann")
    do(site.home, "token", "add", "ann")
    assert [client.get("/").status_code for client in clients] == [401, 401]


def test_sessions_expire_and_are_bounded(site, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_SESSIONS", 2)
    now = time.time()
    secret = site.tokens.add("many", "operator", now)
    sessions = [site.tokens.open_session(secret, "operator", now + index) for index in range(3)]
    assert [bool(site.tokens.with_session(one, now + 11 * 3600)) for one in sessions] == [False, True, True]
    assert site.tokens.with_session(sessions[2], now + 13 * 3600) is None


def test_bodies_are_bounded_and_checked(site):
    assert site.client().post("/sign-in", content=b"x" * (app.MAX_SIGN_IN_BYTES + 1)).status_code == 413
    client = site.client(site.secrets["operator"])
    assert client.post("/api/policy/rules", content=b"x" * (app.MAX_BODY_BYTES + 1)).status_code == 413
    before = logged(site)
    for path in FORMS + CALLS:
        for body in b"\xff", b"[]", b'{"unknown": 1}', b"a=%ff", b'{"a":' + b"[" * 100_000:
            assert client.post(path, content=body).status_code == 400, (path, body[:20])
    assert client.post("/api/model/rollback?version=0").status_code == 400
    assert logged(site) == before
