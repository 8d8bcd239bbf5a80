"""The zygote's side of its holders: what they import, and which of them forks a rank."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
from collections.abc import Callable, Mapping, Sequence

from disttest._platform import process_table, processes
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.package import is_rank_variable
from disttest._platform.imports.refusals import Refusals
from disttest._protocol.channel import Channel
from disttest._protocol.imports import Import, LibraryImport
from disttest._zygote import imports
from disttest._zygote.holder import Child, ChildStarted, Holder, NotForkable, Order, Ready

# A library that reads the rank needs a holder for each. Further ranks import it themselves.
_MOST_HOLDERS = 17
_PATIENCE_SECONDS = 60
_LIKELY_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}


@dataclasses.dataclass(eq=False)
class _Handle:
    """One holder, as the zygote sees it."""

    channel: Channel
    variables: Mapping[str, str]
    pid: int | None
    """None until one that a rank leaves behind has spoken."""
    orders_sent: int = 0
    is_busy: bool = False
    names_read: frozenset[str] = frozenset()

    def suits(self, variables: Mapping[str, str]) -> bool:
        return all(
            self.variables.get(name, os.environ.get(name))
            == variables.get(name, os.environ.get(name))
            for name in self.names_read
        )


class Holders:
    """The holders of one process, which must adopt orphans. Any method may raise ChildStarted.

    The first holder tries each import out. The others are for ranks that it does not suit.
    """

    def __init__(
        self, refusals: Refusals, master: Channel, leave: Callable[[], None], *, knows_ranks: bool
    ) -> None:
        """`leave` is called in each new process, to close what is this one's alone.

        Unless it `knows_ranks`, a library that reads a rank's variables is refused.
        """
        self.files: list[str] = []
        """Those that the first holder has imported. The caller may empty the list."""
        self._refusals = refusals
        self._master = master
        self._leave = leave
        self._knows_ranks = knows_ranks
        self._orders: list[Order] = []
        self._refused: set[str] = set()
        self._handles: list[_Handle] = []

    @property
    def channels(self) -> list[Channel]:
        """When one is readable, call `advance`."""
        return [handle.channel for handle in self._handles]

    def add(self, order: Order) -> None:
        if isinstance(order, Import) and not self._orders:
            imports.import_if_possible(order.modules, order.variables)
        elif isinstance(order, Import) or self._is_wanted(order):
            self._orders.append(order)
            self.advance()

    def drop(self, packages: set[str]) -> None:
        """Starts again from a clean process, without these."""
        self._orders = [
            each
            for each in self._orders
            if isinstance(each, Import) or each.package not in packages
        ]
        for handle in list(self._handles):
            self._end(handle)

    def forget_ranks(self) -> None:
        """Before a fork that will fork many ranks itself: no library may know one of them."""
        if self._orders:
            self._settle()
        if any(is_rank_variable(name) for each in self._handles for name in each.names_read):
            self._knows_ranks = False
            self.drop(set())

    def advance(self) -> None:
        """Reads what the holders have said, and gives each its next order. Never waits."""
        for handle in list(self._handles):
            if handle in self._handles:
                self._read(handle)
        if self._orders and not self._handles:
            self._start_first()
        for handle in self._handles:
            if not handle.is_busy and handle.orders_sent < len(self._orders):
                handle.channel.send(self._orders[handle.orders_sent])
                handle.orders_sent, handle.is_busy = handle.orders_sent + 1, True

    def fork(self, message: object, fds: Sequence[int], variables: Mapping[str, str]) -> int:
        """Returns the id of a new child of this process, in which ChildStarted is raised."""
        if self._orders:
            self._settle()
        for handle in self._handles:
            if not handle.is_busy and handle.suits(variables):
                handle.channel.send(Child(message, len(fds)), fds)
                if isinstance(pid := handle.channel.receive(), int) and pid > 0:
                    return pid
        if not 0 < len(self._handles) < _MOST_HOLDERS:
            if pid := self._fork_self():
                return pid
            raise ChildStarted(message, fds)
        channel, far = Channel.pair()
        handle = _Handle(channel, variables, None, len(self._orders), is_busy=True)
        self._handles.append(handle)
        if pid := self._fork_self():
            os.close(far)
            return pid
        Holder(Channel(far), self._refusals, variables).split_off(self._orders, fds)
        INHERITED.hide_all()
        raise ChildStarted(message, fds)

    def end_other_descendants(self) -> None:
        self.advance()
        if not self._handles:
            processes.end_descendants()
            return
        holders = {handle.pid for handle in self._handles}
        while True:  # Each round's kills hand this process the next generation.
            killed = processes.end_children(set(process_table.helpers_of([os.getpid()])) - holders)
            if not list(processes.reap()) and not killed:
                return

    def _is_wanted(self, order: LibraryImport) -> bool:
        return not INHERITED.has(order.module) and order.package not in self._refusals.read()

    def _settle(self) -> None:
        """Takes note of what ranks have refused, and waits for the imports that are under way."""
        if new := self._refusals.read().keys() - self._refused:
            self._refused |= new
            self.drop(new)
        self.advance()
        while busy := [each for each in self._handles if each.is_busy and each.pid is not None]:
            waiter = select.poll()
            waiter.register(self._master, select.POLLRDHUP)
            for handle in busy:
                waiter.register(handle.channel, select.POLLIN)
            ready = dict(waiter.poll(_PATIENCE_SECONDS * 1000))
            if self._master.fileno() in ready:
                return
            if not ready:
                self._refuse(
                    busy[0], NotForkable(f"takes over {_PATIENCE_SECONDS} s outside a rank")
                )
            self.advance()

    def _read(self, handle: _Handle) -> None:
        is_first = handle is self._handles[0]
        for message in handle.channel.drain():
            if isinstance(message, NotForkable):
                self._refuse(handle, message)
                return
            assert isinstance(message, Ready)
            handle.pid, handle.names_read, handle.is_busy = message.pid, message.names_read, False
            self.files += message.files if is_first and not self._knows_ranks else ()
        if not handle.channel.at_end:
            return
        was_importing = handle.is_busy and handle.pid is not None
        handle.pid = None  # It may have been reaped, and its id given to another.
        if was_importing:
            self._refuse(handle, NotForkable("ends the process outside a rank"))
        elif is_first:
            self.drop(set())
        else:
            self._end(handle)

    def _refuse(self, handle: _Handle, unfit: NotForkable) -> None:
        order = self._orders.pop(at := handle.orders_sent - 1)
        if isinstance(order, Import):
            self.drop(set())
            return
        self._refusals.add(order.package, unfit.reason)
        self._refused.add(order.package)
        parts = (dataclasses.replace(order, module=name) for name in unfit.finished_parts)
        self._orders[at:at] = [each for each in parts if self._is_wanted(each)]
        self.drop({order.package})

    def _start_first(self) -> None:
        channel, far = Channel.pair()
        handle = _Handle(channel, _LIKELY_VARIABLES if self._knows_ranks else {}, None)
        self._handles.append(handle)
        if (pid := self._fork_self()) == 0:
            Holder(Channel(far), self._refusals, handle.variables or None).serve()
        os.close(far)
        handle.pid = pid

    def _fork_self(self) -> int:
        parent = os.getpid()
        processes.flush_output()
        if pid := os.fork():
            return pid
        processes.die_with(parent)
        self._leave()
        for handle in self._handles:
            handle.channel.close()
        return 0

    def _end(self, handle: _Handle) -> None:
        self._handles.remove(handle)
        handle.channel.hang_up()
        with contextlib.suppress(ChildProcessError, PermissionError):
            if handle.pid is not None and not os.waitpid(handle.pid, os.WNOHANG)[0]:
                os.kill(handle.pid, signal.SIGKILL)
