"""The controller's handle on the zygote."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import pytest

from disttest._platform.scratch import Scratch
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel

_Reply = TypeVar("_Reply")
_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.load(open(sys.argv[1], encoding='utf-8'));"
    "from disttest._zygote.standalone import main; main(*arguments)"
)


class ZygoteLost(Exception):
    pass


class Zygote:
    def __init__(self, channel: Channel, scratch: Scratch, wait: Callable[[], object]) -> None:
        self.channel = channel
        self.scratch = scratch
        self._wait = wait
        self._exits: list[events.Exited] = []
        self._requested: set[str] = set()

    @classmethod
    def spawn(
        cls, args: Sequence[str], folder: Path, preload: Sequence[str], search_path: Sequence[str]
    ) -> Zygote:
        scratch = Scratch.create()
        channel, far = Channel.pair()
        settings = scratch.root / "zygote.json"
        settings.write_text(
            json.dumps([search_path, far, str(scratch.root), preload, args]), encoding="utf-8"
        )
        # An xdist worker's ranks are not workers, and no test is running yet.
        dropped = ("PYTEST_CURRENT_TEST", "COV_CORE_")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        process = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, str(settings)],
            stdin=subprocess.DEVNULL,
            pass_fds=[far],
            cwd=folder,
            env=variables,
        )
        os.close(far)
        return cls(channel, scratch, process.wait)

    def import_modules(self, modules: Iterable[str]) -> None:
        new = tuple(name for name in modules if name not in self._requested)
        if new:
            self._requested.update(new)
            self.channel.send(commands.Import(new, dict(os.environ)))

    def fork(self, order: commands.Fork, fds: Sequence[int]) -> int:
        self.channel.send(order, fds)
        return self._reply(events.Forked).pid

    def signal(self, pid: int, number: int) -> None:
        self.channel.send(commands.Signal(pid, number))

    def sweep(self) -> None:
        """Returns when no rank and no descendant of one is left."""
        self.channel.send(commands.Sweep())
        self._reply(events.Swept)
        self._exits.clear()

    def exits(self) -> list[events.Exited]:
        """The ranks that have ended since the last call."""
        for message in self.channel.drain():
            self._note(message)
        if self.channel.at_end:
            self._note(None)
        exits, self._exits = self._exits, []
        return exits

    def close(self) -> None:
        self.channel.close()
        with contextlib.suppress(ChildProcessError):
            self._wait()
        self.scratch.remove()

    def _reply(self, kind: type[_Reply]) -> _Reply:
        while not isinstance(message := self.channel.receive(), kind):
            self._note(message)
        return message

    def _note(self, message: object) -> None:
        match message:
            case events.Exited():
                self._exits.append(message)
            case events.Refused(reason):
                raise ZygoteLost(reason)
            case None:
                raise ZygoteLost(
                    "the process that forks the ranks was killed; the machine may be out of memory"
                )


ZYGOTE = pytest.StashKey[Zygote]()
