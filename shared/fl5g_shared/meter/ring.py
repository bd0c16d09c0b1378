"""Live capture: frames read in place from the kernel's memory-mapped ring (TPACKET_V3; see packet(7))."""

import mmap
import os
import select
import socket
import struct
import time
from contextlib import ExitStack
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.compiled import compiled
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.meter import bpf
from fl5g_shared.meter.packets import FRAME, Frames

ANY = "any"
BLOCK_BYTES = 1 << 17
BATCH_BLOCKS = 8
DELIVERY_MS = 10  # the kernel hands over a block that is not full after so long, or twice that
DELIVERY_SECONDS = 5 * DELIVERY_MS / 1000  # by when it surely has

LINKTYPE_ETHERNET, LINKTYPE_LINUX_SLL = 1, 113
_SLL_BYTES = 16
_ETH_P_ALL, _ARPHRD_ETHER = 3, 1
_SOL_PACKET, _ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 263, 1, 5, 6, 10
_TPACKET_V3, _MR_PROMISC = 2, 1
_BLOCK_STATUS, _BLOCK_PACKETS, _BLOCK_FIRST = 2, 3, 4  # 32-bit words of tpacket_block_desc
_NEXT, _SECONDS, _NANOSECONDS, _CAPTURED, _LENGTH = range(5)  # and of tpacket3_hdr
_MAC_AT, _HEADER_BYTES = 24, 48  # a sockaddr_ll follows the header
_STATUS_KERNEL, _STATUS_USER = 0, 1


class Ring:
    """Captures from the moment it is made. Raises ConfigError if it cannot.

    The kernel takes a frame's outer VLAN tag off, and it is left off: tags count in no record.
    """

    def __init__(self, interface: str, promiscuous: bool, only: str, buffer_bytes: int) -> None:
        self._interface, self._blocks = interface, buffer_bytes // BLOCK_BYTES
        with ExitStack() as unless_ready:
            try:
                ethernet = _is_ethernet(interface)
                kind = socket.SOCK_RAW if ethernet else socket.SOCK_DGRAM  # without the link's own header
                protocol = socket.htons(_ETH_P_ALL) if interface == ANY else 0  # 0 is nothing until `bind`
                self._socket = unless_ready.enter_context(socket.socket(socket.AF_PACKET, kind, protocol))
                bpf.attach(self._socket, interface, only)
                memory = self._map()
                if interface != ANY:
                    self._bind(promiscuous)
            except PermissionError:
                raise ConfigError(f"capturing on {interface} needs root or CAP_NET_RAW") from None
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", None) or error
                raise ConfigError(f"cannot capture on {interface}: {why}") from error
            unless_ready.pop_all()
        self._link = LINKTYPE_ETHERNET if ethernet else LINKTYPE_LINUX_SLL
        self._data = np.frombuffer(memory, np.uint8)  # unmapped when the last view of it goes
        self._words = self._data.view(np.uint32)
        self._status = self._words[_BLOCK_STATUS :: BLOCK_BYTES // 4]
        self._frames = np.empty(BATCH_BLOCKS * BLOCK_BYTES // _HEADER_BYTES, FRAME)
        self._first = self._end = 0  # the blocks that the last `read` gave out
        self._failure = 0
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        del self._data, self._words, self._status

    def read(self, seconds: float) -> Frames:
        """The frames that have arrived, or none after that long. The last frames come before an error."""
        self._status[self._first : self._end] = _STATUS_KERNEL
        self._first = self._end = self._end % self._blocks
        if not self._status[self._first] & _STATUS_USER:
            self._wait(seconds)
        most = min(self._first + min(BATCH_BLOCKS, self._blocks // 4), self._blocks)
        while self._end < most and self._status[self._end] & _STATUS_USER:
            self._end += 1
        count = _index(self._data, self._words, self._first, self._end, self._link, self._frames)
        return Frames(self._data, self._frames[:count])

    def newly_dropped(self) -> int:
        """How many packets found the ring full since the last call."""
        _, dropped, _ = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        return int(dropped)

    def _map(self) -> mmap.mmap:
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        request = struct.pack("7I", BLOCK_BYTES, self._blocks, BLOCK_BYTES, self._blocks, DELIVERY_MS, 0, 0)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, request)
        return mmap.mmap(self._socket.fileno(), self._blocks * BLOCK_BYTES)

    def _bind(self, promiscuous: bool) -> None:
        self._socket.bind((self._interface, _ETH_P_ALL))
        if failure := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(failure, os.strerror(failure))
        if promiscuous:
            request = struct.pack("iH10x", socket.if_nametoindex(self._interface), _MR_PROMISC)
            self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, request)

    def _wait(self, seconds: float) -> None:
        if self._failure:
            raise Fl5gError(f"cannot capture on {self._interface}: {os.strerror(self._failure)}")
        if any(events & select.POLLERR for _, events in self._poller.poll(1000 * seconds)):
            self._failure = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            time.sleep(DELIVERY_SECONDS)


def _is_ethernet(interface: str) -> bool:
    if interface == ANY:
        return False
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as probe:
        socket.if_nametoindex(interface)  # `bind` would cut a long name short, and find another interface
        probe.bind((interface, 0))
        return probe.getsockname()[3] in (_ARPHRD_ETHER, bpf.ARPHRD_LOOPBACK)


def prepare() -> None:
    """Compile or load the code now, so that no packet waits for it."""
    _index(np.empty(0, np.uint8), np.empty(0, np.uint32), 0, 0, 0, np.empty(0, FRAME))


@compiled
def _index(
    data: NDArray[np.uint8],
    words: NDArray[np.uint32],
    first: int,
    end: int,
    link: int,
    frames: NDArray[np.void],
) -> int:
    halves = words.view(np.uint16)
    added = _SLL_BYTES if link == LINKTYPE_LINUX_SLL else 0
    count = 0
    for block in range(first * BLOCK_BYTES, end * BLOCK_BYTES, BLOCK_BYTES):
        at = block + words[block // 4 + _BLOCK_FIRST]
        for _ in range(words[block // 4 + _BLOCK_PACKETS]):
            header, start = at // 4, at + halves[(at + _MAC_AT) // 2] - added
            if added:  # the kernel leaves room for this header, of which only the EtherType matters here
                for offset in range(_SLL_BYTES - 2):
                    data[start + offset] = 0
                data[start + _SLL_BYTES - 2] = data[at + _HEADER_BYTES + 2]
                data[start + _SLL_BYTES - 1] = data[at + _HEADER_BYTES + 3]
            frame = frames[count]
            frame["time"] = words[header + _SECONDS] * 1_000_000 + words[header + _NANOSECONDS] // 1000
            frame["start"] = start
            frame["captured"] = words[header + _CAPTURED] + added
            frame["length"] = words[header + _LENGTH] + added
            frame["link"] = link
            count += 1
            at += words[header + _NEXT]
    return count
