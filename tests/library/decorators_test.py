"""The decorators in one process. on_ranks_test.py has them on ranks."""

import errno
import gc
import inspect
import os
import re
import socket
import unittest
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import disttest
from disttest import errors, parameterize, rerun_on_exception
from disttest._config import process_context


def test_the_top_parameterize_is_the_outer_loop():
    calls = []

    @parameterize("a", [1, 2])
    @parameterize("b", iter("xy"))
    def record(a, b):
        calls.append(f"{a}{b}")
        return "dropped"

    assert record() is None
    record()
    assert calls == ["1x", "1y", "2x", "2y"] * 2
    assert record.__name__ == "record"


def test_parameterize_passes_other_arguments_on():
    calls = []

    class Holder:
        @parameterize("a", [1, 2])
        def method(self, before, a, after, *, keyword=None):
            calls.append((self, before, a, after, keyword))

    holder = Holder()
    holder.method("b", "c", keyword="k")
    holder.method(after="c", before="b", keyword="k")
    assert calls == [(holder, "b", 1, "c", "k"), (holder, "b", 2, "c", "k")] * 2
    assert str(inspect.signature(holder.method)) == "(before, after, *, keyword=None)"


@pytest.fixture
def seen():
    values = []
    yield values
    assert values == [1, 2]


@parameterize("value", [1, 2])
@pytest.mark.parametrize("other", ["x"])
def test_parameterize_beside_fixtures(value, seen, other):
    seen.append(value)


def test_parameterize_rejects_a_callers_value():
    func = parameterize("a", [1])(lambda a: None)
    with pytest.raises(TypeError, match="a is set by parameterize"):
        func(a=2)
    with pytest.raises(TypeError, match="a is set by parameterize"):
        func(2)


def test_a_failure_names_its_values_and_ends_the_loop():
    calls = []

    @parameterize("a", [1, 2])
    @parameterize("b", ["x", "y"])
    def fails(**case):
        calls.append(case)
        raise KeyError("boom")

    with pytest.raises(KeyError) as raised:
        fails()
    assert raised.value.__notes__ == ["with b='x'", "with a=1"]
    assert len(calls) == 1


def failing(*exceptions):
    """A function that raises each of these in turn, and then returns its arguments."""

    def func(*args, **kwargs):
        func.calls += 1
        if func.calls <= len(exceptions):
            raise exceptions[func.calls - 1]
        return args, kwargs

    func.calls = 0
    return func


def calls_made(decorator, *exceptions):
    func = failing(*exceptions)
    try:
        decorator(func)()
    except BaseException as exc:
        assert exc is exceptions[func.calls - 1]
    return func.calls


def test_rerun_returns_the_first_success_and_says_so(capsys, monkeypatch):
    told = []
    monkeypatch.setattr(process_context.current, "on_retry", told.append)
    first = ValueError("flaky\nmore")
    func = rerun_on_exception()(failing(first))
    assert func(1, b=2) == ((1,), {"b": 2})
    assert func.__name__ == "func"
    assert "try 1 of 5 raised ValueError: flaky\n" in capsys.readouterr().out
    assert told == [first]


def test_max_try_counts_all_calls_and_the_last_exception_is_raised():
    exceptions = [ValueError(number) for number in range(20)]
    with pytest.raises(ValueError, match=r"^4$"):
        rerun_on_exception()(failing(*exceptions))()
    assert calls_made(rerun_on_exception(max_try=1), *exceptions) == 1
    assert calls_made(rerun_on_exception(max_try=None), *exceptions) == 21


@pytest.mark.parametrize(
    ("arguments", "exc", "retried"),
    [
        ((KeyError,), ValueError(), False),
        (((KeyError, ValueError),), ValueError(), True),
        ((LookupError,), KeyError(), True),
        ((ValueError, "busy"), ValueError("first\nbusy now"), True),
        ((ValueError, re.compile("busy")), ValueError("busy"), True),
        ((ValueError, "busy"), ValueError("not busy"), False),
        ((BaseException,), pytest.fail.Exception("failed"), True),
        ((BaseException,), unittest.SkipTest("no"), False),
        ((BaseException,), pytest.skip.Exception("no"), False),
        ((BaseException,), pytest.xfail.Exception("no"), False),
        ((BaseException,), KeyboardInterrupt(), False),
    ],
)
def test_what_rerun_retries(arguments, exc, retried):
    assert calls_made(rerun_on_exception(*arguments), exc) == 1 + retried


def test_rerun_if_retryable():
    decorator = disttest.rerun_if_retryable(max_try=3)
    assert calls_made(decorator, *[errors.OperationTimeout("recv", 1)] * 5) == 3
    assert calls_made(decorator, FileNotFoundError("late")) == 2
    assert calls_made(decorator, errors.RankOutOfBounds(7, 2)) == 1
    assert calls_made(decorator, AssertionError("wrong")) == 1


def clash_on_a_port(rank=0):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], 1, True)


def test_rerun_if_address_is_in_use():
    with pytest.raises(dist.DistNetworkError) as direct:
        clash_on_a_port()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException) as from_child:
        torch.multiprocessing.start_processes(clash_on_a_port, start_method="fork")
    typed = errors.DistributedError.from_exception(direct.value)
    decorator = disttest.rerun_if_address_is_in_use()
    for exc in (direct.value, from_child.value, typed, OSError(os.strerror(errno.EADDRINUSE))):
        assert calls_made(decorator, *[exc] * 9) == 5
    assert calls_made(decorator, dist.DistNetworkError("Failed to recv")) == 1
    assert calls_made(decorator, AssertionError("address already in use")) == 1


