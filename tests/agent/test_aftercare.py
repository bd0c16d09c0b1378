import json

import numpy as np

from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_agent.incidents.stage import IncidentStage
from fl5g_agent.store.buffer import Buffer
from fl5g_agent.store.history import History
from fl5g_agent.store.settings import BufferSettings, HistorySettings
from fl5g_agent.stream.aftercare import MOST_ROWS, Aftercare, Judged
from fl5g_shared.flows import Flows
from fl5g_shared.learning.model import ModelInfo, Verdicts
from fl5g_shared.vocabulary import CLASSES


def judged(size, class_name, origin):
    verdicts = Verdicts(np.full(size, CLASSES.index(class_name), np.int8), np.ones(size, np.float32))
    return Judged(Flows.of(size), verdicts, origin, ModelInfo())


def test_a_silent_origins_incident_closes_while_another_fills_every_batch(tmp_path):
    lines, settings = [], IncidentSettings()
    with Buffer(tmp_path, BufferSettings()) as buffer, History(tmp_path, HistorySettings()) as history:
        aftercare = Aftercare(IncidentStage(settings), buffer, history, "host", lines.append)
        aftercare.gather(judged(500, "UDPFlood", "silent"))
        for now in 1.7e9, 1.7e9 + settings.idle + 1:
            aftercare.gather(judged(MOST_ROWS, "Benign", "busy"))
            aftercare.work(now)
    assert [json.loads(line)["alert"]["metadata"]["phase"] for line in lines] == [["open"], ["close"]]
