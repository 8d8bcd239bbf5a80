"""The private torch APIs behind the checks of buffers and replicas. A missing one gives None."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from disttest._platform.torch_private import or_none

# After any of these, every rank has the same gradients.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class TensorArgument(NamedTuple):
    """An argument of an operator that takes a tensor, or a list of them."""

    position: int
    name: str
    is_written: bool
    is_viewed: bool


@or_none
def tensor_arguments(operator: Any) -> tuple[str, list[TensorArgument]]:
    """With the operator's name."""
    schema, found = operator._schema, []
    for position, argument in enumerate(schema.arguments):
        if "Tensor" in str(argument.type):
            alias = argument.alias_info
            is_written = alias is not None and alias.is_write
            is_viewed = alias is not None and not is_written
            found.append(TensorArgument(position, argument.name, is_written, is_viewed))
    return schema.name.partition("::")[2], found


@or_none
def set_bottom_mode(mode: object, is_wanted: bool) -> None:
    """Puts a dispatch mode below this thread's others, so that they still end in their order."""
    stack: Any = torch._C
    modes = [stack._get_dispatch_stack_at(at) for at in range(stack._len_torch_dispatch_stack())]
    is_tracing = any(hasattr(each, "_mode_key") for each in modes)
    if is_tracing or is_wanted == any(each is mode for each in modes):
        return
    for _ in modes:
        stack._pop_torch_dispatch_stack(None)
    others = [each for each in modes if each is not mode]
    for each in [mode, *others] if is_wanted else others:
        stack._push_on_torch_dispatch_stack(each)


def can_watch_operators() -> bool:
    stack = ("_get_dispatch_stack_at", "_len_torch_dispatch_stack", "_pop_torch_dispatch_stack")
    has_stack = all(hasattr(torch._C, name) for name in (*stack, "_push_on_torch_dispatch_stack"))
    return has_stack and tensor_arguments(torch.ops.aten.add_.Tensor) is not None


@or_none
def wrap_collect_all(wrap: Callable[[Any], Any]) -> bool:
    torch._C._collect_all = wrap(torch._C._collect_all)
    return True


@or_none
def may_let_replicas_differ(ddp: Any) -> bool:
    """As `Join` does for a while, and a comm hook may for good."""
    homes = [_home_of(hook) for hook, _ in ddp._comm_hooks]
    has_own_hook = not all(home.endswith(_AVERAGING_HOOKS) for home in homes)
    return has_own_hook or bool(ddp._join_config.enable)


def _home_of(hook: Any) -> str:
    """torch's wrappers only compress, so the hook inside decides what becomes of the gradients."""
    home = getattr(hook, "__module__", "") or ""
    if home.endswith("default_hooks") and hook.__name__.endswith("_wrapper_hook"):
        return _home_of(inspect.getclosurevars(hook).nonlocals["hook"])
    return home


@or_none
def on_composable_module(tell: Callable[[object], None]) -> bool:
    """Tells of each module that `fully_shard` gets, without importing FSDP."""
    from torch.distributed import _composable_state

    mapping: Any = _composable_state._module_state_mapping

    class Telling(type(mapping)):  # type: ignore[misc]
        """torch's table of such modules."""

        def __setitem__(self, module: object, state: object) -> None:
            super().__setitem__(module, state)
            tell(module)

    mapping.__class__ = Telling
    return True


@or_none
def fsdp_module_at(frame: FrameType) -> tuple[object, str] | None:
    """The module that FSDP2 is working on in that frame, with its name within the root."""
    if not frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
        return None
    group = frame.f_locals["self"]
    return group.modules[0], group._module_fqn or ""
