"""Sends a rank a signal so that its main thread does not run on before the handler has run."""

from __future__ import annotations

import ctypes
import os
import re
import signal
from pathlib import Path

from disttest._platform.processes import libc

_WITHOUT_HANDLER = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)
# torch supports versions of glibc that have no function for this system call.
_TGKILL = {"x86_64": 234, "aarch64": 131}.get(os.uname().machine)


def send(pid: int, number: int) -> None:
    """With `os.kill`, the signal would go to whichever thread of a stopped process wakes first."""
    if number in _WITHOUT_HANDLER or not _send_to_main_thread(pid, number):
        os.kill(pid, number)


def _send_to_main_thread(pid: int, number: int) -> bool:
    if _TGKILL is None or not _main_thread_can_take(pid, number):
        return False
    return bool(libc.syscall(*map(ctypes.c_long, (_TGKILL, pid, pid, number))) == 0)


def _main_thread_can_take(pid: int, number: int) -> bool:
    """Not if it has ended, blocks the signal, or sleeps in a driver."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return False
    blocked = re.search(rb"^State:\s+[RST].*^SigBlk:\s+(\w+)", status, re.MULTILINE | re.DOTALL)
    return blocked is not None and not int(blocked[1], 16) & 1 << (number - 1)
