"""How the launcher places ranks, on stated devices and with the calls that start CUDA mocked."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import sys
import types

import pytest
import torch

from disttest._platform.gpu import leases, placement
from disttest._testing import cuda_leaks
from disttest._torch import cuda as torch_cuda
from tests.support.runs import PATIENCE, run_disttest, user_environment

CONFTEST = """
import torch
torch.backends.cuda.is_built = lambda: True
torch.cuda.init = lambda: None
torch.cuda.set_device = lambda index: setattr(torch, "device_that_was_set", index)
"""
SUITE = """
import json, os, pytest, torch, torch.distributed as dist

def test_place(world, record_property):
    assert world.device == torch.device("cuda", torch.device_that_was_set)
    names = ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "NCCL_HOSTID")
    places = [None] * world.size
    dist.all_gather_object(places, [world.device.index, *map(os.getenv, names)])
    record_property("places", json.dumps(places))

@pytest.mark.distributed(own_gpus=True)
def test_own(): pass
"""


@pytest.fixture
def variables(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "gpu_test.py").write_text(SUITE)
    (tmp_path / "locks").mkdir()
    return {
        "DISTTEST_GPUS": "GPU-a,GPU-b,GPU-c",
        "CUDA_VISIBLE_DEVICES": "2,GPU-a",
        leases.FOLDER_VARIABLE: tmp_path / "locks",
        "TEST_INFRASTRUCTURE_FAILURE_FILE": tmp_path / "infrastructure",
    }


def places(case):
    return json.loads(case.properties["places"])


def test_ranks_share_only_when_they_must_and_the_report_says_so(tmp_path, variables):
    run = run_disttest("--backend=gloo_cuda", "--world-size=2,3", cwd=tmp_path, env=variables)
    apart, shared = run["test_place[gloo_cuda-w2]"], run["test_place[gloo_cuda-w3]"]
    assert places(apart) == [[0, "GPU-c,GPU-a", "0", None], [1, "GPU-c,GPU-a", "1", None]]
    assert "disttest_shared_gpu" not in apart.properties
    assert [place[0] for place in places(shared)] == [0, 1, 0]
    assert len({place[3] for place in places(shared)}) == 3
    assert shared.properties["disttest_shared_gpu"] == "3 ranks shared 2 GPUs"
    assert "3 ranks shared 2 GPUs in 1 of the tests" in run.output
    assert run["test_own[gloo_cuda-w2]"].outcome == "passed"
    assert "needs a GPU for each of its 3 ranks" in run["test_own[gloo_cuda-w3]"].message
    assert list((tmp_path / "locks").iterdir()) == []


def test_a_run_says_that_it_waits_and_then_takes_one_device(tmp_path, variables, monkeypatch):
    monkeypatch.setenv(leases.FOLDER_VARIABLE, str(tmp_path / "locks"))
    held = leases.Lease(["GPU-a", "GPU-c"], 2, lambda: None)
    command = [sys.executable, "-m", "disttest", "--backend=gloo_cuda", "--share-gpu"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=user_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as run:
        try:
            assert any("waiting for 1 of 2 GPUs" in line for line in run.stdout)
        finally:
            held.release()
        assert "2 ranks shared 1 GPU" in run.stdout.read()
        assert run.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("arguments", "stated", "says"),
    [
        (["--backend=nccl"], "", "needs a GPU, but none can be seen"),
        (["--backend=gloo_cuda", "--world-size=3", "--no-share-gpu"], None, "only 2 can be seen"),
    ],
)
def test_missing_gpus_are_an_infrastructure_failure(tmp_path, variables, arguments, stated, says):
    variables |= {} if stated is None else {"DISTTEST_GPUS": stated}
    run = run_disttest(*arguments, cwd=tmp_path, env=variables)
    assert (run.code, run.outcomes) == (4, {"gpu": "error"})
    assert run.output.count(says) == 1
    component, description = (tmp_path / "infrastructure").read_text().splitlines()
    assert component == "gpu"
    assert says in description


def test_a_later_phase_that_needs_more_gpus_than_there_are_is_refused(tmp_path, variables):
    (tmp_path / "gpu_test.py").write_text(
        "import pytest\n@pytest.mark.distributed(phases=[2, 3])\ndef test_grows(): pass\n"
    )
    run = run_disttest("--backend=gloo_cuda", "--no-share-gpu", cwd=tmp_path, env=variables)
    assert (run.code, run.outcomes) == (4, {"gpu": "error"})
    assert run.output.count("needs 3 GPUs, one for each rank, but only 2") == 1


def test_small_shared_memory_is_named_with_its_remedy(monkeypatch):
    failure = "NCCL error in: NCCLUtils.cpp:94, unhandled system error"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=64 * 2**20))
    note = placement.shared_memory_note(failure)
    assert "/dev/shm holds 64 MiB" in note
    assert "--shm-size" in note
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=2**33))
    assert placement.shared_memory_note(failure) is None


def test_a_torch_for_another_makers_gpus_is_told_so(tmp_path, variables):
    (tmp_path / "conftest.py").write_text("import torch\ntorch.version.hip = '6.4'\n")
    run = run_disttest("--backend=nccl2", cwd=tmp_path, env=variables | {"DISTTEST_GPUS": ""})
    assert run.code == 4
    assert "built for AMD's GPUs, and disttest supports only NVIDIA's" in run.output


OWN_CHOICE = """
import os, pytest, torch, disttest
from torch.testing._internal.common_distributed import MultiProcessTestCase

