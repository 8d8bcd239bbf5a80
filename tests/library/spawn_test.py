"""`spawn`, with real processes."""

import multiprocessing
import re
import subprocess
import sys
import unittest

import psutil
import pytest

from disttest import errors, spawn
from tests.library.scenarios import spawned
from tests.support.runs import PATIENCE, user_environment


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    assert not multiprocessing.active_children()


def run(*endings, **options):
    return spawn(spawned.end, len(endings), endings=endings, **options)


def test_each_rank_gets_its_arguments_and_returns_its_result():
    results = spawn(spawned.arguments, 3, extra="x")
    port = results[0][2]
    assert [result[:4] for result in results] == [(r, 3, port, {"extra": "x"}) for r in range(3)]
    assert len({result[4] for result in results}) == 3


def test_ranks_make_a_group_on_the_port_and_return_tensors():
    assert [total.tolist() for total in spawn(spawned.sum_of_ranks, 2)] == [[3.0], [3.0]]


def test_the_cause_is_raised_as_its_kind_and_not_the_lost_connection(tmp_path):
    with pytest.raises(errors.BackendNotInitialized, match="raised on rank 1"):
        spawn(spawned.peer_notices_first, 2, folder=tmp_path)


@pytest.mark.parametrize(
    ("ending", "kind"), [("key_error", KeyError), ("missing_file", FileNotFoundError)]
)
def test_a_functions_own_exception_stays_what_it_is(ending, kind):
    with pytest.raises(kind, match="absent") as raised:
        run("hang", ending)
    assert raised.value.__notes__ == ["raised on rank 1"]
    assert "spawned.py" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("peer", "ending", "cause"),
    [
        ("hang", "segfault", "killed by SIGSEGV"),
        ("hang", "os_exit", "exited with code 0 before the function returned"),
        ("hang", "sys_exit", "exited with code 0 before the function returned"),
        ("return", "die_after_returning", "killed by SIGKILL"),
        ("hang", "odd_exception", "NeedsTwoArguments: this and that"),
        ("return", "skip", "skipped while other ranks did not: not today"),
    ],
)
def test_process_failures_name_the_rank(peer, ending, cause):
    with pytest.raises(errors.ProcessFailure) as raised:
        run(peer, ending)
    assert raised.value.rank == 1
    assert cause in raised.value.cause


def test_a_skip_of_all_ranks_is_a_skip_and_a_failure_outranks_one():
    with pytest.raises(unittest.SkipTest, match="not today"):
        run("skip", "skip")
    with pytest.raises(KeyError):
        run("skip", "key_error")


def test_the_timeout_names_who_was_running():
    with pytest.raises(errors.OperationTimeout, match="rank 0 was still running") as raised:
        run("hang", timeout=1.5)
    assert raised.value.timeout_secs == 1.5


def test_what_cannot_be_pickled():
    with pytest.raises(errors.SerializationError, match="top level of a module"):
        spawn(lambda rank, world_size, port: None)
    with pytest.raises(errors.SerializationError, match="cannot pickle"):
        run("unpicklable_result")


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (None, {}, "spawn takes a function"),
        (spawned.arguments, {"nprocs": 0}, "nprocs must be"),
        (spawned.arguments, {"timeout": 0}, "timeout must be above 0"),
        (spawned.arguments, {"timeout": "1"}, "timeout must be a number"),
        (spawned.arguments, {"port": 1}, "port cannot be given"),
        (lambda rank: None, {}, "func must take (rank, world_size, port"),
    ],
)
def test_bad_arguments(func, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        spawn(func, **options)


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    program = (
        "import disttest; from tests.library.scenarios import spawned\n"
        "disttest.spawn(spawned.announce_and_hang)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        env=user_environment(TMPDIR=tmp_path),
    ) as parent:
        assert psutil.Process(int(parent.stdout.readline())).ppid() == parent.pid
        parent.kill()
        # The rank shares this pipe, which therefore closes only when the rank has ended.
        assert parent.communicate(timeout=PATIENCE)[0] == b""
