"""The Flower ClientApp."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl5g_agent.federation.local_state import LocalState
from fl5g_shared.federation import station
from fl5g_shared.federation.bundle import content_of, payload

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    state = LocalState(*(Path(str(context.node_config[key])) for key in ("state-dir", "initial")))
    return Message(content_of(station.answer(payload(message), state)), reply_to=message)
