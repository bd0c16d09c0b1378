"""What counters are defined by: the parts of their keys, and the flags of a flow."""

# The parts of a key. A scope is a set of them, as bits. CHANNEL also tells one origin from another.
CHANNEL, SOURCE, VICTIM, SUBNET, PORT, SOURCE_PORT = range(PARTS := 6)
SCOPES = {
    name: sum(1 << part for part in (CHANNEL, *parts))
    for name, parts in {
        "pair_port": (SOURCE, VICTIM, PORT),
        "pair": (SOURCE, VICTIM),
        "subnet_port": (SUBNET, PORT),
        "source_subnet": (SOURCE, SUBNET),
        "source_port": (SOURCE, PORT),
        "service": (VICTIM, PORT),
        "source": (SOURCE,),
        "victim": (VICTIM,),
        "subnet": (SUBNET,),
    }.items()
}

# What a flow is. A rule never sees these: docs/detection.md describes the counters made of them.
FAILED = 1 << 0  # no conversation came of it: unanswered, refused or half open; also any ping
CONVERSED = 1 << 1
REACHED = 1 << 2  # a conversation, or an answered ping
PROBE = 1 << 3  # a first record of a few small packets, answered or not
REPLY = 1 << 4  # looks like an answer whose question is not in the same record
REFLECTED = 1 << 5  # a reply of the sort that reflection floods are made of
SYN_ACK = 1 << 6
SERVED = 1 << 7  # a new TCP connection that got data back, or was closed at once
HELD = 1 << 8  # a TCP connection that stays open and carries next to nothing
TRICKLE = 1 << 9  # the client sent a little, which the server only acknowledged
LATER = 1 << 10  # not the flow's first record
SMALL = 1 << 11  # small packets
MIDSTREAM = 1 << 12  # established TCP, perhaps seen in one direction only
FLAGGED = 1 << 13  # its verdict is a flood
CLIENT = 1 << 14  # sent as real clients send: an operating system's SYN or error, or a log report
MEDIA = 1 << 15  # large datagrams to a port that no well-known service has
STREAM = 1 << 16  # QUIC, a tunnel or a speed test, of which one direction may be all that is seen
REQUESTS = 1 << 17  # small datagrams that got small answers
CONTROL = 1 << 18  # PFCP or GTP-C
LOGIN = 1 << 19  # a short conversation with a service that asks for a password
TINY = 1 << 20  # a few bytes each way, as in a poll
HIGH_PORT = 1 << 21
TRACEROUTE = 1 << 22
WEB = 1 << 23
DNS = 1 << 24
LOOPBACK = 1 << 25
PING = 1 << 26
TUNNELLED = 1 << 27  # it came out of a GTP-U tunnel
CORE = 1 << 28  # GTP-U, GTP-C or PFCP
TCP = 1 << 48
# From what came before it.
RETRY = 1 << 29  # a real client that tries again after a wait
KNOWN = 1 << 30  # its source has had a conversation with some host
PEER = 1 << 31  # its two hosts have had a conversation
INVITED = 1 << 32  # media between such hosts
ALIKE = 1 << 33  # about the size of its source's last connection to this service
REGULAR = 1 << 34  # and as long after it as that was after the one before
BUSY = 1 << 35  # its source keeps connecting to this service
COPY = 1 << 36  # seen before: a looped file, or two sensors on one link
SCANNED = 1 << 37  # belongs to a port scan that is already an incident
SWEPT = 1 << 38  # or to a host sweep
# Without addresses there is only the verdict. Two classes leave few records.
ATTACK_VERDICT = 1 << 39
SYN_VERDICT = 1 << 40
ICMP_VERDICT = 1 << 41
# From tunnels and the operator's networks.
UPLINK = 1 << 42
DOWNLINK = 1 << 43
FORGED = 1 << 44  # its source address is not its tunnel's own
FORGERY = 1 << 45  # a second record of such a flow, as the first may belong to a flood or a scan
FROM_SUBSCRIBER = 1 << 46
TO_SUBSCRIBER = 1 << 47
WINDOWED = 1 << 56  # it is in a host window
CLAIMED = 1 << 57  # by an open incident
