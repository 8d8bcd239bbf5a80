"""The zygote's side of its holders: which there are, and which of them forks a rank."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import select
import signal
from collections.abc import Callable, Collection, Sequence
from time import monotonic

from disttest._platform import process_table, processes
from disttest._platform.imports import variables
from disttest._platform.imports.log import ImportLog, Refusal
from disttest._protocol.channel import Channel
from disttest._protocol.imports import HolderSpec, LibraryImport, TorchImport
from disttest._zygote import imports
from disttest._zygote.holder import Child, ChildStarted, Holder, Load, Loading, NotForkable

# Beside those of the last gang's ranks.
_MOST_IDLE_HOLDERS = 8
_PATIENCE_SECONDS = 60
# A holder that has imported for no longer than this is started again, to share a part of torch.
_CHEAP_SECONDS = 0.3


@dataclasses.dataclass(eq=False)
class _Handle:
    """One holder, as the zygote sees it."""

    channel: Channel
    pid: int
    spec: HolderSpec
    """The last that was asked for."""
    torch_parts: int
    """How many of the zygote's orders for them it has had."""
    libraries: tuple[LibraryImport, ...] = ()
    busy_since: float | None = None
    loading: str | None = None
    seconds: float = 0.0
    is_in_use: bool = True

    @property
    def seconds_so_far(self) -> float:
        return self.seconds + (monotonic() - self.busy_since if self.busy_since else 0.0)


