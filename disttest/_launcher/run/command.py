"""Runs the command of `disttest run --`, so that to its caller it seems to run by itself.

The first process only passes signals on. Its child starts the command and runs pytest, and stays
to clean up if the first is killed. Neither imports torch.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import traceback

from disttest._config.exit_codes import INTERNAL_ERROR
from disttest._config.options import BadArgument, Options
from disttest._launcher.arguments import Arguments
from disttest._launcher.run.command_start import CommandStarter
from disttest._platform import processes
from disttest._platform.infrastructure import InfrastructureFailure

PASSED_ON = {
    *processes.STOP_SIGNALS,
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH),
}
_SHELLS_OFFSET = 128


def run(arguments: Arguments) -> int:
    """Returns the command's exit code, unless that is 0 and the run has failed."""
    caller = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    if (pid := os.fork()) == 0:
        code = INTERNAL_ERROR
        try:
            with contextlib.closing(CommandStarter(caller, set(mask))) as starter:
                code = _control(arguments, starter)
        except BaseException:
            traceback.print_exc()
        finally:
            processes.flush_output()
            os._exit(_end_as(code))
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if (number := signal.sigwait({*PASSED_ON, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(pid, number)
    return _end_as(os.waitstatus_to_exitcode(ended[1]))


def _control(arguments: Arguments, starter: CommandStarter) -> int:
    # pytest may refuse an option, and a command that is refused must not have begun.
    if not arguments.has_options:
        # pytest's session meets the same fault again, and reports it.
        with contextlib.suppress(BadArgument, ValueError, InfrastructureFailure):
            starter.start(Options.read(argparse.Namespace(disttest_program=arguments.program)))

    from disttest._launcher.run import command_item

    return command_item.run_pytest(arguments.for_pytest, starter)


def _end_as(code: int) -> int:
    """Dies of the signal that ended the command, as a shell's loop needs after Ctrl-C."""
    if -code in processes.STOP_SIGNALS:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    return code if code >= 0 else _SHELLS_OFFSET - code
