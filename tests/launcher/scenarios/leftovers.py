"""Pairs of tests at world size 3: the first leaves something behind, and both must pass."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def record_process(record_property):
    record_property("pid", os.getpid())


def reduce_among_members(world, members):
    if world.rank in members:
        group = dist.new_group(members, use_local_synchronization=True)
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        assert total.item() == len(members)
        return group
    return None


def test_leaves_a_group_on_some_ranks():
    dist.new_group([0, 1])


def test_makes_a_group_among_members(world):
    reduce_among_members(world, [1, 2])


@pytest.mark.parametrize("attempt", range(2))
def test_makes_and_destroys_the_same_group(world, attempt):
    group = reduce_among_members(world, [0, 1, 2])
    dist.barrier()
    dist.destroy_process_group(group)


def test_leaves_a_thread_that_issues_calls():
    def go_on():
        while True:
            time.sleep(0.3)
            dist.all_reduce(torch.ones(7))

    threading.Thread(target=go_on, daemon=True).start()


def test_after_that_thread():
    for _ in range(10):
        time.sleep(0.05)
        dist.barrier()


def test_leaves_an_alarm():
    signal.alarm(3600)


def test_after_that_alarm():
    assert signal.alarm(0) == 0


def test_stays_in_its_temporary_folder(world):
    os.chdir(world.tmp_path)


def test_after_that_folder_has_gone():
    assert os.path.isdir(os.getcwd())


class TestHeldByAFixture:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def service(cls):
        stop = threading.Event()
        thread = threading.Thread(target=lambda: stop.wait(3600) or dist.barrier())
        thread.start()
        yield dist.new_group([0, 1])
        stop.set()
        thread.join()

    def test_held_first(self):
        pass

    def test_held_second(self):
        pass


def test_leaves_an_idle_daemon():
    threading.Thread(target=time.sleep, args=[3600], daemon=True).start()


def test_beside_that_daemon():
    pass
