"""`fl5g flows`"""

import argparse
import logging
from itertools import chain
from pathlib import Path

from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import runtime

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    summary = "write the flow records of packet captures, as CSV in Argus's columns"
    parser = commands.add_parser("flows", help=summary, description=summary)
    parser.add_argument(
        "files", metavar="CAPTURE", nargs="+", help="pcap or pcapng, also compressed; - is stdin"
    )
    parser.add_argument("--out", metavar="CSV", type=Path, required=True, help="a new file; - is stdout")
    command.add_gtpu_port_flag(parser)
    parser.set_defaults(handler=_flows)


def _flows(args: argparse.Namespace) -> int:
    piped = args.out == Path("-")
    if args.out.is_file() and not piped:
        raise ConfigError(f"{args.out} exists; remove it or name another file")
    for name in args.files:
        if name != "-":
            Path(name).stat()  # so that a misspelt name leaves no partial result
    runtime.tune_runtime()

    from fl5g_shared.flows.sources import Sources
    from fl5g_shared.flows.writer import ra_columns, write_columns

    sources = Sources(args.files, args.gtpu_ports, details=True)
    batches = (parsed.flows for source in sources for parsed in source.batches if len(parsed.flows))
    written, first = 0, next(batches)  # so that a refused input leaves no file
    with open(1, "wb", closefd=False) if piped else args.out.open("wb") as file:
        for flows in chain([first], batches):
            write_columns(ra_columns(flows), file, header=not written)
            file.flush()
            written += len(flows)
    log.info("wrote %s flows to %s", f"{written:,}", "stdout" if piped else args.out)
    return 0
