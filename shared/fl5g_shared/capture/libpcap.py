"""Packets in batches from libpcap, which Argus needs too: from a pcap or pcapng stream, or an interface."""

import ctypes
import functools
import io
import os
import select
from collections.abc import Iterator
from contextlib import closing
from ctypes import POINTER, byref, c_char, c_char_p, c_size_t, c_ssize_t, c_uint, c_void_p

from fl5g_shared.capture.packets import Packets
from fl5g_shared.errors import ConfigError, Fl5gError, InputError

BATCH_PACKETS = 4096
READ_BYTES = 1 << 18
SNAP_BYTES = 320  # outer headers, and all that is kept of the inner packet
DELIVERY_MS = 50  # the longest that the kernel holds a packet back to fill a block
ERROR_BYTES = 256
PERMISSION_DENIED = -8
UNKNOWN_NETMASK = c_uint(0xFFFFFFFF)

_Read = ctypes.CFUNCTYPE(c_ssize_t, c_void_p, POINTER(c_char), c_size_t)


class _Pointer(c_void_p):
    """Unlike c_void_p, ctypes does not turn this into an int, which it would pass back as 32 bits."""


class _Cookie(ctypes.Structure):
    _fields_ = (("read", _Read), ("write", c_void_p), ("seek", c_void_p), ("close", c_void_p))


@functools.cache
def _library() -> ctypes.CDLL:
    """libpcap, and through it the C library."""
    from ctypes.util import find_library

    name = find_library("pcap")
    if name is None:
        raise Fl5gError("packets need libpcap and Argus: apt install argus-server argus-client")
    library = ctypes.CDLL(name)
    for maker in ("fopencookie", "open_memstream", "pcap_create", "pcap_fopen_offline"):
        getattr(library, maker).restype = _Pointer
    library.pcap_geterr.restype = library.pcap_statustostr.restype = c_char_p
    return library


class _Source:
    """An open libpcap handle. It dumps each batch into memory, so no Python runs for a single packet."""

    def __init__(self, handle: _Pointer) -> None:
        self._c, self._handle = _library(), handle
        self._buffer, self._size = _Pointer(), c_size_t()
        self._memory = self._c.open_memstream(byref(self._buffer), byref(self._size))

    def close(self) -> None:
        self._c.pcap_close(self._handle)
        self._c.fclose(self._memory)
        self._c.free(self._buffer)

    def error(self) -> str:
        return str(self._c.pcap_geterr(self._handle).decode(errors="replace"))

    def take(self) -> tuple[Packets, bool]:
        """The next packets, and whether a failure followed them."""
        self._c.rewind(self._memory)
        outcome = self._c.pcap_dispatch(self._handle, BATCH_PACKETS, self._c.pcap_dump, self._memory)
        self._c.fflush(self._memory)
        records = ctypes.string_at(self._buffer, self._size.value)
        return Packets.parse(records, self._c.pcap_datalink(self._handle)), outcome < 0


def read_packets(stream: io.BufferedIOBase) -> Iterator[Packets]:
    """All the packets of a capture. Damage is an error once the packets before it have been given."""
    failures: list[Exception] = []

    def read(_cookie: int, into: "ctypes._Pointer[c_char]", size: int) -> int:
        try:
            return stream.readinto1((c_char * size).from_address(ctypes.addressof(into.contents)))
        except Exception as failure:  # noqa: BLE001  (it cannot pass through C, so it is raised below)
            failures.append(failure)
            return -1

    c, cookie = _library(), _Cookie(_Read(read))
    buffer, why = ctypes.create_string_buffer(READ_BYTES), ctypes.create_string_buffer(ERROR_BYTES)
    file = c.fopencookie(None, b"r", cookie)
    c.setbuffer(file, buffer, c_size_t(READ_BYTES))
    if not (handle := c.pcap_fopen_offline(file, why)):
        c.fclose(file)
        raise failures[0] if failures else InputError(f"the capture is damaged: {why.value.decode()}")
    with closing(_Source(handle)) as source:
        count = 0
        while True:
            packets, failed = source.take()
            count += len(packets)
            if len(packets):
                yield packets
            if failed:
                unreadable = InputError(f"the capture cannot be read past packet {count}: {source.error()}")
                raise failures[0] if failures else unreadable
            if not len(packets):
                return


class Interface(_Source):
    """A live capture."""

    def __init__(self, name: str, promiscuous: bool, only: str, buffer_bytes: int) -> None:
        why = ctypes.create_string_buffer(ERROR_BYTES)
        if not (handle := _library().pcap_create(os.fsencode(name), why)):
            raise ConfigError(f"cannot capture on {name}: {why.value.decode(errors='replace')}")
        super().__init__(handle)
        self._name, self._dropped = name, 0
        try:
            self._activate(promiscuous, buffer_bytes)
            self._filter(only)
        except ConfigError:
            self.close()
            raise
        self._c.pcap_setnonblock(handle, 1, why)

    def _activate(self, promiscuous: bool, buffer_bytes: int) -> None:
        self._c.pcap_set_snaplen(self._handle, SNAP_BYTES)
        self._c.pcap_set_promisc(self._handle, promiscuous)
        self._c.pcap_set_timeout(self._handle, DELIVERY_MS)
        self._c.pcap_set_buffer_size(self._handle, buffer_bytes)
        if (outcome := self._c.pcap_activate(self._handle)) == PERMISSION_DENIED:
            raise ConfigError(f"capturing on {self._name} needs root or CAP_NET_RAW")
        if outcome < 0:
            raise ConfigError(f"cannot capture on {self._name}: {self._c.pcap_statustostr(outcome).decode()}")

    def _filter(self, only: str) -> None:
        """Even an empty filter is set, for it is what makes the kernel cut packets to SNAP_BYTES."""
        program = (c_void_p * 2)()
        failed = self._c.pcap_compile(self._handle, program, os.fsencode(only), 1, UNKNOWN_NETMASK)
        failed = failed or self._c.pcap_setfilter(self._handle, program)
        self._c.pcap_freecode(program)
        if failed:
            raise ConfigError(f"filter {only!r}: {self.error()}")

    def wait(self, seconds: float) -> Packets:
        """The packets that have arrived, or none after that long."""
        select.select([self._c.pcap_get_selectable_fd(self._handle)], [], [], seconds)
        packets, failed = self.take()
        if failed:
            raise Fl5gError(f"cannot capture on {self._name}: {self.error()}")
        return packets

    def newly_dropped(self) -> int:
        """How many packets found the kernel's buffer full since the last call."""
        counters = (c_uint * 3)()
        self._c.pcap_stats(self._handle, counters)
        before, self._dropped = self._dropped, counters[1]
        return (self._dropped - before) % (1 << 32)
