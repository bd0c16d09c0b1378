"""Comparing what a command says with what an earlier release's said."""

import json

from tests.processes import run


def has_all(new, old):
    """Whether `new` has all that `old` has. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and has_all(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(has_all, new, old))
    return new == old


def ask(state_dir, command, program="fl5g-agent"):
    return json.loads(run(program, *command.split(), "--state-dir", state_dir).stdout)
