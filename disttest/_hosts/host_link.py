"""Messages between two processes of a job, over a TLS connection."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import select
import socket
import ssl
import threading
from collections.abc import Iterator
from time import monotonic  # By name, or an ordinary test's mock would get the call.

from disttest._platform import descriptors

SILENCE_LIMIT = 15.0
_HEARTBEAT_INTERVAL = 1.0
_HEADER_SIZE = 8
_TLS_RECORD_SIZE = 2**14


class HostLink:
    """One end of a connection. A thread reads it and sends heartbeats, whatever else goes on."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.loss: str | None = None
        """Why nothing more will come. What came before is still to be drained."""
        self.own_address: str = connection.getsockname()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self._socket = connection
        self._tls_lock = threading.Lock()  # OpenSSL lets one thread at a time use a connection.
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
            descriptors.readable([self._wake_read], seconds)

    def close(self) -> None:
        self._lose("the link was closed")
        self._reader.join()
        self._socket.close()
        os.close(self._wake_read)
        os.close(self._wake_write)

    def _send_frame(self, payload: bytes) -> None:
        rest = memoryview(len(payload).to_bytes(_HEADER_SIZE) + payload)
        while rest and self.loss is None:
            try:
                with self._tls_lock:
                    rest = rest[self._socket.send(rest) :]
            except ssl.SSLWantWriteError:
                if not self._is_writable(SILENCE_LIMIT):
                    self._lose(f"it took nothing in for {SILENCE_LIMIT:g} s")
            except OSError:
                return  # The reader learns why, after it has read what is left.

    def _read_all(self) -> None:
        try:
            while True:
                if payload := self._take(int.from_bytes(self._take(_HEADER_SIZE))):
                    self._payloads.append(payload)
                    self._wake()
        except (ConnectionError, ssl.SSLEOFError):  # Which of them depends on what was under way.
            self._lose("its connection was closed")
        except OSError as error:
            self._lose(error.strerror or str(error))

    def _take(self, count: int) -> bytes:
        data, silent_rounds = bytearray(), 0
        while len(data) < count:
            self._beat()
            try:
                with self._tls_lock:
                    chunk = self._socket.recv(min(count - len(data), _TLS_RECORD_SIZE))
            except ssl.SSLWantReadError:
                # Rounds and not the clock, so that time spent suspended does not count.
                is_heard = descriptors.readable([self._socket.fileno()], _HEARTBEAT_INTERVAL)
                silent_rounds = 0 if is_heard else silent_rounds + 1
                if silent_rounds * _HEARTBEAT_INTERVAL < SILENCE_LIMIT:
                    continue
                raise TimeoutError(f"nothing was heard from it for {SILENCE_LIMIT:g} s") from None
            if not chunk:
                raise ConnectionError
            data += chunk
        return bytes(data)

    def _beat(self) -> None:
        """Never waits, or both ends could be stuck in sending with neither reading."""
        if monotonic() >= self._next_heartbeat and self._send_lock.acquire(blocking=False):
            try:
                if self._is_writable(0):
                    self._next_heartbeat = monotonic() + _HEARTBEAT_INTERVAL / 2
                    self._send_frame(b"")
            finally:
                self._send_lock.release()

    def _is_writable(self, seconds: float) -> bool:
        waiter = select.poll()
        waiter.register(self._socket, select.POLLOUT)
        return bool(waiter.poll(seconds * 1000))

    def _lose(self, reason: str) -> None:
        self.loss = self.loss or reason
        with contextlib.suppress(OSError):
            # SSLSocket's own would first turn TLS off, under the other thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"!")
