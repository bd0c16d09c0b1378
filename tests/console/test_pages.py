"""What the pages and the API show, and what their changes do."""

import time
from urllib.parse import quote

import pytest

from fl5g_coordinator import audit
from fl5g_coordinator.training.history import RoundHistory, RoundRecord, write_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.federation.check_in import CheckIn, Version
from fl5g_shared.federation.sync import Health, PolicyState, ReviewResult
from tests.console.site import Site, report

HOSTILE = "\"'><img src=x>{{7*7}}\u202e\x1b[2J"
NO_SCANS = '[[rule]]\nname = "port-scan"\nenabled = false\n'


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def client(site):
    return site.client(site.secrets["operator"])


def actions(site):
    return [entry.action for entry in reversed(audit.latest(site.home, 100)) if entry.who == "operator"]


def test_an_empty_console_says_what_to_do(client):
    assert "fl5g-coordinator enroll" in client.get("/").text
    assert [client.get(f"/api/{name}").json() for name in ("stations", "incidents", "attacks")] == [[]] * 3
    for path in "/incidents", "/learning", "/policy", "/audit":
        assert client.get(path).status_code == 200
    for path in "/stations/x", "/incidents/x/y", "/api/stations/x", "/api/incidents/x/y":
        assert client.get(path).status_code == 404


def test_each_station_has_its_worst_state(site, client):
    for number in 1, 2, 3, 4, 10, 11:
        site.enroll(f"s{number}")
    site.sync("s1", report("a"), health=Health(1, failing=("outputs",), model_version=3))
    site.sync("s2", report("b", is_open=False))
    site.sync("s3")
    site.sync("s3", health=Health(1, dropped=5))
    site.sync("s4", health=Health(1, failing=("outputs",)))
    site.coordinator.checked_in("s11", CheckIn(site.coordinator.release))
    found = client.get("/api/stations").json()
    assert [(one["name"], one["state"], one["online"]) for one in found] == [
        ("s1", "attack", True),
        ("s2", "ok", True),
        ("s3", "dropping", True),
        ("s4", "failing", True),
        ("s10", "down", False),
        ("s11", "ok", True),
    ]
    assert (found[0]["open_incidents"], found[0]["model_version"]) == ({"flood": 1}, 3)
    for one in found:
        assert f'class="tile {one["state"]}" href="/stations/{one["name"]}"' in client.get("/").text
        assert client.get(f"/stations/{one['name']}").status_code == 200


def test_incidents_are_filtered_paged_and_grouped(site, client):
    then = time.time() - 7200
    scan = {"kind": "scan", "class_name": "SYNScan", "attack": "SYN scan", "rule": "port-scan"}
    site.sync("north", report("c", **scan, opened=then, updated=then, is_open=False, judgement="dismiss"))
    site.sync("north", report("a"))
    site.sync("south", report("b"))
    for query, expected in {
        "": "bac",
        "station=north&kind=": "ac",
        "kind=scan": "c",
        "class=UDPFlood": "ba",
        "rule=port-scan": "c",
        "state=closed": "c",
        "reviewed=no": "ba",
        "within=1h": "ba",
        "limit=1&offset=1": "a",
    }.items():
        assert "".join(one["incident_id"] for one in client.get(f"/api/incidents?{query}").json()) == expected
        assert client.get(f"/incidents?{query}&view=incidents").text.count('id="incident:') == len(expected)
    assert [one["stations"] for one in client.get("/api/attacks").json()] == [["north", "south"], ["north"]]
    assert client.get("/incidents").text.count('id="attack:') == 2
    assert "/incidents?limit=1&amp;offset=1" in client.get("/incidents?limit=1").text
    assert "/incidents/south/b" in client.get("/incidents/north/a").text
    for query in "limit=0", "offset=-1", f"attack={10**30}", "within=soon", "colour=red":
        assert client.get(f"/incidents?{query}").status_code == 400, query


def test_a_review_is_pending_then_failed_or_done(site, client):
    def states():
        return [review["state"] for review in client.get("/api/incidents/north/a").json()["reviews"]]

    site.enroll("north")
    site.sync("north", report("a"))
    assert client.post("/api/incidents/north/a/confirm", json={"class": "HTTPFlood"}).status_code == 200
    assert client.post("/api/incidents/north/a/dismiss").status_code == 409
    [asked] = site.sync("north").reviews
    assert (asked.action, asked.class_name, asked.operator) == ("confirm", "HTTPFlood", "operator")
    assert states() == ["pending"]
    site.sync("north", results=(ReviewResult(asked.number, "its flows are gone"),))
    assert "its flows are gone" in client.get("/incidents/north/a").text
    reply = client.post("/incidents/north/a/dismiss", data={"note": "ours", "class": "HTTPFlood"})
    assert reply.headers["location"] == "/incidents/north/a"
    [asked] = site.sync("north").reviews
    assert (asked.action, asked.class_name, asked.note) == ("dismiss", "", "ours")
    site.sync("north", results=(ReviewResult(asked.number),))
    assert states() == ["done", "failed"]
    assert actions(site) == ["incidents confirm", "incidents dismiss"]


