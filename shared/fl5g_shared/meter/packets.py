"""What the meter's stages hand to each other: captured frames, and then the headers found in them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FRAME = np.dtype(
    [
        ("time", np.int64),  # microseconds since 1970
        ("start", np.int64),  # in `Frames.data`
        ("captured", np.int32),
        ("length", np.int32),  # on the wire
        ("link", np.int32),  # the LINKTYPE_ number
    ],
    align=True,
)

# An address is two big-endian halves of an IPv6 address, and an IPv4 one is in its mapped form.
PACKET = np.dtype(
    [
        ("time", np.int64),
        ("src_high", np.uint64),
        ("src_low", np.uint64),
        ("dst_high", np.uint64),
        ("dst_low", np.uint64),
        ("size", np.uint32),  # of the IP packet in a plain Ethernet frame
        ("payload", np.uint32),  # bytes after the transport header
        ("seq", np.uint32),  # TCP's; or ICMP's identifier and sequence number; or ESP's SPI
        ("ack", np.uint32),  # or the port that ICMP calls unreachable
        ("sport", np.uint16),  # or ICMP's type
        ("dport", np.uint16),  # or ICMP's code
        ("window", np.uint16),
        ("ip_id", np.uint16),
        ("proto", np.uint8),
        ("ttl", np.uint8),
        ("tos", np.uint8),
        ("tcp_flags", np.uint8),
        ("window_scale", np.int8),  # -1 without that option
        ("fragment", np.uint8),  # 0, FIRST_FRAGMENT or LATER_FRAGMENT
        ("qfi", np.int8),  # -1 if the tunnel does not say
        ("direction", np.uint8),  # NO_TUNNEL, and then the fields below mean nothing, or one of the others
        ("teid", np.uint32),
        ("outer_src_high", np.uint64),
        ("outer_src_low", np.uint64),
        ("outer_dst_high", np.uint64),
        ("outer_dst_low", np.uint64),
    ],
    align=True,
)

FIRST_FRAGMENT, LATER_FRAGMENT = 1, 2
NO_TUNNEL, UPLINK, DOWNLINK, UNKNOWN_DIRECTION = range(4)


class Frames(NamedTuple):
    """Valid until the next are read: `data` may be the kernel's ring, or a buffer that is used again."""

    data: NDArray[np.uint8]
    frames: NDArray[np.void]  # of FRAME