class Holders:
    """The holders of one process, which must adopt orphans. Any method may raise ChildStarted."""

    def __init__(self, log: ImportLog | None, leave: Callable[[], None]) -> None:
        """`leave` is called in each new process, to close what is this one's alone."""
        self._log = log
        self._leave = leave
        self._handles: dict[object, _Handle] = {}
        """The last to be used comes last."""
        self._torch_parts: list[TorchImport] = []
        self._torch_parts_here = 0
        self._childs_fds: Sequence[int] = ()
        self._refused: dict[bool, dict[str, NotForkable]] = collections.defaultdict(dict)
        """By `is_shared`, since less is fit for those holders."""

    @property
    def channels(self) -> list[Channel]:
        """When one is readable, call `advance`."""
        return [handle.channel for handle in self._handles.values()]

    def add_torch_parts(self, order: TorchImport) -> None:
        known = {name for each in self._torch_parts for name in each.modules}
        if known.issuperset(order.modules):
            return
        self._torch_parts.append(order)
        cheap = [each for each in self._handles.values() if each.seconds_so_far < _CHEAP_SECONDS]
        for handle in cheap:
            self._end(handle)
        if not self._handles:
            self._import_torch_parts()
        for handle in cheap:
            self.hold(handle.spec)
        self.advance()

    def hold(self, spec: HolderSpec, is_complete: bool = True) -> _Handle | None:
        """Sets the holder to work, and does not wait for it. None if there is nothing to hold."""
        wanted, handle = self._fit(spec), self._handles.get(_owner(spec))
        if handle is not None and handle.libraries != wanted[: len(handle.libraries)]:
            if not is_complete and wanted == handle.libraries[: len(wanted)]:
                return handle
            self._end(handle)
            handle = None
        if not wanted:
            return None
        handle = self._handles.pop(_owner(spec), None) or self._start(spec)
        self._handles[_owner(spec)] = handle
        handle.spec, handle.is_in_use = spec, True
        self._give_work(handle)
        return handle

    def advance(self) -> None:
        """Reads what the holders have said, and gives each its next order. Never waits."""
        for handle in list(self._handles.values()):
            self._read(handle)

    def fork(self, message: object, fds: Sequence[int], spec: HolderSpec, client: Channel) -> int:
        """Returns the id of a new child of this process, in which ChildStarted is raised."""
        self._childs_fds = fds
        while (handle := self.hold(spec)) and handle.busy_since and self._wait(handle, client):
            self.advance()
        self._childs_fds = ()
        if handle is not None and not handle.busy_since:
            handle.channel.send(Child(message, len(fds)), fds)
            if isinstance(pid := handle.channel.receive(), int) and pid > 0:
                return pid
            self._end(handle)
        if pid := self._fork_self():
            return pid
        raise ChildStarted(message, fds)

    def end_other_descendants(self, spared: Collection[int] = ()) -> None:
        self.advance()
        idle = [handle for handle in self._handles.values() if not handle.is_in_use]
        for handle in idle[:-_MOST_IDLE_HOLDERS]:
            self._end(handle)
        for handle in self._handles.values():
            handle.is_in_use = False
        if not (kept := {*spared, *(handle.pid for handle in self._handles.values())}):
            processes.end_descendants()
        while kept:  # Each round's kills hand this process the next generation.
            killed = processes.end_children(process_table.helpers_of([os.getpid()]) - kept)
            if not list(processes.reap()) and not killed:
                return

    def _fit(self, spec: HolderSpec) -> tuple[LibraryImport, ...]:
        """Its libraries, with the finished parts of any that has been refused in place of that."""
        refused, fit = self._refused[spec.is_shared], list[LibraryImport]()
        for order in spec.libraries:
            parts = refused[order.package].finished_parts if order.package in refused else ()
            choices = (order, *(dataclasses.replace(order, module=name) for name in parts))
            barred = (*refused, *spec.refused)
            fit += (each for each in choices if not any(map(each.is_part_of, barred)))
        return tuple(fit)

    def _give_work(self, handle: _Handle) -> None:
        if handle.busy_since:
            return
        wanted, parts = self._fit(handle.spec), self._torch_parts[handle.torch_parts :]
        is_current = handle.libraries == wanted[: len(handle.libraries)]
        if is_current and ((new := wanted[len(handle.libraries) :]) or parts):
            own = {name: each.reason for name, each in self._refused[handle.spec.is_shared].items()}
            handle.channel.send(Load(parts, new, {**own, **handle.spec.refused}))
            handle.libraries, handle.torch_parts = wanted, len(self._torch_parts)
            handle.busy_since = monotonic()

    def _wait(self, handle: _Handle, client: Channel) -> bool:
        """For news from any holder. False if the client has gone."""
        waiter = select.poll()
        waiter.register(client, select.POLLRDHUP)
        for channel in self.channels:
            waiter.register(channel, select.POLLIN)
        busy = sum(bool(each.busy_since) for each in self._handles.values())
        seconds = _PATIENCE_SECONDS * max(1, busy // len(os.sched_getaffinity(0)))
        if not (ready := dict(waiter.poll(seconds * 1000))):
            self._refuse(handle, NotForkable(f"takes over {seconds} s outside a rank"))
        return client.fileno() not in ready

    def _read(self, handle: _Handle) -> None:
        for message in handle.channel.drain():
            if isinstance(message, NotForkable):
                self._refuse(handle, message)
                return
            if isinstance(message, Loading):
                handle.loading = message.module
            else:
                handle.seconds = handle.seconds_so_far
                handle.busy_since = handle.loading = None
        if not handle.channel.at_end:
            self._give_work(handle)
        elif handle.busy_since:
            self._refuse(handle, NotForkable("ends the process outside a rank"))
        else:
            self._end(handle)

    def _refuse(self, handle: _Handle, unfit: NotForkable) -> None:
        """An import cannot be undone, so another holder starts without that one."""
        refused = self._refused[handle.spec.is_shared]
        for module in [handle.loading] if handle.loading else (e.module for e in handle.libraries):
            refused.setdefault(module, unfit)
            if self._log is not None:
                self._log.add(Refusal(module, unfit.reason, was_given=False))
        self._end(handle)
        self.hold(handle.spec)

    def _start(self, spec: HolderSpec) -> _Handle:
        channel, far = Channel.pair()
        if (pid := self._fork_self()) == 0:
            channel.close()
            for fd in self._childs_fds:  # Or their other ends would not see the child end.
                os.close(fd)
            Holder(Channel(far), spec, self._log).serve()
        os.close(far)
        return _Handle(channel, pid, spec, len(self._torch_parts))

    def _import_torch_parts(self) -> None:
        for order in self._torch_parts[self._torch_parts_here :]:
            imports.import_if_possible(order)
        self._torch_parts_here = len(self._torch_parts)

    def _fork_self(self) -> int:
        self._import_torch_parts()
        parent = os.getpid()
        processes.flush_output()
        if pid := os.fork():
            return pid
        processes.die_with(parent)
        self._leave()
        for channel in self.channels:
            channel.close()
        return 0

    def _end(self, handle: _Handle) -> None:
        del self._handles[_owner(handle.spec)]
        # One that has ended may have been reaped, and its id given to another process.
        with contextlib.suppress(ChildProcessError, PermissionError):
            if not handle.channel.at_end and not os.waitpid(handle.pid, os.WNOHANG)[0]:
                os.kill(handle.pid, signal.SIGKILL)
        handle.channel.hang_up()


def _owner(spec: HolderSpec) -> object:
    own = frozenset(variables.without_harness(spec.variables).items())
    return spec.rank, own, spec.inherits_variables, spec.phase, spec.is_shared
