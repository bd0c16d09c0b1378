"""The `fl5g-sensor` command."""

import argparse
from pathlib import Path

from fl5g_replay.cli import add_destination_flags
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.cli import command, config
from fl5g_shared.service import runtime, state

CHECK_BUFFER_BYTES = 1 << 20


def main() -> None:
    runtime.tune_runtime()
    parser = argparse.ArgumentParser(prog="fl5g-sensor", description="Send a live link's flows to an agent.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--interface", metavar="NAME", help="capture here, through an Argus of our own")
    source.add_argument("--attach", metavar="HOST:PORT", help="read an Argus that already runs")
    add = parser.add_argument
    add("--config", metavar="TOML", type=Path, help="settings; flags override them")
    add(
        "--filter", metavar="BPF", help="capture only these packets, as in tcpdump; it sees the outer headers"
    )
    add("--name", help="what the agent calls this sensor (default: HOST:INTERFACE)")
    add("--keep-gtpu", dest="strip_gtpu", action="store_false", default=None, help="do not strip GTP-U")
    add("--check", action="store_true", help="try the settings, send nothing, and exit")
    add_destination_flags(parser)
    parser.set_defaults(handler=sense)
    command.run(parser)


def sense(args: argparse.Namespace) -> None:
    from fl5g_replay.sender import FlowSender
    from fl5g_replay.sensor.sensor import Sensor
    from fl5g_shared import wire
    from fl5g_shared.capture import argus, libpcap

    local_agent = wire.flows_endpoint(args.state_dir)
    flags = {name: getattr(args, name) for name in ("to", "key", "filter", "name", "strip_gtpu")}
    if args.interface or args.attach:
        flags |= {"interface": args.interface or "", "attach": args.attach or ""}
    if args.state_dir != state.default_state_dir("agent"):
        flags["to"] = args.to or local_agent
    settings = config.load(SensorSettings, args.config, flags)
    endpoint = settings.to or local_agent
    for program in ("argus", "ra") if settings.interface else ("ra",):
        argus.locate(program)
    with FlowSender(endpoint, settings.key) as sender:
        if not args.check:
            Sensor(settings, sender).run()
        elif settings.interface:
            libpcap.Interface(settings.interface, False, settings.filter, CHECK_BUFFER_BYTES).close()
