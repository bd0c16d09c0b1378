"""PFCP's session messages (3GPP TS 29.244). The bytes are hostile: work is linear, and nesting is fixed."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from socket import AF_INET, AF_INET6, inet_ntop

from fl5g_shared.sessions.events import MAX_NAME

ESTABLISHMENT, MODIFICATION, DELETION = 50, 52, 54  # requests; a response is one more
ACCEPTED = 1

_CREATE_PDR, _PDI, _CREATE_FAR, _FORWARDING, _CREATED_PDR = 1, 2, 3, 4, 8
_UPDATE_PDR, _UPDATE_FAR, _UPDATE_FORWARDING, _REMOVE_PDR, _REMOVE_FAR, _UPDATED_PDR = 9, 10, 11, 15, 16, 256
_CAUSE, _F_TEID, _PDR_ID, _F_SEID, _OUTER_HEADER, _UE_ADDRESS, _FAR_ID = 19, 21, 56, 57, 84, 93, 108
_USER_ID, _DNN = 141, 159
_PDRS = (_CREATE_PDR, _CREATED_PDR, _UPDATE_PDR, _UPDATED_PDR, _REMOVE_PDR)
_FARS = (_CREATE_FAR, _UPDATE_FAR, _REMOVE_FAR)
_HEADER, _ELEMENT = struct.Struct(">BBHQI"), struct.Struct(">HH")
_FOLLOW_ON = 0x04
_NAME = re.compile(rb"[!-~]{1,%d}" % MAX_NAME)

End = tuple[int, tuple[str, ...]]  # a TEID and the receiver's addresses
_NO_END: End = (0, ())


@dataclass(slots=True)
class Message:
    kind: int
    seid: int  # the receiver's
    sequence: int
    whole: bool  # or the capture cut it short
    own_seid: int | None = None
    cause: int | None = None
    subscriber: str = ""
    dnn: str = ""
    addresses: list[str] = field(default_factory=list)  # the handset's
    rules: dict[int, End] = field(default_factory=dict)  # numbered as in an Event


def parse(datagram: bytes) -> Iterator[Message]:
    """The session messages in a datagram. An element that is cut short or malformed is left out."""
    at = 0
    while at + _HEADER.size <= len(datagram):
        flags, kind, length, seid, sequence = _HEADER.unpack_from(datagram, at)
        end = at + 4 + length
        if flags & 0xE1 != 0x21 or end < at + _HEADER.size:  # version 1, with a SEID
            return
        if ESTABLISHMENT <= kind <= DELETION + 1:
            message = Message(kind, seid, sequence >> 8, end <= len(datagram))
            _read(datagram[at + _HEADER.size : end], message)
            yield message
        if not flags & _FOLLOW_ON:
            return
        at = end


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    at, size = 0, len(data)
    while at + 4 <= size:
        kind, length = _ELEMENT.unpack_from(data, at)
        at += 4 + length
        if length and at <= size:
            yield kind, data[at - length : at]


def _read(body: bytes, message: Message) -> None:
    for kind, value in _elements(body):
        if kind in _PDRS or kind in _FARS:
            _read_rule(kind, value, message)
        elif kind == _CAUSE:
            message.cause = value[0]
        elif kind == _F_SEID and len(value) >= 9:
            message.own_seid = int.from_bytes(value[1:9])
        elif kind == _USER_ID:
            message.subscriber = _subscriber(value)
        elif kind == _DNN:
            message.dnn = _dnn(value)


def _read_rule(kind: int, group: bytes, message: Message) -> None:
    fields = list(_elements(group))
    nested = (value for name, value in fields if name in (_PDI, _FORWARDING, _UPDATE_FORWARDING))
    sends, number = kind in _FARS, None
    end = _NO_END if kind in (_REMOVE_PDR, _REMOVE_FAR) else None
    for name, value in [*fields, *_elements(next(nested, b""))]:
        if name == (_FAR_ID if sends else _PDR_ID):
            number = 2 * int.from_bytes(value[:4]) + sends
        elif name == _F_TEID and not sends:  # with the CHOOSE flag, the response has it
            end = _NO_END if value[0] & 4 else _end(value[1:], value[0])
        elif name == _OUTER_HEADER and sends:
            end = _end(value[2:], value[0])
        elif name == _UE_ADDRESS:
            flags = value[0]
            message.addresses += _addresses(value[1:], flags & 0x12 == 2, flags & 0x21 == 1)
    if number is not None and end is not None:
        message.rules[number] = end


def _end(data: bytes, flags: int) -> End:
    addresses = _addresses(data[4:], bool(flags & 1), bool(flags & 2))
    return (int.from_bytes(data[:4]), addresses) if addresses else _NO_END


def _addresses(data: bytes, ipv4: bool, ipv6: bool) -> tuple[str, ...]:
    if len(data) < 4 * ipv4 + 16 * ipv6:
        return ()
    first = (inet_ntop(AF_INET, data[:4]),) if ipv4 else ()
    return (*first, inet_ntop(AF_INET6, data[4 * ipv4 :][:16])) if ipv6 else first


def _subscriber(user_id: bytes) -> str:
    """The IMSI's digits, or else the SUPI."""
    fields, at = {}, 1
    for name in range(5):  # IMSI, IMEI, MSISDN, NAI and SUPI, each with a flag and a length
        if user_id[0] >> name & 1:
            if at >= len(user_id) or at + 1 + user_id[at] > len(user_id):
                break
            fields[name], at = user_id[at + 1 : at + 1 + user_id[at]], at + 1 + user_id[at]
    imsi = fields.get(0, b"")[::-1].hex()[::-1].rstrip("f")  # the low half of each byte comes first
    return imsi if imsi.isdigit() and len(imsi) <= 15 else _text(fields.get(4, b"")).removeprefix("imsi-")


def _dnn(data: bytes) -> str:
    """Labels as in DNS, though some cores send plain text."""
    labels, at = [], 0
    while at < len(data):
        labels.append(data[at + 1 : at + 1 + data[at]])
        at += 1 + data[at]
    return _text(b".".join(labels) if at == len(data) else data)


def _text(data: bytes) -> str:
    return data.decode() if _NAME.fullmatch(data) else ""
