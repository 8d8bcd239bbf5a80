"""Gives concurrent runs on one host disjoint GPUs.

A lease is a flock, which the kernel drops when its holder dies. The files are in /dev/shm, which
Bazel's sandboxes share although each has its own /tmp.
"""

from __future__ import annotations

import contextlib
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
    """A lock file that any user can take, and that is removed on release."""

    def __init__(self, device: str, purpose: str) -> None:
        from filelock import FileLock

        folder = Path(os.environ.get(FOLDER_VARIABLE) or "/dev/shm")
        self._path = folder / f"disttest-{urllib.parse.quote(device, safe='')}.{purpose}"
        self._lock = FileLock(self._path, blocking=False, mode=0o666, thread_local=False)

    def try_to_take(self) -> bool:
        try:
            self._lock.acquire()
        except TimeoutError:
            return False
        except OSError as error:
            raise LeaseError(
                f"cannot lock {self._path}: {error.strerror}. Set {FOLDER_VARIABLE} to a writable "
                "folder that all runs on this host share"
            ) from None
        return True

    def release(self) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):  # It may be another user's.
                self._path.unlink()
            self._lock.release(force=True)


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
