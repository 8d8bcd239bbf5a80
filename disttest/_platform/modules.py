"""The modules of a model, by the names that they would have without any wrapper."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

# The attributes in which torch.compile, checkpointing and FSDP keep the module that they wrap.
COMPILED = "_orig_mod"
_WRAPPED = (COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped_modules(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """Each with the prefix of its parameters' names."""
    yield prefix, module
    for name, child in module.named_children():
        is_wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
        yield from unwrapped_modules(child, prefix if is_wrapped else f"{prefix}{name}.")
