"""Which file goes where. Ours go under /usr/local and are replaced; /etc is the operator's and is not."""

import json
from collections.abc import Iterator
from pathlib import Path

from fl5g_shared.process.state import write_atomically

ROLES = ("agent", "sensor", "coordinator")
COMMANDS = ("fl5g", "fl5g-agent", "fl5g-coordinator", "fl5g-replay", "fl5g-sensor")
USUAL_SCRIPTS = "/opt/fl5g/bin"

UNITS = Path("usr/local/lib/systemd/system")
SHARE = Path("usr/local/share/fl5g")
PORT_DROP_IN = Path("etc/systemd/system/fl5g-coordinator.socket.d/fl5g-port.conf")

_IN_WHEEL = Path(__file__).parents[1] / "systemd"
SOURCE = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "systemd"


def config_file(role: str, root: Path) -> Path:
    return root / "etc/fl5g" / f"{role}.toml"


def install(
    role: str, root: Path, scripts: Path, *, interface: str | None, port: int | None
) -> Iterator[str]:
    """Write a role's files, and give a line for each."""
    for name, place in _places(role).items():
        text = (SOURCE / name).read_text().replace(f"PATH={USUAL_SCRIPTS}:", f"PATH={scripts}:")
        yield _write(root / place, text)
    if role == "coordinator" and port:
        yield _write(root / PORT_DROP_IN, f"[Socket]\nListenStream=\nListenStream={port}\n")
    config = config_file(role, root)
    if config.exists() or config.is_symlink():
        unused = "; --interface is not applied" if role == "sensor" and interface else ""
        yield f"kept {config}{unused}"
    else:
        example = (SOURCE / config.name).read_text()
        quoted = json.dumps(interface, ensure_ascii=False)
        yield _write(config, example.replace('interface = ""', f"interface = {quoted}"), 0o640)


def link_commands(root: Path, scripts: Path) -> Iterator[str]:
    """Put the commands on the PATH that sudo uses."""
    folder = root / "usr/local/bin"
    folder.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        link = folder / name
        if link.is_symlink() and link != scripts / name:
            link.unlink()
        if link.exists():
            yield f"kept {link}"
        else:
            link.symlink_to(scripts / name)
            yield f"linked {link}"


def _places(role: str) -> dict[str, Path]:
    service = f"fl5g-{role}"
    places = {
        f"{service}.service": UNITS / f"{service}.service",
        f"{service}.sysusers": Path(f"usr/local/lib/sysusers.d/{service}.conf"),
        f"{service}.tmpfiles": Path(f"usr/local/lib/tmpfiles.d/{service}.conf"),
        "fl5g.rules.yml": SHARE / "fl5g.rules.yml",
    }
    places |= {socket.name: UNITS / socket.name for socket in sorted(SOURCE.glob(f"{service}*.socket"))}
    if role == "agent":
        places["fl5g-agent.nft"] = SHARE / "fl5g-agent.nft"
        places["fl5g-agent.nftables.conf"] = UNITS / "nftables.service.d/fl5g-agent.conf"
    return places


def _write(path: Path, text: str, mode: int = 0o644) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode(), mode)
    return f"wrote {path}"
