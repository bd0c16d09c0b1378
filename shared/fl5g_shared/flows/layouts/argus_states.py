"""The State column of a TCP flow as `ra` prints it with -Z b (`S_RA`), with -z (`sSEfF`), or plainly."""

import functools
import re

import numpy as np

from fl5g_shared.flows.layouts.states import ACK, FIN, RST, SYN, tcp_states
from fl5g_shared.flows.layouts.zeek import read_conn_state
from fl5g_shared.flows.schema import Handshake, State, state_code

_BITS = {"F": FIN, "S": SYN, "R": RST, "P": 8, "A": ACK}
_FLAGS = "[FSRPAUEC78]*"
_BOTH_SIDES = re.compile(f"({_FLAGS})_({_FLAGS})")
_STEPS = re.compile("(?=.)s?S?E?f?F?C?R?")  # SYN, SYN-ACK, established, FIN, its ACK, closed, reset
_ONE_SIDE = re.compile("(?=.)F?S?R?P?A?E?C?U?")


@functools.lru_cache(4096)
def read_state(text: str) -> tuple[int | None, int]:
    """The state and the handshake. The state is None for one side's flags (-Z s, -Z d), which do not tell."""
    word = text.strip()
    if (state := state_code(word)) != State.OTHER and "_" not in word:
        return state, Handshake.UNTOLD
    if converted := read_conn_state(word):  # as in a table that was made from Zeek's log
        return converted
    if flags := _BOTH_SIDES.fullmatch(word.upper()):
        return _from_flags(*flags.groups())
    # Without a small letter, `S` is a lone SYN-ACK under -z and a SYN under -Z s.
    if _STEPS.fullmatch(word) and not (word.startswith("S") and word.isupper()):
        return _from_steps(word)
    return None if _STEPS.fullmatch(word) or _ONE_SIDE.fullmatch(word) else State.OTHER, Handshake.UNTOLD


def _from_flags(*sides: str) -> tuple[int, int]:
    bits = (np.array([sum(_BITS.get(flag, 0) for flag in set(side))], np.int8) for side in sides)
    state, handshake = tcp_states(*bits)
    return int(state[0]), int(handshake[0])


def _from_steps(steps: str) -> tuple[int, int]:
    begun = {"sSE": Handshake.COMPLETE, "sS": Handshake.SYNACK, "s": Handshake.SYN, "": Handshake.NONE}
    handshake = next(step for start, step in begun.items() if steps.startswith(start))
    latest = {"R": State.RST, "F": State.FIN, "f": State.FIN, "E": State.CON, "S": State.ACC}
    return next((state for step, state in latest.items() if step in steps), State.REQ), handshake
