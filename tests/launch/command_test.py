"""`disttest run -- COMMAND` watches the command's ranks, and otherwise stays out of its way."""

import dataclasses
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import disttest
from tests.support.leftovers import assert_nothing_is_left
from tests.support.runs import PATIENCE, marked_line, read_junit, user_environment

WORKERS = Path(__file__).with_name("scenarios") / "workers.py"
JOBS = ["--", sys.executable, WORKERS]
ANY_COMMAND = ["--allow", "NotChecked", "--"]
JOINS = (
    "import torch.distributed as dist; "
    "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
)
NEVER_IMPORTS_TORCH = f"""
import multiprocessing
def rank(ending):
    {JOINS}
    raise ending
for ending in (SystemExit(77), KeyError("lost")):
    child = multiprocessing.get_context("fork").Process(target=rank, args=[ending])
    child.start()
    child.join()
    print("skipped" if child.exitcode == 77 else "ran")
"""
CATCHES_EXIT = f"""
{JOINS}
import pickle, sys
kept = []
def main():
    try:
        sys.exit(2)
    except SystemExit as error:
"""
COUNTS_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while signal.sigwait(wanted) == signal.SIGINT:
    print("SIGINT", flush=True)
"""


@dataclasses.dataclass
class Ended:
    code: int
    output: str
    errors: str
    report: str


@pytest.fixture
def start(tmp_path):
    (tmp_path / "scratch").mkdir()

    def start(*args, env=None, xml=True, **how):
        scratch = {"TEST_TMPDIR": tmp_path / "scratch", "TMPDIR": tmp_path}
        variables = user_environment(GLOO_SOCKET_IFNAME="lo", **scratch, **env or {})
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | how
        options = ["--junitxml", "junit.xml"] if xml else []
        command = [sys.executable, "-m", "disttest", "run", *options, *args]
        return subprocess.Popen(command, cwd=tmp_path, env=variables, text=True, **streams)

    return start


@pytest.fixture
def end(tmp_path):
    def end(process, stdin=None):
        output, errors = process.communicate(stdin, PATIENCE)
        xml = tmp_path / "junit.xml"
        cases = read_junit(xml).values() if xml.exists() else ()
        return Ended(process.returncode, output, errors, "".join(case.text for case in cases))

    return end


def test_streams_variables_and_exit_code_are_the_commands(start, end, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    script = 'cat; echo "$RANK ${OMP_NUM_THREADS-unset} $PYTEST_ADDOPTS" "$@"; echo e >&2; exit 7'
    variables = {"RANK": "3", "OMP_NUM_THREADS": "5", "PYTEST_ADDOPTS": "-n 4 --seed 1"}
    ended = end(start("--", "sh", "-c", script, "sh", "--help", env=variables), "typed\n")
    assert (ended.code, ended.output) == (7, "typed\n3 5 -n 4 --seed 1 --help\n")
    assert ended.errors.startswith("e\n")
    assert ended.report.startswith("ProcessFailure: the command exited with code 7")


def test_a_command_without_a_group_is_not_a_pass(start, end):
    ended = end(start("--", "true"))
    assert ended.code == 1
    assert ended.report.startswith("NotChecked: could not check the command: none of its")


def test_a_finding_fails_a_command_that_exits_with_0(start, end):
    ended = end(start(*JOBS, "correct", "race", "correct"))
    assert ended.code == 1
    assert ended.report.startswith("ranks 0-1: BufferRace")
    assert "This was job 2 of 3" in ended.report
    assert f"Rerun: disttest run -- {sys.executable} {WORKERS} correct race" in ended.report


def test_a_mismatch_whose_error_was_caught_explains_a_command_that_fails(start, end):
    script = f"{sys.executable} {WORKERS} catches_mismatch correct; exit 5"
    ended = end(start("--", "sh", "-c", script))
    first_line = ended.report.partition("\n")[0]
    assert ended.code == 5
    assert f"{marked_line(WORKERS, 'catches_mismatch')}: mismatched collectives" in first_line
    assert "may have failed for another reason" in ended.report


def test_a_failure_counts_if_it_is_ignored_but_not_if_it_is_handled(start, end):
    """More are handled than disttest keeps, and they must not push out the others."""
    handled = ["catches_mismatch", "skipped_by_a_library", "exits_on_error", *["exits"] * 7]
    ended = end(start(*JOBS, *handled, "raises", "exits:unread", "exits_on_error:unread", "exits"))
    assert ended.code == 1
    assert ended.report.startswith("rank 1: ValueError")
    assert "The command exited with 0 all the same" in ended.report
    assert re.findall(r"job (\d+) of 14", ended.report) == ["11", "12", "13"]


def test_a_rank_in_the_background_gets_to_its_end_and_its_exit_counts(start, end, tmp_path):
    ended = end(start("--", "sh", "-c", f"{sys.executable} {WORKERS} exit &"))
    assert (tmp_path / "written").exists()
    assert ended.code == 1
    assert ended.report.startswith("rank 0: SystemExit")


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise SystemExit(3)", 3),
        ("exit('no data')", 1),
        ("import argparse; argparse.ArgumentParser().error('no data')", 2),
        ("raise SystemExit(0)", 0),
    ],
)
def test_each_way_to_exit_counts_though_the_command_ignores_it(start, end, tmp_path, ending, code):
    (tmp_path / "rank.py").write_text(f"{JOINS}\n{ending}\n")
    ended = end(start("--", "sh", "-c", f"{sys.executable} -m rank & wait"))
    assert ended.code == bool(code)
    assert ended.report.partition("\n")[0] == f"rank 0: SystemExit at rank.py:2: {code}" * bool(
        code
    )
    assert ("The command exited with 0 all the same" in ended.report) == bool(code)


@pytest.mark.parametrize(
    ("handler", "first_line"),
    [
        ("raise SystemExit(0)", ""),
        ("kept.append((error, pickle.dumps(error)))", ""),  # As pytest.raises keeps it.
        ("raise", "rank 0: SystemExit at rank.py:7: 2"),
    ],
)
def test_an_exit_counts_unless_it_was_caught(start, end, tmp_path, handler, first_line):
    (tmp_path / "rank.py").write_text(CATCHES_EXIT + f"        {handler}\nraise SystemExit(main())")
    ended = end(start("--", sys.executable, "rank.py"))
    assert (ended.code, ended.report.partition("\n")[0]) == (2 if first_line else 0, first_line)


def test_children_that_import_torch_late_are_judged_like_others(start, end, tmp_path):
    (tmp_path / "parent.py").write_text(NEVER_IMPORTS_TORCH)
    ended = end(start("--", sys.executable, "parent.py"))
    assert ended.report.startswith("rank 0: KeyError at parent.py:5")
    assert re.findall(r"job (\d) of 2", ended.report) == ["2"]


def test_a_process_that_only_imports_another_torch_is_no_gap(start, end, tmp_path):
    (tmp_path / "torch.py").touch()
    ended = end(start("--", sys.executable, "-c", "import torch"))
    assert "none of its processes" in ended.report.partition("\n")[0]


def test_a_deadlock_ends_all_that_the_command_started(start, end, tmp_path):
    script = f"setsid sleep 1000 & echo started; {sys.executable} {WORKERS} exits mismatch; echo on"
    process = start("--", "sh", "-c", script)
    assert process.stdout.readline() == "started\n"
    family = psutil.Process(process.pid).children(recursive=True)
    ended = end(process)
    assert (ended.code, ended.output) == (1, "reached the body\n" * 2)
    assert marked_line(WORKERS, "mismatch") in ended.report.partition("\n")[0]
    assert_nothing_is_left(family, tmp_path)


def test_a_restart_by_torchrun_is_a_job_of_its_own(start, end, tmp_path):
    port = f"--master-port={disttest.free_port()}"
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", port]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    ended = end(start("--", *torchrun, WORKERS, tmp_path / "store"))
    assert ended.code == 0, ended.errors
    assert "watched 2 jobs of 2 ranks" in ended.errors


def test_the_backend_is_replaced(start, end):
    ended = end(start("--backend=nccl_sim", *JOBS, "tagged", env={"EXPECTED_BACKEND": "nccl_sim"}))
    assert ended.code == 0, ended.errors


def test_a_dry_run_cannot_apply(start, end):
    ended = end(start("--backend=dry_run", "--", "true"))
    assert ended.code == 1
    assert ended.report.startswith("NotChecked: could not check a dry run")


def test_ctrl_c_shows_where_the_ranks_were_and_leaves_nothing(start, end, tmp_path):
    process = start(*JOBS, "sleeps")
    assert process.stdout.readline() == "asleep\n"
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    ended = end(process)
    assert ended.code == -signal.SIGTERM
    assert ended.report.startswith("rank 1: Interrupted")
    assert marked_line(WORKERS, "sleeps") in ended.report
    assert_nothing_is_left(family, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_after_a_signal_that_comes_while_pytest_starts(
    start, end, tmp_path, number
):
    """With no option, the command starts first."""
    process = start("--", "sh", "-c", "setsid sleep 1000 & echo started; wait", xml=False)
    process.stdout.readline()
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert end(process).code == -number
    assert_nothing_is_left(family, tmp_path)


def test_a_command_that_starts_before_pytest_is_watched(start, end):
    ended = end(start(*JOBS, "race", xml=False))
    assert ended.code == 1
    assert "ranks 0-1: BufferRace" in ended.errors


@pytest.mark.parametrize(
    ("first_line", "options", "variables", "words"),
    [
        ("#!/no/such/shell", [], {}, "cannot run ./job"),
        ("#!/bin/sh", [], {"DISTTEST_SANITIZE": "maybe"}, "DISTTEST_SANITIZE"),
        ("#!/bin/sh", ["--color=pink"], {}, "pink"),
        ("#!/bin/sh", ["--allow=Nothing"], {}, "Nothing"),
    ],
)
def test_a_command_that_is_refused_has_not_begun(
    start, end, tmp_path, first_line, options, variables, words
):
    (tmp_path / "job").write_text(f"{first_line}\necho begun\n")
    (tmp_path / "job").chmod(0o755)
    ended = end(start(*options, "--", "./job", env=variables, xml=False))
    assert (ended.code, ended.output) == (4, "")
    assert words in ended.errors
    assert_nothing_is_left([], tmp_path)


@pytest.mark.parametrize("first", ["", "import os; os.setpgid(0, 0)"])
def test_each_signal_arrives_once(start, end, first):
    keyboard, terminal = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-c", first + COUNTS_SIGNALS]
    process = start(*ANY_COMMAND, *command, preexec_fn=take_terminal)
    assert process.stdout.readline() == "ready\n"
    for send in (
        lambda: os.write(keyboard, b"\x03"),
        lambda: os.killpg(process.pid, signal.SIGINT),
    ):
        send()
        assert process.stdout.readline() == "SIGINT\n"
    process.send_signal(signal.SIGUSR1)
    ended = end(process)
    assert (ended.code, ended.output) == (0, "")


def test_a_timeout_is_only_what_was_given(start, end):
    ended = end(start("--case-timeout=0.2", "--", "sleep", "1000"))
    assert ended.code == 1
    assert ended.report.startswith("OperationTimeout: the command passed its timeout of 0.2 s")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "there is nothing to run"),
        (["--", "no-such-command"], "there is no such command. Check its spelling"),
        (["--", "A=1", "true"], "write -- sh -c 'A=1 true'"),
        (["--", WORKERS], f"Write `-- python {WORKERS}`"),
        (["--", "--sanitize", "true"], "Put the options of disttest before the --"),
        (["--check-resume", "--", "true"], "--check-resume cannot apply to a command"),
        (["--world-size", "4", "--", "true"], "--world-size cannot apply to a command"),
        (["--nproc_per_node=4", WORKERS], "an option of torchrun. Write --world-size N"),
        (["--worldsize=4", WORKERS], "Did you mean --world-size?"),
        (["sh", "-c", "true"], "For a command: disttest run -- sh -c true"),
        (["missing.py"], "cannot read the script missing.py"),
        (["-m", "json.missing"], "there is no such module"),
        ([WORKERS, "--world-size=4"], "--world-size comes after"),
    ],
)
def test_bad_arguments(start, end, args, words):
    ended = end(start(*args))
    assert ended.code == 4
    assert words in ended.errors


def test_a_failure_of_the_machine_is_in_the_xml_and_told_to_bazel(tmp_path):
    xml, blamed = tmp_path / "junit.xml", tmp_path / "blamed"
    variables = {"TEST_TMPDIR": tmp_path / "missing", "TEST_INFRASTRUCTURE_FAILURE_FILE": blamed}
    command = [sys.executable, "-m", "disttest", "run", f"--junitxml={xml}", "--", "true"]
    done = subprocess.run(
        command, cwd=tmp_path, env=user_environment(**variables), timeout=PATIENCE
    )
    assert done.returncode == 4
    assert [case.outcome for case in read_junit(xml).values()] == ["error"]
    assert "temporary folder" in blamed.read_text()
