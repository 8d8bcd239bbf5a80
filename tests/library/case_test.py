"""The members of TestCase other than comparisons and expectations."""

import random
import sys
import unittest
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import disttest
from disttest._config import process_context
from disttest._testing import cuda_leaks

case = disttest.TestCase()


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def draws_from(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return draws()


def test_set_up_seeds_all_three_generators(monkeypatch):
    case.setUp()
    assert draws() == draws_from(1234)
    monkeypatch.setattr(process_context.current, "seed", 7)
    case.setUp()
    assert draws() == draws_from(7)


def test_object_in_goes_by_identity():
    item = [1]
    case.assertObjectIn(item, iter([[1], item]))
    with pytest.raises(AssertionError):
        case.assertObjectIn(item, [[1]])


def test_the_regex_assertions_are_unittests():
    case.assertRegex("rank 1", r"\d")
    with case.assertRaisesRegex(AssertionError, "didn't match"):
        case.assertRegex("rank", r"\d")


def warn():
    warnings.warn("first", DeprecationWarning, stacklevel=1)
    warnings.warn("the second one", UserWarning, stacklevel=1)


@pytest.mark.filterwarnings("ignore")
def test_warns_with_a_callable():
    case.assertWarns(warn)
    case.assertWarnsRegex(warn, "second")
    case.assertWarnsRegex(callable=warn, regex="first")
    with pytest.raises(AssertionError, match="no warning was issued : why"):
        case.assertWarns(lambda: None, "why")
    with pytest.raises(AssertionError, match=r"no warning matches 'third'.* : why"):
        case.assertWarnsRegex(warn, "third", msg="why")


@pytest.mark.filterwarnings("ignore")
def test_warns_as_in_unittest():
    with case.assertWarns(UserWarning) as caught:
        warn()
    assert str(caught.warning) == "the second one"
    case.assertWarns((FutureWarning, UserWarning), warn)
    case.assertWarnsRegex(DeprecationWarning, "first", warn)
    with pytest.raises(AssertionError), case.assertWarnsRegex(DeprecationWarning, "second"):
        warn()
    with pytest.raises(AssertionError):
        case.assertWarns(FutureWarning, warn)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 3), max_size=3), st.integers(0, 12), st.booleans(), st.data())
def test_generated_sparse_tensors_coalesce_to_their_sums(size, nnz, uncoalesced, data):
    case.setUp()
    sparse_dim = data.draw(st.integers(min(1, len(size)), len(size)))
    tensor, indices, values = case.genSparseTensor(size, sparse_dim, nnz, uncoalesced)
    assert (list(tensor.shape), tensor.sparse_dim()) == (size, sparse_dim)
    assert list(values.shape) == [indices.shape[1], *size[sparse_dim:]]
    if uncoalesced:
        assert indices.shape[1] == 2 * nnz
        assert torch.equal(indices[:, :nnz], indices[:, nnz:])
    else:
        assert tensor.is_coalesced() and indices.shape[1] <= nnz

    dense = torch.zeros(size)
    for position, value in zip(indices.t().tolist(), values, strict=True):
        dense[tuple(position)] += value
    values.zero_()  # A copy, so the tensor must not notice.
    torch.testing.assert_close(case.safeToDense(tensor), dense)
    assert case.safeCoalesce(tensor).is_coalesced()


def test_an_empty_sparse_dimension_takes_no_entries():
    assert case.safeToDense(case.genSparseTensor((0, 2), 1, 0, True)[0]).shape == (0, 2)
    with pytest.raises(AssertionError, match="empty sparse dimension"):
        case.genSparseTensor((0, 2), 1, 3, False)


def coo(indices, values, **options):
    return torch.sparse_coo_tensor([indices], values, (3,), check_invariants=False, **options)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (coo([0, 2], [5.0, 3.0], is_coalesced=False), "did not mark"),
        (coo([2, 0], [3.0, 5.0], is_coalesced=True), "sorted, distinct indices"),
        (coo([0, 2], [5.0, 2.0], is_coalesced=True), "not the sums"),
    ],
)
def test_safe_coalesce_catches_a_wrong_coalesce(wrong, message):
    with (
        mock.patch.object(torch.Tensor, "coalesce", return_value=wrong),
        pytest.raises(AssertionError, match=message),
    ):
        case.safeCoalesce(coo([2, 0, 2], [1.0, 5.0, 2.0]))


@pytest.fixture
def allocated(monkeypatch):
    """Stands in for the allocator's counters on two GPUs."""
    counters = [0, 512]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(counters))
    monkeypatch.setattr(torch.cuda, "memory_allocated", counters.__getitem__)
    monkeypatch.setattr(cuda_leaks, "_start_cuda", lambda: None)
    return counters


@pytest.mark.parametrize("change", [512, -512])
def test_any_change_of_gpu_memory_is_a_leak(allocated, change):
    with case.assertLeaksNoCudaTensors():
        pass
    with (
        pytest.raises(AssertionError, match=f"step leaked CUDA memory: {change} bytes on device 1"),
        case.assertLeaksNoCudaTensors("step"),
    ):
        allocated[1] += change


def test_no_leak_check_after_an_exception(allocated):
    with pytest.raises(KeyError), case.assertLeaksNoCudaTensors():
        allocated[0] += 1
        raise KeyError


@disttest.skip_if_not_enough_gpus(1)
def test_the_leak_check_on_a_real_gpu():
    with case.assertLeaksNoCudaTensors():
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
    kept = []
    with pytest.raises(AssertionError, match="512 bytes"), case.assertLeaksNoCudaTensors():
        kept.append(torch.ones(128, device="cuda"))


def failed_tests(case_class):
    result = unittest.TestResult()
    unittest.TestLoader().loadTestsFromTestCase(case_class).run(result)
    assert result.testsRun
    return {test.id().rpartition(".")[2]: text for test, text in result.failures + result.errors}


def test_which_tests_get_the_leak_check(allocated):
    def leak(self):
        allocated[0] += 8

    class Unchecked(disttest.TestCase):
        test_cuda = test_on_GPU = test_plain = leak
        test_cuda_exempt = disttest.skip_cuda_leak_check(lambda self: leak(self))

    class Checked(Unchecked):
        check_cuda_leaks = True

    assert not failed_tests(Unchecked)
    failures = failed_tests(Checked)
    assert failures.keys() == {"test_cuda", "test_on_GPU"}
    assert "Checked.test_cuda leaked CUDA memory: 8 bytes on device 0" in failures["test_cuda"]


def test_wrap_with_cuda_memory_check(allocated):
    assert case.wrap_with_cuda_memory_check(lambda value: value)(3) == 3
    leaking = case.wrap_with_cuda_memory_check(lambda: allocated.__setitem__(0, 4))
    assert leaking.__self__ is case
    with pytest.raises(AssertionError, match="4 bytes on device 0"):
        leaking()


def test_a_dist_test_case_does_not_pass_under_a_runner_that_has_no_ranks(monkeypatch):
    class Lonely(disttest.DistTestCase):
        def test_nothing(self):
            pass

    monkeypatch.delitem(sys.modules, "disttest._plugin", raising=False)
    assert "must run on ranks" in failed_tests(Lonely)["test_nothing"]
    with pytest.raises(RuntimeError, match="must run on ranks"):
        Lonely.manager_join(lambda: None)()
