"""Backends that disttest does not know, tensors on the wrong device, and torch's newer calls."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from disttest._observer import devices
from disttest.errors import InvalidArgument
from tests.support.runs import marked_line, run_disttest

SCENARIOS = Path(__file__).parent / "scenarios"
PROGRAMS, REGROUPING = SCENARIOS / "backends" / "programs.py", SCENARIOS / "regrouping.py"


@pytest.fixture(scope="module")
def run():
    return run_disttest(PROGRAMS, REGROUPING, "--case-timeout=60", env={"DISTTEST_GPUS": ""})


def test_legal_programs_pass(run):
    lacking = "skipped" if torch.__version__ < "2.16" else "passed"
    legal = {name: case for name, case in run.cases.items() if name.startswith("test_legal")}
    assert len(legal) == 11, run.output
    for name, case in legal.items():
        is_new = "split" in name or "reconfigure" in name
        assert case.outcome == (lacking if is_new else "passed"), f"{name}: {case.text}"


@pytest.mark.parametrize(
    ("backend", "words"), [("for_mtia", "is for mtia devices"), ("for_cuda", "needs a GPU")]
)
def test_a_backend_is_not_given_the_cpu_for_want_of_its_device(run, backend, words):
    case = run[f"test_absent_device[{backend}-w2]"]
    assert case.outcome == "skipped" and words in case.message, case


def assert_found(run, path, name, start, words):
    assert run[name].first_line.startswith(start), run[name]
    assert marked_line(path, name.partition("[")[0]) in run[name].first_line
    assert words in run[name].first_line


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("test_race_on_any_backend", "ranks 0-1: BufferRace", "in flight"),
        ("test_cpu_tensor_on_nccl", "ranks 0-1: ", "on the CPU, and this group has only NCCL"),
        ("test_name[all_gather_single-gloo-w2]", "rank 1: Deadlock", "in all_gather_single at"),
        ("test_name[all_gather_into_tensor-gloo-w2]", "rank 1: Deadlock", "gather_into_tensor at"),
        ("test_mismatch_after_a_shrink", "rank 2: InvalidArgument", "float32 on rank 1"),
        ("test_alone_in_shrink_group", "rank 2: Deadlock", "rank 1 waiting in shrink_group"),
    ],
)
def test_the_rank_the_line_and_the_cause_are_named(run, name, start, words):
    assert_found(run, REGROUPING if "shrink" in name else PROGRAMS, name, start, words)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch lacks them")
@pytest.mark.parametrize(
    ("path", "name", "start", "words"),
    [
        (PROGRAMS, "test_new_method_of_a_backend", "rank 1: InvalidArgument", "dtype int32"),
        (PROGRAMS, "test_wait_tensors", "rank 1: Deadlock", "all_reduce"),
        *(
            (REGROUPING, f"test_alone_in_split_group[{backend}-w3]", "rank 1: Deadlock", "split_gr")
            for backend in ("gloo", "nccl_sim", "dry_run")
        ),
        (REGROUPING, "test_split_without_a_non_member", "rank 1: Deadlock", "may hang on NCCL"),
        (REGROUPING, "test_mismatch_after_reconfigure", "rank 2: InvalidArgument", "on rank 1"),
        (REGROUPING, "test_alone_in_reconfigure", "rank 2: Deadlock", "waiting in reconfigure"),
    ],
    ids=lambda value: value if str(value).startswith("test_") else "",
)
def test_the_same_for_the_calls_of_newer_torches(run, path, name, start, words):
    assert_found(run, path, name, start, words)


@pytest.fixture
def call_on(monkeypatch):
    """Makes a call as local rank 1 would on an NCCL group. There is no GPU, so all is mocked."""

    def call(gpu, backend, count=2, host_id=""):
        monkeypatch.setattr(devices.nccl, "device_served", lambda group: "cuda")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setenv("LOCAL_RANK", "1")
        monkeypatch.setenv("NCCL_HOSTID", host_id)
        known = SimpleNamespace(misplacement=devices.misplacement(None, torch.device("cuda", gpu)))
        return devices.intercept(backend, SimpleNamespace(known=known))

    return call


def test_gpu_0_for_want_of_set_device_is_named(call_on):
    def refuse(_):
        raise torch.distributed.DistBackendError("Duplicate GPU detected")

    with pytest.raises(torch.distributed.DistBackendError, match=r"(?s)set_device.*Duplicate"):
        call_on(0, refuse)
    with pytest.raises(InvalidArgument, match="this rank's is GPU 1"):
        call_on(0, lambda _: "sent", host_id="disttest-rank-1")


@pytest.mark.parametrize(
    "place",
    [
        {"gpu": 1, "host_id": "disttest-rank-1"},
        {"gpu": 0, "count": 1, "host_id": "disttest-rank-1"},
        {"gpu": 0},
    ],
    ids=["its own", "the only one", "one that NCCL takes"],
)
def test_other_choices_of_a_gpu_are_left_alone(call_on, place):
    assert call_on(backend=lambda _: "sent", **place) == "sent"
