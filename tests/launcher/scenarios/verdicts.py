"""One fault a test. Runs at world size 3, and `# here` is the line to blame."""

import ctypes
import datetime
import os
import signal
import sys
import time
import unittest

import pytest
import torch
import torch.distributed as dist

import disttest


def test_raises(world):
    if world.rank == 1:
        raise KeyError("weights")  # here
    dist.barrier()


def test_unwraps_a_group(world):
    group = ExceptionGroup("tasks", [KeyError("weights")])
    if world.rank == 1:
        try:
            raise group.exceptions[0] from group  # Each of the two now leads to the other.
        except KeyError as error:
            raise ValueError("no weights") from error  # here


def test_own_os_error(world):
    if world.rank == 1:
        os.stat(world.tmp_path / "absent")  # here


def test_raises_while_peers_sleep(world):
    assert world.rank != 2  # here
    time.sleep(3600)


def test_segfaults(world):
    if world.rank == 2:
        ctypes.string_at(0)  # here
    dist.all_reduce(torch.ones(1))


def test_killed_after_the_last_collective(world):
    dist.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def test_sys_exit(world):
    if world.rank == 1:
        sys.exit(0)  # here


def test_os_exit(world):
    if world.rank == 2:
        os._exit(0)  # here


def test_every_rank_exits():
    os._exit(0)  # here


def test_forked_child_outlives_the_test(world):
    if world.rank == 1 and (child := os.fork()):
        os.waitpid(child, 0)
        os._exit(0)  # here


def test_skips_alone(world):
    if world.rank == 1:
        pytest.skip("not today")  # here
    dist.barrier()


def test_skips_alone_and_the_rest_pass(world):
    if world.rank == 0:
        pytest.skip("not today")  # here


def test_skip_beside_a_failure(world):
    if world.rank == 0:
        pytest.skip("not today")
    assert world.rank != 2  # here


@pytest.mark.distributed(timeout=2)
def test_times_out(world):
    if world.rank == 1:
        time.sleep(3600)  # here
    dist.barrier()


@pytest.mark.distributed(timeout=2)
def test_ignores_every_signal_it_can(world):
    if world.rank == 1:
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(3600))
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(3600)  # here


def test_all_fail_alike():
    dist.barrier()
    raise ValueError("the same everywhere")  # here


def test_misuses_torch(world):
    if world.rank == 1:
        dist.new_group([0, 7])  # here


@pytest.fixture
def breaks_in_setup(world):
    assert world.rank != 1  # here


def test_setup_fails(breaks_in_setup):
    dist.barrier()


@pytest.fixture
def breaks_in_teardown(world):
    yield
    dist.barrier()
    assert world.rank != 1  # here


def test_teardown_fails(breaks_in_teardown):
    pass


@pytest.fixture
def barrier_in_teardown():
    yield
    dist.barrier()


def test_fails_before_a_collective_teardown(world, barrier_in_teardown):
    assert world.rank != 1  # here
    dist.all_reduce(torch.ones(100))


def test_all_skip():
    pytest.skip("on every rank")


def test_destroys_the_default_group():
    dist.barrier()
    dist.destroy_process_group()


def test_after_all_that(world):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == world.size


@pytest.mark.xfail(reason="known", strict=True)
def test_xfail_on_one_rank(world):
    assert world.rank != 1
    dist.barrier()


@pytest.mark.xfail(reason="known", strict=True)
def test_xfail_after_the_last_collective(world):
    assert world.rank != 1


@pytest.mark.xfail(reason="known")
def test_xfail_by_crash(world):
    if world.rank == 1:
        os.abort()


@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_kind(world):
    dist.barrier()
    if world.rank == 0:
        raise KeyError
    if world.rank == 1:
        raise ValueError  # here


@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_kind_than_a_crash(world):
    if world.rank == 1:
        os.abort()  # here


@pytest.mark.xfail(raises=KeyError)
def test_xfail_before_another_rank_fails(world):
    if world.rank == 0:
        raise KeyError
    time.sleep(1)
    assert world.rank != 2  # here


@pytest.mark.xfail(raises=KeyError)
def test_xfail_and_a_crash_in_teardown(world, request):
    if world.rank == 1:
        request.addfinalizer(lambda: os.abort())  # here
    raise KeyError


@pytest.mark.xfail(raises=KeyError)
def test_xfail_and_an_exit_in_teardown(world, request):
    if world.rank == 1:
        request.addfinalizer(lambda: os._exit(0))  # here
    raise KeyError


@pytest.mark.xfail(raises=KeyError)
def test_xfail_and_a_sys_exit_in_teardown(world, request):
    if world.rank == 1:
        request.addfinalizer(lambda: sys.exit(0))  # here
    raise KeyError


@pytest.mark.xfail(strict=True)
@pytest.mark.distributed(phases=[3, 1])
def test_xfail_in_the_last_phase(world):
    assert world.phase == 0


class TestBrokenGang:
    @pytest.fixture(scope="class")
    @classmethod
    def crashes_at_the_end(cls):
        yield
        if os.environ["RANK"] == "1":
            os.abort()

    def test_crash_in_the_teardown_of_a_broken_gang(self, crashes_at_the_end):
        dist.barrier()
        dist.destroy_process_group()

    def test_keeps_the_fixture_alive(self):
        pass


def test_subtest_skips_alone(world, subtests):
    with subtests.test():
        if world.rank == 1:
            pytest.skip("not today")  # here


def test_group_times_out_on_a_slow_rank(world):
    group = dist.new_group()
    dist.barrier()
    if world.rank == 1:
        time.sleep(3600)  # here
    dist.barrier(group, async_op=True).wait(datetime.timedelta(seconds=1))


@pytest.mark.xfail(reason="known", strict=True)
def test_strict_xfail_passes():
    pass


def test_subtest_fails(world, subtests):
    for size in (1, 2):
        with subtests.test(size=size):
            assert (world.rank, size) != (1, 2)  # here


class Cases(disttest.DistTestCase):
    def tearDown(self):
        dist.barrier()

    def test_unittest_fails(self):
        self.assertNotEqual(self.rank, 1)  # here
        dist.all_reduce(torch.ones(100))

    def test_unittest_subtest_fails(self):
        with self.subTest("odd"):
            self.assertNotEqual(self.rank, 2)  # here

    @unittest.expectedFailure
    def test_unittest_expected_failure(self):
        self.assertNotEqual(self.rank, 1)

    @unittest.expectedFailure
    def test_unittest_unexpected_success(self):
        pass

    @unittest.skip("by decorator")
    def test_unittest_skips(self):
        raise AssertionError
