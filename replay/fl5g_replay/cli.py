"""The `fl5g-replay` command."""

import argparse
import json
import logging
import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.cli.config import Duration
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import runtime, state

RECORDED = "recorded"
MAX_REPEAT = 10**9
SWITCH_SECONDS = 0.0002  # how long the thread that reads may keep the one that sends waiting

log = logging.getLogger(__name__)


def main() -> None:
    runtime.tune_runtime()
    parser = argparse.ArgumentParser(prog="fl5g-replay", description="Send recorded flows to an agent.")
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help=command.FLOW_FILES)
    add("--rate", metavar="N|max|recorded", type=rate, default="max", help="flows a second (default: max)")
    add("--speed", metavar="X", type=positive, help="go by the records' own times, X times as fast")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--loop", action="store_true", help="play the files until stopped")
    again.add_argument("--repeat", metavar="N", type=count, default=1, help="play the files N times")
    add("--no-labels", dest="labels", action="store_false", help="leave labels out, so that nothing trains")
    command.add_label_map_flag(parser, "without which those labels are not sent")
    add("--wait", metavar="TIME", type=duration, default=math.inf, help="give up on an absent agent")
    add("--json", action="store_true", help="print the summary on stdout, as JSON")
    command.add_gtpu_port_flag(parser)
    add_destination_flags(parser)
    parser.set_defaults(handler=replay)
    command.run(parser)


def add_destination_flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("the agent")
    where.add_argument("--to", metavar="ENDPOINT", help="where it listens (default: its state directory)")
    where.add_argument(
        "--key", metavar="FILE", type=Path, help="from `fl5g-agent keys add`, for another host"
    )
    state.add_state_dir_flag(parser, "agent")


def positive(text: str) -> float:
    if not 1e-6 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def duration(text: str) -> float:
    return Duration.parse(text)  # argparse names this function in its refusal


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def rate(text: str) -> float | str:
    return text if text == RECORDED else math.inf if text == "max" else positive(text)


def replay(args: argparse.Namespace) -> None:
    from fl5g_replay.player import Player
    from fl5g_replay.playlist import Playlist, Recorded, Steady
    from fl5g_replay.sender import FlowSender
    from fl5g_shared import wire

    if args.speed and args.rate not in (RECORDED, math.inf):
        raise ConfigError("--speed goes by the records' own times, so it cannot go with a set --rate")
    if args.label_map and not args.labels:
        raise ConfigError("--label-map sends labels, so it cannot go with --no-labels")
    if args.repeat > MAX_REPEAT:
        raise ConfigError(f"--repeat can be {MAX_REPEAT:,} at most; --loop plays until stopped")
    recorded = args.speed or args.rate == RECORDED
    pace = Recorded(args.speed or 1) if recorded else Steady(args.rate)
    playlist = Playlist(
        args.files, pace, None if args.loop else args.repeat, args.labels, args.gtpu_ports, args.label_map
    )
    playlist.check()

    sys.setswitchinterval(SWITCH_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    endpoint = args.to or wire.flows_endpoint(args.state_dir)
    with FlowSender(endpoint, args.key) as sender, progress_bar(playlist.size()) as advance:
        player = Player(sender, args.wait, advance)
        try:
            player.play(playlist.chunks())
        finally:
            summary = {
                "sent": player.sent,
                "rejected": playlist.rejected,
                "messages": sender.messages,
                "interruptions": sender.interruptions,
                "seconds": round(player.seconds, 3),
            }
            _report(summary, args.json)


def _report(summary: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary), flush=True)
    elif summary["sent"]:
        log.info("sent {sent:,} flows in {seconds:.1f} s; bad rows skipped: {rejected:,}".format(**summary))


@contextmanager
def progress_bar(total_bytes: int | None) -> Iterator[Callable[[int, float], None]]:
    """Give a callback for the flows sent so far and the file bytes just sent. Only a terminal shows a bar."""
    if not sys.stderr.isatty():
        yield lambda flows, file_bytes: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[flows]:,} flows"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(sys.stderr)  # which now prints above the bar
        task = bar.add_task("", total=total_bytes, flows=0)
        yield lambda flows, file_bytes: bar.update(task, advance=file_bytes, flows=flows)
