"""The `fl5g-replay` command."""

import argparse
import json
import logging
import math
import signal
import sys

from fl5g_replay.destination import add_destination_flags
from fl5g_shared.errors import ConfigError
from fl5g_shared.process import command, lean
from fl5g_shared.process.config import Duration

RECORDED = "recorded"
MAX_REPEAT = 10**9
SWITCH_SECONDS = 0.0002  # how long the thread that reads may keep the one that sends waiting

log = logging.getLogger(__name__)


def main() -> None:
    lean.keep_lean()
    parser = argparse.ArgumentParser(prog="fl5g-replay", description="Send recorded flows to an agent.")
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="CSV, pcap, pcapng or .argus, plain or gzipped; - is stdin")
    add("--rate", metavar="N|max|recorded", type=rate, default="max", help="flows a second (default: max)")
    add("--speed", metavar="X", type=positive, help="go by the records' own times, X times as fast")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--loop", action="store_true", help="play the files until stopped")
    again.add_argument("--repeat", metavar="N", type=count, default=1, help="play the files N times")
    add("--no-labels", dest="labels", action="store_false", help="leave labels out, so that nothing trains")
    add("--wait", metavar="TIME", type=duration, default=math.inf, help="give up on an absent agent")
    add("--json", action="store_true", help="print the summary on stdout, as JSON")
    add_destination_flags(parser)
    parser.set_defaults(handler=replay)
    command.run(parser)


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
    from fl5g_replay import pacing
    from fl5g_replay.link import Link
    from fl5g_replay.player import Player
    from fl5g_replay.playlist import Playlist
    from fl5g_replay.progress import progress_bar
    from fl5g_shared import wire

    if args.speed and args.rate not in (RECORDED, math.inf):
        raise ConfigError("--speed goes by the records' own times, so it cannot go with a set --rate")
    if args.repeat > MAX_REPEAT:
        raise ConfigError(f"--repeat can be {MAX_REPEAT:,} at most; --loop plays until stopped")
    recorded = args.speed or args.rate == RECORDED
    pace = pacing.Recorded(args.speed or 1) if recorded else pacing.Steady(args.rate)
    playlist = Playlist(args.files, pace, None if args.loop else args.repeat, args.labels)
    playlist.check()

    sys.setswitchinterval(SWITCH_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    endpoint = args.to or wire.flows_endpoint(args.state_dir)
    with Link(endpoint, args.key) as link, progress_bar(playlist.size()) as advance:
        player = Player(link, args.wait, advance)
        try:
            player.play(playlist.parts())
        finally:
            summary = {
                "sent": player.sent,
                "rejected": playlist.rejected,
                "messages": link.messages,
                "interruptions": link.interruptions,
                "seconds": round(player.seconds, 3),
            }
            _report(summary, args.json)


def _report(summary: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary), flush=True)
    elif summary["sent"]:
        log.info("sent {sent:,} flows in {seconds:.1f} s; bad rows skipped: {rejected:,}".format(**summary))
