"""The State column of a TCP flow as `ra` prints it with -Z b (`S_RA`), with -z (`sSEfF`), or plainly."""

import re

from fl5g_shared.flows.schema import Handshake, State, state_code

_FLAGS = "[FSRPAUEC78]*"
_BOTH_SIDES = re.compile(f"({_FLAGS})_({_FLAGS})")
_STEPS = re.compile("(?=.)s?S?E?f?F?C?R?")  # SYN, SYN-ACK, established, FIN, its ACK, closed, reset
_ONE_SIDE = re.compile("(?=.)F?S?R?P?A?E?C?U?")


def read_state(text: str) -> tuple[int | None, int]:
    """The state and the handshake. The state is None for one side's flags (-Z s, -Z d), which do not tell."""
    word = text.strip()
    if (state := state_code(word)) != State.OTHER and "_" not in word:
        return state, Handshake.UNTOLD
    if flags := _BOTH_SIDES.fullmatch(word.upper()):
        return _from_flags(*flags.groups())
    # Without a small letter, `S` is a lone SYN-ACK under -z and a SYN under -Z s.
    if _STEPS.fullmatch(word) and not (word.startswith("S") and word.isupper()):
        return _from_steps(word)
    return None if _STEPS.fullmatch(word) or _ONE_SIDE.fullmatch(word) else State.OTHER, Handshake.UNTOLD


def _from_flags(src: str, dst: str) -> tuple[int, int]:
    if "S" not in src or ("A" in src and "A" not in dst and "P" not in src):
        handshake = Handshake.NONE  # also a SYN-ACK that nobody asked for
    elif "S" not in dst:
        handshake = Handshake.SYN
    else:
        handshake = Handshake.COMPLETE if "A" in src else Handshake.SYNACK
    seen = src + dst
    if "R" in seen or "F" in seen:
        return State.RST if "R" in seen else State.FIN, handshake
    if "S" not in seen or "P" in seen or ("A" in src and "A" in dst):
        return State.CON, handshake
    return State.ACC if "S" in dst or "A" in src else State.REQ, handshake


def _from_steps(steps: str) -> tuple[int, int]:
    begun = {"sSE": Handshake.COMPLETE, "sS": Handshake.SYNACK, "s": Handshake.SYN, "": Handshake.NONE}
    handshake = next(step for start, step in begun.items() if steps.startswith(start))
    latest = {"R": State.RST, "F": State.FIN, "f": State.FIN, "E": State.CON, "S": State.ACC}
    return next((state for step, state in latest.items() if step in steps), State.REQ), handshake
