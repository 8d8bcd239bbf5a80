"""The launcher's first process, which only makes sure that the controller gave a real result.

The controller imports the user's files, and one of them may crash it or call os._exit(0).
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from xml.etree import ElementTree

from disttest._config.bazel import BazelEnvironment
from disttest._platform import processes

INTERRUPTED = 2
INTERNAL_ERROR = 3


def run_guarded(
    controller: Callable[[], int], for_pytest: Sequence[str], bazel: BazelEnvironment
) -> int:
    """Returns the code with which this process must now exit."""
    if bazel.premature_exit_file is not None:
        bazel.premature_exit_file.touch()
    result_read, result_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    launcher = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no child can be waited for.
    processes.flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*processes.STOP_SIGNALS, signal.SIGCHLD})
    if (pid := os.fork()) == 0:
        processes.die_with(launcher)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _run_and_exit(controller, result_write)
    # The signals stay blocked, so that a late one cannot take the place of the run's code.
    # torchrun sends one to all its processes as soon as the first has exited with a failure.
    ending, was_signalled = _wait(pid)
    try:
        code = os.read(result_read, 1)[0]
    except BlockingIOError:
        _report_silence(ending, bazel)
        return INTERRUPTED if was_signalled else INTERNAL_ERROR
    if bazel.premature_exit_file is not None:
        bazel.premature_exit_file.unlink(missing_ok=True)
    return code


def _run_and_exit(controller: Callable[[], int], result: int) -> None:
    leave, process = os._exit, os.getpid()
    try:
        code = controller()
        if os.getpid() == process:
            os.write(result, bytes([code if 0 <= code < 128 else 1]))
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        processes.flush_output()
        leave(0)  # The interpreter's own shutdown takes seconds once torch is loaded.


def _wait(pid: int) -> tuple[int, bool]:
    was_signalled = False
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        number = signal.sigwait({*processes.STOP_SIGNALS, signal.SIGCHLD})
        if number != signal.SIGCHLD:
            was_signalled = True
            os.kill(pid, number)
    while signal.sigtimedwait(processes.STOP_SIGNALS, 0):
        was_signalled = True
    return os.waitstatus_to_exitcode(ended[1]), was_signalled


def _report_silence(ending: int, bazel: BazelEnvironment) -> None:
    how = f"was killed by signal {-ending}" if ending < 0 else "exited"
    message = (
        f"the pytest session {how} without a result. Unless it was interrupted, a test file or a "
        "conftest.py crashes or calls os._exit when it is imported"
    )
    print(f"\ndisttest: error: {message}", file=sys.stderr)
    if bazel.xml_file is not None:
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(suites, "testsuite", name="disttest", tests="1", errors="1")
        case = ElementTree.SubElement(suite, "testcase", classname="disttest", name="session")
        ElementTree.SubElement(case, "error", message=message).text = message
        with contextlib.suppress(OSError):
            ElementTree.ElementTree(suites).write(bazel.xml_file, encoding="utf-8")
