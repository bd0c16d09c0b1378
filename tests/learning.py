"""A coordinator's round loop and its stations in one process, with a way to tamper with replies."""

import numpy as np
from msgspec import structs

from fl5g_coordinator.settings import LearningSettings
from fl5g_coordinator.training.history import read_history
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_lab.study.trials import LocalFleet, LocalStation
from fl5g_shared.federation import messages
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.weights import initial_weights
from fl5g_shared.training.dataset import Dataset
from fl5g_shared.training.synthetic import synthetic_flows


def shipped():
    return ModelParameters.of(Model.load(DEFAULT_MODEL))


def untrained():
    model = shipped()
    model = structs.replace(model, info=structs.replace(model.info, takes_partial=False))
    return model.with_weights(initial_weights(len(model.info.features), 0))


def generated(seed, per_class=60):
    return synthetic_flows(np.random.default_rng(seed), per_class)


def same_weights(one, other):
    return all(np.array_equal(one.weights[name], other.weights[name]) for name in one.weights)


class Trial(LocalFleet):
    """Stations are named a, b, c... `tamper[name](request, reply)` gives what that station sends instead."""

    def __init__(self, state_dir, model, *buffers, **settings):
        super().__init__({})
        self.state_dir, self.first, self.settings = state_dir, model, LearningSettings(**settings)
        self.tamper, self.requests = {}, []
        self.store = ModelStore(state_dir)
        self.store.create(model.issued("test", 0))
        for name, flows in zip("abcdefgh", buffers, strict=False):
            self.join(name, flows)

    def __getitem__(self, name):
        return self.members[name]

    def join(self, name, flows):
        self.members[name] = LocalStation(Dataset.of(flows), self.first)

    def ask(self, requests):
        asked = {name: messages.decode_request(request) for name, request in requests.items()}
        replies = super().ask(requests)
        self.requests += asked.values()
        for name in self.tamper.keys() & replies.keys():
            reply = self.tamper[name](asked[name], messages.decode_reply(replies.pop(name)))
            if reply is not None:
                replies[name] = messages.encode(reply) if isinstance(reply, messages.Message) else reply
        return replies

    def loop(self):
        """A new one each time, as after a restart."""
        return RoundLoop(self.state_dir, self, self.settings)

    def run(self):
        return list(self.loop().run())

    def record(self, name):
        return read_history(self.state_dir).stations[name]

    def versions(self):
        return [station.model.info.version for station in self.members.values()]


def changing_updates(change):
    """A tamperer that sends `change(trained, given)` in place of each array."""

    def tamper(request, reply):
        if not isinstance(reply, messages.TrainReply):
            return reply
        given = request.model.weights
        return structs.replace(reply, weights={k: change(v, given[k]) for k, v in reply.weights.items()})

    return tamper
