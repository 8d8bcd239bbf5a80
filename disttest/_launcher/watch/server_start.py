"""Starts the server as a new interpreter, so that a new one reads every file again."""

from __future__ import annotations

import os
import signal
import subprocess
import traceback

from disttest._config import hash_seeds
from disttest._config.exit_codes import refuse
from disttest._launcher import second_zygote
from disttest._launcher.arguments import Arguments
from disttest._launcher.watch import messages
from disttest._launcher.watch.sources import FileRecorder, FileUses
from disttest._platform import infrastructure, interpreter, processes
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel
from disttest._zygote import imports


def start(arguments: Arguments, scratch: Scratch) -> tuple[subprocess.Popen[bytes], Channel]:
    return interpreter.start(main, os.getpid(), arguments, scratch, hash_seed=hash_seeds.own)


def main(fd: int, supervisor: int, arguments: Arguments, scratch: Scratch) -> None:
    # Until the server has anything to clean up, these end it. Then it outlives them.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    processes.die_with(supervisor, signal.SIGTERM)
    channel, recorder = Channel(fd), FileRecorder(FileUses(scratch.root))
    try:
        infrastructure.require_open_files(ranks=0)
        others = second_zygote.start(arguments, messages.run_scratch(scratch), recorder)
        imports.import_harness()
        recorder.install()
        imports.preload(arguments.preload)

        from disttest._launcher.watch.server import Server

        Server(channel, scratch, recorder, others).run_pytest(arguments.for_pytest)
    except (imports.PreloadError, infrastructure.InfrastructureFailure) as error:
        refuse(error)
    except Exception:
        traceback.print_exc()
    processes.flush_output()
    os._exit(1)
