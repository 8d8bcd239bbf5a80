"""Gives concurrent runs on one host disjoint GPUs.

A lease is a flock, which the kernel drops when its holder dies. The files are in /dev/shm, which
Bazel's sandboxes share although each has its own /tmp.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

from disttest._platform.infrastructure import InfrastructureFailure

FOLDER_VARIABLE = "DISTTEST_LEASE_DIR"
_RETRY_INTERVAL = 0.1


class LeaseError(InfrastructureFailure):
    """The reason why devices cannot be leased."""


class _Lock:
    """A file that one process at a time can hold."""

    def __init__(self, device: str, purpose: str) -> None:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or "/dev/shm")
        self._path = folder / f"disttest-{urllib.parse.quote(device, safe='')}.{purpose}"
        self._fd: int | None = None

    def try_to_take(self) -> bool:
        while self._fd is None:
            fd = self._open()
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            if os.fstat(fd).st_nlink:
                self._fd = fd
            else:  # Its last holder removed it after we had opened it.
                os.close(fd)
        return True

    def release(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):  # It may be another user's.
                self._path.unlink()
            os.close(self._fd)
            self._fd = None

    def _open(self) -> int:
        try:
            while True:
                # In a shared folder, O_CREAT is refused on a file that another user owns.
                with contextlib.suppress(FileNotFoundError):
                    return os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
                with contextlib.suppress(FileExistsError):
                    fd = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
                    os.fchmod(fd, 0o444)
                    return fd
        except OSError as error:
            raise LeaseError(
                f"cannot lock {self._path}: {error.strerror}. Set {FOLDER_VARIABLE} to a writable "
                "folder that all runs on this host share"
            ) from None


class Lease:
    """The sole use of some devices, until it is released."""

    def __init__(self, candidates: Sequence[str], count: int, waiting: Callable[[], None]) -> None:
        """Waits for `count` devices, calling `waiting` meanwhile, which may raise to give up.

        Only the holder of a device's turn may take the device, and turns are taken in one order.
        So two runs never each hold a part of what both need, and small runs cannot starve a large.
        """
        if count > len(candidates):
            raise LeaseError(f"cannot lease {count} GPUs out of {len(candidates)}", "gpu")
        turns = [_Lock(device, "turn") for device in sorted(candidates)]
        self._locks = {device: _Lock(device, "lease") for device in candidates}
        self.devices: list[str] = []
        try:
            for turn in turns:
                _retry(turn.try_to_take, waiting)
            _retry(lambda: self._gather(count), waiting)
        except BaseException:
            self.release()
            raise
        finally:
            for turn in reversed(turns):
                turn.release()

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release()

    def _gather(self, count: int) -> bool:
        for device, lock in self._locks.items():
            if len(self.devices) < count and device not in self.devices and lock.try_to_take():
                self.devices.append(device)
        return len(self.devices) == count


def _retry(attempt: Callable[[], bool], waiting: Callable[[], None]) -> None:
    # flock can wait for only one file, and not for "any two of these four".
    while not attempt():
        waiting()
        time.sleep(_RETRY_INTERVAL)
