"""The zygote as a new interpreter: for another hash seed, or for plain pytest."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence
from typing import Protocol

from disttest._platform import processes
from disttest._platform.scratch import Scratch
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._zygote import imports


class Recorder(Protocol):
    """What notes the files that each process reads, under --watch."""

    def install(self) -> None: ...

    def put_first(self) -> None: ...

    def begin_run(self) -> None: ...


def main(
    fd: int,
    scratch: Scratch,
    preload: Sequence[str],
    args: Sequence[str],
    recorder: Recorder | None,
) -> None:
    channel = Channel(fd)
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    silence = contextlib.ExitStack()
    silence.enter_context(processes.silenced())  # The controller prints the same.
    try:
        imports.import_harness()
        if recorder is not None:
            recorder.install()
        imports.preload(preload)

        from disttest._rank.startup import RankStartup
        from disttest._zygote import server
        from disttest._zygote.fork_point import ForkPoint

        def serve(_: object) -> RankStartup:
            silence.close()
            if recorder is not None:
                recorder.put_first()
            startup = server.serve(channel, scratch)
            if recorder is not None:
                recorder.begin_run()
            return startup

        code = ForkPoint(serve).run_pytest(list(args))
        reason = f"pytest did not start in the zygote (exit code {code})"
    except (imports.PreloadError, ImportError) as error:
        reason = str(error)
    channel.send(events.Refused(reason))
    while (order := channel.receive()) is not None:  # The controller needs the folder until then.
        if isinstance(order, commands.Lend):
            Channel(*channel.take_fds(1)).send(events.Refused(reason))
    scratch.remove()
    os._exit(1)
