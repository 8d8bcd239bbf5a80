"""The launcher's first process, which only makes sure that the controller gave a real result.

The controller imports the user's files, and one of them may crash it or call os._exit(0). A signal
may end it before pytest can say so.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Sequence

from disttest._config.bazel import BazelEnvironment
from disttest._config.exit_codes import INTERNAL_ERROR, INTERRUPTED
from disttest._config.options import PLUGIN_PREFIX, BadArgument
from disttest._hosts import membership
from disttest._hosts.job import JobError
from disttest._launcher import arguments
from disttest._platform import processes

_LONGEST_RESULT = 512
_has_results = mmap.mmap(-1, 1)  # Shared with the controller.


def run_interruptibly(
    main: Callable[[Sequence[str]], int], argv: Sequence[str], mask: Iterable[int]
) -> int:
    """Sets the signal mask, and reports a signal that comes before `main` has a handler."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(_arrived(number))

    for number in _heeded_signals():
        signal.signal(number, interrupt)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return main(argv)
    except KeyboardInterrupt as interruption:
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
        for_pytest: list[str] = []
        with contextlib.suppress(BadArgument, ValueError):
            for_pytest = arguments.translate(argv, BazelEnvironment.read()).for_pytest
        _report(f"interrupted: {interruption}", for_pytest)
        return INTERRUPTED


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
        # Until pytest has started, these kill it: torch's import may swallow an exception.
        for number in _heeded_signals():
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _run_and_exit(controller, result_write)
    # The signals stay blocked, so that a late one cannot take the place of the run's code.
    # torchrun sends one to all its processes as soon as the first has exited with a failure.
    ending, reason = _wait(pid)
    try:
        result = os.read(result_read, _LONGEST_RESULT)
    except BlockingIOError:
        from disttest._platform import scratch

        _report(f"interrupted: {reason}" if reason else _crash(ending), for_pytest)
        scratch.remove_abandoned()  # It may have died before it had a zygote to do this.
        return INTERRUPTED if reason else INTERNAL_ERROR
    code, reason = result[0], result[1:].decode(errors="replace") or reason
    if code == INTERRUPTED and reason:
        _report(f"interrupted: {reason}", for_pytest)
    if bazel.premature_exit_file is not None:
        bazel.premature_exit_file.unlink(missing_ok=True)
    return code


def note_results() -> None:
    """For the controller, when pytest comes to write its XML, which must then be kept."""
    _has_results[0] = 1


def _run_and_exit(controller: Callable[[], int], result: int) -> None:
    leave, process = os._exit, os.getpid()
    try:
        try:
            code, reason = controller(), ""
        except KeyboardInterrupt as interruption:
            code, reason = INTERRUPTED, str(interruption) or "KeyboardInterrupt"
        if os.getpid() == process:
            os.write(result, bytes([code if 0 <= code < 128 else 1]) + reason.encode())
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        processes.flush_output()
        leave(0)  # The interpreter's own shutdown takes seconds once torch is loaded.


def _wait(pid: int) -> tuple[int, str | None]:
    """The child's exit code, and the reason if a signal has interrupted the run."""
    heeded, arrived = _heeded_signals(), []
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if (number := signal.sigwait({*heeded, signal.SIGCHLD})) != signal.SIGCHLD:
            arrived.append(int(number))
            os.kill(pid, number)
    ending = os.waitstatus_to_exitcode(ended[1])
    arrived += heeded & {-ending, *signal.sigpending()}
    return ending, _arrived(arrived[0]) if arrived else None


def _heeded_signals() -> set[int]:
    """Not SIGHUP under nohup, nor SIGINT in a script's background job."""
    return {each for each in processes.STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN}


def _arrived(number: int) -> str:
    return f"{signal.Signals(number).name} arrived"


def _crash(ending: int) -> str:
    how = f"was killed by signal {-ending}" if ending < 0 else "exited"
    return (
        f"error: the pytest session {how} without a result. A test file or a conftest.py may "
        "crash, or call os._exit, when it is imported"
    )


def _report(message: str, for_pytest: Sequence[str]) -> None:
    from disttest._launcher import junit_error

    with contextlib.suppress(OSError):  # After SIGHUP the terminal may be gone.
        os.write(2, f"\ndisttest: {message}\n".encode())
    # Only a job's first process has results, and the others may see the same file.
    if not _follows_a_job(for_pytest):
        junit_error.write(for_pytest, message, keep_results=bool(_has_results[0]))


def _follows_a_job(for_pytest: Sequence[str]) -> bool:
    with contextlib.suppress(JobError):
        return f"{PLUGIN_PREFIX}join-job" in for_pytest and membership.current_job().rank > 0
    return False
