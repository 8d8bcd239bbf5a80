"""What SIGKILL to a whole run leaves is removed by the next run, and nothing else is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.leftovers import assert_all_end, assert_nothing_is_left, living
from tests.support.runs import PATIENCE, run_disttest, user_environment

DETACHES = """
import os, signal, subprocess

def test_detaches():
    subprocess.Popen(["sh", "-c", "env -i sleep 3600; :"], start_new_session=True)
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 256)
        with open("ready", "w") as pipe:
            pipe.write(os.environ["TMPDIR"])
    signal.pause()
"""
# A run without the cost of torch. It lasts until its input ends, and never cleans up.
RUN = """
import subprocess, sys
from disttest._platform.scratch import Scratch

root = Scratch.create().root
child = subprocess.Popen(["sleep", "3600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
print(root, child.pid, flush=True)
sys.stdin.read()
"""
NEXT_RUN = """
import sys
from disttest._platform.scratch import Scratch

Scratch.create().remove()
print("psutil" in sys.modules)
"""
IN_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def strays():
    yield (processes := [])
    for process in living(processes):
        process.kill()


@pytest.fixture
def start(scratch, strays):
    """Gives a run's process, its folder and its child."""

    def start(dead):
        process = subprocess.Popen(
            [sys.executable, "-c", RUN],
            env=user_environment(TEST_TMPDIR=scratch),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        root, child = process.stdout.readline().rsplit(maxsplit=1)
        strays.extend(map(psutil.Process, (process.pid, int(child))))
        if dead:
            process.communicate(timeout=PATIENCE)
        return process, Path(root), strays[-1]

    return start


def next_run(scratch, prefix=(), **variables):
    """Says whether it looked at other processes."""
    command = [*prefix, sys.executable, "-c", NEXT_RUN]
    environment = user_environment(TEST_TMPDIR=scratch, **variables)
    return subprocess.check_output(command, env=environment, timeout=PATIENCE) == b"True\n"


def test_after_sigkill_to_the_group(tmp_path, strays):
    home = tmp_path / ("long" * 16)
    (scratch := home / "scratch").mkdir(parents=True)
    (tmp_path / "some_test.py").write_text(DETACHES)
    os.mkfifo(tmp_path / "ready")
    launcher = subprocess.Popen(
        [sys.executable, "-m", "disttest", "--world-size=1", "some_test.py"],
        cwd=tmp_path,
        env=user_environment(TEST_TMPDIR=scratch),
        start_new_session=True,
    )
    link = Path((tmp_path / "ready").read_text())
    strays += psutil.Process(launcher.pid).children(recursive=True)
    assert not next_run(scratch)
    group = [each for each in strays if os.getpgid(each.pid) == launcher.pid]
    os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    assert_all_end(group)
    assert len(living(strays)) >= 2 and link.is_symlink() and link.exists()

    run_disttest("--collect-only", env={"TEST_TMPDIR": scratch})
    assert_nothing_is_left(strays, home)
    assert not link.is_symlink()


def test_a_live_run_stays_when_a_dead_one_goes(start, scratch):
    _process, live_root, live_child = start(dead=False)
    _, _, dead_child = start(dead=True)
    assert next_run(scratch)
    assert_all_end([dead_child])
    assert list(scratch.iterdir()) == [live_root]
    assert living([live_child])


def test_a_dead_run_that_is_not_ours_to_judge_stays(start, scratch):
    _, root, child = start(dead=True)
    record = root / "run-id"
    text = record.read_text()

    def assert_stays(**variables):
        next_run(scratch, **variables)
        assert root.exists() and living([child])

    assert_stays(DISTTEST_RUN_IDS=text.split()[0])  # It has started the next run.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    record.write_text(text.replace(boot, "another-host"))
    assert_stays()
    record.unlink()
    assert_stays()
    record.write_text(text)
    if os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] != "1":
        os.chown(root, 1, -1)
        assert_stays()
        os.chown(root, 0, -1)
    next_run(scratch)
    assert not root.exists()


def test_from_another_pid_namespace(start, scratch):
    if subprocess.run([*IN_NAMESPACE, "--mount-proc", "true"]).returncode:
        pytest.skip("needs user namespaces")
    _process, live_root, _ = start(dead=False)
    _, dead_root, _ = start(dead=True)
    assert next_run(scratch, IN_NAMESPACE)
    assert dead_root.exists()  # The ids in its /proc are not those that it would signal.
    next_run(scratch, [*IN_NAMESPACE, "--mount-proc"])
    assert list(scratch.iterdir()) == [live_root]