def test_models_are_pinned_and_rolled_back(site, client):
    store = ModelStore(site.home)
    assert client.post("/api/model/rollback").status_code == 409
    store.reseed(store.global_model())
    assert client.post("/api/model/pin", json={"version": 9}).status_code == 409
    assert not store.pinned
    assert client.post("/api/model/rollback").json() == {"model_version": 2, "pinned": False}
    assert client.post("/api/model/pin").json() == {"model_version": 2, "pinned": True}
    assert client.post("/model/pin", data={"version": "1"}).status_code == 303
    assert "Unpin" in client.get("/learning").text
    assert client.post("/api/model/unpin").json() == {"model_version": 3, "pinned": False}
    assert actions(site) == ["model rollback", "model pin", "model pin", "model unpin"]


def test_policy_is_edited_delivered_and_rolled_back(site, client):
    def post(path, status=200, **body):
        reply = client.post(f"/api/policy/{path}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    post("group/add", group="metro", stations=["a", "b"])
    post("group/remove", group="metro", stations="b")
    form = {"address": " 192.0.2.7 ", "port": "53", "peer": "", "for": "2h", "group": "metro"}
    assert client.post("/policy/allow/add", data=form).headers["location"] == "/policy?group=metro"
    assert post("rules", rules=NO_SCANS, based_on=3) == {"version": 4}
    assert "192.0.2.7" in site.sync("a").policy.allow and not site.sync("b").policy.allow
    assert site.sync("b").policy.rules == (NO_SCANS,)
    assert "192.0.2.7" in client.get("/policy?group=metro").text
    post("rules", 409, rules="", based_on=3)
    post("rules", 400)
    post("allow/add", 400, address="0.0.0.0/0")
    [rule] = client.get("/api/policy").json()["groups"]["metro"]["allow"]
    assert rule["port"] == 53 and "expires" in rule
    post("allow/remove", id=rule["id"], group="metro")
    post("group/delete", group="metro")
    assert post("rollback", version=4) == {"version": 7}
    assert len(actions(site)) == 7

    told = {
        "current": PolicyState("", 7),
        "behind": PolicyState("", 4),
        "refuses": PolicyState(accepts=False),
    }
    for name, state in (told | {"failed": PolicyState("", 4, error="no")}).items():
        site.enroll(name)
        site.sync(name, policy=state)
    site.enroll("unknown")
    found = client.get("/api/policy").json()["stations"]
    assert [one["state"] for one in found] == ["behind", "current", "failed", "refuses", "unknown"]

    (site.home / "policy/7.json").write_text("{")
    assert "is not a version of the policy" in client.get("/policy").text
    assert "Roll back to version 4" in client.get("/policy?version=4").text


def test_text_from_stations_and_operators_stays_text(site, client):
    site.enroll("north")
    words = dict.fromkeys(("kind", "class_name", "attack", "rule", "reason", "victim"), HOSTILE)
    hostile = {"health": Health(1, failing=(HOSTILE,)), "policy": PolicyState(error=HOSTILE)}
    site.sync("north", report("a", **words, sources=(HOSTILE,), pps=1e18), report("b", **words))
    client.post("/api/incidents/north/a/confirm", json={"note": HOSTILE, "class": HOSTILE})
    site.sync("north", results=(ReviewResult(site.sync("north").reviews[0].number, HOSTILE),), **hostile)
    site.coordinator.checked_in("north", CheckIn(Version(HOSTILE, 0), {HOSTILE: 1}, error=HOSTILE))
    record = RoundRecord(1, 1, "fedavg", "accepted", 1, accuracy=1.0, refusals={"north": HOSTILE})
    write_history(site.home, RoundHistory(rounds=[record]), 1)
    site.coordinator.cache.refresh()
    client.post("/api/policy/allow/add", json={"address": "192.0.2.7", "note": HOSTILE})
    client.post("/api/policy/rules", json={"rules": f"# </textarea><img src=x>\n{NO_SCANS}"})
    for path in (
        *("/", "/stations/north", "/incidents", "/incidents?view=incidents", "/incidents/north/a"),
        *(
            "/learning",
            "/policy",
            "/audit",
            f"/incidents?rule={quote(HOSTILE)}",
            f"/stations/{quote(HOSTILE)}",
        ),
    ):
        text = client.get(path).text
        assert "&lt;img src=x&gt;{{7*7}}\\u202e\\x1b[2J" in text, path
        assert "<img src=x" not in text and "\u202e" not in text and "\x1b" not in text, path
