"""The `fl5g-sensor` command."""

import argparse
import logging
from pathlib import Path

from fl5g_replay.cli import add_destination_flags
from fl5g_replay.sensor.settings import SOURCES, SensorSettings
from fl5g_shared.cli import command, config
from fl5g_shared.service import runtime, state

log = logging.getLogger(__name__)


def main() -> None:
    runtime.tune_runtime()
    parser = argparse.ArgumentParser(
        prog="fl5g-sensor", description="Send live flows to an agent: from a link, Argus, a log or NetFlow."
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--interface", metavar="NAME", help="capture here; `any` is every interface")
    source.add_argument("--attach", metavar="HOST:PORT", help="read an Argus that already runs")
    source.add_argument("--follow", metavar="FILE", help="read a growing conn.log or eve.json")
    source.add_argument(
        "--netflow", metavar="HOST:PORT", help="take NetFlow v5, v9 and IPFIX on this UDP port"
    )
    add = parser.add_argument
    add(
        "--exporter",
        dest="exporters",
        metavar="ADDRESS",
        action="append",
        help="an address or subnet that may send NetFlow; needed off loopback, and may be repeated",
    )
    add("--sampling-rate", metavar="N", type=int, help="of exporters that sample and do not announce it")
    add("--config", metavar="TOML", type=Path, help="settings; flags override them")
    add(
        "--filter", metavar="BPF", help="capture only these packets, as in tcpdump; it sees the outer headers"
    )
    add("--name", help="what the agent calls this sensor (default: HOST:INTERFACE)")
    add("--keep-gtpu", dest="strip_gtpu", action="store_false", default=None, help="do not strip GTP-U")
    add(
        "--gtpu-port",
        dest="gtpu_ports",
        metavar="PORT",
        type=int,
        action="append",
        help="a UDP port with GTP-U, besides 2152; may be repeated",
    )
    add("--check", action="store_true", help="try the settings, send nothing, and exit")
    add_destination_flags(parser)
    parser.set_defaults(handler=sense)
    command.run(parser)


def sense(args: argparse.Namespace) -> None:
    from fl5g_replay.sender import FlowSender
    from fl5g_replay.sensor.sensor import Sensor, SourceMaker
    from fl5g_shared import wire

    local_agent = wire.flows_endpoint(args.state_dir)
    flags = {
        name: getattr(args, name) for name in ("to", "key", "filter", "name", "strip_gtpu", "gtpu_ports")
    }
    flags |= {"exporters": args.exporters, "sampling_rate": args.sampling_rate}
    if any(getattr(args, name) for name in SOURCES):
        flags |= {name: getattr(args, name) or "" for name in SOURCES}
    if args.state_dir != state.default_state_dir("agent"):
        flags["to"] = args.to or local_agent
    settings = config.load(SensorSettings, args.config, flags)
    endpoint = settings.to or local_agent
    source: SourceMaker
    with FlowSender(endpoint, settings.key) as sender:
        if settings.interface:
            from fl5g_replay.sensor import live

            live.check(settings)  # before a first start's wait for the compiler
            source = live.LiveSource
        elif settings.netflow:
            from fl5g_replay.sensor import netflow

            netflow.check(settings)
            source = netflow.NetflowSource
        elif settings.follow:
            from fl5g_replay.sensor import followed

            followed.check(Path(settings.follow))
            source = followed.FollowedSource
        else:
            from fl5g_replay.sensor.attached import AttachedSource
            from fl5g_shared.capture.relay import locate

            locate("ra")
            source = AttachedSource
        if settings.argus_memory_mb is not None:
            log.warning("`argus_memory_mb` has no effect: remove it; `max_flows` bounds the meter's memory")
        if not args.check:
            Sensor(settings, sender, source).run()
