"""The Flower ClientApp, and the station's labels and model as a round needs them."""

from collections.abc import Sequence
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl5g_agent.federation import client
from fl5g_agent.models import ModelStore
from fl5g_agent.store.buffer import read_buffer, summary
from fl5g_agent.store.windows import labelled_windows
from fl5g_shared.errors import ModelError
from fl5g_shared.federation import station
from fl5g_shared.federation.flower import content_of, payload
from fl5g_shared.federation.kit import Kit
from fl5g_shared.federation.messages import LabelCounts
from fl5g_shared.model.features import features
from fl5g_shared.model.host import OwnClass
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.training.dataset import Dataset, Examples

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    state = LocalState(*(Path(str(context.node_config[key])) for key in ("state-dir", "initial")))
    return Message(content_of(station.answer(payload(message), state)), reply_to=message)


class LocalState:
    """All of it is on the disk, as a SuperNode keeps nothing across restarts."""

    def __init__(self, state_dir: Path, initial: Path) -> None:
        self._state_dir = state_dir
        self._federation = Kit.read(client.kit_file(state_dir)).federation
        self._models = ModelStore(state_dir, initial)
        self._current: tuple[object, ModelParameters] | None = None
        self._window_count: tuple[object, int] | None = None

    @property
    def pinned(self) -> bool:
        return self._models.pinned

    def labels(self) -> LabelCounts:
        stored = summary(self._state_dir)
        classes = self.current().host_in_use.classes
        if self._window_count is None or self._window_count[0] != (stored.revision, classes):
            self._window_count = (stored.revision, classes), len(self.windows(classes).y)
        return LabelCounts(tuple(stored.labels.values()), str(stored.revision), self._window_count[1])

    def windows(self, classes: Sequence[OwnClass]) -> Examples:
        return labelled_windows(self._state_dir, classes)

    def examples(self) -> Dataset:
        """Without the flows that have too few columns for a verdict."""
        flows = read_buffer(self._state_dir)
        judged = self.current().info.can_judge(flows)
        return Dataset.of(flows if judged.all() else flows.take(judged))

    def current(self) -> ModelParameters:
        change_time = self._models.change_time()
        if self._current is None or self._current[0] != change_time:
            self._current = change_time, ModelParameters.of(self._models.in_use()[1])
        return self._current[1]

    def version(self) -> int | None:
        """Of the model in use, if that is this federation's."""
        info = self.current().info
        return info.version if info.federation == self._federation else None

    def install(self, model: ModelParameters) -> None:
        if model.info.federation != self._federation:
            raise ModelError("the model is not from the federation that this station has joined")
        self._models.install(model.to_onnx(features(read_buffer(self._state_dir))))
