"""Keeping a sender's connection open until ZeroMQ has read all of it.

When a sender on a Unix socket hangs up while the receiver's queue is full, libzmq throws away what is still
in the kernel, though the sender saw it flushed. A longer queue would make that rarer, at a cost in memory
that grows with the size of messages. So senders connect here, and their bytes are passed on unread.
"""

import logging
import socket
import termios
import threading
import time
from contextlib import suppress

from fl5g_shared.relay import queued_bytes

CHUNK_BYTES = 1 << 18

log = logging.getLogger(__name__)


def keep_porch(listener: socket.socket, inner: str) -> None:
    """Pass each connection on to the Unix socket `inner`, for as long as the process lasts."""

    def admit() -> None:
        while True:
            try:
                threading.Thread(target=_escort, args=(listener.accept()[0], inner), daemon=True).start()
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                log.error("cannot take a sender's connection: %s", error)
                time.sleep(1)

    threading.Thread(target=admit, name="porch", daemon=True).start()


def _escort(sender: socket.socket, inner: str) -> None:
    with sender, socket.socket(socket.AF_UNIX) as receiver, suppress(OSError):
        receiver.connect(inner)
        replies = threading.Thread(target=_reply, args=(receiver, sender), daemon=True)
        replies.start()
        _copy(sender, receiver)
        while queued_bytes(receiver.fileno(), termios.TIOCOUTQ):
            time.sleep(0.005)
        receiver.shutdown(socket.SHUT_RDWR)
        replies.join()


def _reply(receiver: socket.socket, sender: socket.socket) -> None:
    _copy(receiver, sender)
    with suppress(OSError):
        sender.shutdown(socket.SHUT_RDWR)


def _copy(source: socket.socket, target: socket.socket) -> None:
    chunk = memoryview(bytearray(CHUNK_BYTES))
    with suppress(ConnectionError):
        while size := source.recv_into(chunk):
            target.sendall(chunk[:size])
