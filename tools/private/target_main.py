"""The main program of every dist_py_test target."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from disttest._launcher.main import main


def _group_of_bazel_s_script() -> int:
    leader = Path(f"/proc/{os.getpgrp()}/stat").read_bytes()
    return os.getpgid(int(leader.rpartition(b")")[2].split()[1]))


def _bazel_holds_the_terminal() -> bool:
    """False under `bazel test`, and where the user sent `bazel run` to the background."""
    try:
        return os.getpgrp() != os.tcgetpgrp(0) == _group_of_bazel_s_script()
    except OSError:
        return False


def _give_terminal(group: int) -> None:
    previous = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.tcsetpgrp(0, group)
    signal.signal(signal.SIGTTOU, previous)


@contextlib.contextmanager
def _in_the_foreground() -> Iterator[None]:
    """`bazel run` starts a test as a background job, which is stopped if it reads the terminal."""
    if not _bazel_holds_the_terminal():
        yield
        return
    owner = os.tcgetpgrp(0)
    # Bazel's script would never continue a job that Ctrl-Z has stopped.
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    _give_terminal(os.getpgrp())
    try:
        yield
    finally:
        _give_terminal(owner)


if __name__ == "__main__":
    with _in_the_foreground():
        sys.exit(main())
