"""The zygote as a new interpreter: for another hash seed, or for plain pytest."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from disttest._platform import interpreter, processes
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel

if TYPE_CHECKING:
    from disttest._zygote.client import Zygote


class Recorder(Protocol):
    """What notes the files that each process reads, under --watch."""

    def install(self) -> None: ...

    def put_first(self) -> None: ...

    def begin_run(self) -> None: ...


def spawn(
    scratch: Scratch,
    preload: Sequence[str],
    args: Sequence[str],
    hash_seed: int | None,
    recorder: Recorder | None,
    **how: Any,
) -> Zygote:
    """Starts a new interpreter, which has to import torch for itself."""
    try:
        process, channel = interpreter.start(
            _main,
            *(scratch, preload, args, recorder),
            hash_seed=hash_seed,
            stdin=subprocess.DEVNULL,
            **how,
        )
    except OSError as error:
        raise InfrastructureFailure.of(error, "start the process that forks ranks") from None
    from disttest._zygote.client import Zygote  # Only now, or the new process would wait for it.

    return Zygote(process.pid, channel, process.wait)


def _main(
    fd: int,
    scratch: Scratch,
    preload: Sequence[str],
    args: Sequence[str],
    recorder: Recorder | None,
) -> None:
    channel = Channel(fd)
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    from disttest._protocol import commands, events
    from disttest._zygote import imports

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
