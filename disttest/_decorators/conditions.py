"""Decorators that skip a test, or prepare for it. They look at the machine when the test runs."""

from __future__ import annotations

import functools
import gc
import os
import unittest
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from disttest import _backends
from disttest._config import process_context
from disttest._decorators.arguments import require_count, require_name, require_plain_function

if TYPE_CHECKING:
    import pytest

__tracebackhide__ = True

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _before_each_call(
    name: str, action: Callable[[], None]
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    def decorate(func: Callable[_P, _R]) -> Callable[_P, _R]:
        require_plain_function(name, func)

        @functools.wraps(func)
        def prepared(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            action()
            return func(*args, **kwargs)

        return prepared

    return decorate


def _skip_below_gpus(min_gpus: int) -> None:
    import torch

    if (found := torch.cuda.device_count()) < min_gpus:
        raise unittest.SkipTest(f"needs {min_gpus} or more GPUs, and found {found}")


def skip_if_not_enough_gpus(min_gpus: int) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Skips unless this process sees that many GPUs."""
    require_count("min_gpus", min_gpus, minimum=0)
    return _before_each_call("skip_if_not_enough_gpus", lambda: _skip_below_gpus(min_gpus))


def _world_size() -> int:
    if process_context.current.rank_pids:
        return len(process_context.current.rank_pids)
    import torch.distributed as dist

    return dist.get_world_size() if dist.is_initialized() else 1


def skip_if_world_too_small(min_world_size: int) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Skips unless the world has that many ranks. A process with no group counts as one."""
    require_count("min_world_size", min_world_size)

    def check() -> None:
        if (size := _world_size()) < min_world_size:
            raise unittest.SkipTest(
                f"needs {min_world_size} or more ranks, and the world has {size}"
            )

    return _before_each_call("skip_if_world_too_small", check)


def skip_if_backend_missing(backend: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Skips unless the backend is built into torch or registered, and has the GPU it may need."""
    require_name("backend", backend, "a backend's name, such as 'nccl'")

    def check() -> None:
        import torch.distributed as dist

        parts = _backends.parts(backend)
        if not (dist.is_available() and all(map(dist.is_backend_available, parts))):
            raise unittest.SkipTest(f"needs the {backend} backend, which this torch does not have")
        if _backends.uses_gpus(backend):
            _skip_below_gpus(1)

    return _before_each_call("skip_if_backend_missing", check)


def run_on_environment_flag(name: str) -> pytest.MarkDecorator:
    """A pytest mark that skips unless the variable, in upper case, is exactly `1` right now."""
    import pytest

    require_name("name", name, "the name of an environment variable")
    variable = name.upper()
    return pytest.mark.skipif(os.environ.get(variable) != "1", reason=f"needs {variable}=1")


def _clear_caches() -> None:
    import torch

    gc.collect()  # First, so that the memory of dead tensors is in the cache by now.
    # Before CUDA has started there is nothing to clear, and starting it would spoil later forks.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def clear_cache_before_run() -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Collects garbage and, with a GPU, empties its cache and resets its peak counters."""
    return _before_each_call("clear_cache_before_run", _clear_caches)
