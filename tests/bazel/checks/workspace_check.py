"""This workspace under Bazel's other commands: run and coverage."""

import os
import pty
import select

import pytest

from tests.bazel.checks.nested_bazel import PATIENCE, ROOT, bazel_in_this_workspace

PACKAGE = "tests/bazel/targets"


@pytest.fixture(scope="module")
def bazel(tmp_path_factory):
    with bazel_in_this_workspace(tmp_path_factory.mktemp("workspace")) as bazel:
        yield bazel


class Terminal:
    """A command whose controlling terminal the check types on."""

    def __init__(self, command):
        self.seen = ""
        self.pid, self.descriptor = pty.fork()
        if self.pid == 0:
            os.chdir(ROOT)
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


def test_run_gives_a_rank_s_debugger_the_terminal(bazel):
    terminal = Terminal(bazel.command("run", f"//{PACKAGE}:debugged_gloo_w2"))
    try:
        terminal.read_until("(Pdb rank 1)")
        terminal.type("p f'I am rank {world.rank}'")
        terminal.read_until("I am rank 1")
        terminal.type("continue")
        terminal.read_until("1 passed")
        assert terminal.exit_code() == 0
    finally:
        os.close(terminal.descriptor)


def test_the_launcher_target_takes_paths_from_where_it_is_run(bazel):
    run = bazel("run", "//tools:launcher", "--", f"{PACKAGE}/covered.py", "--world-size=1", "-v")
    assert run.code == 0 and "test_role[gloo-w1] PASSED" in run.output, run.output


def test_a_gpu_target_named_alone_says_what_it_needs(bazel):
    run = bazel("test", f"//{PACKAGE}:covered_nccl_w2")
    assert run.code != 0 and "needs_config_gpu" in run.output


def test_coverage_counts_a_line_that_only_rank_1_runs(bazel):
    run = bazel("coverage", f"//{PACKAGE}:covered")
    assert run.code == 0, run.output
    report = (bazel.out / "_coverage" / "_coverage_report.dat").read_text()
    (record,) = [text for text in report.split("end_of_record") if f"SF:{PACKAGE}/roles.py" in text]
    hits = dict(line[3:].split(",") for line in record.split() if line.startswith("DA:"))
    assert {int(number) for number, count in hits.items() if int(count)} == {1, 2, 3, 4, 6}
    assert hits["5"] == "0"
