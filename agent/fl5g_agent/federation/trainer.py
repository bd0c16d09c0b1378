"""The trainer: the agent's low-priority child. It checks in, runs the SuperNode and answers messages."""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import msgspec
from flwr.app import Message
from flwr.app.user_config import UserConfig

from fl5g_agent.federation import client_app, membership
from fl5g_agent.federation.local_state import LocalState
from fl5g_agent.federation.reporter import Reporter
from fl5g_agent.federation.settings import FederationSettings
from fl5g_agent.federation.supernode import SuperNode
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import rounds
from fl5g_shared.federation.bundle import payload
from fl5g_shared.federation.kit import Kit
from fl5g_shared.learning.model import SHIPPED
from fl5g_shared.process import command

IDLE_POLL, BUSY_POLL = 1.0, 0.1
BUSY_FOR = 10.0
WARM_FOR = 60.0
MAX_MESSAGES = 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="fl5g-trainer", description=__doc__)
    parser.add_argument("state_dir", type=Path)
    parser.add_argument("--settings", type=msgspec.json.Decoder(FederationSettings).decode, required=True)
    parser.add_argument("--initial", type=Path, default=SHIPPED)
    parser.set_defaults(handler=train)
    try:
        command.run(parser)
    except SystemExit as end:
        os._exit(int(end.code or 0))  # unloading TensorFlow takes seconds, and the agent may be waiting


def train(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    agent = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is not a pulse
    kit = Kit.read(membership.kit_file(args.state_dir))
    reporter = Reporter(kit, LocalState(args.state_dir, args.initial), agent)
    reporter.start()
    reporter.admitted.wait()
    try:
        with closing(SuperNode(kit, Path(tempfile.gettempdir()), args.settings)) as node:
            reporter.cpu.pids.append(node.pid)
            _serve(node, reporter, {"state-dir": str(args.state_dir), "initial": str(args.initial)})
    except (Fl5gError, OSError) as error:
        reporter.beat(str(error))
        return 1
    except httpx.HTTPError as error:
        reporter.beat(f"a call to the SuperNode failed: {error}")
        return 1
    return 0


def _serve(node: SuperNode, reporter: Reporter, node_config: UserConfig) -> None:
    """Return some time after a run. Starting afresh gives back TensorFlow's memory and the SuperNode's."""
    pulse, last = reporter.pulse, -WARM_FOR
    while True:
        if token := node.next_task(reporter.cpu.starved):
            reporter.note_progress()
            reply = node.carry_out(token, client_app.app, node_config)
            reporter.trouble = _trouble(reply) if reply else ""
            reporter.note_progress()
            pulse.messages += 1
            last = time.monotonic()
        idle = time.monotonic() - last
        spent = pulse.messages > MAX_MESSAGES or (pulse.messages and idle > WARM_FOR)
        if spent and not pulse.training and idle > BUSY_FOR:
            return
        time.sleep(BUSY_POLL if idle < BUSY_FOR else IDLE_POLL)


def _trouble(reply: Message) -> str:
    if reply.has_error():
        return str(reply.error.reason)
    sent = rounds.decode_reply(payload(reply))
    return sent.reason if isinstance(sent, rounds.Declined) else ""


if __name__ == "__main__":
    main()
