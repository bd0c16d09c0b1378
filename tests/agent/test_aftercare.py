import json

import numpy as np

from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.stage import IncidentStage
from fl5g_agent.pipeline import MOST_ROWS, Aftercare, ClassifiedBatch
from fl5g_agent.settings import BufferSettings, HistorySettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_replay.scenarios.station import station_stream
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL, Model, ModelInfo, Verdicts


def judged(size, class_name, origin):
    verdicts = Verdicts(np.full(size, CLASSES.index(class_name), np.int8), np.ones(size, np.float32))
    return ClassifiedBatch(Flows.of(size), verdicts, origin, ModelInfo())


def test_a_silent_origins_incident_closes_while_another_fills_every_batch(tmp_path):
    lines, settings = [], IncidentSettings()
    with (
        TrainingBuffer(tmp_path, BufferSettings()) as buffer,
        History(tmp_path, HistorySettings()) as history,
    ):
        aftercare = Aftercare(IncidentStage(settings), buffer, history, "host", lines.append)
        aftercare.gather(judged(500, "UDPFlood", "silent"), 1.7e9)
        for now in 1.7e9, 1.7e9 + settings.idle + 1:
            aftercare.gather(judged(MOST_ROWS, "Benign", "busy"), now)
            aftercare.work(now)
    assert [json.loads(line)["alert"]["metadata"]["phase"] for line in lines] == [["open"], ["close"]]


def test_work_in_short_steps_between_messages_gives_the_alerts_of_one_pass(tmp_path):
    flows = station_stream(np.random.default_rng(0), 40_000)
    verdicts = Model.load(DEFAULT_MODEL).classify(flows)
    stage, lines, paused = IncidentStage(IncidentSettings()), [], 0
    expected = stage.observe(flows, verdicts, "one", 0, 1.7e9) + stage.close_all(1.7e9)
    with (
        TrainingBuffer(tmp_path, BufferSettings()) as buffer,
        History(tmp_path, HistorySettings()) as history,
    ):
        aftercare = Aftercare(IncidentStage(IncidentSettings()), buffer, history, "host", lines.append)
        for number, start in enumerate(range(0, len(flows), 50)):
            rows, now = slice(start, start + 50), 1.7e9 + number / 1000
            aftercare.gather(
                ClassifiedBatch(flows.take(rows), Verdicts(*(v[rows] for v in verdicts)), "one", ModelInfo()),
                now,
            )
            paused += aftercare.work(now) == 0
            if number % 97 == 0:
                aftercare.catch_up(now)
        aftercare.finish(now)
        assert sum(aftercare.status()["verdicts"].values()) == buffer.status()["offered"] == len(flows)

    def story(records):
        return [
            (one["alert"]["signature"], one["alert"]["metadata"]["phase"], one["flow"]) for one in records
        ]

    assert paused > 200 and len(expected) > 4
    assert story(map(json.loads, lines)) == story(to_eve(alert, "host") for alert in expected)
