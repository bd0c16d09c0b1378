"""`fl5g-agent block`: the shipped response command."""

import argparse
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fl5g_shared import files
from fl5g_shared.cli import command
from fl5g_shared.cli.config import Duration
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.net import parse_subnet

if TYPE_CHECKING:
    from fl5g_agent.response.blocks import Blocks

FILE_NAME = "blocks.json"
LONGEST_EXPIRY = 7 * 86400
MOST_ALERT_BYTES = 1 << 20


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("block", help="block or release the senders of the alert on stdin")
    add = parser.add_argument
    for flag, meaning in ("--never", "never to block"), ("--unforgeable", "whose addresses nobody can forge"):
        add(flag, metavar="NET", action="append", default=[], help=f"a network {meaning}; may be repeated")
    add("--expiry", metavar="DURATION", default="15m", help="how long a block lasts unless renewed (15m)")
    add("--keep", action="store_true", help="leave a block until it expires, though its incident closes")
    add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    add("--blocklist", metavar="FILE", type=Path, help="also write the blocks to this file")
    add("--no-nftables", action="store_true", help="leave nftables alone")
    add("--refresh", action="store_true", help="read no alert; apply the blocks that have not expired")
    add("--dir", type=Path, default=Path(), help=f"where {FILE_NAME} is kept (the current directory)")
    command.add_gtpu_port_flag(parser)
    parser.set_defaults(handler=block)


def block(args: argparse.Namespace) -> int:
    from fl5g_agent.response.blocks import Blocks, load_into_nftables

    if args.no_nftables and not args.blocklist:
        raise ConfigError("--no-nftables needs --blocklist, or nothing would be blocked")
    alert = b"" if args.refresh else sys.stdin.buffer.read(MOST_ALERT_BYTES)
    with files.locked(args.dir):
        path, now = args.dir / FILE_NAME, time.time()
        state = Blocks.read(path) if path.exists() else Blocks()
        state.blocks = [each for each in state.blocks if each.expires > now]
        try:
            lines = [] if args.refresh else _apply(alert, state, args, now)
        except (ValueError, RecursionError) as error:
            raise ConfigError(printable(str(error))) from error
        if not args.dry_run:
            if not args.no_nftables:
                load_into_nftables(state.ruleset(now, args.gtpu_ports))
            state.write(path)
            if args.blocklist:
                files.write_atomically(args.blocklist, state.blocklist(now), 0o644)
    for line in lines:
        print(f"dry run: {line}" if args.dry_run else line)
    return 0


def _apply(alert: bytes, state: "Blocks", args: argparse.Namespace, now: float) -> list[str]:
    """Change the blocks for one alert, and say how."""
    from fl5g_agent.response import targets
    from fl5g_agent.response.blocks import MOST_BLOCKS, Block

    never, unforgeable = ([parse_subnet(net) for net in nets] for nets in (args.never, args.unforgeable))
    if not 1 <= (expiry := Duration.parse(args.expiry)) <= LONGEST_EXPIRY:
        raise ValueError("--expiry must be from 1s to 7d")
    try:
        record = msgspec.json.decode(alert, type=targets.Record)
    except msgspec.DecodeError as error:
        raise ValueError(f"standard input is not one alert: {error}") from error
    (incident,), (phase,) = record.alert.metadata.incident_id, record.alert.metadata.phase
    held = [each.target for each in state.blocks if each.incident == incident]
    if phase == "close" and args.keep:
        return [f"left {target} to expire" for target in held] or ["nothing to release"]
    state.blocks = [each for each in state.blocks if each.incident != incident]
    lines = []
    for target, refusal in () if phase == "close" else targets.judge(record, never, unforgeable):
        if refusal or len(state.blocks) >= MOST_BLOCKS:
            lines.append(f"did not block {target}: {refusal or f'{MOST_BLOCKS:,} blocks are in force'}")
        else:
            state.blocks.append(Block(incident, target, now + expiry))
            lines.append(f"blocked {target} for {expiry:g} s")
    holders = {each.target: each.incident for each in state.blocks}
    for target in held:
        if target not in holders:
            lines.append(f"released {target}")
        elif holders[target] != incident:
            lines.append(f"{target} stays blocked for incident {holders[target]}")
    return lines or ["nothing to release" if phase == "close" else "nothing to block: no sender stands out"]
