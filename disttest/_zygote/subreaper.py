"""The signals of a process that forks others, and stays to clean up after them."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

from disttest._platform import descriptors, processes
from disttest._protocol.channel import Channel

# Bazel and terminals signal the whole group.
_OUTLIVED_SIGNALS = (*processes.STOP_SIGNALS, signal.SIGQUIT)


class Subreaper:
    """Makes this process adopt orphans, outlive the group's signals and wake when a child ends."""

    def __init__(self) -> None:
        processes.adopt_orphans()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in (*_OUTLIVED_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def wait(self, channels: Iterable[Channel]) -> list[tuple[int, int]]:
        """Waits for a message or a signal. Returns the id and exit code of each ended child."""
        descriptors.readable([*(each.fileno() for each in channels), self._wake_read], None)
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_read, 4096)
        return list(processes.reap())

    def leave(self) -> None:
        """For a new child."""
        signal.set_wakeup_fd(-1)
        os.close(self._wake_read)
        os.close(self._wake_write)


def restore_signals() -> None:
    """For a child that is to run the user's code."""
    for number in (*_OUTLIVED_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
