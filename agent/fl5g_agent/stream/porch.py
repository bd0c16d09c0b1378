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
from weakref import WeakSet

from fl5g_shared.capture.relay import queued_bytes

CHUNK_BYTES = 1 << 18

log = logging.getLogger(__name__)


class Porch:
    """Passes each connection to `listener` on to the Unix socket `inner`."""

    def __init__(self, listener: socket.socket, inner: str) -> None:
        self._listener, self._inner = listener, inner
        self._senders: WeakSet[socket.socket] = WeakSet()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._admit, name="porch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hang up on the senders, who then keep their flows. What they have sent still comes through."""
        self._closing.set()
        _hang_up(self._listener)
        self._thread.join()
        self._listener.close()
        for sender in self._senders:
            _hang_up(sender)

    def _admit(self) -> None:
        while True:
            try:
                sender, _ = self._listener.accept()
                self._senders.add(sender)
                threading.Thread(target=_escort, args=(sender, self._inner), daemon=True).start()
            except (OSError, RuntimeError) as error:  # closed, or out of descriptors or threads for now
                if self._closing.wait(1):
                    return
                log.error("cannot take a sender's connection: %s", error)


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
    _hang_up(sender)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _copy(source: socket.socket, target: socket.socket) -> None:
    chunk = memoryview(bytearray(CHUNK_BYTES))
    with suppress(ConnectionError):
        while size := source.recv_into(chunk):
            target.sendall(chunk[:size])
