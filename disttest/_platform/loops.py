"""Finds the loops of a function in its bytecode, since its source may not be at hand."""

from __future__ import annotations

import collections
import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")


class Loop(NamedTuple):
    """The instructions that may run again and again, those of `except` blocks included."""

    is_while: bool
    instructions: list[dis.Instruction]


def loops_of(code: CodeType) -> Iterator[Loop]:
    bytecode: Any = dis.Bytecode(code)
    by_offset: dict[int, dis.Instruction] = {each.offset: each for each in bytecode}
    back_jumps = collections.defaultdict(list)
    for each in by_offset.values():
        if "BACKWARD" in each.opname:
            back_jumps[each.argval].append(each.offset)
    sources = _sources(by_offset, bytecode.exception_entries) if back_jumps else {}
    for head, jumps in back_jumps.items():
        # From Python 3.12 an `except` block jumps back too, but can be reached without its target.
        bodies = (_reaching(jump, head, sources) for jump in jumps)
        if offsets := sorted(set().union(*(body for body in bodies if head == 0 or 0 not in body))):
            inside = [by_offset[at] for at in offsets]
            first = (by_offset[at].opname for at in offsets if at >= head)
            kind = next(name for name in first if name != "EXTENDED_ARG")
            yield Loop(kind not in ("FOR_ITER", "SEND"), inside)


def _sources(by_offset: dict[int, dis.Instruction], handlers: Any) -> dict[int, list[int]]:
    """For each instruction, those that may run just before it."""
    sources = collections.defaultdict(list)
    for each, following in itertools.zip_longest(by_offset.values(), [*by_offset][1:]):
        if each.opcode in dis.hasjrel:
            sources[each.argval].append(each.offset)
        if "_IF_" in each.opname or not each.opname.startswith(_NEVER_GO_ON):
            sources[following].append(each.offset)
    for handler in handlers:
        sources[handler.target] += (
            at for at in range(handler.start, handler.end) if at in by_offset
        )
    return sources


def _reaching(end: int, head: int, sources: dict[int, list[int]]) -> set[int]:
    """The head, and all that lead to the end without passing it."""
    found, pending = {head}, [end]
    while pending:
        if (offset := pending.pop()) not in found:
            found.add(offset)
            pending += sources.get(offset, ())
    return found
