"""Assertions on tensors and on nests of them, as plain functions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.testing import assert_close as assert_close

__tracebackhide__ = True

_TensorCheck = Callable[[torch.Tensor, torch.Tensor, str], None]


def assert_equal(a: torch.Tensor, b: torch.Tensor) -> None:
    """Every element is equal, after broadcasting."""
    if not torch.as_tensor(a == b).all():
        raise AssertionError(f"expected equal tensors, got {a} and {b}")


def assert_not_equal(a: torch.Tensor, b: torch.Tensor) -> None:
    """At least one element differs, after broadcasting."""
    if torch.as_tensor(a == b).all():
        raise AssertionError(f"expected different tensors, got {a} and {b}")


def assert_close_loose(
    a: torch.Tensor, b: torch.Tensor, rtol: float = 1e-3, atol: float = 1e-3
) -> None:
    """torch.testing.assert_close with looser defaults."""
    assert_close(a, b, rtol=rtol, atol=atol)


def assert_equal_in_group(
    tensor: torch.Tensor, process_group: dist.ProcessGroup | None = None
) -> None:
    """All members hold exactly the same tensor. If they do not, all of them fail alike."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    size = dist.get_world_size(process_group)
    if size < 0:
        return  # As with any collective, a rank outside the group has nothing to do.
    # As objects, since all_gather aborts or hides it when shapes or dtypes differ. The copy keeps
    # a view from taking all of its storage along.
    gathered: list[Any] = [None] * size
    dist.all_gather_object(gathered, tensor.detach().to("cpu", copy=True), group=process_group)
    for rank, (a, b) in enumerate(itertools.pairwise(gathered)):
        pair = f"rank {rank} and rank {rank + 1} of the group differ"
        if a.shape != b.shape:
            raise AssertionError(f"{pair} in shape: {list(a.shape)} != {list(b.shape)}")
        if a.dtype != b.dtype:
            raise AssertionError(f"{pair} in dtype: {a.dtype} != {b.dtype}")
        if not torch.equal(a, b):
            index = tuple((a != b).nonzero()[0].tolist())
            raise AssertionError(
                f"{pair}, first at {list(index)}: {a[index].item()!r} != {b[index].item()!r}\n"
                f"rank {rank}: {a}\nrank {rank + 1}: {b}"
            )


def check_state_dict_equal(
    d1: Mapping[Any, Any],
    d2: Mapping[Any, Any],
    ignore_device: bool = True,
    ignore_dtype: bool = False,
) -> None:
    """The same keys at every depth, tensors loosely close and all else equal."""

    def check(a: torch.Tensor, b: torch.Tensor, where: str) -> None:
        if ignore_dtype:
            a = a.to(b.dtype)
        _assert_close_at(a, b, where, rtol=1e-3, atol=1e-3, check_device=not ignore_device)

    _walk(d1, d2, "", (), check)


def assert_hf_output_close(
    out1: Any,
    out2: Any,
    ignore_keys: Collection[str] | None = None,
    track_name: str = "",
    atol: float = 1e-5,
    rtol: float = 1e-5,
) -> None:
    """Two model outputs agree, but for the values of `ignore_keys` at any depth."""
    if isinstance(ignore_keys, str):
        raise TypeError(f"ignore_keys must be a list of keys, such as [{ignore_keys!r}]")
    check = functools.partial(_assert_close_at, rtol=rtol, atol=atol)
    _walk(out1, out2, track_name, ignore_keys or (), check)


def _assert_close_at(a: torch.Tensor, b: torch.Tensor, where: str, **options: Any) -> None:
    assert_close(a, b, msg=lambda standard: f"{where}: {standard}", **options)


def _walk(a: Any, b: Any, path: str, ignored: Collection[object], check: _TensorCheck) -> None:
    where = path or "the top level"

    def descend(key: object) -> None:
        _walk(a[key], b[key], f"{path}.{key}" if path else str(key), ignored, check)

    if isinstance(a, Mapping) and isinstance(b, Mapping):
        if set(a) != set(b):
            raise AssertionError(
                f"{where}: the keys differ; only in the first: {[k for k in a if k not in b]}, "
                f"only in the second: {[k for k in b if k not in a]}"
            )
        for key in a:
            if key not in ignored:
                descend(key)
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if len(a) != len(b):
            raise AssertionError(f"{where}: the lengths differ: {len(a)} != {len(b)}")
        for index in range(len(a)):
            descend(index)
    elif isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        check(a, b, where)
    elif not _plainly_equal(a, b):
        raise AssertionError(f"{where}: {a!r} != {b!r}")


def _plainly_equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return False
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b)
