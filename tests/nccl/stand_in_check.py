"""The diagnosis on a compiled backend with NCCL's habits, and NVML's errors on a stub library."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from tests.support.runs import marked_line, run_disttest, user_environment

FOLDER = Path(__file__).parent / "stand_in"
PROGRAMS = FOLDER / "programs.py"
COMPILER = os.environ.get("CXX", "g++")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    built = tmp_path_factory.mktemp("stand-in")
    headers = [
        *cpp_extension.include_paths(),
        sysconfig.get_path("include"),
        f"{sys.prefix}/include",
    ]
    libraries = [f"{torch.__path__[0]}/lib", f"{sys.prefix}/lib"]
    subprocess.run(
        [
            *(COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", FOLDER / "backend.cpp"),
            *(f"-I{folder}" for folder in headers),
            *(f"-L{folder}" for folder in libraries),
            *("-lc10", "-ltorch_cpu", "-ltorch_python", "-o", built / "nccl_stand_in.so"),
        ],
        check=True,
    )
    arguments = ("--backend=cpu:nccl-lazy", "--world-size=3", "--case-timeout=60")
    return run_disttest(PROGRAMS, *arguments, env={"PYTHONPATH": built})


def named(run, prefix):
    return {name: case for name, case in run.cases.items() if name.startswith(prefix)}


def test_each_hang_is_a_deadlock_of_the_absent_rank_with_the_users_line(run):
    hangs = named(run, "test_hang")
    assert len(hangs) == 8, run.output
    for name, case in hangs.items():
        assert case.first_line.startswith("rank 1: Deadlock"), f"{name}: {case.text}"
        assert marked_line(PROGRAMS, name.partition("[")[0]) in case.first_line


@pytest.mark.parametrize("test", ["test_knot_all_receive", "test_knot_both_send_first"])
def test_the_advice_is_nccls(run, test):
    assert ": Deadlock" in run[test].first_line, run[test].text
    assert marked_line(PROGRAMS, test) in run[test].first_line
    assert "batch_isend_irecv" in run[test].text
    assert "use isend" not in run[test].text


def test_a_buffer_in_flight_is_watched(run):
    start, line, _ = run["test_race"].first_line.partition(marked_line(PROGRAMS, "test_race"))
    assert line and start.startswith("ranks 0-2: BufferRace")


def test_a_host_that_is_still_working_is_left_alone(run):
    legal = named(run, "test_legal")
    assert len(legal) == 7
    assert {name: case.text for name, case in legal.items() if case.outcome != "passed"} == {}


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    built = tmp_path_factory.mktemp("nvml")
    options = ("-xc", "-shared", "-fPIC", "-o", built / "libnvidia-ml.so.1")
    subprocess.run([COMPILER, *options, FOLDER / "nvml.c"], check=True)
    return {"LD_LIBRARY_PATH": built}


@pytest.mark.parametrize(
    ("failure", "says"),
    [
        ({}, "['GPU-0', 'GPU-1', 'GPU-2']"),
        ({"FAIL_HANDLE": 4}, "['GPU-0', 'GPU-2']"),
        ({"FAIL_HANDLE": 15}, "NVML says 'GPU is lost' (code 15)"),
        ({"FAIL_COUNT": 999}, "(code 999)"),
        ({"FAIL_UUID": 999}, "(code 999)"),
    ],
)
def test_devices_are_listed_or_the_error_is_told(nvml, failure, says):
    script = "from disttest._platform.gpu import devices; print(devices.visible({}))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=user_environment(**nvml, **failure),
        capture_output=True,
        text=True,
    )
    assert says in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("code", "exit_code", "says"),
    [(18, 4, "version mismatch"), (9, 0, "Driver Not Loaded")],
)
def test_a_broken_driver_is_no_reason_to_skip_but_a_missing_one_is(
    nvml, tmp_path, code, exit_code, says
):
    test = "import pytest\n@pytest.mark.distributed(backend='nccl')\ndef test_it(): pass\n"
    (tmp_path / "gpu_test.py").write_text(test)
    run = run_disttest(cwd=tmp_path, env={**nvml, "FAIL_INIT": code})
    assert run.code == exit_code
    assert says in run.output
