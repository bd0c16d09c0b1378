"""From frames to the packets that count: unwrapped, each once, and with a time that can be trusted."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place, signed
from fl5g_shared.meter.headers import LAYER, MAX_LAYERS, MIXER, Rows, read_headers, words_of
from fl5g_shared.meter.packets import NO_TUNNEL, PACKET, Frames
from fl5g_shared.meter.tunnels import SECOND, choose_layers, new_caches

Numbers = NDArray[np.int64]

JUMP = SECOND  # a time this far from the last is compared with those that follow
WITNESSES = 32
LONE_JUMP = 600 * SECOND  # for the last frame of a batch, which none follows
LAST_TIME = 2**32 * SECOND

COPY_DELAY, REPEAT_DELAY = SECOND // 100, SECOND
RECENT = np.dtype([("digest", np.int64), ("time", np.int64), ("seen", np.int32), ("dropped", np.int32)])
RECENT_BITS = 13
RST = 0x04
DOUBLING = 16  # the evidence at which a link is taken to deliver everything twice


class Parser:
    def __init__(self, gtpu_ports: Iterable[int] = (2152,), open_gtpu: bool = True) -> None:
        self._gtpu_ports = np.zeros(2**16, np.bool_)
        self._gtpu_ports[list(gtpu_ports)] = open_gtpu
        # The last frames' PFCP packets, and where their payloads are.
        self.pfcp: tuple[Rows, Numbers] | None = None
        self._clock = -1
        self._caches = new_caches()
        self._recent = np.zeros(2**RECENT_BITS, RECENT)
        self._doubling = 0
        self._counters = dict.fromkeys(
            ("packets", "gtpu_packets", "unparsed", "not_ip", "duplicates", "unopened", "wild_times"), 0
        )
        self._reserve(0)

    def parse(self, frames: Frames) -> NDArray[np.void]:
        """The packets, as PACKET, valid until the next call."""
        size = len(frames.frames)
        if size > len(self._packets):
            self._reserve(2 * size)
        self._clock, wild = _correct_times(frames.frames, self._clock, self._times)
        found, unparsed, not_ip, datagrams = read_headers(
            words_of(frames.data),
            frames.frames,
            self._times,
            self._gtpu_ports,
            self._rows,
            self._layers,
            self._spans,
        )
        rows, layers = self._rows[:found], self._layers[:found]
        chosen, unopened = choose_layers(rows, layers, self._caches, self._chosen)
        self.pfcp = None
        if datagrams:
            spans = self._spans[:datagrams]
            spans = spans[np.isin(spans[:, 0], self._chosen[:chosen])]  # not from a tunnel left closed
            self.pfcp = (rows[spans[:, 0]], spans[:, 1:]) if len(spans) else None
        kept, gtpu, self._doubling = _drop_duplicates(
            rows, layers, self._chosen[:chosen], self._recent, self._doubling, self._packets
        )
        counts = size, gtpu, unparsed, not_ip, chosen - kept, unopened, wild
        for name, count in zip(self._counters, counts, strict=True):
            self._counters[name] += count
        return self._packets[:kept]

    def counters(self) -> dict[str, int]:
        return dict(self._counters)

    def _reserve(self, frames: int) -> None:
        self._times, self._chosen = np.zeros(frames, np.int64), np.zeros(frames, np.int64)
        self._rows = np.zeros(frames * MAX_LAYERS + 1, PACKET)
        self._layers = np.zeros(frames * MAX_LAYERS + 1, LAYER)
        self._packets, self._spans = np.zeros(frames, PACKET), np.zeros((frames, 3), np.int64)


@in_place
def _is_wild(frames: Rows, at: int, clock: int) -> bool:
    """Whether most of the next frames go on from the clock, and not from this one."""
    time, following = frames[at]["time"], min(WITNESSES, len(frames) - at - 1)
    if not 0 <= time < LAST_TIME:
        return True
    if following == 0:
        busy = at >= WITNESSES and abs(clock - frames[at - WITNESSES]["time"]) < LONE_JUMP
        return bool(busy and abs(time - clock) > LONE_JUMP)
    against = 0
    for ahead in range(at + 1, at + 1 + following):
        other = frames[ahead]["time"]
        if time > clock:
            against += clock - JUMP <= other < time - JUMP
        else:
            against += clock - JUMP <= other < clock + (clock - time)
    return 2 * against > following


@in_place
def _correct_times(frames: Rows, clock: int, times: Numbers) -> tuple[int, int]:
    """A wild time becomes that of the frame before. Gives the last time, and the number of wild ones."""
    wild = 0
    for at in range(len(frames)):
        time = frames[at]["time"]
        steady = clock >= 0 and max(clock - JUMP, 0) <= time <= clock + JUMP
        if steady or not _is_wild(frames, at, clock):
            if clock < 0:
                for before in range(at):
                    times[before] = time
            clock = time
        else:
            wild += 1
        times[at] = max(clock, 0)
    return clock, wild


@in_place
def _drop_duplicates(
    rows: Rows, layers: Rows, chosen: Numbers, recent: Rows, doubling: int, packets: Rows
) -> tuple[int, int, int]:
    """Copies the chosen rows to `packets`. Gives their number, those from GTP-U, and the new `doubling`.

    A packet's second copy is the mirror's. More copies are the sender's own, and all count, unless other
    packets come in pairs: then every second one does. Hosts send equal resets in a row themselves, so those
    are copies only where other packets come in pairs.
    """
    count = gtpu = 0
    for number in range(len(chosen)):
        row = rows[chosen[number]]
        digest = layers[chosen[number]]["digest"]
        for half in row["src_high"], row["src_low"], row["dst_high"], row["dst_low"]:
            digest = (digest ^ digest >> 32 ^ signed(half)) * MIXER
        last = recent[np.uint64(digest) >> np.uint64(64 - RECENT_BITS)]
        delay = abs(row["time"] - last["time"])
        bare_reset = row["tcp_flags"] & RST and row["ip_id"] == 0
        if last["digest"] != digest or delay > REPEAT_DELAY:
            last["digest"], last["seen"], last["dropped"] = digest, 1, False
            doubling = doubling if bare_reset else max(doubling - 1, 0)
        elif bare_reset:
            last["dropped"] = delay <= COPY_DELAY and not last["dropped"] and doubling > 0
        else:
            seen = last["seen"] = min(last["seen"] + 1, 4)
            paired = delay <= COPY_DELAY and not last["dropped"]
            if seen == 2 and paired:
                doubling = min(doubling + 2, 2 * DOUBLING)
            elif seen == 3:
                doubling = max(doubling - 2, 0)
            last["dropped"] = paired and (seen == 2 or doubling >= DOUBLING)
        last["time"] = row["time"]
        if not last["dropped"]:
            packets[count] = row
            count += 1
            gtpu += row["direction"] != NO_TUNNEL
    return count, gtpu, doubling
