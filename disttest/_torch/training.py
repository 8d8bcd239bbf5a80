"""Autograd's engine, DDP and FSDP2."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from disttest._platform import frames
from disttest._torch import hooks

_DEEPEST_HOOK = 10
# After any of these, every rank has the same gradients.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class Gradients(enum.Enum):
    """What DDP does with the gradients of its ranks."""

    AVERAGED = enum.auto()
    AVERAGED_IN_THE_END = enum.auto()
    """Under `Join`, the replicas are made equal again when the last rank has joined."""
    KEPT_APART = enum.auto()
    UP_TO_THE_USER = enum.auto()


@hooks.GRAPH_TASK.guard(False)
def is_in_backward() -> bool:
    return bool(hooks.GRAPH_TASK.value() != -1)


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


@hooks.DDP_HOOKS.guard(Gradients.KEPT_APART)
def gradients_of(ddp: object) -> Gradients:
    for home in (_home_of(hook) for hook, _ in hooks.DDP_HOOKS.of(ddp)):
        if not home.startswith("torch."):
            return Gradients.UP_TO_THE_USER
        if not home.endswith(_AVERAGING_HOOKS):
            return Gradients.KEPT_APART
    return Gradients.AVERAGED_IN_THE_END if hooks.DDP_JOIN.of(ddp).enable else Gradients.AVERAGED


def _home_of(hook: Any) -> str:
    """torch's wrappers only compress, so the hook inside decides what becomes of the gradients."""
    home = getattr(hook, "__module__", "") or ""
    if home.endswith("default_hooks") and hook.__name__.endswith("_wrapper_hook"):
        return _home_of(inspect.getclosurevars(hook).nonlocals["hook"])
    return home


def before_ddp_is_freed(tell: Callable[[Any], None]) -> None:
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    wrapper.__del__ = lambda ddp: tell(ddp)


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
