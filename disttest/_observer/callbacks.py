"""Whether a future's callback can have told the rest of the program that its call is over.

A callback knows that it is. Other code knows only if the callback signals it, as by an Event or a
flag. That cannot be watched, so it is read from the names that both use.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch
import torch.distributed as dist

from disttest._config.process_context import World
from disttest._platform import frames
from disttest._platform.ownership import Owner, owner_of

_PLAIN_TYPES = (torch.Tensor, dist.Work, World, int, float, str, torch.dtype)
_PLAIN_PACKAGES = ("builtins", "math", "time", "torch")
_NAME_READS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_SHARED_WRITES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


class Attachment:
    """A callback, and the place at which it was given to a future."""

    def __init__(self, callback: object) -> None:
        self.may_signal = not _is_silent(callback)
        callers = frames.outward(sys._getframe())
        owners = (Owner.USER, Owner.LIBRARY)
        frame = next(
            (each for each in callers if owner_of(each.f_code.co_filename) in owners), None
        )
        # Not the frame itself, which would keep its variables alive.
        self._place = frame and (id(frame), frame.f_code, frame.f_lasti)

    def may_have_been_heard(self) -> bool:
        """False if this thread has come straight from that place, and looked at nothing shared."""
        if self._place is None:
            return True
        address, code, start = self._place
        for frame in frames.outward(sys._getframe()):
            if id(frame) == address and frame.f_code is code and frame.f_lasti > start:
                since = [i for i in dis.get_instructions(code) if start < i.offset <= frame.f_lasti]
                has_branched = any(each.opcode in dis.hasjrel for each in since)
                return has_branched or not _reads_only_plain(
                    since, frame.f_globals | frame.f_locals
                )
        return True


def _is_silent(callback: object) -> bool:
    if not isinstance(callback, FunctionType):
        return False
    code = callback.__code__
    try:
        cells = [each.cell_contents for each in callback.__closure__ or ()]
    except ValueError:  # One is still to be assigned.
        return False
    names = callback.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
    names |= dict.fromkeys(code.co_varnames)
    instructions = list(dis.get_instructions(code))
    has_inner_code = any(isinstance(each, CodeType) for each in code.co_consts)
    defaults = (*(callback.__defaults__ or ()), *(callback.__kwdefaults__ or {}).values())
    return (
        not (has_inner_code or any(each.opname in _SHARED_WRITES for each in instructions))
        and all(map(_is_plain, defaults))
        and _reads_only_plain(instructions, names)
    )


def _reads_only_plain(instructions: Iterable[dis.Instruction], names: Mapping[str, object]) -> bool:
    reads = (each.argval for each in instructions if each.opname.startswith(_NAME_READS))
    # From Python 3.13 one instruction may read two.
    flat = (name for read in reads for name in ([read] if isinstance(read, str) else read))
    return all(_is_plain(names.get(name, getattr(builtins, name, None))) for name in flat)


def _is_plain(value: object) -> bool:
    """Whether nothing could pass between two threads through it."""
    if isinstance(value, BuiltinFunctionType):
        value = value.__self__
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PLAIN_PACKAGES
    return value is None or isinstance(value, _PLAIN_TYPES)
