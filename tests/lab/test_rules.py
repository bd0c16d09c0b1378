"""The Prometheus rules and the Grafana dashboard: promtool accepts them, and their metrics exist."""

import json
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fl5g_coordinator.training.history import HISTORY_FILE, RoundHistory, StationRecord
from fl5g_replay.sensor.health import Health
from fl5g_shared import wire
from fl5g_shared.net import free_port
from tests.agent.sending import pusher
from tests.processes import agent, run, running, status, wait_for

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "systemd/fl5g.rules.yml"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES_FILE.read_text())["groups"]
    for rule in group["rules"]
}

DASHBOARD = json.loads((ROOT / "systemd/fl5g.grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]

# A sample a minute, each as (first value, step).
HEALTHY = {
    'up{job="fl5g-agent"}': (1, 0),
    'up{job="fl5g-coordinator"}': (1, 0),
    'fl5g_sensor_up{origin="n3"}': (1, 0),
    'fl5g_sensor_mostly_unparsed{origin="n3"}': (0, 0),
    'fl5g_flows_total{outcome="classified"}': (0, 1000),
    'fl5g_flows_total{outcome="rejected"}': (0, 0),
    'fl5g_messages_dropped_total{reason="lost"}': (4, 0),
    'fl5g_sensor_packets_dropped_total{origin="n3"}': (9, 0),
    'fl5g_sensor_records_dropped_total{origin="n3"}': (9, 0),
    'fl5g_latency_seconds_bucket{le="0.01"}': (0, 100),
    'fl5g_latency_seconds_bucket{le="1"}': (0, 100),
    'fl5g_latency_seconds_bucket{le="+Inf"}': (0, 100),
    'fl5g_alerts_dropped_total{output="webhook"}': (2, 0),
    'fl5g_publish_dropped_total{topic="alerts"}': (2, 0),
    'fl5g_failing{part="outputs"}': (0, 0),
    "fl5g_trainer_restarts_total": (1, 0),
    "fl5g_drift": (0.2, 0),
    'fl5g_station_online{station="north"}': (1, 0),
    'fl5g_station_model_version{station="north"}': (7, 0),
    "fl5g_coordinator_model_version": (7, 0),
    "fl5g_coordinator_certificate_expiry_timestamp_seconds": (90 * 86400, 0),
}
FAULTS = [
    ("Fl5gAgentDown", 'up{job="fl5g-agent"}', (0, 0)),
    ("Fl5gSensorDown", 'fl5g_sensor_up{origin="n3"}', (0, 0)),
    ("Fl5gSensorCannotParse", 'fl5g_sensor_mostly_unparsed{origin="n3"}', (1, 0)),
    ("Fl5gNoFlows", 'fl5g_flows_total{outcome="classified"}', (1000, 0)),
    ("Fl5gFlowsRejected", 'fl5g_flows_total{outcome="rejected"}', (0, 20)),
    ("Fl5gMessagesDropped", 'fl5g_messages_dropped_total{reason="lost"}', (0, 1)),
    ("Fl5gSensorDropping", 'fl5g_sensor_packets_dropped_total{origin="n3"}', (0, 1)),
    ("Fl5gSensorDropping", 'fl5g_sensor_records_dropped_total{origin="n3"}', (0, 1)),
    ("Fl5gFallingBehind", 'fl5g_latency_seconds_bucket{le="0.01"}', (0, 90)),
    ("Fl5gAlertsDropped", 'fl5g_alerts_dropped_total{output="webhook"}', (0, 1)),
    ("Fl5gSubscriberBehind", 'fl5g_publish_dropped_total{topic="alerts"}', (0, 1)),
    ("Fl5gPartFailing", 'fl5g_failing{part="outputs"}', (1, 0)),
    ("Fl5gTrainerRestarting", "fl5g_trainer_restarts_total", (0, 1)),
    ("Fl5gDrift", "fl5g_drift", (0.6, 0)),
    ("Fl5gCoordinatorDown", 'up{job="fl5g-coordinator"}', (0, 0)),
    ("Fl5gStationOffline", 'fl5g_station_online{station="north"}', (0, 0)),
    ("Fl5gStationBehind", 'fl5g_station_model_version{station="north"}', (5, 0)),
    ("Fl5gCertificateExpiring", "fl5g_coordinator_certificate_expiry_timestamp_seconds", (86400, 0)),
]
MINUTES = 400


def promtool(*args):
    done = subprocess.run(["promtool", *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def case(series, firing):
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    return {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{first}+{step}x{MINUTES}"} for name, (first, step) in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{MINUTES}m",
                "exp_samples": samples,
            }
        ],
    }


@pytest.mark.needs("promtool")
def test_each_rule_fires_on_its_fault_and_on_no_other(tmp_path):
    assert {name for name, _, _ in FAULTS} == set(RULES)
    cases = [case(HEALTHY, []), *(case(HEALTHY | {series: bad}, [name]) for name, series, bad in FAULTS)]
    suite = {"rule_files": [str(RULES_FILE)], "evaluation_interval": "2m", "tests": cases}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(suite))
    promtool("check", "rules", RULES_FILE)
    promtool("test", "rules", tmp_path / "cases.yml")


def names_in(text):
    return set(re.findall(r"\bfl5g_[a-z_]+", text))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """What an agent with a sensor serves, and a coordinator with a station that has been scored."""
    hub, north = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("north")
    addresses = {role: f"127.0.0.1:{free_port()}" for role in ("agent", "coordinator")}
    run("fl5g-coordinator", "init", "--state-dir", hub, "--address", f"127.0.0.1:{free_port()}")
    run("fl5g-coordinator", "enroll", "north", "--state-dir", hub, "--out", north / "kit")
    scored = StationRecord(model_version=0, accuracy=1, false_alarm_rate=0)
    RoundHistory(stations={"north": scored}).write(hub / HISTORY_FILE)
    with (
        running("fl5g-coordinator", "run", "--state-dir", hub, "--metrics", addresses["coordinator"]),
        agent(north, "--metrics", addresses["agent"]),
        pusher(north) as sensor,
    ):
        sensor.send_multipart(wire.encode(None, wire.Metadata("n3", health=Health().report(0, 0))))
        wait_for(lambda: status(north)["origins"] and status(hub, "fl5g-coordinator"))
        return [urllib.request.urlopen(f"http://{one}/metrics").read().decode() for one in addresses.values()]


def test_the_rules_and_the_manual_name_the_metrics_that_are_served(pages):
    served = set(re.findall(r"^# TYPE (fl5g_\w+)", "\n".join(pages), re.M))
    assert names_in((ROOT / "docs/monitoring.md").read_text()) == served
    buckets = set(re.findall(r"^fl5g_\w+_bucket", pages[0], re.M))
    assert names_in(" ".join(rule["expr"] for rule in RULES.values())) <= served | buckets


def test_the_dashboard_names_only_metrics_labels_and_values_that_are_served(pages):
    served = {"up": {("job", "fl5g-agent"), ("job", "fl5g-coordinator")}}
    served |= {name: set() for name in re.findall(r"^# TYPE (\w+) (?:gauge|counter)", "".join(pages), re.M)}
    for family in text_string_to_metric_families("".join(pages)):
        for sample in family.samples:
            served.setdefault(sample.name, set()).update(sample.labels.items())
    assert TARGETS
    for target in TARGETS:
        query = target["expr"]
        selectors = re.findall(r"\b(fl5g_\w+|up\b)(?:\{(.*?)\})?", query)
        assert selectors, query
        made = set(re.findall(r'count_values\("(\w+)"', query))
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        shown = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
        assert shown <= grouped | made, query
        for name, matchers in selectors:
            assert name in served, query
            assert grouped <= {"instance", *dict(served[name])} or f"scalar(max({name}))" in query, query
            pairs = set(re.findall(r'(\w+)[=!~]+"(.*?)"', matchers))
            assert pairs <= {("instance", "$agent"), *served[name]}, query


@pytest.mark.needs("promtool")
def test_each_of_the_dashboard_s_queries_parses_and_asks_the_chosen_data_source(tmp_path):
    assert [variable["name"] for variable in DASHBOARD["templating"]["list"]] == ["datasource", "agent"]
    assert {one["datasource"]["uid"] for one in DASHBOARD["panels"] if "targets" in one} == {"${datasource}"}
    rules = [
        {"record": f"q{number}", "expr": re.sub(r"\$__(range|rate_interval)\b", "5m", target["expr"])}
        for number, target in enumerate(TARGETS)
    ]
    (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")
