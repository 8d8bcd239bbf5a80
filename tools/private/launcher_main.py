"""The main program of //tools:launcher and of every dist_py_test target."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

# Linux starts no program that has a longer variable.
_LONGEST_VARIABLE = 128 * 1024 - 64
# dist_py_test ends its `args` with this, and Bazel puts each --test_arg after them.
_END_OF_TARGET_ARGS = "--end-of-target-args"
_END_OF_SCRIPT_ARGS = "--end-of-script-args"


def _drop_doubled_slashes() -> None:
    """A worker whose input root is / gives paths like //x, which pathlib holds apart from /x."""

    def single(path: str) -> str:
        return path[1:] if path.startswith("//") else path

    sys.path[:] = map(single, sys.path)
    for name in ("PYTHONPATH", "RUNFILES_DIR", "TEST_SRCDIR", "TEST_TMPDIR"):
        if name in os.environ:
            os.environ[name] = os.pathsep.join(map(single, os.environ[name].split(os.pathsep)))


def _export_import_path() -> None:
    """Some of rules_python's bootstraps extend sys.path alone, which a rank's child would lack."""
    standard_library = os.path.dirname(os.path.dirname(os.__file__))
    dependencies = [
        entry
        for entry in sys.path
        if ".runfiles" in entry and not Path(entry).is_relative_to(standard_library)
    ]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join(dict.fromkeys([*dependencies, *given]))
    if len(os.fsencode(path)) < _LONGEST_VARIABLE:
        os.environ["PYTHONPATH"] = path


def _note_test_args() -> None:
    """The command that reruns a failure must repeat these, and no argument of the target's."""
    from disttest._config.bazel import TEST_ARGS_VARIABLE

    if _END_OF_TARGET_ARGS in sys.argv:
        end = sys.argv.index(_END_OF_TARGET_ARGS)
        del sys.argv[end]
        os.environ[TEST_ARGS_VARIABLE] = shlex.join(sys.argv[end:])


def _put_script_last() -> None:
    """A --test_arg is for disttest, and so must come before the target's script."""
    if _END_OF_SCRIPT_ARGS in sys.argv:
        end = sys.argv.index(_END_OF_SCRIPT_ARGS)
        sys.argv[2:] = [*sys.argv[end + 1 :], *sys.argv[2:end]]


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
    _drop_doubled_slashes()

    from disttest._config import hash_seeds

    _note_test_args()
    _put_script_last()
    hash_seeds.restart_with_first()
    _export_import_path()
    if "TEST_SRCDIR" not in os.environ:
        # `bazel run //tools:launcher` starts in the runfiles, but paths are the user's.
        os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))

    from disttest._launcher.entry import main

    with _in_the_foreground():
        sys.exit(main())
