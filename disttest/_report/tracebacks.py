"""Shows the stacks that faulthandler wrote for a rank."""

from __future__ import annotations

import linecache

from disttest._evidence import stacks
from disttest._platform import frames


def render(dump: str) -> list[str]:
    """As Python prints a traceback, less the harness's frames and threads."""
    lines = []
    for index, thread in enumerate(stacks.threads(dump)):
        if shown := frames.within_test(thread.places):
            lines.append("  another thread:" if index else "  main thread:")
        for path, line, name in reversed(shown):
            lines.append(f"    {frames.site(path, line)} in {name}")
            if source := linecache.getline(path, line).strip():
                lines.append(f"      {source}")
    return lines
