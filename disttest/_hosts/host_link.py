"""Messages between the hosts of a job, over TCP. They are authenticated, but not encrypted.

Each side proves that it holds the job's key by signing the other's random challenge. Until then
only fixed amounts of plain bytes are read. Each later frame is signed with a key of its
connection and direction, and with its number, and is unpickled only if that holds.
"""

from __future__ import annotations

import collections
import contextlib
import hmac
import os
import pickle
import secrets
import select
import socket
import struct
import threading
from collections.abc import Iterator
from time import monotonic  # By name, or an ordinary test's mock would get the call.

LARGEST_MESSAGE = 128 * 2**20
SILENCE_LIMIT = 15.0
_HEARTBEAT_INTERVAL = 1.0
_HANDSHAKE_LIMIT = 5.0
_GREETING = b"disttest job 1\n"
_DIGEST = 32
_DENIAL = bytes(_DIGEST)
_HEADER = struct.Struct("<QI")


class WrongKey(ConnectionError):
    """The other side holds another key, or belongs to another job."""


def accept(connection: socket.socket, key: bytes, job: str) -> HostLink:
    deadline, own = monotonic() + _HANDSHAKE_LIMIT, secrets.token_bytes(_DIGEST)
    connection.sendall(_GREETING + own)
    answer = _read(connection, 2 * _DIGEST, deadline)
    secret = _sign(key, own, answer[:_DIGEST], job.encode())
    if not hmac.compare_digest(answer[_DIGEST:], _sign(secret, b"joining")):
        connection.sendall(_DENIAL)
        raise WrongKey
    connection.sendall(_sign(secret, b"accepting"))
    return HostLink(connection, _sign(secret, b"from first"), _sign(secret, b"to first"))


def join(connection: socket.socket, key: bytes, job: str) -> HostLink:
    deadline, own = monotonic() + _HANDSHAKE_LIMIT, secrets.token_bytes(_DIGEST)
    greeting = _read(connection, len(_GREETING) + _DIGEST, deadline)
    if not greeting.startswith(_GREETING):
        raise ConnectionError("another program listens there")
    secret = _sign(key, greeting[-_DIGEST:], own, job.encode())
    connection.sendall(own + _sign(secret, b"joining"))
    if not hmac.compare_digest(_read(connection, _DIGEST, deadline), _sign(secret, b"accepting")):
        raise WrongKey
    return HostLink(connection, _sign(secret, b"to first"), _sign(secret, b"from first"))


class HostLink:
    """One end of a connection. A thread reads it and sends heartbeats, whatever else goes on."""

    def __init__(self, connection: socket.socket, sending_key: bytes, reading_key: bytes) -> None:
        self.loss: str | None = None
        """Why nothing more will come. What came before is still to be drained."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(SILENCE_LIMIT)
        self._socket = connection
        self._sending_key, self._reading_key = sending_key, reading_key
        self._sent = 0
        self._send_lock = threading.Lock()
        self._next_heartbeat = 0.0
        self._payloads: collections.deque[bytes] = collections.deque()
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._reader = threading.Thread(target=self._read_all, name="disttest link", daemon=True)
        self._reader.start()

    def fileno(self) -> int:
        """What becomes readable when there is a message, or the link is lost."""
        return self._wake_read

    def send(self, message: object) -> None:
        """A failure shows as the link's loss."""
        payload = pickle.dumps(message, 5)
        if len(payload) > LARGEST_MESSAGE:
            self._lose(f"a message of {len(payload)} bytes was too large to send")
            return
        with self._send_lock:
            self._send_frame(payload)

    def drain(self) -> Iterator[object]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_read, 1 << 16)
        while self._payloads:
            yield pickle.loads(self._payloads.popleft())

    def wait(self, seconds: float) -> None:
        """Until there is something to drain, or the link is lost."""
        if not self._payloads and self.loss is None:
            _is_ready(self._wake_read, select.POLLIN, seconds)

    def close(self) -> None:
        self._lose("the link was closed")
        self._reader.join()
        self._socket.close()
        os.close(self._wake_read)
        os.close(self._wake_write)

    def _send_frame(self, payload: bytes) -> None:
        header = _HEADER.pack(self._sent, len(payload))
        self._sent += 1
        key = self._sending_key
        rest = memoryview(header + _sign(key, header) + payload + _sign(key, header, payload))
        try:
            while rest and self.loss is None:  # Not sendall, whose timeout is for the whole.
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
        except TimeoutError:
            self._lose(f"it took nothing in for {SILENCE_LIMIT:g} s")
        except OSError:
            pass  # The reader learns why, after it has read what is left.

    def _read_all(self) -> None:
        try:
            for number in range(2**63):
                header = self._take(_HEADER.size)
                self._verify(header)
                given_number, length = _HEADER.unpack(header)
                if given_number != number or length > LARGEST_MESSAGE:
                    raise ConnectionError("a message was out of order or too large")
                self._verify(header, payload := self._take(length))
                if payload:
                    self._payloads.append(payload)
                    self._wake()
        except OSError as error:
            self._lose(error.strerror or str(error))

    def _verify(self, *parts: bytes) -> None:
        if not hmac.compare_digest(self._take(_DIGEST), _sign(self._reading_key, *parts)):
            raise ConnectionError("a message failed its authentication")

    def _take(self, count: int) -> bytes:
        data, silent_rounds = bytearray(), 0
        while len(data) < count:
            self._beat()
            # Rounds and not the clock, so that time spent suspended does not count.
            if not _is_ready(self._socket.fileno(), select.POLLIN, _HEARTBEAT_INTERVAL):
                if (silent_rounds := silent_rounds + 1) * _HEARTBEAT_INTERVAL >= SILENCE_LIMIT:
                    raise ConnectionError(f"nothing was heard from it for {SILENCE_LIMIT:g} s")
            elif chunk := self._socket.recv(min(count - len(data), 1 << 20)):
                data += chunk
                silent_rounds = 0
            else:
                raise ConnectionError("its connection was closed")
        return bytes(data)

    def _beat(self) -> None:
        """Never waits, or both ends could be stuck in sending with neither reading."""
        if monotonic() >= self._next_heartbeat and self._send_lock.acquire(blocking=False):
            try:
                if _is_ready(self._socket.fileno(), select.POLLOUT, 0):
                    self._next_heartbeat = monotonic() + _HEARTBEAT_INTERVAL / 2
                    self._send_frame(b"")
            finally:
                self._send_lock.release()

    def _lose(self, reason: str) -> None:
        self.loss = self.loss or reason
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"!")


def _sign(key: bytes, *parts: bytes) -> bytes:
    signature = hmac.new(key, digestmod="sha256")
    for part in parts:
        signature.update(part)
    return signature.digest()


def _is_ready(fd: int, readiness: int, seconds: float) -> bool:
    waiter = select.poll()
    waiter.register(fd, readiness)
    return bool(waiter.poll(seconds * 1000))


def _read(connection: socket.socket, count: int, deadline: float) -> bytes:
    data = b""
    while len(data) < count:
        connection.settimeout(max(deadline - monotonic(), 0.001))
        if not (chunk := connection.recv(count - len(data))):
            raise ConnectionError("the connection was closed")
        data += chunk
    return data
