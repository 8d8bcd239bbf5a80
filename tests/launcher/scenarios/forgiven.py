"""An expected or retried failure on rank 0, with something else beside it. At world size 3."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import disttest
from disttest import errors, faults

RANK = int(os.environ["RANK"])
on_rank_0 = pytest.mark.xfail(RANK == 0, reason="known on rank 0 only")
reruns = disttest.rerun_on_exception(ConnectionError)


def is_first_try(name):
    path = os.path.join(os.environ["TMPDIR"], f"{name}-{RANK}")
    return not os.path.exists(path) and os.mkdir(path) is None


def fail_on_rank_0(kind=KeyError):
    if RANK == 0:
        raise kind("known")


@on_rank_0
@pytest.mark.distributed(timeout=3)
def test_xfail_beside_a_hang():
    fail_on_rank_0()
    if RANK == 1:
        time.sleep(3600)  # here


@on_rank_0
def test_xfail_beside_a_deadlock():
    fail_on_rank_0()
    if RANK == 1:
        dist.recv(torch.ones(1), 2)  # here


@pytest.mark.xfail(raises=KeyError)
def test_xfail_beside_the_words_of_a_lost_peer():
    fail_on_rank_0()
    if RANK == 1:
        raise RuntimeError("upload of the log: Connection reset by peer")  # here


@pytest.mark.xfail(raises=KeyError)
@pytest.mark.distributed(timeout=3)
def test_xfail_and_a_hang_in_teardown(request):
    if RANK == 1:
        request.addfinalizer(lambda: time.sleep(3600))  # here
    raise KeyError


@reruns
def test_rerun_beside_an_error():
    if is_first_try("error"):
        fail_on_rank_0(ConnectionError)
        time.sleep(1)
        assert RANK != 1  # here


@reruns
def test_rerun_beside_a_crash():
    if is_first_try("crash"):
        fail_on_rank_0(ConnectionError)
        time.sleep(1)
        if RANK == 1:
            os.abort()  # here


@reruns
@pytest.mark.distributed(timeout=3)
def test_rerun_beside_a_hang():
    if is_first_try("hang"):
        fail_on_rank_0(ConnectionError)
        if RANK == 1:
            time.sleep(3600)  # here


@reruns
def test_rerun_and_an_error_in_teardown(request):
    if is_first_try("teardown"):
        if RANK == 1:
            request.addfinalizer(lambda: {}["state"])  # here
        fail_on_rank_0(ConnectionError)


class OperationTimeout(Exception):
    """The user's own, which happens to have the name of one of disttest's."""


@pytest.mark.parametrize("error", [OperationTimeout(), errors.OperationTimeout("upload", 1)])
def test_own_timeout_error(error):
    if RANK == 1:
        dist.all_reduce(torch.ones(1), async_op=True)
        raise error  # here
    time.sleep(3600)


@on_rank_0
def test_covered_peers_wait_for_it():
    fail_on_rank_0()
    dist.barrier()


@on_rank_0
def test_covered_peers_wait_for_each_other_and_for_it():
    fail_on_rank_0()
    dist.recv(torch.ones(1), RANK - 1)


@on_rank_0
def test_covered_peers_wait_for_its_key():
    fail_on_rank_0()
    dist.distributed_c10d._get_default_store().wait(["ready"])


@on_rank_0
def test_covered_a_framework_wraps_the_lost_connection():
    if RANK == 0:
        os.abort()
    try:
        dist.recv(torch.ones(1), 0)
    except RuntimeError as error:
        raise ValueError("the step failed") from error


@reruns
def test_retried_peers_wait_for_it():
    if is_first_try("wait"):
        fail_on_rank_0(ConnectionError)
    dist.barrier()


@reruns
def test_retried_all_fail_at_different_times():
    if is_first_try("all"):
        time.sleep(RANK * 0.4)
        raise ConnectionError


@disttest.rerun_if_retryable()
def test_retried_after_a_lost_peer():
    if is_first_try("lost"):
        faults.kill(0)
    dist.barrier()
