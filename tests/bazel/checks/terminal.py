"""Runs a command on a terminal of its own."""

import os
import pty
import select

import pytest

from tests.bazel.checks.nested_bazel import PATIENCE


class Terminal:
    """A command whose controlling terminal the check types on."""

    def __init__(self, command, folder):
        self.seen = ""
        self.pid, self.descriptor = pty.fork()
        if self.pid == 0:
            os.chdir(folder)
            os.execv(command[0], command)

    def read_until(self, text):
        start = len(self.seen)
        while text not in self.seen[start:]:
            assert select.select([self.descriptor], [], [], PATIENCE / 4)[0], self.seen
            try:
                self.seen += os.read(self.descriptor, 4096).decode(errors="replace")
            except OSError:
                pytest.fail(f"the command ended before {text!r}:\n{self.seen}")

    def type(self, line):
        os.write(self.descriptor, f"{line}\n".encode())

    def exit_code(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
