"""The Flower ServerApp. Its process lasts for one errand: a run of rounds, or a delivery of the model."""

import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.link.superlink import RunConfig
from fl5g_coordinator.link.transport import GridTransport
from fl5g_coordinator.training.rounds import RoundLoop
from fl5g_shared.errors import Fl5gError

app = ServerApp()


@app.main()
def run_errand(grid: Grid, _: Context) -> None:
    try:
        _carry_out(RunConfig.from_environment(os.environ), grid)
    except (Fl5gError, OSError) as error:
        print(error, flush=True)  # the last words that the coordinator shows; Flower would bury them
        os._exit(1)


def _carry_out(order: RunConfig, grid: Grid) -> None:
    state_dir = Path(order.state_dir)
    loop = RoundLoop(
        state_dir, GridTransport(grid, StationRegistry(state_dir), order.deadline), order.learning
    )
    if loop.survey() and order.errand == "train":
        for _record in loop.run():
            pass  # each round is in the ledger, where the coordinator reads it
