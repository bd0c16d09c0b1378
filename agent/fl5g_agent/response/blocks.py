"""The blocks in force, as a stored file, an nftables table and a blocklist."""

import math
import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from fl5g_agent.response.targets import Target
from fl5g_shared.errors import Fl5gError
from fl5g_shared.formats import Stored
from fl5g_shared.service import children

TABLE = "inet fl5g_block"
MOST_BLOCKS = 2000
_TEID, _IS_G_PDU = "@th,96,32", "@th,72,8 255"  # GTP-U's header follows the 64 bits of UDP's


class Block(msgspec.Struct):
    incident: str
    target: Target
    expires: float


class Blocks(Stored):
    """A target stays blocked while any incident holds it."""

    WHAT = "a list of blocks"

    blocks: list[Block] = []  # noqa: RUF012

    def expiries(self, now: float) -> dict[Target, float]:
        in_order = sorted(self.blocks, key=lambda block: block.expires)
        return {block.target: block.expires for block in in_order if block.expires > now}

    def blocklist(self, now: float) -> bytes:
        return "".join(
            f"{target} # until {datetime.fromtimestamp(expires, UTC):%Y-%m-%dT%H:%M:%SZ}\n"
            for target, expires in sorted(self.expiries(now).items())
        ).encode()

    def ruleset(self, now: float, gtpu_ports: Iterable[int]) -> str:
        """One transaction that replaces the table. The kernel drops each element when it expires."""
        elements: dict[str, list[str]] = {}
        for target, expires in self.expiries(now).items():
            name = f"{'tunnels' if target.destination else 'addresses'}{6 if ':' in target.source else 4}"
            key = f"{target.source} . {target.destination} . {target.teid}" if target.destination else target
            minutes, seconds = divmod(math.ceil(expires - now), 60)
            elements.setdefault(name, []).append(f"{key} timeout {minutes}m{seconds}s")
        gtpu = f"udp dport {{ {', '.join(map(str, set(gtpu_ports)))} }} {_IS_G_PDU}"
        lines = [
            f"add table {TABLE}",
            f"delete table {TABLE}",
            f"add table {TABLE}",
            # After reassembly, and before connection tracking.
            f"add chain {TABLE} prerouting {{ type filter hook prerouting priority raw; }}",
        ]
        for version, ip in (4, "ip"), (6, "ip6"):
            for name, key, only in (
                (f"addresses{version}", f"{ip} saddr", ""),
                (f"tunnels{version}", f"{ip} saddr . {ip} daddr . {_TEID}", gtpu),
            ):
                if name in elements:
                    lines += [
                        f"add set {TABLE} {name} {{ typeof {key}; flags timeout; }}",
                        f"add element {TABLE} {name} {{ {', '.join(elements[name])} }}",
                        f"add rule {TABLE} prerouting {only} {key} @{name} counter drop",
                    ]
        return "\n".join(lines if elements else lines[:2]) + "\n"


def load_into_nftables(ruleset: str) -> None:
    nft = children.spawn(["nft", "-f", "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    complaint = nft.communicate(ruleset.encode())[1].decode(errors="replace").partition("\n")[0]
    if nft.returncode:
        raise Fl5gError(f"nft, which needs CAP_NET_ADMIN, changed nothing: {complaint}")
