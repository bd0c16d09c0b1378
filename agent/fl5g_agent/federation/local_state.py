"""A station's labels and model, as a round needs them. All of it is on disk: a SuperNode forgets."""

from pathlib import Path

from fl5g_agent.federation import membership
from fl5g_agent.model_shelf import ModelShelf
from fl5g_agent.store.buffer import read_buffer, summary
from fl5g_shared.errors import ModelError
from fl5g_shared.federation.examples import Examples
from fl5g_shared.federation.kit import Kit
from fl5g_shared.federation.rounds import Labels
from fl5g_shared.federation.snapshot import Snapshot
from fl5g_shared.learning.features import features


class LocalState:
    def __init__(self, state_dir: Path, initial: Path) -> None:
        self._state_dir = state_dir
        self._federation = Kit.read(membership.kit_file(state_dir)).federation
        self._shelf = ModelShelf(state_dir, initial)
        self._current: tuple[object, Snapshot] | None = None

    @property
    def pinned(self) -> bool:
        return self._shelf.pinned

    def labels(self) -> Labels:
        held = summary(self._state_dir)
        return Labels(tuple(held.labels.values()), str(held.revision))

    def examples(self) -> Examples:
        return Examples.of(read_buffer(self._state_dir))

    def current(self) -> Snapshot:
        stamp = self._shelf.stamp()
        if self._current is None or self._current[0] != stamp:
            self._current = stamp, Snapshot.of(self._shelf.in_use()[1])
        return self._current[1]

    def version(self) -> int | None:
        """Of the model in use, if that is this federation's."""
        info = self.current().info
        return info.version if info.federation == self._federation else None

    def install(self, model: Snapshot) -> None:
        if model.info.federation != self._federation:
            raise ModelError("the model is not from the federation that this station has joined")
        self._shelf.install(model.to_onnx(features(read_buffer(self._state_dir))))
