"""CUDA's start, and NCCL's background threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from disttest import _backends
from disttest._config.environment import variables_set
from disttest._platform.gpu import devices
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._torch import groups, hooks


@hooks.CURRENT_STREAM.guard(None)
def current_stream(tensor: torch.Tensor) -> int | None:
    """The public way builds an object, which takes as long as a small NCCL call."""
    return hooks.CURRENT_STREAM.value(tensor.get_device())  # type: ignore[no-any-return]


def is_capturing() -> bool:
    """Whether kernels now go into a CUDA graph. They do not run, and no value may be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@hooks.PENDING_WORKS.guard(False)
def await_nccl_watchdogs() -> bool:
    """Waits until they have let go of finished calls. False if there is no NCCL group."""
    names = {group: groups.backend_name(group, "cuda") or "" for group in groups.live()}
    on_nccl = [group for group, name in names.items() if _backends.named(name) is _backends.NCCL]
    if on_nccl:
        torch.cuda.synchronize()
    for group in on_nccl:
        with contextlib.suppress(RuntimeError):  # Not every variant has it.
            hooks.PENDING_WORKS.of(group)()
    return bool(on_nccl)


@contextlib.contextmanager
def forbidden(error: Callable[[], BaseException]) -> Iterator[None]:
    """Raises where CUDA would start, which it must not in a process that is yet to fork."""
    is_forbidden = True

    def refuse() -> None:
        raise error()

    def replacing(original: Any, stand_in: Callable[[], object]) -> Callable[[], object]:
        # A module may keep this function.
        return lambda: stand_in() if is_forbidden else original()

    # torch counts through the driver where it cannot ask NVML, as for MIG slices.
    stand_ins = {**dict.fromkeys(hooks.CUDA_STARTS, refuse), hooks.CUDA_COUNT: _count_gpus}
    originals = {row: row.value for row in stand_ins if row.is_present()}
    for row, original in originals.items():
        row.set(replacing(original, stand_ins[row]))
    try:
        with variables_set({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            yield
    finally:
        is_forbidden = False
        for row, original in originals.items():
            row.set(original)


def _count_gpus() -> int:
    try:
        return len(devices.visible())
    except InfrastructureFailure:  # The controller reports it, if the run needs a GPU.
        return 0
