"""How a station trains in one round. The coordinator sends it, and the bounds limit what it can ask for."""

from typing import Annotated

from msgspec import Meta

from fl5g_shared.cli.config import Settings

MAX_STEPS = 10_000
Share = Annotated[float, Meta(ge=0, le=0.5)]


class TrainingPlan(Settings, frozen=True):
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)] = 400
    batch_size: Annotated[int, Meta(ge=1, le=512)] = 128
    learning_rate: Annotated[float, Meta(gt=0, le=0.1)] = 0.005
    rehearsal: Share = 0.25  # of the rows drawn: generated flows, with the model's own answers as targets
    emphasis: Share = 0.15  # of the rows drawn, at most: false alarms and missed attacks
