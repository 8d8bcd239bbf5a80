"""The library on three ranks. A name with `fails` or `skips` after `test` says what to expect."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from absl import flags
from absl.testing import parameterized

import disttest
from disttest import errors
from tests.library.scenarios import spawned

GREETING = flags.DEFINE_string("greeting", "unset", "A flag of the test's own.")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def count_try(name):
    """How often this rank has been here, across gangs."""
    with open(os.path.join(os.environ["TRIES"], f"{name}.{dist.get_rank()}"), "a") as file:
        file.write("x")
        return file.tell()


class TestMembers(disttest.DistTestCase):
    def test_rank_and_processes(self):
        assert self.rank == dist.get_rank() == self.world.rank
        assert [(p.rank, p.pid) for p in self.processes] == list(enumerate(gathered(os.getpid())))

    @pytest.mark.single_process
    def test_outside_the_group(self):
        assert (self.rank, self.MANAGER_PROCESS_RANK, self.processes) == (-1, -1, [])

    def test_rendezvous_variables(self):
        assert os.environ["WORLD_SIZE"] == "3"
        assert os.environ["RANK"] == str(self.rank)
        assert {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()

    def test_seed_from_the_command_line(self):
        assert torch.initial_seed() == 77
        assert random.random() == random.Random(77).random()

    def test_flags(self):
        assert GREETING.value == "hello"

    def test_each_rank_has_its_own_temporary_files(self):
        file = self.create_tempfile("name", content=str(self.rank))
        dist.barrier()
        assert file.read_text() == str(self.rank)

    @disttest.parameterize("size", [1, 2])
    def test_parameterize_on_a_method(self, size):
        assert gathered(size) == [size] * 3

    @disttest.skip_if_world_too_small(4)
    def test_skips_method(self):
        raise AssertionError

    def test_fails_on_one_rank(self):
        self.assertEqual(torch.tensor([self.rank // 2]), 0)
        dist.barrier()


class TestAbslParameters(parameterized.TestCase, disttest.DistTestCase):
    @parameterized.named_parameters(("_one", 1), ("_two", 2))
    def test_named(self, value):
        assert gathered(value) == [value] * 3


class TestJoined(disttest.TestCase):
    @disttest.DistTestCase.manager_join
    def test_manager_join(self):
        assert gathered(dist.get_rank()) == [0, 1, 2]


groups_seen = set()


@disttest.parameterize("a", [1, 2])
@disttest.parameterize("b", [3, 4])
def test_parameterize_has_one_group(world, a, b):
    groups_seen.add(dist.group.WORLD)
    assert gathered((a, b)) == [(a, b)] * world.size
    assert len(groups_seen) == 1


@disttest.parameterize("size", [1, 2, 3])
def test_fails_for_one_value(world, size):
    assert (world.rank, size) != (1, 2)
    dist.barrier()


@disttest.rerun_on_exception(ValueError, "flaky", max_try=3)
def test_gang_retry(world):
    tries = gathered(count_try("gang"))
    if world.rank == 1 and tries[1] < 3:
        raise ValueError("flaky link")
    assert gathered(tries) == [[3, 3, 3]] * 3


class TestRetriedMethod(disttest.DistTestCase):
    @disttest.rerun_if_retryable()
    def test_retryable(self):
        tries = gathered(count_try("retryable"))
        if self.rank == 2 and tries[2] == 1:
            raise errors.OperationTimeout("recv", 1)
        assert gathered(tries) == [[2, 2, 2]] * 3


@disttest.rerun_on_exception(ValueError, max_try=2)
def test_fails_when_tries_run_out(world):
    raise ValueError(f"try {gathered(count_try('out'))[0]}")


@disttest.rerun_on_exception(RuntimeError)
def test_fails_with_a_cause_that_is_not_retried(world):
    gathered(count_try("cause"))
    if world.rank == 1:
        raise KeyError("the cause")
    dist.barrier()  # Raises RuntimeError once rank 1 has gone, but only as a consequence.


@disttest.rerun_on_exception(BaseException)
def test_skips_without_a_retry(world):
    count_try("skip")
    pytest.skip("not today")


def test_helper_retries_in_place(world):
    @disttest.rerun_on_exception(OSError)
    def helper():
        if count_try("helper") == 1 and world.rank == 1:
            raise OSError("not yet")

    helper()


@disttest.skip_if_not_enough_gpus(99)
def test_skips_for_gpus(world):
    raise AssertionError


@disttest.skip_if_backend_missing("bogus")
def test_skips_for_backend(world):
    raise AssertionError


@disttest.skip_if_world_too_small(3)
def test_world_is_large_enough(world):
    assert world.size == 3


def test_equal_in_group(world):
    disttest.assert_equal_in_group(torch.arange(6).view(2, 3).t())
    pair = dist.new_group([0, 1])
    disttest.assert_equal_in_group(torch.tensor(world.rank // 2), pair)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (torch.tensor([0.0, 5.0]), r"rank 1 and rank 2 .* first at \[1\]: 0.0 != 5.0"),
        (torch.zeros(3), r"rank 1 and rank 2 .* shape: \[2\] != \[3\]"),
        (torch.zeros(2, dtype=torch.int32), "rank 1 and rank 2 .* dtype"),
    ],
    ids=["value", "shape", "dtype"],
)
def test_all_members_see_a_difference(world, odd, message):
    with pytest.raises(AssertionError, match=message):
        disttest.assert_equal_in_group(odd if world.rank == 2 else torch.zeros(2))


def test_nan_never_matches_in_a_group(world):
    with pytest.raises(AssertionError, match=r"rank 0 and rank 1 .* nan != nan"):
        disttest.assert_equal_in_group(torch.tensor(torch.nan))


def test_fails_to_spawn_inside_a_rank(world):
    disttest.spawn(spawned.arguments)


@pytest.mark.single_process
def test_spawn_in_a_single_process():
    assert [result[0] for result in disttest.spawn(spawned.arguments, 2)] == [0, 1]


def test_fails_with_a_typed_error(world):
    dist.new_group([0, 7])


def test_fails_with_its_own_error(world):
    raise KeyError("mine")
