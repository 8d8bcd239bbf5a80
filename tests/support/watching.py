"""Drives `disttest --watch` as a user would: edit, and read on to the verdict."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import psutil

from tests.support.leftovers import living
from tests.support.runs import NO_OTHER_PLUGINS, PATIENCE, user_environment

IDLE = "Waiting for changes; Ctrl-C ends\n"


class Watch:
    def __init__(self, folder, *arguments, env=None):
        self.scratch = folder.parent / "scratch"
        self.scratch.mkdir(exist_ok=True)
        variables = {"TEST_TMPDIR": self.scratch, "PYTHONDONTWRITEBYTECODE": "", **(env or {})}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "disttest", "--watch", *map(str, arguments)],
            cwd=folder,
            env=user_environment(**NO_OTHER_PLUGINS | variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.family() if self.process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self.process.stdout.close()

    def family(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def read_to(self, text=IDLE):
        """All that is printed up to that text."""
        output = self.process.stdout
        while text not in self._unread:
            assert select.select([output], [], [], PATIENCE)[0], self._unread
            more = os.read(output.fileno(), 1 << 16)
            assert more, f"it has ended:\n{self._unread}"
            self._unread += more.decode(errors="replace")
        before, _, self._unread = self._unread.partition(text)
        return before + text

    def assert_ends_and_leaves_nothing(self, number, to_all=False):
        family = self.family()
        for process in family if to_all else family[:1]:  # A terminal signals all of them.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert self.process.wait(PATIENCE) == (-number if number == signal.SIGKILL else 2)
        for _ in range(PATIENCE if number == signal.SIGKILL else 0):
            if living(family):
                psutil.wait_procs(living(family), timeout=0.1)
        assert living(family) == []
        assert list(self.scratch.iterdir()) == []
