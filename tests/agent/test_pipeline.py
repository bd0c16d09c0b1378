import json
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from fl5g_agent.detection.engine import Engine
from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.pipeline import FLUSH_ROWS, Pipeline, Stores
from fl5g_agent.settings import AgentSettings, BufferSettings, HistorySettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_agent.store.labelling import search
from fl5g_agent.store.labels import Selection
from fl5g_replay.scenarios.station import station_stream
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES, Missing
from fl5g_shared.model.model import DEFAULT_MODEL, Model, ModelInfo, Verdicts
from fl5g_shared.training.hiding import hide

BY_LABEL = SimpleNamespace(
    host=None, info=ModelInfo(), classify=lambda f: Verdicts(f.label, np.ones(len(f), np.float32))
)


@contextmanager
def pipeline_in(folder, model, lines):
    with TrainingBuffer(folder, BufferSettings()) as buffer, History(folder, HistorySettings()) as history:
        yield (
            Pipeline(
                AgentSettings(host="host"), model, lambda *_: None, lines.append, Stores(buffer, history)
            ),
            buffer,
        )


def labelled(size, class_name):
    return Flows.of(size, Class=CLASSES.index(class_name))


def test_a_silent_origins_incident_closes_while_another_fills_every_batch(tmp_path):
    lines = []
    with pipeline_in(tmp_path, BY_LABEL, lines) as (pipeline, _):
        pipeline.process(labelled(500, "UDPFlood"), "silent", 1.7e9)
        for now in 1.7e9, 1.7e9 + IncidentSettings().idle + 1:
            pipeline.process(labelled(FLUSH_ROWS, "Benign"), "busy", now)
            pipeline.tick(now)
    assert [json.loads(line)["alert"]["metadata"]["phase"] for line in lines] == [["open"], ["close"]]


def test_status_counts_queued_flows_and_sends_no_alert(tmp_path):
    lines = []
    with pipeline_in(tmp_path, BY_LABEL, lines) as (pipeline, _):
        pipeline.process(labelled(500, "UDPFlood"), "one", 1.7e9)
        assert pipeline.status()["verdicts"]["UDPFlood"] == 500 and not lines
        pipeline.tick(1.7e9)
        assert len(lines) == 1


def test_small_batches_give_the_alerts_of_one_pass(tmp_path):
    flows, model = station_stream(np.random.default_rng(0), 40_000), Model.load(DEFAULT_MODEL)
    stage, lines = Engine(IncidentSettings()), []
    stage.decisions.model = model.host
    expected = stage.observe(flows, model.classify(flows), "one", 0, 1.7e9) + stage.close_all(1.7e9)
    with pipeline_in(tmp_path, model, lines) as (pipeline, buffer):
        for number, start in enumerate(range(0, len(flows), 50)):
            now = 1.7e9 + number / 1000
            pipeline.process(flows.take(slice(start, start + 50)), "one", now)
            pipeline.tick(now)
        pipeline.close(now)
        assert sum(pipeline.status()["verdicts"].values()) == buffer.status()["offered"] == len(flows)

    def story(records):
        return [
            (one["alert"]["signature"], one["alert"]["metadata"]["phase"], one["flow"]) for one in records
        ]

    assert len(expected) > 4
    assert story(map(json.loads, lines)) == story(to_eve(alert, "host") for alert in expected)


def test_flows_without_a_verdict_are_counted_apart_and_still_raise_alerts(tmp_path, caplog):
    whole, model, lines = station_stream(np.random.default_rng(0), 40_000), Model.load(DEFAULT_MODEL), []
    model.info = ModelInfo(takes_partial=False)
    with pipeline_in(tmp_path, model, lines) as (pipeline, _):
        for piece in hide(whole, Missing.TTL, False).pieces(10_000):
            pipeline.process(piece, "one", time.time())
        pipeline.close(time.time())
        status = pipeline.status()
    assert status["no_verdict"] == status["labelled"] == len(whole)
    assert status["compared"] == status["agreed"] == sum(status["verdicts"].values()) == 0
    assert lines and all(b"The model gave these flows no verdict." in line for line in lines)
    assert caplog.text.count("no verdict for flows") == caplog.text.count("`fl5g train`") == 1
    assert set(search(tmp_path, Selection(start=0, end=3e9), time.time()).verdicts) == {"none"}


def test_flows_with_neither_verdicts_nor_addresses_are_said_to_raise_nothing(tmp_path, caplog):
    lines = []
    with pipeline_in(tmp_path, Model.load(DEFAULT_MODEL), lines) as (pipeline, _):
        pipeline.process(hide(labelled(500, "UDPFlood"), ~Missing(0), False), "one", 1.7e9)
        pipeline.close(1.7e9)
    assert not lines and "can raise no alert" in caplog.text
