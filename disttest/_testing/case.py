"""The base class of tests that compare tensors."""

from __future__ import annotations

import functools
import inspect
import random
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from absl import flags
from absl.testing import absltest

from disttest._config import process_context
from disttest._testing import cuda_leaks, expectations, inline_literals, sparse
from disttest._testing.mismatch import Comparison

# unittest and pytest leave the frames of a module with this name out of tracebacks.
__unittest = True

_Method = TypeVar("_Method", bound=Callable[..., Any])
_NO_LEAK_CHECK_ATTRIBUTE = "_disttest_no_cuda_leak_check"


def skip_cuda_leak_check(method: _Method) -> _Method:
    """Exempts one test of a class that sets `check_cuda_leaks`."""
    if not inspect.isfunction(method):
        raise TypeError(f"skip_cuda_leak_check decorates a test method, not {method!r}")
    setattr(method, _NO_LEAK_CHECK_ATTRIBUTE, True)
    return method


def _is_warning_category(value: object) -> bool:
    return isinstance(value, tuple) or (isinstance(value, type) and issubclass(value, Warning))


class TestCase(absltest.TestCase):
    """An absl test case with seeded generators, tolerant comparisons and recorded expectations."""

    precision: float = 1e-5
    """The absolute tolerance of the assertEqual family. There is no relative one."""
    check_cuda_leaks = False
    """Whether tests with `cuda` or `gpu` in their id run inside assertLeaksNoCudaTensors."""
    maxDiff = None  # type: ignore[assignment]
    longMessage = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        module = sys.modules.get(cls.__module__)
        filename = getattr(module, "__file__", None)
        if filename and expectations.accepting():
            inline_literals.remember(vars(module), filename)

    def __init__(self, method_name: str = "runTest", *, methodName: str | None = None) -> None:
        method_name = methodName or method_name
        super().__init__(method_name)
        method = getattr(self, method_name, None)
        if (
            method is not None
            and self.check_cuda_leaks
            and not getattr(method, _NO_LEAK_CHECK_ATTRIBUTE, False)
            and re.search("cuda|gpu", self.id().lower())
            # Unlike is_available(), this leaves the process fit to fork.
            and torch.cuda.device_count() > 0
        ):
            setattr(self, method_name, self.wrap_with_cuda_memory_check(method))

    def setUp(self) -> None:
        # absl's own helpers read flags, and plain pytest parses none.
        if not flags.FLAGS.is_parsed():
            flags.FLAGS.mark_as_parsed()
        super().setUp()
        seed = process_context.current.seed
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def assertLeaksNoCudaTensors(self, name: str | None = None) -> AbstractContextManager[None]:
        """Fails if the block changes the memory allocated on any GPU, up or down."""
        return cuda_leaks.no_cuda_leaks(self.id() if name is None else name)

    def wrap_with_cuda_memory_check(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A bound method that calls `method` inside assertLeaksNoCudaTensors."""

        @functools.wraps(getattr(method, "__func__", method))
        def checked(case: TestCase, *args: Any, **kwargs: Any) -> Any:
            with case.assertLeaksNoCudaTensors():
                return method(*args, **kwargs)

        return types.MethodType(checked, self)

    def _mismatch(
        self, x: object, y: object, prec: float | str | None, allow_inf: bool
    ) -> str | None:
        tolerance = self.precision if prec is None or isinstance(prec, str) else prec
        return Comparison(tolerance, allow_inf).mismatch(x, y)

    def _fail_with(self, standard: str, *custom: object) -> None:
        message = next((str(text) for text in custom if text), None)
        raise self.failureException(self._formatMessage(message, standard))

    def assertEqual(  # type: ignore[override]
        self,
        x: object,
        y: object,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        *,
        msg: object = None,
    ) -> None:
        """Compares tensors, numbers and containers of them within an absolute tolerance.

        As in unittest, the message may also be the third argument, or be called `msg`.
        """
        if found := self._mismatch(x, y, prec, allow_inf):
            self._fail_with(found, message, msg, isinstance(prec, str) and prec)

    def assertNotEqual(  # type: ignore[override]
        self,
        x: object,
        y: object,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        *,
        msg: object = None,
    ) -> None:
        """Passes exactly when assertEqual fails."""
        if not self._mismatch(x, y, prec, allow_inf):
            standard = f"{x!r} and {y!r} are equal within the tolerance"
            self._fail_with(standard, message, msg, isinstance(prec, str) and prec)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: object,
        y: object,
        places: int | None = None,
        msg: object = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        """assertEqual within 10**-places, else within delta, else within `precision`."""
        prec = 10.0**-places if places else delta
        self.assertEqual(x, y, prec, allow_inf=bool(allow_inf), msg=msg)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | str | None = None, message: str = ""
    ) -> None:
        """Compares element by element in Python, so that no tensor arithmetic is trusted."""
        self.assertEqual(list(x.shape), list(y.shape), 0, message or "the shapes")
        self.assertEqual(x.tolist(), y.tolist(), prec, message)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        """Some element is `obj` itself, not merely equal to it."""
        if not any(element is obj for element in iterable):
            self.fail(f"the object {obj!r} is not in {iterable!r}")

    def assertWarns(self, *args: Any, **kwargs: Any) -> Any:
        """`assertWarns(callable, msg="")`, or unittest's `assertWarns(category, ...)`."""
        if "expected_warning" in kwargs or (args and _is_warning_category(args[0])):
            return super().assertWarns(*args, **kwargs)

        def check(callable: Callable[[], object], msg: str = "") -> None:
            self._assert_call_warns(callable, "", msg)

        return check(*args, **kwargs)

    def assertWarnsRegex(self, *args: Any, **kwargs: Any) -> Any:
        """`assertWarnsRegex(callable, regex, msg="")`, or unittest's form with a category."""
        if "expected_warning" in kwargs or (args and _is_warning_category(args[0])):
            return super().assertWarnsRegex(*args, **kwargs)
        return self._assert_call_warns(*args, **kwargs)

    def _assert_call_warns(
        self, callable: Callable[[], object], regex: str | re.Pattern[str], msg: str = ""
    ) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # torch issues many of its warnings only once a process.
            warned_always = torch.is_warn_always_enabled()
            torch.set_warn_always(True)
            try:
                callable()
            finally:
                torch.set_warn_always(warned_always)
        texts = [str(warning.message) for warning in caught]
        if not texts:
            self._fail_with("no warning was issued", msg)
        if not any(re.search(regex, text) for text in texts):
            self._fail_with(f"no warning matches {regex!r}: {texts}", msg)

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Compares `s` with expect/<Class>.<method>[-<subname>].expect beside the test's file."""
        if subname and "/" in str(subname):
            raise ValueError(f"subname is part of a file name, so it takes no '/': {subname!r}")
        suffix = "" if subname in (None, "") else f"-{subname}"
        name = f"{type(self).__name__}.{self._testMethodName}{suffix}.expect"
        expectations.check_file(s, Path(inspect.getfile(type(self))).parent / "expect" / name)

    def assertExpectedRaises(
        self,
        exc_type: type[BaseException] | tuple[type[BaseException], ...],
        callable: Callable[..., object],
        *args: object,
        subname: str | None = None,
        **kwargs: object,
    ) -> None:
        """The call must raise `exc_type`, whose text goes to assertExpected."""
        try:
            callable(*args, **kwargs)
        except exc_type as error:
            text = str(error)
        else:
            self.fail(f"{getattr(exc_type, '__name__', exc_type)} was not raised")
        self.assertExpected(text, subname)

    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        """Compares with a triple-quoted literal, written in the call `skip` frames further up."""
        expectations.check_inline(actual, expect, sys._getframe(1 + skip))

    def genSparseTensor(
        self,
        size: Sequence[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: torch.device | str = "cpu",
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random COO tensor, with copies of its indices and values."""
        tensor = sparse.random_sparse(size, sparse_dim, nnz, is_uncoalesced, device)
        return tensor, *sparse.entries(tensor)

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """`t.coalesce()`, checked against sums that are worked out without it."""
        return sparse.checked_coalesce(t)

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()