def host_id(rank, world_size, port):
    return os.environ["NCCL_HOSTID"]

def faulted():
    raise RuntimeError("CUDA error: device-side assert triggered")

class TestTorchs(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_has_a_host_of_its_own_and_expects_a_fault(self):
        assert os.environ["NCCL_HOSTID"].endswith(f"rank-{self.rank}")
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, faulted

@pytest.mark.single_process
def test_spawned_ranks_have_one_each_and_a_failure_tells_how_to_share():
    pytest.fail(f"{len(set(disttest.spawn(host_id, 2)))} hosts")

def test_a_fault_in_queued_work_fails_any_other_test(world):
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, faulted
"""


def test_ranks_that_choose_their_own_device_can_share_one(tmp_path, variables):
    (tmp_path / "gpu_test.py").write_text(OWN_CHOICE)
    run = run_disttest("--backend=gloo_cuda", "--share-gpu", cwd=tmp_path, env=variables)
    torchs, spawned, other = (run[name] for name in re.findall(r"def (test_\w+)", OWN_CHOICE))
    assert torchs.outcome == "passed", run.output
    assert "2 hosts" in spawned.first_line
    assert "rank % torch.cuda.device_count()" in spawned.text
    assert "device-side assert" in other.first_line


def test_counting_mig_slices_before_the_fork_does_not_start_the_driver(monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: started.append(1) or 9, False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    with torch_cuda.forbidden(RuntimeError):
        assert (torch.cuda.device_count(), torch.cuda.is_available(), started) == (2, True, [])
    assert torch._C._cuda_getDeviceCount() == 9


@pytest.mark.parametrize(
    ("readings", "leaks"), [([0, 8, 8, 0], False), ([8, 0], False), ([0, 8], True)]
)
def test_beside_nccl_only_growth_that_lasts_is_a_leak(monkeypatch, readings, leaks):
    values = itertools.chain(readings, itertools.repeat(readings[-1]))
    monkeypatch.setattr(cuda_leaks, "_allocated_bytes", lambda: [next(values)])
    monkeypatch.setattr(torch_cuda, "await_nccl_watchdogs", lambda: True)
    outcome = pytest.raises(AssertionError, match="8 bytes") if leaks else contextlib.nullcontext()
    with outcome, cuda_leaks.no_cuda_leaks("test"):
        pass


def test_the_command_for_a_gpu_host_says_that_there_is_none():
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.on_hardware"],
        env=user_environment(DISTTEST_GPUS=""),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "needs an NVIDIA GPU" in done.stderr
