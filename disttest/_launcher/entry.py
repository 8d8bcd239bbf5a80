"""The command's first code, which keeps a signal from killing it while it is being imported."""

from __future__ import annotations

import signal
import sys


def main() -> int:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    from disttest._launcher import guard
    from disttest._launcher.main import main as run

    return guard.run_interruptibly(run, sys.argv[1:], mask)
