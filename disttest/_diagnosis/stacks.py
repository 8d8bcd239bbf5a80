"""Reads the stacks that faulthandler wrote for a rank."""

from __future__ import annotations

import dataclasses
import linecache
import re

from disttest._platform import frames
from disttest._protocol.calls import Site

_THREAD = re.compile(r"^(Current thread|Thread) 0x\w+.*\(most recent call first\):$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


@dataclasses.dataclass(frozen=True)
class _Thread:
    frames: list[tuple[str, int, str]]
    """Innermost first."""
    is_current: bool

    @property
    def site(self) -> Site | None:
        return frames.user_site((path, line) for path, line, _ in self.frames)


def _threads(dump: str) -> list[_Thread]:
    """The main thread comes first."""
    text = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 1], 16)), dump)
    pieces = _THREAD.split(text)[1:]
    return [
        _Thread(
            [(path, int(line), name) for path, line, name in _FRAME.findall(body)],
            label.startswith("Current"),
        )
        for label, body in zip(pieces[-2::-2], pieces[::-2], strict=True)
    ]


def site(dump: str) -> Site | None:
    """The user's line in the thread that got the signal, or else in the main one."""
    threads = sorted(_threads(dump), key=lambda thread: not thread.is_current)
    return next((thread.site for thread in threads if thread.site), None)


def render(dump: str) -> list[str]:
    """As Python prints a traceback, less the harness's frames and threads."""
    lines = []
    for index, thread in enumerate(_threads(dump)):
        shown = []
        for path, line, name in thread.frames:
            if frames.is_outermost(path):
                break
            if not frames.is_harness(path):
                shown.append((path, line, name))
        if shown:
            lines.append("  another thread:" if index else "  main thread:")
        for path, line, name in reversed(shown):
            lines.append(f"    {frames.site(path, line)} in {name}")
            if source := linecache.getline(path, line).strip():
                lines.append(f"      {source}")
    return lines
