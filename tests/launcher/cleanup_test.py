"""However a run ends, no process and no temporary file of it is left."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.leftovers import assert_nothing_is_left, living
from tests.support.runs import PATIENCE, read_junit, run_disttest, user_environment

SCENARIO = Path(__file__).parent / "scenarios" / "lingering.py"


@pytest.fixture
def hanging(tmp_path):
    """A launcher whose test hangs, and all its descendants."""
    os.mkfifo(tmp_path / "ready")
    (tmp_path / "scratch").mkdir()
    launcher = subprocess.Popen(
        [sys.executable, "-m", "disttest", SCENARIO, "--junitxml=test.xml", "-pno:cacheprovider"],
        cwd=tmp_path,
        env=user_environment(READY=tmp_path / "ready", TEST_TMPDIR=tmp_path / "scratch"),
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    (tmp_path / "ready").read_text()
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 8
    yield launcher, family
    for process in living(family):
        process.kill()
    launcher.kill()
    launcher.wait()


@pytest.mark.parametrize(
    ("number", "to_all"), [(signal.SIGINT, False), (signal.SIGINT, True), (signal.SIGTERM, True)]
)
def test_an_interrupt_names_the_running_test(hanging, tmp_path, number, to_all):
    launcher, family = hanging
    launcher.send_signal(number)
    for process in family if to_all else ():  # As a terminal or Bazel does.
        if process.name() not in ("sh", "sleep"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    assert launcher.wait(PATIENCE) == 2
    assert living(family) == []
    assert_nothing_is_left(family, tmp_path)
    cases = read_junit(tmp_path / "test.xml")
    assert cases["test_passes[gloo-w2]"].outcome == "passed"
    assert f"{number.name} arrived during the test" in cases["test_hangs[gloo-w2]"].first_line


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["launcher", "controller", "zygote"])
def test_sigkill_leaves_nothing(hanging, tmp_path, depth):
    launcher, family = hanging
    victim = psutil.Process(launcher.pid)
    for _ in range(depth):
        (victim,) = victim.children()
    victim.kill()
    assert launcher.wait(PATIENCE) != 0
    assert_nothing_is_left(family, tmp_path)


def test_nothing_stays_in_shared_memory(tmp_path):
    (tmp_path / "shared_test.py").write_text(
        """
import multiprocessing, os, torch, torch.multiprocessing

KEPT = []

def test_is_killed_while_it_holds_some(world):
    torch.multiprocessing.set_sharing_strategy("file_system")
    KEPT.extend([multiprocessing.get_context("spawn").Lock(), torch.ones(1).untyped_storage()])
    names = ["sem." + KEPT[0]._semlock.name[1:], KEPT[1]._share_filename_cpu_()[1].decode()[1:]]
    assert all(os.path.exists(f"/dev/shm/{name}") for name in names)
    with open("names", "w") as file:
        print(*names, file=file)
    os._exit(1)
"""
    )
    run_disttest("--world-size=1", cwd=tmp_path)
    names = (tmp_path / "names").read_text().split()
    assert [Path("/dev/shm", name).exists() for name in names] == [False, False]


def test_concurrent_runs_do_not_fight_over_ports(tmp_path):
    (tmp_path / "port_test.py").write_text(
        """
import pytest, torch.distributed as dist

@pytest.mark.parametrize("n", range(5))
@pytest.mark.distributed(init=False)
def test_init(n):
    dist.init_process_group("gloo")
    dist.barrier()
"""
    )
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(run_disttest, [tmp_path / "port_test.py"] * 4))
    assert [list(run.outcomes.values()) for run in runs] == [["passed"] * 5] * 4
