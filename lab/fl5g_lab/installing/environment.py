"""Whether a service, under its own user and in its sandbox, can run a Python environment."""

import re
import stat
import sys
import sysconfig
from pathlib import Path

from fl5g_shared.errors import ConfigError

HIDDEN = ("/root", "/home", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome and PrivateTmp
FIX = (
    "Make an environment with `sudo /usr/bin/python3 -m venv /opt/fl5g` under umask 022, install fl5g in it, "
    "and run its `fl5g install`, or name it with --environment"
)


def usable_scripts(named: Path | None, root: Path) -> Path:
    """The folder of commands in the named environment, or else in the one that is running."""
    scripts = named.absolute() / "bin" if named else Path(sysconfig.get_path("scripts"))
    if not re.fullmatch(r"[\w./+@-]+", str(scripts), re.ASCII):
        raise ConfigError(f"a unit cannot name {scripts}: use only letters, digits and ./_+@-. {FIX}")
    if named and root == Path("/") and not (scripts / "fl5g-agent").is_file():
        raise ConfigError(f"fl5g is not installed in {named}")
    needed = [scripts / "fl5g-agent", scripts / "python3"]
    if not named:  # the interpreter and, in an editable install, the source may each be somewhere else
        needed += [Path(sys.base_prefix), Path(__file__)]
    for path in needed:
        if why := obstacle(path) or obstacle(path.resolve()):
            raise ConfigError(f"the services could not use {path}: {why}. {FIX}")
    return scripts


def obstacle(path: Path) -> str:
    for folder in HIDDEN:
        if path.is_relative_to(folder):
            return f"their sandbox hides {folder}"
    for step in (*reversed(path.parents), path):
        if step.exists() and not step.stat().st_mode & (stat.S_IXOTH if step.is_dir() else stat.S_IROTH):
            return f"{step} is closed to other users"
    return ""
