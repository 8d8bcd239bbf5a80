"""The stack of a stopped process shows where it stopped, however many threads it has."""

import os
import signal
import subprocess
import sys

from disttest._platform import signalling
from disttest._protocol.commands import STACK_SIGNAL

STOPS = """
import faulthandler, os, signal, threading
faulthandler.register({number}, chain=True)
for _ in range(16):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, {blocked})
os.kill(os.getpid(), signal.SIGSTOP)
{then}
"""


def stacks_after_resuming(then, blocked=()):
    program = STOPS.format(number=int(STACK_SIGNAL), blocked=[*map(int, blocked)], then=then)
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            signalling.send(process.pid, STACK_SIGNAL)
            signalling.send(process.pid, signal.SIGCONT)
            stacks = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert process.returncode == -STACK_SIGNAL, stacks
    return stacks


def test_main_thread_takes_no_further_step():
    for _ in range(20):
        current = stacks_after_resuming("os._exit(0)").partition("Current thread")[2]
        assert "line 7 in <module>" in current.partition("\n\n")[0]


def test_another_thread_answers_where_the_main_one_blocks_the_signal():
    assert "in <module>" in stacks_after_resuming("threading.Event().wait()", [STACK_SIGNAL])
