"""What keeps a job from starting, and the link between its hosts. All on loopback."""

import contextlib
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from disttest._hosts.job import Job, JobError, first_host
from disttest._testing.ports import reserved_port
from tests.nodes.hosts import KEY
from tests.support.libraries import Site
from tests.support.runs import PATIENCE, run_module, user_environment

TEST = "def test_it(world): pass\n"
JOB = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "RANK": "0"}
_PORTS = contextlib.ExitStack()


@pytest.fixture
def projects(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "it_test.py").write_text(TEST)
    return tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / "b")


def new_job():
    port = _PORTS.enter_context(reserved_port())  # Other tests open ports meanwhile.
    return {**JOB, "DISTTEST_JOB_KEY": KEY, "DISTTEST_JOB_PORT": port}


def run_job(*projects, all_also=None, last_also=None):
    job = new_job() | (all_also or {})

    def run(rank):
        env = {**job, "RANK": rank, **(last_also or {} if rank == len(projects) - 1 else {})}
        return run_module("pytest", "--disttest-join-job", cwd=projects[rank], env=env)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, range(len(projects))))


def start_on_one_host(project, *command):
    job = new_job()
    return [
        subprocess.Popen(
            [sys.executable, *command],
            cwd=project,
            env=user_environment(**{**job, "RANK": rank, "LOCAL_RANK": rank}, GROUP_RANK=0),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    "command", [("disttest", "--join-job"), ("pytest", "--disttest-join-job")], ids=lambda c: c[0]
)
def test_a_signal_on_the_way_out_does_not_change_the_code(projects, command):
    """torchrun sends one to the others as soon as a process has exited with a failure."""
    (projects[0] / "it_test.py").write_text("def test_it(world): assert False")
    late_signal = """
import os, runpy, signal, sys
try:
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
finally:
    os.kill(os.getpid(), signal.SIGTERM)
"""
    for process in start_on_one_host(projects[0], "-c", late_signal, *command):
        output, _ = process.communicate(timeout=PATIENCE)
        assert process.returncode == 1, output
        assert "disttest: error" not in output


def test_a_process_that_only_stands_by_says_why_it_leaves(projects):
    """torchrun then ends its host's first process, which may not have said it yet."""
    (projects[0] / "it_test.py").write_text("import os; os._exit(0)")
    first, other = start_on_one_host(projects[0], "-m", "pytest", "--disttest-join-job")
    first.communicate(timeout=PATIENCE)
    assert "lost the job's first host" in other.communicate(timeout=PATIENCE)[0]
    assert other.returncode == 4


def test_each_host_imports_a_library_once_for_each_of_its_ranks(projects, tmp_path):
    site = Site(tmp_path)
    site.install(slow="import time; time.sleep(0.05)")
    for project in projects:
        (project / "it_test.py").write_text(
            "import pytest, slow\n"
            "@pytest.mark.parametrize('number', range(3))\n"
            "def test_it(world, number): raise KeyError\n"
        )
    first, _ = run_job(*projects, all_also=site.variables)
    failed = ["KeyError" in case.first_line for case in first.cases.values()]
    assert failed == [True] * 3, first.output
    assert site.imports == {"slow": 1 + len(projects)}  # The controller, and each rank's holder.


def test_a_test_for_one_node_runs_on_the_first_host(projects):
    source = "import pytest\n@pytest.mark.distributed(nodes=1)\ndef test_it(world): pass\n"
    for project in projects:
        (project / "it_test.py").write_text(source)
    first, _ = run_job(*projects)
    assert first.outcomes == {"test_it[gloo-w1]": "passed"}, first.output


def test_other_test_files_are_named_on_every_host(projects):
    (projects[1] / "it_test.py").write_text(TEST + "# changed\n")
    for run in run_job(*projects):
        assert run.code == 4
        assert f"has other test files: {projects[1]}/it_test.py differs" in run.output


def test_another_torch_is_named_on_every_host(projects, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '1.2.3'\n")
    for run in run_job(*projects, last_also={"PYTHONPATH": tmp_path}):
        assert run.code == 4
        assert "has torch 1.2.3, but node 0" in run.output


def test_a_host_that_never_joins_is_named(projects):
    (run,) = run_job(projects[0], last_also={"DISTTEST_JOB_TIMEOUT": 0.1})
    assert run.code == 4
    assert "1 of the job's 2 processes did not join" in run.output
    assert "ranks 1." in run.output


def test_another_world_size_is_named_on_both_sides(projects):
    for run in run_job(*projects, last_also={"WORLD_SIZE": 3, "LOCAL_RANK": 1}):
        assert run.code == 4
        assert re.search("rank 1 on .* has WORLD_SIZE 3, but rank 0 .* WORLD_SIZE 2", run.output)


def test_a_missing_package_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cryptography'] = None")
    run = run_module("disttest", "--join-job", env={**new_job(), "PYTHONPATH": tmp_path})
    assert run.code == 4
    assert "needs the package cryptography on every host: pip install" in run.output


def test_torchrun_without_the_option_is_refused_but_its_stale_variables_are_not(projects):
    stale = {**JOB, "TORCHELASTIC_RUN_ID": "none"}
    (launcher := projects[0] / "torchrun").write_text(
        "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-m', 'pytest']))"
    )
    done = subprocess.run(
        [sys.executable, launcher],
        cwd=projects[0],
        env=user_environment(**stale),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 4
    assert "--join-job" in done.stderr
    assert run_module("pytest", cwd=projects[0], env=stale).code == 0


def test_the_key_comes_from_the_variable_or_a_private_file(tmp_path):
    variables = {**JOB, "DISTTEST_JOB_KEY_FILE": str(key_file := tmp_path / "key")}
    with pytest.raises(JobError, match=r"DISTTEST_JOB_KEY is not set.*secrets\.token_hex"):
        Job.read(variables)
    key_file.write_text(f"{KEY}\n")
    key_file.chmod(0o640)
    with pytest.raises(JobError, match="chmod 600"):
        Job.read(variables)
    key_file.chmod(0o600)
    assert Job.read(variables).key == KEY.encode()
    assert Job.read({**variables, "DISTTEST_JOB_KEY": KEY * 2}).key == KEY.encode() * 2
    with pytest.raises(JobError, match=r"in DISTTEST_JOB_KEY is too short.*has 31.*token_hex"):
        Job.read({**variables, "DISTTEST_JOB_KEY": KEY[:31]})
    key_file.write_text("a\n")
    with pytest.raises(JobError, match=f"in {key_file} is too short"):
        Job.read(variables)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],c", "gpu07"), ("r[1,3]n[05-9]", "r1n05")],
)
def test_slurms_first_host(hosts, first):
    assert first_host(hosts) == first
