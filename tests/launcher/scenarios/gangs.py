"""What a test may count on. Every test here passes, and some record their process."""

import datetime
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from absl import flags
from absl.testing import parameterized

import disttest

COLOUR = flags.DEFINE_string("colour", "grey", "Read in the ranks.")
WORLD_SIZE_AT_IMPORT = os.environ["WORLD_SIZE"]


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_group_works():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


@pytest.fixture(scope="module")
def wide():
    log = Path(os.environ["EVENTS"], f"wide-{os.getpid()}")
    with log.open("a") as file:
        file.write("up ")
    yield
    with log.open("a") as file:
        file.write("down ")


@pytest.fixture(autouse=True)
def record_process(record_property):
    record_property("pid", os.getpid())


def test_first(world, wide):
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    assert (world.backend, world.device) == ("gloo", torch.device("cpu"))


@pytest.mark.distributed(world_size=5)
def test_unsuited():
    raise AssertionError


def test_second(wide):
    assert_group_works()


def test_variables(world):
    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(world.rank)
    assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == str(world.size)
    assert str(world.size) == WORLD_SIZE_AT_IMPORT
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    assert "TORCHELASTIC_RUN_ID" not in os.environ
    assert "XML_OUTPUT_FILE" not in os.environ
    assert os.environ["ON_PURPOSE"] == "kept"
    assert torch.get_num_threads() == 1
    assert COLOUR.value == "deep blue"


@pytest.mark.parametrize("attempt", [1, 2])
@pytest.mark.distributed(seed_per_rank=False)
def test_generators_are_seeded(attempt):
    drawn = (torch.rand(1).item(), numpy.random.rand(), random.random())
    expected = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
    assert drawn == (expected, numpy.random.RandomState(7).rand(), random.Random(7).random())


@pytest.mark.parametrize("attempt", [1, 2])
def test_temporary_folders(world, tmp_path, attempt):
    assert not any(world.tmp_path.iterdir())
    assert len(set(gathered(world.tmp_path))) == 1
    assert len(set(gathered(tmp_path))) == world.size
    (world.tmp_path / str(world.rank)).touch()


def test_unix_sockets_fit_in_the_temporary_folder():
    assert len(os.environ["TEST_TMPDIR"]) >= 200
    assert Path(tempfile.gettempdir()).resolve().is_relative_to(os.environ["TEST_TMPDIR"])
    with multiprocessing.Manager() as manager:
        assert manager.list([1])[0] == 1
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_children_import_the_dependencies():
    subprocess.run([sys.executable, "-c", "import absl, disttest"], check=True)


def test_no_new_process_group_or_session():
    launcher = psutil.Process().parent().parent().parent()
    assert (os.getpgrp(), os.getsid(0)) == (os.getpgid(launcher.pid), os.getsid(launcher.pid))


def test_preloaded_module_came_from_the_zygote():
    assert os.getpid() != sys.modules["heavy"].IMPORTED_BY


class Cases(disttest.DistTestCase, parameterized.TestCase):
    @parameterized.parameters(1, 2)
    def test_absl(self, value):
        self.assertEqual(gathered(value), [value] * dist.get_world_size())
        self.assertLen(set(gathered(self.create_tempdir().full_path)), dist.get_world_size())


def test_makes_a_group_on_one_rank_only(world):
    if world.rank == 0:
        dist.new_group([0])


def test_new_group_after_that():
    dist.barrier(dist.new_group(timeout=datetime.timedelta(seconds=30)))


@pytest.mark.distributed(fresh=True)
def test_fresh():
    assert_group_works()


def test_after_fresh():
    assert_group_works()


def test_starts_the_default_group_again():
    for _ in range(3):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        assert_group_works()


@pytest.mark.distributed(init=False)
def test_own_group_from_the_environment():
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    assert_group_works()
    controller = psutil.Process().parent().parent()
    listeners = [
        connection.laddr.ip
        for process in (psutil.Process(), controller)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listeners) >= 2
    assert set(listeners) == {"127.0.0.1"}
    dist.barrier()


@pytest.mark.distributed(phases=[2, 3, 1])
def test_phases(world):
    assert world.size == [2, 3, 1][world.phase]
    assert len(list(world.tmp_path.glob("0-*"))) == 2 or world.phase == 0
    (world.tmp_path / f"{world.phase}-{world.rank}").touch()
    Path(os.environ["EVENTS"], f"phase-{world.phase}-{world.rank}").touch()


@pytest.mark.single_process
def test_single_process():
    assert not dist.is_initialized()
    assert not {"RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"} & {*os.environ}
    with Path(os.environ["EVENTS"], "single").open("a") as file:
        file.write("once")
