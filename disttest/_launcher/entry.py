"""The command's first code, which keeps a signal from killing it while it is being imported."""

from __future__ import annotations

import gc
import signal
import sys

from disttest._config import hash_seeds

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def main() -> int:
    # The new interpreter inherits the mask, and with it any signal that is waiting.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) - _STOP_SIGNALS
    hash_seeds.restart_with_first()
    gc.disable()  # Until torch is imported: all that is made before then stays.

    from disttest._launcher import guard
    from disttest._launcher.main import main as run

    code = guard.run_interruptibly(run, sys.argv[1:], mask)
    gc.freeze()  # Spares Python's shutdown its collections.
    return code
