"""The zygote as a new interpreter, for a pytest that has already run the user's code."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from disttest._platform import processes
from disttest._platform.scratch import Scratch
from disttest._protocol import events
from disttest._protocol.channel import Channel
from disttest._zygote import imports


def main(fd: int, scratch_root: str, preload: Sequence[str], args: Sequence[str]) -> None:
    channel = Channel(fd)
    scratch = Scratch(Path(scratch_root))
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    try:
        imports.import_harness()
        imports.preload(preload)

        from disttest._zygote import server
        from disttest._zygote.fork_point import ForkPoint

        code = ForkPoint(lambda _: server.serve(channel, scratch)).run_pytest(list(args))
        reason = f"pytest did not start in the zygote (exit code {code})"
    except (imports.PreloadError, ImportError) as error:
        reason = str(error)
    channel.send(events.Refused(reason))
    scratch.remove()
    os._exit(1)
