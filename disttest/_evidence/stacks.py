"""Reads the stacks that faulthandler wrote for a rank."""

from __future__ import annotations

import linecache
import re
from typing import NamedTuple

from disttest._platform import frames
from disttest._trace.calls import Site

_THREAD = re.compile(r"^(Current thread|Thread) 0x\w+.*\(most recent call first\):$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


class DumpedThread(NamedTuple):
    """The stack of one thread."""

    places: list[frames.StackFrame]
    is_current: bool


def threads(dump: str) -> list[DumpedThread]:
    """The main thread comes first."""
    text = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 1], 16)), dump)
    pieces = _THREAD.split(text)[1:]
    return [
        DumpedThread(
            [frames.StackFrame(path, int(line), name) for path, line, name in _FRAME.findall(body)],
            label.startswith("Current"),
        )
        for label, body in zip(pieces[-2::-2], pieces[::-2], strict=True)
    ]


def render(dump: str) -> list[str]:
    """The lines of a traceback as Python prints it, less the harness's frames and threads."""
    lines = []
    for index, thread in enumerate(threads(dump)):
        if shown := frames.within_test(thread.places):
            lines.append("  another thread:" if index else "  main thread:")
        for path, line, name in reversed(shown):
            lines.append(f"    {frames.site(path, line)} in {name}")
            if source := linecache.getline(path, line).strip():
                lines.append(f"      {source}")
    return lines


def site(dump: str) -> Site | None:
    """The user's line in the thread that got the signal, or else in the main one."""
    ordered = sorted(threads(dump), key=lambda thread: not thread.is_current)
    return next(filter(None, (frames.user_site(thread.places) for thread in ordered)), None)
