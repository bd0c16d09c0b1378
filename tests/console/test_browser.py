"""The console in headless Chromium, against a real coordinator and a real station."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fleet import Fleet
from tests.teaching import monitor, recent

pytestmark = pytest.mark.needs("chromium")

QUIET = (
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--no-first-run"),
)
PATIENCE = 60_000
WAITING = "[learning]\nquorum = 2\n"  # so that the label starts no round


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("browser"), config=WAITING) as fleet:
        fleet.enroll("north")
        (fleet.home / "audit.db").write_bytes(b"damaged" * 1000)  # must not keep anybody from signing in
        fleet.start_coordinator("--console", "127.0.0.1:0")
        fleet.start_station("north", "[federation]\nnice = 19\n")
        fleet.token = fleet.command("token", "add", "ann", "--role", "operator").stdout.strip()
        fleet.url = fleet.status()["console"]
        yield fleet


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(fleet, browser):
    """Signed in. Chromium logs each refused request, and nothing else may be logged."""
    with browser.new_context(base_url=fleet.url) as context:
        page, logged = context.new_page(), []
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(str(error)))
        page.on("request", lambda request: request.url.startswith(fleet.url) or logged.append(request.url))
        page.goto("/incidents")
        page.get_by_label("Token").fill(fleet.token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("form", name="Filters")).to_be_visible(timeout=PATIENCE)
        yield page
    expected = "status of 400", "status of 401", "ERR_CONNECTION_", "ERR_EMPTY_RESPONSE"
    assert [text for text in logged if not any(words in text for words in expected)] == []


def refreshed(page):
    expect(page.locator("#clock")).not_to_have_text(page.inner_text("#clock"), timeout=PATIENCE)


def test_an_incident_appears_and_its_dismissal_is_a_label_at_the_station(fleet, page):
    fleet.wait(lambda: page.request.get("/api/stations").json()[0]["policy"])
    page.get_by_label("Rule").fill("half typed")
    fleet.send("north", recent(monitor(0)))
    fleet.wait(lambda: fleet.agent("north")["alerts"])
    link = page.locator("#results .lead a")
    expect(link).to_be_visible(timeout=5000)
    expect(page.get_by_label("Rule")).to_be_focused()
    expect(page.get_by_label("Rule")).to_have_value("half typed")

    link.click()
    page.get_by_label("Note").fill("our monitor")
    page.keyboard.press("Enter")  # chooses neither button
    refreshed(page)
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#reviews .badge")).to_have_text("Done", timeout=PATIENCE)
    [label] = json.loads(fleet.at("north", "label", "list", "--json").stdout)
    assert page.url.endswith(label["incident"])
    assert label["note"] == "ann, at the console: our monitor"
    [incident] = json.loads(fleet.at("north", "incidents", "list", "--json").stdout)
    assert incident["source"] not in page.content() + page.request.get("/api/incidents").text()


def test_refused_rules_stay_in_the_editor_and_good_ones_reach_the_station(page):
    page.goto("/policy")
    editor, save = page.locator("textarea"), page.get_by_role("button", name="Save rules")
    editor.fill("[[rule")
    save.click()
    expect(page.locator(".refusal")).to_contain_text("the rules for every station", timeout=PATIENCE)
    refreshed(page)
    expect(editor).to_have_value("[[rule")
    editor.fill('[[rule]]\nname = "port-scan"\nenabled = false\n')
    save.click()
    expect(page.get_by_text("Up to date, on v1")).to_be_visible(timeout=PATIENCE)


def test_every_page_fits_a_phone_and_starts_with_a_skip_link(page):
    page.set_viewport_size({"width": 360, "height": 740})
    for path in "/", "/stations/north", "/incidents", "/learning", "/policy", "/audit":
        page.goto(path)
        assert page.locator("html").evaluate("root => root.scrollWidth") == 360, path
        page.keyboard.press("Tab")
        expect(page.get_by_role("link", name="Skip to content")).to_be_focused()


def test_a_page_says_that_it_has_lost_contact_and_recovers_still_signed_in(fleet, page):
    fleet.stop("coordinator")
    expect(page.get_by_role("alert")).to_contain_text("No contact", timeout=PATIENCE)
    fleet.start_coordinator("--console", fleet.url.removeprefix("http://"))
    expect(page.locator("#contact")).to_be_empty(timeout=PATIENCE)
