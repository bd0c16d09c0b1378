"""The program with which the kernel chooses packets and cuts them short. Only a filter needs libpcap."""

import ctypes
import os
import socket
import struct
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_uint, c_void_p

from fl5g_shared.errors import ConfigError
from fl5g_shared.meter.headers import IPV4, IPV6, PFCP_PORT, UDP

SNAP_BYTES = 384  # the headers of a mirror, a tunnel and the packet inside
PFCP_SNAP_BYTES = 4096
ARPHRD_LOOPBACK = 772

_SO_ATTACH_FILTER = _SO_GET_FILTER = 26
_MAX_INSTRUCTIONS = 4096
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_PACKET_TYPE, _HARDWARE_TYPE = 0xFFFFF004, 0xFFFFF01C
_UNKNOWN_NETMASK = c_uint(0xFFFFFFFF)
_instruction = struct.Struct("HBBI")

# Loopback shows each packet as it leaves and again as it arrives.
_SKIP_LOOPBACK_COPY = (
    (_LOAD, 0, 0, _HARDWARE_TYPE),
    (_JUMP_IF_EQUAL, 0, 3, ARPHRD_LOOPBACK),
    (_LOAD, 0, 0, _PACKET_TYPE),
    (_JUMP_IF_EQUAL, 0, 1, socket.PACKET_OUTGOING),
    (_RETURN, 0, 0, 0),
)

_LOAD_HALF, _LOAD_BYTE, _LOAD_LENGTH, _JUMP, _JUMP_IF_OVER = 0x28, 0x30, 0x80, 0x05, 0x25
_ETHERTYPE, _IP_HEADER = 0xFFFFF000, 0xFFF00000
# PFCP is kept whole where UDP follows a plain IP header. The length comes first, as a load past the end
# would drop the packet.
_CUT = (
    (_LOAD_LENGTH, 0, 0, 0),
    (_JUMP_IF_OVER, 0, 15, SNAP_BYTES),
    (_LOAD, 0, 0, _ETHERTYPE),
    (_JUMP_IF_EQUAL, 0, 6, IPV4),
    (_LOAD_BYTE, 0, 0, _IP_HEADER + 9),
    (_JUMP_IF_EQUAL, 0, 11, UDP),
    (_LOAD_HALF, 0, 0, _IP_HEADER + 20),
    (_JUMP_IF_EQUAL, 10, 0, PFCP_PORT),
    (_LOAD_HALF, 0, 0, _IP_HEADER + 22),
    (_JUMP_IF_EQUAL, 8, 7, PFCP_PORT),
    (_JUMP_IF_EQUAL, 0, 6, IPV6),
    (_LOAD_BYTE, 0, 0, _IP_HEADER + 6),
    (_JUMP_IF_EQUAL, 0, 4, UDP),
    (_LOAD_HALF, 0, 0, _IP_HEADER + 40),
    (_JUMP_IF_EQUAL, 3, 0, PFCP_PORT),
    (_LOAD_HALF, 0, 0, _IP_HEADER + 42),
    (_JUMP_IF_EQUAL, 1, 0, PFCP_PORT),
    (_RETURN, 0, 0, SNAP_BYTES),
    (_RETURN, 0, 0, PFCP_SNAP_BYTES),
)


def attach(capture: socket.socket, interface: str, only: str) -> None:
    """`only` is a filter as in tcpdump, or empty."""
    chosen = list(_instruction.iter_unpack(_compile(interface, only))) if only else []
    for at, (code, _, _, length) in enumerate(chosen):
        if code == _RETURN and length:
            chosen[at] = _JUMP, 0, 0, len(chosen) - at - 1  # to _CUT
    program = b"".join(_instruction.pack(*step) for step in (*_SKIP_LOOPBACK_COPY, *chosen, *_CUT))
    buffer = ctypes.create_string_buffer(program)
    reference = struct.pack("HP", len(program) // _instruction.size, ctypes.addressof(buffer))
    capture.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)


def libpcap() -> ctypes.CDLL:
    from ctypes.util import find_library

    if (name := find_library("pcap")) is None:
        raise ConfigError("a filter needs libpcap: apt install libpcap0.8")
    library = ctypes.CDLL(name)
    library.pcap_open_live.restype, library.pcap_geterr.restype = c_void_p, c_char_p
    return library


def _compile(interface: str, only: str) -> bytes:
    """The program is read back from a capture of libpcap's own.

    Only there does libpcap adapt it to VLAN tags that the kernel took off, and to links without a header.
    """
    pcap, why = libpcap(), ctypes.create_string_buffer(256)
    if not (handle := c_void_p(pcap.pcap_open_live(os.fsencode(interface), SNAP_BYTES, 0, 1000, why))):
        raise ConfigError(f"cannot capture on {interface}: {why.value.decode(errors='replace')}")
    with ExitStack() as cleanup:
        cleanup.callback(pcap.pcap_close, handle)
        source = (c_void_p * 2)()
        cleanup.callback(pcap.pcap_freecode, source)
        failed = pcap.pcap_compile(handle, source, os.fsencode(only), 1, _UNKNOWN_NETMASK)
        if failed or pcap.pcap_setfilter(handle, source):
            raise ConfigError(f"filter {only!r}: {pcap.pcap_geterr(handle).decode(errors='replace')}")
        program, count = (
            ctypes.create_string_buffer(_MAX_INSTRUCTIONS * _instruction.size),
            c_uint(_MAX_INSTRUCTIONS),
        )
        if (
            pcap.getsockopt(
                pcap.pcap_fileno(handle), socket.SOL_SOCKET, _SO_GET_FILTER, program, byref(count)
            )
            or not count
        ):
            raise ConfigError(f"filter {only!r}: the kernel cannot run it on {interface}; make it simpler")
        return program.raw[: count.value * _instruction.size]
