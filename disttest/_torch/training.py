"""Autograd's engine, DDP, FSDP2, optimizers and DataLoaders."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from disttest._platform import frames
from disttest._torch import hooks
from disttest._torch.hook import hide_from_compiler

_DEEPEST_HOOK = 10
_LOCAL_HOOKS = ("post_localSGD_hook", "debugging_hooks")


class Gradients(enum.Enum):
    """What DDP does with the gradients of its ranks."""

    AVERAGED = enum.auto()
    KEPT_APART = enum.auto()
    UP_TO_THE_USER = enum.auto()


@hooks.GRAPH_TASK.guard(False)
def is_in_backward() -> bool:
    return bool(hooks.GRAPH_TASK.value() != -1)


@hooks.CURRENT_NODE.guard(True)
def is_at_an_activation() -> bool:
    """Whether the backward pass is at neither a parameter, nor SyncBatchNorm, nor its end."""
    node = hooks.CURRENT_NODE.value()
    is_at_parameter = isinstance(getattr(node, "variable", None), torch.nn.Parameter)
    return not (node is None or is_at_parameter or type(node).__name__ == "SyncBatchNormBackward")


@hooks.RUN_BACKWARD.guard(False)
def runs_backward(frame: FrameType) -> bool:
    """Whether that is the frame which waits for autograd's engine."""
    return bool(frame.f_code.co_name == hooks.RUN_BACKWARD.value.__name__)


@hooks.QUEUE_CALLBACK.guard(False)
def after_backward(callback: Callable[[], None]) -> bool:
    """Runs it when the backward pass ends. False if this thread is in none."""
    if is_in := is_in_backward():
        hooks.QUEUE_CALLBACK.value(callback)
    return is_in


def is_in_comm_hook() -> bool:
    """Whether the caller was called by such a hook. DDP waits for the future that it returns."""
    callers = itertools.islice(frames.outward(sys._getframe(1)), _DEEPEST_HOOK)
    return any(type(each) is dist.GradBucket for at in callers for each in at.f_locals.values())


def saved_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Its own that a state_dict has. That method itself may issue collectives."""
    unsaved = hooks.UNSAVED_BUFFERS.of(module)
    return [each for each in module.named_buffers(recurse=False) if each[0] not in unsaved]


@hooks.DDP_HOOKS.guard(Gradients.KEPT_APART)
def gradients_of(ddp: object) -> Gradients:
    for home in (_home_of(hook) for hook, _ in hooks.DDP_HOOKS.of(ddp)):
        if not home.startswith("torch."):
            return Gradients.UP_TO_THE_USER
        if home.endswith(_LOCAL_HOOKS):
            return Gradients.KEPT_APART
    return Gradients.AVERAGED


def _home_of(hook: Any) -> str:
    """torch's wrappers only compress or step, so the hook inside decides on the gradients."""
    if isinstance(hook, functools.partial):
        return _home_of(hook.func)
    home = getattr(hook, "__module__", "") or ""
    if home.startswith("torch.") and inspect.isfunction(hook):
        inner = inspect.getclosurevars(hook).nonlocals.get("hook")
        return home if inner is None else _home_of(inner)
    return home


def ignored_by(ddp: Any) -> set[int]:
    """The ids of the parameters and buffers that DDP was told to leave to each rank."""
    if not (names := {name.removeprefix(".") for name in ddp.parameters_to_ignore}):
        return set()
    named = (ddp.module.named_parameters, ddp.module.named_buffers)
    return {id(each) for of in named for name, each in of(remove_duplicate=False) if name in names}


def before_freeing(tell: Callable[[Any], None]) -> None:
    """Tells of each DDP wrapper and each optimizer, while it still has its parameters."""
    kind: Any
    for kind in (torch.nn.parallel.DistributedDataParallel, torch.optim.Optimizer):
        kind.__del__ = lambda holder: tell(holder)
        hide_from_compiler(kind.__del__.__code__)


def is_priming(caller: FrameType) -> bool:
    """Whether the step is the one with which `get_state_dict` fills a new optimizer's state."""
    callers = itertools.islice(frames.outward(caller), _DEEPEST_HOOK)
    return any(each.f_code.co_name == "_init_optim_state" for each in callers)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the operators inside from autograd, from all modes and from the profiler."""
    no_dispatch, no_function = (row.value for row in hooks.NO_MODES)
    with no_dispatch(), no_function(), torch.no_grad():
        is_profiled = _set_profiling(False)
        try:
            yield
        finally:
            if is_profiled:
                _set_profiling(True)


@hooks.SET_RECORDING.guard(False)
def _set_profiling(is_on: bool) -> bool:
    if is_profiled := bool(hooks.PROFILER_IS_ON.value()):
        hooks.SET_RECORDING.value(is_on)
    return is_profiled


def samplers_of(iterator: object) -> list[Any]:
    """The sampler of a DataLoader's iterator, and then those that it wraps."""
    found = [hooks.INDEX_SAMPLER.of(iterator)]
    while len(found) < _DEEPEST_HOOK:
        held = getattr(found[-1], "__dict__", {})
        if (inner := held.get("batch_sampler", held.get("sampler"))) is None:
            break
        found.append(inner)
    return found


def allow_bfloat16_hooks(is_ours: Callable[[dist.ProcessGroup], bool]) -> None:
    """DDP refuses them by name in a build without NCCL, whatever the group can do."""

    def wrap(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def check(ddp: Any, hook: Any) -> None:
            if getattr(hook, "__name__", "").startswith("bf16_") and is_ours(ddp.process_group):
                hook = functools.partial(hook)  # The same signature, which is still checked.
                hook.__name__ = "hook"
            original(ddp, hook)

        return check

    hooks.CHECK_COMM_HOOK.wrap(wrap)


@hooks.COMPOSED_MODULES.guard(None)
def on_composed_module(tell: Callable[[object], None]) -> None:
    """Tells of each module that `fully_shard` gets, without importing FSDP."""
    mapping = hooks.COMPOSED_MODULES.value

    class Telling(type(mapping)):  # type: ignore[misc]
        """torch's table of such modules."""

        def __setitem__(self, module: object, state: object) -> None:
            super().__setitem__(module, state)
            if "torch.distributed.fsdp" in sys.modules:  # Other composable APIs use it too.
                tell(module)

    mapping.__class__ = Telling


@hooks.FSDP_GROUP.guard(None)
def fsdp_module_at(caller: FrameType | None) -> tuple[object, str] | None:
    """The module for which FSDP2 makes a call from that frame, with its name within the root."""
    owner = hooks.FSDP_GROUP.value
    path = owner.__init__.__code__.co_filename
    for frame in itertools.islice(frames.outward(caller), _DEEPEST_HOOK + 2):
        if frame.f_code.co_filename == path and isinstance(
            group := frame.f_locals.get("self"), owner
        ):
            return group.modules[0], hooks.FSDP_MODULE_NAME.of(group) or ""
    return None
