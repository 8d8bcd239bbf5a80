"""Tells in which folders something has happened, by way of the watchfiles package."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection

_QUIET_MS = 10
_LONGEST_BURST_MS = 200


class FileEvents:
    """A thread that watches some folders, but not their subfolders."""

    def __init__(self, wake: int) -> None:
        """A byte is written to `wake` whenever there is something to take."""
        self._wake = wake
        self._folders: frozenset[str] = frozenset()
        self._touched: set[str] = set()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def watch(self, folders: Collection[str]) -> None:
        """In place of the earlier ones."""
        if self._folders == (wanted := frozenset(folders)):
            return
        self._stop.set()
        self._folders, self._stop = wanted, threading.Event()
        thread = threading.Thread(target=self._listen, args=(wanted, self._stop), daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def take(self) -> set[str]:
        with self._lock:
            touched, self._touched = self._touched, set()
        return touched

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _listen(self, folders: frozenset[str], stop: threading.Event) -> None:
        must_poll = None
        while not stop.is_set() and (existing := set(filter(os.path.isdir, folders))):
            try:
                self._relay(existing, stop, must_poll)
            except FileNotFoundError:  # One has gone since it was looked at.
                stop.wait(_QUIET_MS / 1000)
            except (OSError, RuntimeError):  # The system's limit on watches has been reached.
                must_poll = True
                stop.wait(_LONGEST_BURST_MS / 1000)
        self._report(folders)

    def _relay(self, folders: set[str], stop: threading.Event, must_poll: bool | None) -> None:
        """Returns if a folder is removed or replaced, since its watch then ends."""
        import watchfiles

        batches = watchfiles.watch(
            *folders,
            watch_filter=None,
            debounce=_LONGEST_BURST_MS,
            step=_QUIET_MS,
            stop_event=stop,
            rust_timeout=10 * _QUIET_MS,
            yield_on_timeout=True,
            recursive=False,
            force_polling=must_poll,
            ignore_permission_denied=True,
        )
        with contextlib.closing(batches):
            for number, batch in enumerate(batches):
                # Anything may have happened before the watch was in place.
                touched = folders if number == 0 else {os.path.dirname(path) for _, path in batch}
                self._report(touched)
                renewed = (path for change, path in batch if change.name != "modified")
                if not self._folders.isdisjoint(renewed):
                    return

    def _report(self, folders: Collection[str]) -> None:
        if folders:
            with self._lock:
                self._touched.update(folders)
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b"\0")
