"""Messages, and the file descriptors that go with them, over a Unix socket pair."""

from __future__ import annotations

import array
import collections
import contextlib
import os
import pickle
import socket
import struct
import threading
from collections.abc import Iterator, Sequence

_LENGTH = struct.Struct("<Q")
_WAITING = int(socket.MSG_CMSG_CLOEXEC)
_WITHOUT_WAITING = _WAITING | int(socket.MSG_DONTWAIT)
_READ_SIZE = 1 << 16
_FD_SPACE = socket.CMSG_SPACE(16 * array.array("i").itemsize)


class Channel:
    """One end of a connection between two processes of a run."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=fd)
        self._socket.settimeout(None)  # A test may have set a default timeout.
        self._send_lock = threading.RLock()
        self._buffer = bytearray()
        self._messages: collections.deque[object] = collections.deque()
        self._fds: list[int] = []
        self.at_end = False

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """One end, and the descriptor of the other."""
        near, far = socket.socketpair()
        return cls(near.detach()), far.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Closes the connection, even if a forked child holds this end too."""
        self.shut_down()
        self.close()

    def shut_down(self) -> None:
        """Ends the connection, and leaves the closing to the thread that reads it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """A dead peer is no error here: its parent reports the death, with the cause."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        frame = _LENGTH.pack(len(payload)) + payload
        with self._send_lock, contextlib.suppress(ConnectionError):
            sent = socket.send_fds(self._socket, [frame], fds) if fds else 0
            if sent < len(frame):
                self._socket.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> object | None:
        """Waits for the next message. None means that the peer has gone."""
        while not self._messages and not self.at_end:
            self._read(_WAITING)
        return self._messages.popleft() if self._messages else None

    def drain(self) -> Iterator[object]:
        """The messages that have arrived whole. Never waits, not even on a frozen sender."""
        try:
            while not self.at_end:
                self._read(_WITHOUT_WAITING)
        except BlockingIOError:
            pass
        while self._messages:
            yield self._messages.popleft()

    def take_fds(self, count: int) -> list[int]:
        """The descriptors that came with the message just received."""
        taken, self._fds = self._fds[:count], self._fds[count:]
        return taken

    def _read(self, flags: int) -> None:
        try:
            data, extras, _, _ = self._socket.recvmsg(_READ_SIZE, _FD_SPACE, flags)
        except ConnectionError:
            data, extras = b"", []
        for _, _, packed in extras:
            self._fds.extend(array.array("i", packed))
        self.at_end = not data
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            self._messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