def test_only_the_running_tests_own_policies_are_left_to_the_launcher(monkeypatch):
    decorator = rerun_on_exception(ValueError)
    test = disttest.clear_cache_before_run()(decorator(failing(ValueError())))
    (policy,) = getattr(test, process_context.RETRY_ATTRIBUTE)
    monkeypatch.setattr(process_context.current, "gang_retries", (policy,))
    with pytest.raises(ValueError):
        test()
    assert calls_made(decorator, ValueError()) == 2


def test_policies_are_kept_innermost_first():
    test = rerun_on_exception(max_try=2)(rerun_on_exception(max_try=3)(lambda: None))
    assert [policy.max_try for policy in getattr(test, process_context.RETRY_ATTRIBUTE)] == [3, 2]


def skip_reason(decorator):
    try:
        assert decorator(lambda value: value)("result") == "result"
    except unittest.SkipTest as skip:
        return str(skip)
    return None


def test_skip_if_not_enough_gpus():
    gpus = torch.cuda.device_count()
    assert skip_reason(disttest.skip_if_not_enough_gpus(gpus)) is None
    decorator = disttest.skip_if_not_enough_gpus(gpus + 1)
    assert skip_reason(decorator) == f"needs {gpus + 1} or more GPUs, and found {gpus}"
    with mock.patch("torch.cuda.device_count", return_value=gpus + 1):
        assert skip_reason(decorator) is None


def test_skip_if_world_too_small_with_no_group():
    assert skip_reason(disttest.skip_if_world_too_small(1)) is None
    assert "the world has 1" in skip_reason(disttest.skip_if_world_too_small(2))


def test_skip_if_backend_missing():
    for backend in ("gloo", "GLOO", "cpu:gloo"):
        assert skip_reason(disttest.skip_if_backend_missing(backend)) is None
    for backend in ("bogus", "cpu:gloo,cuda:bogus"):
        assert backend in skip_reason(disttest.skip_if_backend_missing(backend))
    with mock.patch("torch.cuda.device_count", return_value=0):
        for backend in ("gloo_cuda", "cpu:gloo,cuda:gloo"):
            assert "GPU" in skip_reason(disttest.skip_if_backend_missing(backend))
        assert skip_reason(disttest.skip_if_backend_missing("nccl"))


@pytest.mark.parametrize(("value", "skips"), [("1", False), ("true", True), (None, True)])
def test_run_on_environment_flag(monkeypatch, value, skips):
    monkeypatch.delenv("SLOW_TESTS", raising=False)
    if value:
        monkeypatch.setenv("SLOW_TESTS", value)
    mark = disttest.run_on_environment_flag("slow_tests")
    assert (mark.name, mark.args, mark.kwargs) == (
        "skipif",
        (skips,),
        {"reason": "needs SLOW_TESTS=1"},
    )


def test_clear_cache_before_run_collects_garbage_and_keeps_the_result():
    class Cycle:
        def __init__(self):
            self.me = self

    gc.disable()
    try:
        garbage = weakref.ref(Cycle())
        assert disttest.clear_cache_before_run()(lambda: garbage() is None)() is True
    finally:
        gc.enable()


def test_dummy_dataloader():
    numbers = iter(range(99))
    loader = disttest.DummyDataloader(lambda: next(numbers), length=3)
    assert (len(loader), list(loader), list(loader)) == (3, [0, 1, 2], [3, 4, 5])
    assert len(list(disttest.DummyDataloader(dict))) == 10


def test_free_port_can_be_bound():
    port = disttest.free_port()
    with socket.socket() as server:
        server.bind(("127.0.0.1", port))
        assert server.getsockname()[1] == port


def takes_a(a):
    pass


async def coroutine(a):
    pass


def generator(a):
    yield a


REFUSED = {
    "argument must be the name": lambda: parameterize(["a"], [1]),
    "values must be a list of values, not 3": lambda: parameterize("a", 3),
    "values must be a list of values, not 'xy'": lambda: parameterize("a", "xy"),
    "values must not be empty": lambda: parameterize("a", []),
    "'b' is not one of (a)": lambda: parameterize("b", [1])(takes_a),
    "parameterized twice": lambda: parameterize("a", [1])(parameterize("a", [2])(takes_a)),
    "parameterize takes a function": lambda: parameterize("a", [1])(unittest.TestCase),
    "generator <function coroutine": lambda: parameterize("a", [1])(coroutine),
    "generator <function generator": lambda: rerun_on_exception()(generator),
    "exception_type must be an exception class": lambda: rerun_on_exception(ValueError("x")),
    "tuple of them, not ()": lambda: rerun_on_exception(()),
    "parentheses missing": lambda: rerun_on_exception(takes_a),
    "pattern must be a regular expression, not '('": lambda: rerun_on_exception(pattern="("),
    "pattern must be a regular expression or None": lambda: rerun_on_exception(pattern=b"x"),
    "max_try must be a whole number, 1 or more, not 0": lambda: rerun_on_exception(max_try=0),
    "1 or more, not 2.0": lambda: rerun_on_exception(max_try=2.0),
    "1 or more, not True": lambda: disttest.rerun_if_retryable(True),
    "min_gpus must be": lambda: disttest.skip_if_not_enough_gpus("2"),
    "min_world_size must be": lambda: disttest.skip_if_world_too_small(0),
    "backend must be": lambda: disttest.skip_if_backend_missing(""),
    "name must be": lambda: disttest.run_on_environment_flag(takes_a),
    "data_gen_fn must be": lambda: disttest.DummyDataloader([1]),
    "length must be": lambda: disttest.DummyDataloader(dict, -1),
    "decorates a test method": lambda: disttest.skip_cuda_leak_check(True),
    "manager_join takes a function": lambda: disttest.DistTestCase.manager_join(None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_when_the_decorator_is_applied(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        REFUSED[message]()
