"""Written for torch's own harness, and unaware of disttest."""

import atexit
import ctypes
import os
import signal
import sys
import unittest
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed as harness
from torch.testing._internal.common_utils import TestCase
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms


class PerTest(harness.MultiProcessTestCase):
    @property
    def world_size(self):
        return 3

    def setUp(self):
        super().setUp()
        os.environ["SET_BY_THE_SUPERVISOR"] = self.id()
        name = self._current_test_name()
        test = getattr(self, name).__wrapped__
        if name.startswith("test_expected"):
            self.special_return_code_checks = {test: -signal.SIGABRT if "abort" in name else 5}
        if name == "test_any_exit":
            self.skip_return_code_checks = [test]
        self._spawn_processes()

    def join_group(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        dist.barrier()

    def test_passes(self):
        self.join_group()
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 3)
        self.assertEqual(os.environ["SET_BY_THE_SUPERVISOR"], self.id())
        # A process that torch had spawned would have a fresh interpreter's command line.
        self.assertIn("disttest", " ".join(sys.orig_argv))
        self.assertNotIn("--multiprocessing-fork", sys.orig_argv)

    def test_raises(self):
        self.join_group()
        self.assertNotEqual(self.rank, 1)  # here
        dist.barrier()

    def test_segfaults_at_the_end(self):
        self.join_group()
        if self.rank == 1:
            ctypes.string_at(0)  # here

    def test_deadlocks(self):
        self.join_group()
        if self.rank == 1:
            dist.recv(torch.ones(1), 0)  # here
        dist.barrier()

    def test_exits_silently(self):
        if self.rank == 1:
            os._exit(0)  # here

    def test_crashes_at_exit(self):
        if self.rank == 1:
            atexit.register(lambda: os.abort())  # here

    def test_warns(self):
        self.join_group()
        warnings.warn("from a rank", UserWarning, stacklevel=1)
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()

    def test_orders_by_a_set(self):
        self.join_group()
        for name in {f"metric {number}" for number in range(20)}:
            dist.all_reduce(torch.ones(int(name.split()[1]) + 1))

    def test_shows_its_hash(self):
        with open(f"hash-{self.rank}", "w") as file:
            print(hash("text"), file=file)

    @harness.skip_if_lt_x_gpu(8)
    def test_skip_code(self):
        self.fail()

    def test_skip_exception(self):
        raise unittest.SkipTest("its own reason")

    def test_expected_exit(self):
        sys.exit(5)

    def test_expected_abort(self):
        os.abort()

    def test_expected_exit_that_never_comes(self):
        pass

    def test_unexpected_exit(self):
        sys.exit(5 * (self.rank == 2))

    def test_any_exit(self):
        os._exit(self.rank)


class Sharded(DTensorTestBase):
    @property
    def world_size(self):
        return 2

    @with_comms
    def test_dtensor(self):
        sharded = distribute_tensor(torch.arange(4.0), self.build_device_mesh(), [Shard(0)])
        self.assertEqual(sharded.sum().full_tensor().item(), 6)


class Lasting(harness.MultiProcContinuousTest):
    world_size = 3
    ran = 0

    @classmethod
    def backend_str(cls, *_):
        return "gloo"

    def test_1_first(self):
        Lasting.ran += 1
        dist.barrier()

    def test_2_same_processes(self):
        self.assertEqual((Lasting.ran, dist.get_world_size()), (1, 3))

    def test_3_raises(self):
        self.assertNotEqual(self.rank, 1)  # here
        dist.barrier()

    def test_4_after_a_failure(self):
        dist.barrier()


class LastingSubclass(Lasting):
    world_size = 2
    test_1_first = test_2_same_processes = test_3_raises = test_4_after_a_failure = None

    def test_has_its_own_world_size(self):
        self.assertEqual(dist.get_world_size(), 2)


class Threads(harness.MultiThreadedTestCase):
    @property
    def world_size(self):
        return 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_threads(self):
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2)


def make_own_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


class Plain(TestCase):
    def test_makes_its_own_group(self):
        make_own_group()
        self.addCleanup(dist.destroy_process_group)
        self.assertEqual(dist.get_world_size(), 1)

    def test_makes_it_unseen(self):
        globals()["make_own" + "_group"]()
        self.addCleanup(dist.destroy_process_group)

    def test_expects_no_group(self):
        self.assertFalse(dist.is_initialized())

    def test_uses_our_group(self):
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2)

    def test_replaces_our_group(self):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.barrier()

    def test_fails_on_one_of_our_ranks(self):
        self.assertEqual(os.environ.get("RANK", "0"), "0")


class ForgetsToSpawn(harness.MultiProcessTestCase):
    world_size = 2

    def test_never_runs(self):
        raise AssertionError
