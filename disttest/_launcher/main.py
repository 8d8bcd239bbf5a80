"""The entry point: checks the arguments, imports torch once, and runs pytest."""

from __future__ import annotations

import atexit
import contextlib
import time
from collections.abc import Sequence

from disttest import _bytecode
from disttest._config.bazel import BazelEnvironment
from disttest._config.exit_codes import refuse
from disttest._config.options import BadArgument
from disttest._hosts import job_entry
from disttest._launcher import arguments, guard
from disttest._platform import infrastructure
from disttest._platform.scratch import Scratch


def main(argv: Sequence[str]) -> int:
    started = time.monotonic()
    if arguments.asks_for_help(argv):
        print(arguments.help_text(), end="")
        return 0
    try:
        bazel = BazelEnvironment.read()
        translated = arguments.translate(argv, bazel)
    except (BadArgument, ValueError) as error:
        return refuse(error)
    if translated.program and translated.program.script is None:
        from disttest._launcher.run import command

        return command.run(translated)
    if translated.watch:
        return _watch(translated, bazel)
    if (code := job_entry.early_exit_code(translated.for_pytest)) is not None:
        return code
    if bazel.shard_status_file is not None:
        bazel.shard_status_file.touch()
    return guard.run_guarded(
        lambda: _control(translated, bazel, started), translated.for_pytest, bazel
    )


def _watch(translated: arguments.Arguments, bazel: BazelEnvironment) -> int:
    from disttest._launcher.watch import supervisor

    try:
        supervisor.check(translated, bazel)
        return supervisor.Supervisor(translated, bazel).run()
    except (BadArgument, infrastructure.InfrastructureFailure) as error:
        return refuse(error)


def _control(translated: arguments.Arguments, bazel: BazelEnvironment, started: float) -> int:
    # Only here, since a watched command would wait for them.
    from disttest._launcher import second_zygote
    from disttest._zygote import imports

    try:
        infrastructure.require_open_files(ranks=0)
        with contextlib.ExitStack() as holdings:
            holdings.callback((scratch := Scratch.create()).remove)
            others = second_zygote.start(translated, scratch)
            from disttest._zygote.client import Zygote

            holdings.callback(Zygote.close_all, others.values())
            imports.import_harness()
            imports.preload(translated.preload)

            from disttest._launcher.split import run_pytest

            code = run_pytest(translated.for_pytest, scratch, others, bazel, started)
    except imports.PreloadError as error:
        return refuse(error)
    except infrastructure.InfrastructureFailure as failure:
        bazel.blame_infrastructure(failure.component, str(failure))
        return refuse(failure)
    _bytecode.save()  # With the classes that only the controller needs.
    atexit._run_exitfuncs()
    return code
