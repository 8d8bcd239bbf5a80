"""The two ways to see each use of a tensor: a dispatch mode, and patches for what passes it by."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from disttest._platform import torch_private

__tracebackhide__ = True

# These read a tensor's memory without any operator.
_DIRECT_READERS = {
    name: (getattr(torch.Tensor, name), name in vars(torch.Tensor))
    for name in ("tolist", "numpy", "__repr__", "__reduce_ex__")
}


class UncompiledMode(TorchDispatchMode):
    """A dispatch mode that torch.compile neither traces nor stops for."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        torch_private.hide_from_compiler(self.__torch_dispatch__.__code__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way to hide the mode would import all of dynamo.


class EveryOperator(UncompiledMode):
    """The mode that shows each operator to a check, and changes nothing."""

    def __init__(self, check: Callable[[Any, Any, dict[str, Any]], object]) -> None:
        super().__init__()
        self._check = check
        self.threads_inside: set[int] = set()
        """torch takes the mode off while it runs, and puts it back afterwards."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "") != "c10d":
            self._check(func, args, kwargs)
            return func(*args, **kwargs)
        self.threads_inside.add(threading.get_ident())
        try:
            return func(*args, **kwargs)
        finally:
            self.threads_inside.discard(threading.get_ident())


_MODE_CODE = EveryOperator.__torch_dispatch__.__code__


def past_the_mode(caller: FrameType | None) -> FrameType | None:
    """The frame that would have called a c10d operator, had the mode not come between."""
    mode = caller.f_back if caller else None
    return mode.f_back if mode and mode.f_code is _MODE_CODE else caller


def watch_direct_readers(check: Callable[[torch.Tensor, str], None]) -> None:
    def checking(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                check(tensor, name.strip("_").replace("reduce_ex", "pickle"))
            return original(tensor, *args, **kwargs)

        read.__name__ = name
        return read

    for name, (original, _) in _DIRECT_READERS.items():
        setattr(torch.Tensor, name, checking(name, original))


def restore_direct_readers() -> None:
    for name, (original, is_own) in _DIRECT_READERS.items():
        if is_own:
            setattr(torch.Tensor, name, original)
        elif name in vars(torch.Tensor):
            delattr(torch.Tensor, name)
