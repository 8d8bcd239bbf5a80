"""Starts the server as a new interpreter, so that a new one reads every file again."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence

from disttest._launcher.arguments import Arguments
from disttest._launcher.watch import messages
from disttest._launcher.watch.sources import SourceFinder
from disttest._platform import infrastructure, processes
from disttest._platform.imports import lookup
from disttest._protocol.channel import Channel
from disttest._zygote import imports

_BOOT = (
    "import sys; file = open(int(sys.argv[1]), 'rb'); import pickle; "
    "sys.path[:], sys.argv[:], *arguments = pickle.load(file); file.close();"
    "from disttest._launcher.watch.server_start import main; main(*arguments)"
)


def start(arguments: Arguments) -> tuple[subprocess.Popen[bytes], Channel]:
    channel, far = Channel.pair()
    settings = [sys.path, sys.argv, far, os.getpid(), arguments.preload, arguments.for_pytest]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    with tempfile.TemporaryFile() as file:
        pickle.dump(settings, file)
        file.seek(0)
        command = [sys.executable, *flags, "-P", "-c", _BOOT, str(file.fileno())]
        process = subprocess.Popen(command, pass_fds=[far, file.fileno()])
    os.close(far)
    return process, channel


def main(fd: int, supervisor: int, preload: Sequence[str], args: Sequence[str]) -> None:
    # Until the server has anything to clean up, these end it. Then it outlives them.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    processes.die_with(supervisor, signal.SIGTERM)
    channel, sources = Channel(fd), SourceFinder()
    try:
        infrastructure.require_open_files(ranks=0)
        imports.import_harness()
        lookup.put_first(sources)
        imports.preload(preload)

        from disttest._launcher.watch.server import Server

        Server(channel, sources).run_pytest(args)
    except (imports.PreloadError, infrastructure.InfrastructureFailure) as error:
        print(f"disttest: error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    channel.send(messages.Holding(tuple(sources.seen)))  # The remedy may be in one of these.
    processes.flush_output()
    os._exit(1)
