"""Gangs that end in every way, at world size 2. `# here` is the line to blame."""

import atexit
import os
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
KEPT = []


def leave_trace(name):
    Path(os.environ["EVENTS"], f"{name}-{RANK}").touch()


def after_the_main_thread(action):
    """In a thread that Python would wait for."""
    threading.Thread(target=lambda: (threading.main_thread().join(), action())).start()


def wear(how):
    """Leaves the gang unfit for the next test."""
    if how == "unwaited":
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()
    elif how == "destroyed":
        dist.barrier()
        dist.destroy_process_group()
    elif how == "caught":
        with pytest.raises(RuntimeError):
            dist.broadcast(torch.ones(1), src=7)
    elif how == "uneven" and RANK == 0:
        dist.new_group([0])


WEAR = ["unwaited", "destroyed", "caught", "uneven"]


@pytest.mark.parametrize("how", WEAR)
def test_crash_at_exit(how):
    wear(how)
    if RANK == 1:
        atexit.register(os.abort)


@pytest.mark.distributed(init=False)
def test_crash_at_exit_with_its_own_group():
    dist.init_process_group("gloo")
    dist.barrier()
    if RANK == 1:
        atexit.register(os.abort)


class TestWideFixtures:
    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("checkpoint") / "model.pt"
        if RANK == 0:
            torch.save(1, path)
        yield
        torch.load(path)  # here

    @pytest.mark.parametrize("how", WEAR)
    def test_error_in_teardown(self, checkpoint, how):
        wear(how)

    def test_keeps_the_fixture_alive(self):
        pass


class TestCollectiveFixture:
    @pytest.fixture(scope="class")
    @classmethod
    def synchronised(cls):
        yield
        dist.barrier()

    @pytest.mark.parametrize("how", WEAR)
    def test_legal_collective_in_teardown(self, synchronised, how):
        wear(how)

    def test_legal_keeps_the_fixture_alive(self):
        pass


def test_thread_crashes():
    if RANK == 1:
        after_the_main_thread(os.abort)


def test_thread_raises():
    if RANK == 1:
        after_the_main_thread(lambda: {}["late"])  # here


def test_thread_never_ends():
    if RANK == 1:
        after_the_main_thread(lambda: time.sleep(3600))  # here


def test_exit_handler_raises():
    if RANK == 1:
        atexit.register(lambda: {}["late"])  # here


def test_thread_never_makes_the_call():
    if RANK == 0:
        KEPT.append(dist.isend(torch.ones(1), 1))  # here
    else:
        after_the_main_thread(lambda: torch.ones(1))


def test_legal_thread_uses_the_group_at_the_end():
    after_the_main_thread(lambda: (dist.barrier(), leave_trace("thread")))


@pytest.mark.distributed(init=False)
def test_legal_exit_handler_destroys_the_group():
    dist.init_process_group("gloo")
    atexit.register(lambda: (dist.barrier(), dist.destroy_process_group()))


def test_legal_exit_handler_of_a_library_fails(tmp_path):
    atexit.register(os.remove, tmp_path / "absent")


@pytest.fixture
def traced(request):
    name = request.node.originalname
    atexit.register(leave_trace, f"{name}-atexit")
    weakref.finalize(torch, leave_trace, f"{name}-finalizer")
    after_the_main_thread(lambda: leave_trace(f"{name}-thread"))
    request.node.getparent(pytest.Module).addfinalizer(lambda: leave_trace(f"{name}-module"))
    yield
    leave_trace(f"{name}-function")


def test_fails_beside_a_finished_rank(traced):
    assert RANK == 0


def test_fails_beside_a_running_rank(traced):
    dist.barrier()
    assert RANK == 0
    time.sleep(3600)


@pytest.mark.xfail(raises=KeyError)
def test_xfail_and_a_crash_at_exit():
    if RANK == 1:
        atexit.register(os.abort)
    raise KeyError


def test_legal_last():
    dist.barrier()
