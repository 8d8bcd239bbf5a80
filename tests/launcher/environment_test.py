"""A fault of the environment ends the run promptly, with one clear line and no traceback."""

import os
import resource
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.runs import NO_OTHER_PLUGINS, PATIENCE, run_disttest, user_environment

COMMAND = [sys.executable, "-m", "disttest", "-pno:cacheprovider"]
PASSING = "import torch.distributed as dist\ndef test_one(): dist.barrier()\n"
WAITS = """
import os, pytest

@pytest.mark.distributed(timeout={timeout})
def test_waits(world):
    if world.rank == 0:
        open("ready", "w").close()
        open("go").read()
"""
FILLS = """
import contextlib, os, tempfile, torch, torch.distributed as dist

def test_fills(world):
    if world.rank == 0:
        path = os.path.join(tempfile.gettempdir(), "cache")
        with contextlib.suppress(OSError), open(path, "wb", 0) as file:
            while file.write(b"x" * 4096):
                pass
    dist.barrier()

def test_innocent():
    for work in [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(600)]:
        work.wait()

def test_writes(tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 100_000)

def test_needs_new_ranks(): pass
"""


def start(folder, source, command=COMMAND, **options):
    (folder / "some_test.py").write_text(source)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(
        command, cwd=folder, env=user_environment(**NO_OTHER_PLUGINS), **options
    )


def finish(process):
    output = "".join(filter(None, process.communicate(timeout=PATIENCE)))
    assert "Traceback" not in output and "INTERNALERROR" not in output, output
    return process.returncode, output


def start_waiting(folder, timeout=300):
    """A launcher whose test is under way, and its descendants."""
    for name in ("ready", "go"):
        os.mkfifo(folder / name)
    launcher = start(folder, WAITS.format(timeout=timeout))
    (folder / "ready").read_text()
    return launcher, psutil.Process(launcher.pid).children(recursive=True)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]),
    ],
    ids=["ignored", "blocked"],
)
def test_an_inherited_sigchld_changes_nothing(tmp_path, prepare):
    source = PASSING + "import os\ndef test_dies(): os._exit(3)\n"
    code, output = finish(start(tmp_path, source, preexec_fn=prepare))
    assert code == 1
    assert "exited with code 3" in output
    assert "1 failed, 1 passed" in output


@pytest.mark.parametrize(("limit", "size"), [(24, 2), (70, 16)])
def test_too_few_open_files(tmp_path, limit, size):
    def prepare():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    command = [*COMMAND, f"--world-size={size}"]
    code, output = finish(start(tmp_path, PASSING, command, preexec_fn=prepare))
    assert code == 4
    assert output.count(f"the limit on open files is {limit}") == 1
    assert "ulimit -n" in output


def test_a_stopped_zygote(tmp_path):
    launcher, family = start_waiting(tmp_path)
    family[1].suspend()
    code, output = finish(launcher)
    assert code == 4
    assert output.count("was stopped by a signal") == 1
    assert not any(each.is_running() for each in family)


def test_a_reader_that_goes_away(tmp_path):
    source = "import pytest\n@pytest.mark.parametrize('n', range(2000))\ndef test_many(n): pass\n"
    launcher = start(tmp_path, source, [*COMMAND, "-v"], stderr=subprocess.PIPE)
    next(line for line in launcher.stdout if "PASSED" in line)
    launcher.stdout.close()
    assert launcher.stderr.read() == "disttest: stopping, since nothing reads the output any more\n"
    assert launcher.wait(PATIENCE) == 2


def test_time_spent_suspended_is_not_the_tests(tmp_path):
    launcher, family = start_waiting(tmp_path, timeout=4)
    for process in family:
        process.suspend()
    time.sleep(5)  # The subject of the test: it must outlast the timeout.
    for process in reversed(family):
        process.resume()
    with open(os.open(tmp_path / "go", os.O_RDWR), "w"):
        # Had the time counted, the controller would now end the test at once.
        assert psutil.wait_procs(family[2:], timeout=1)[0] == []
    code, output = finish(launcher)
    assert code == 0, output


def test_a_full_temporary_folder(tmp_path):
    small = shlex.quote(str(tmp_path / "small"))
    mount = f"mkdir -p {small} && mount -t tmpfs -o size=4m none {small}"
    in_namespace = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*in_namespace, mount]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    run = f"env -u TEST_TMPDIR TMPDIR={small} {shlex.join(COMMAND)}"
    code, output = finish(start(tmp_path, FILLS, [*in_namespace, f"{mount} && {run} -v"]))
    assert code == 4
    assert "test_innocent[gloo-w2] PASSED" in output
    assert "Note: the disk of the temporary folder" in output
    assert "infrastructure failure: the disk of the temporary folder" in output

    fill = f"cat /dev/zero >{small}/zeros 2>/dev/null"
    code, output = finish(start(tmp_path, FILLS, [*in_namespace, f"{mount}; {fill}; {run}"]))
    assert (code, len(output.splitlines())) == (4, 1)
    assert "is full. Free some space, or set TMPDIR" in output


def test_a_timeout_too_large_for_a_float(tmp_path):
    (tmp_path / "some_test.py").write_text(WAITS.format(timeout="10**400") + PASSING)
    run = run_disttest(cwd=tmp_path)
    assert "timeout must be a finite number of seconds" in run["test_waits"].first_line
    assert len(run["test_waits"].text) < 200
    assert run["test_one"].outcome == "passed"
