"""The rules of the tolerant assertEqual: says how two values differ, if they do."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from disttest._testing.sparse import checked_coalesce

# Iterable, but not to be compared element by element: that would forget a mapping's values, equate
# "ab" with ["a", "b"], and never end on a flag, which yields itself.
_WHOLE = (str, bytes, bytearray, Mapping, enum.Enum)
_SETS = (set, frozenset)
_INFINITY_HINT = "infinities are equal only with allow_inf=True"


def text_diff(old: str, new: str, old_name: str, new_name: str) -> str:
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), old_name, new_name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ no newline\n" for line in lines)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A comparison with one tolerance. Each method gives the first difference, or None."""

    tolerance: float
    allow_inf: bool = False

    def __post_init__(self) -> None:
        tolerance: Any = self.tolerance
        if not isinstance(tolerance, Number | torch.Tensor):
            raise TypeError(f"prec must be a number or None, not {tolerance!r}")
        if not self.tolerance >= 0:
            raise ValueError(f"prec must be 0 or more, not {tolerance!r}")

    def mismatch(self, x: Any, y: Any, path: str = "") -> str | None:
        x, y = _without_numpy_scalar(x), _without_numpy_scalar(y)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            found = self._tensors(x, y)
        elif isinstance(x, torch.Tensor | Number) and isinstance(y, torch.Tensor | Number):
            found = self._scalars(x, y)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            return self._mappings(x, y, path)
        elif isinstance(x, _SETS) and isinstance(y, _SETS):
            found = None if x == y else f"only in the first: {x - y}; only in the second: {y - x}"
        elif _has_elements(x) and _has_elements(y):
            return self._sequences(list(x), list(y), path)
        else:
            found = _exact(x, y)
        return _located(path, found)

    def _mappings(self, x: Mapping[Any, Any], y: Mapping[Any, Any], path: str) -> str | None:
        ordered = isinstance(x, OrderedDict) and isinstance(y, OrderedDict)
        if x.keys() != y.keys() or (ordered and list(x) != list(y)):
            return _located(path, f"the keys differ: {list(x)} != {list(y)}")
        found = (self.mismatch(x[key], y[key], f"{path}[{key!r}]") for key in x)
        return next(filter(None, found), None)

    def _sequences(self, x: list[Any], y: list[Any], path: str) -> str | None:
        if len(x) != len(y):
            return _located(path, f"the lengths differ: {len(x)} != {len(y)}")
        found = (self.mismatch(x[i], y[i], f"{path}[{i}]") for i in range(len(x)))
        return next(filter(None, found), None)

    def _scalars(self, x: Any, y: Any) -> str | None:
        for value in (x, y):
            if isinstance(value, torch.Tensor) and value.numel() != 1:
                return f"a tensor of shape {list(value.shape)} cannot equal one number"
        x, y = (value.item() if isinstance(value, torch.Tensor) else value for value in (x, y))
        if isinstance(x, bool) and isinstance(y, bool):
            return _exact(x, y)
        if math.inf in (abs(x), abs(y)):
            return _exact(x, y) if self.allow_inf else f"{x!r} and {y!r}: {_INFINITY_HINT}"
        if x == y or abs(x - y) <= self.tolerance:
            return None
        return f"{x!r} != {y!r}: they differ by {abs(x - y)}, more than {self.tolerance}"

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if _is_sparse(x) != _is_sparse(y):
            return f"one tensor is sparse and one dense: {x.layout} != {y.layout}"
        if x.shape != y.shape:
            return f"the shapes differ: {list(x.shape)} != {list(y.shape)}"
        if x.numel() == 0:
            return None
        x, y = x.detach().cpu(), y.detach().cpu()
        if not _is_sparse(x):
            return self._elements(x, y)
        x, y = checked_coalesce(x.to_sparse()), checked_coalesce(y.to_sparse())
        if not torch.equal(x.indices(), y.indices()):
            return f"the sparse indices differ: {x.indices()} != {y.indices()}"
        return _located("the sparse values", self._tensors(x.values(), y.values()))

    def _elements(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        x, y = (tensor.dequantize() if tensor.is_quantized else tensor for tensor in (x, y))
        wide_x, wide_y = _widened(x), _widened(y)
        gap = _gap(x, y)
        both_nan = wide_x.isnan() & wide_y.isnan()
        same_infinity = wide_x.isinf() & (wide_x == wide_y)
        wrong = ~((gap.isfinite() & (gap <= self.tolerance)) | both_nan)
        if self.allow_inf:
            wrong &= ~same_infinity
        if not wrong.any():
            return None
        worst = gap.nan_to_num(nan=math.inf).masked_fill(~wrong, -1).argmax()
        index = tuple(int(i) for i in np.unravel_index(int(worst), tuple(x.shape)))
        return (
            f"{int(wrong.sum())} of {x.numel()} elements differ by more than {self.tolerance}; "
            f"the worst is at {list(index)}: {x[index].item()!r} != {y[index].item()!r}"
            + (f" ({_INFINITY_HINT})" if same_infinity[index] else "")
        )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _gap(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The absolute differences as float64, free of overflow and truncation."""
    if _is_inexact(x) and (x.is_complex() or not y.is_complex()):
        y = y.to(x.dtype)  # x is not to blame for digits that its type cannot hold.
    gap = (_widened(x) - _widened(y)).abs()
    if _is_inexact(x) or _is_inexact(y):
        return gap
    # float64 cannot tell large integers apart; int64 can, as long as their difference fits.
    return torch.where(gap < 2.0**62, (x.long() - y.long()).abs().double(), gap)


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided


def _without_numpy_scalar(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        # The rows of an np.matrix are matrices again.
        return value.item() if value.ndim == 0 else np.asarray(value)
    return value


def _has_elements(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() > 0
    return isinstance(value, Iterable) and not isinstance(value, _WHOLE)


def _exact(x: object, y: object) -> str | None:
    # An array's == broadcasts, so [1] would equal 1.
    if not isinstance(x, np.ndarray) and not isinstance(y, np.ndarray) and x == y:
        return None
    if isinstance(x, str) and isinstance(y, str) and "\n" in x + y:
        return f"the strings differ:\n{text_diff(x, y, 'first', 'second')}"
    return f"{x!r} != {y!r}"


def _located(path: str, found: str | None) -> str | None:
    return f"at {path}: {found}" if path and found else found
