"""`fl5g-coordinator init` and `renew`: start a federation, and replace its gateway's certificate."""

import argparse
import secrets
from pathlib import Path

from fl5g_coordinator import audit
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.net import Address
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("init", help="start a federation: make its certificates and its first model")
    state.add_state_dir_flag(parser, "coordinator")
    parser.add_argument(
        "--address", metavar="HOST:PORT", required=True, help="what stations dial, over HTTPS"
    )
    parser.add_argument(
        "--model", type=Path, help="the model that training starts from (default: the shipped one)"
    )
    parser.set_defaults(handler=init)

    parser = commands.add_parser("renew", help="replace the certificate now; kits stay good")
    state.add_state_dir_flag(parser, "coordinator")
    parser.set_defaults(handler=renew)


def init(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki, registry
    from fl5g_coordinator.training.model_store import ModelStore
    from fl5g_shared.model.model import DEFAULT_MODEL, load_live
    from fl5g_shared.model.parameters import ModelParameters

    address, federation = _dialable(args.address), secrets.token_hex(6)
    first = ModelParameters.of(load_live(args.model or DEFAULT_MODEL)).issued(federation, 0)
    with state.as_owner(args.state_dir), state.hold(args.state_dir):
        pki.require_vacant(args.state_dir)
        ModelStore(args.state_dir).create(first)
        (args.state_dir / registry.FOLDER).mkdir(mode=0o700, exist_ok=True)
        pki.establish(args.state_dir, federation, address)
        audit.record_command(args.state_dir, "init", f"federation {federation} at {address}")
    print(
        f"Federation {federation} is ready in {args.state_dir}. Next: fl5g-coordinator enroll NAME --out KIT"
    )


def renew(args: argparse.Namespace) -> None:
    from fl5g_coordinator.enrolment import pki

    with state.as_owner(args.state_dir):
        pki.renew(args.state_dir)
        audit.record_command(args.state_dir, "renew")
    print(f"The new certificate is good for {pki.SERVER_DAYS} days. No restart is needed.")


def _dialable(written: str) -> Address:
    try:
        address = Address.parse(written)
    except ValueError as error:
        raise ConfigError(f"--address: {error}") from error
    if address.host in ("0.0.0.0", "::"):
        raise ConfigError(
            f"--address is what stations dial, so it must name this host, which {address} does not"
        )
    return address
