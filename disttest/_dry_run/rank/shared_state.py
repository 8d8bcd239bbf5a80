"""Stops a rank where it looks, in a store or in a folder, for what another rank has put there."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from disttest._dry_run.messages import Limitation
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._torch import groups, hooks

__tracebackhide__ = True

_LISTINGS = ("os.listdir", "os.scandir")
# These look for a name only in order to make it.
_MAKERS = frozenset({"makedirs", "_mkstemp_inner", "realpath", "_joinrealpath"})


class FakeStores:
    """The stand-ins for the stores through which ranks meet, and the wrappers of all stores."""

    def __init__(self, journal: LocalJournal) -> None:
        self._journal = journal
        self._stand_ins: list[dist.Store] = []

    def install(self) -> None:
        for row in (*hooks.STORE_WAITS, *hooks.STORE_READS, hooks.LIST_KEYS):
            row.wrap(self._reading)
        hooks.TCP_STORE.wrap(self._connecting)
        hooks.CREATE_STORE.set(lambda *args, **kwargs: self.stand_in())

    def stand_in(self) -> dist.Store:
        self._stand_ins.append(store := dist.HashStore())
        return store

    def _reading(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(store: dist.Store, *args: Any, **kwargs: Any) -> Any:
            inner = groups.innermost_store(store)
            if not isinstance(inner, dist.HashStore) or inner in self._stand_ins:
                self._journal.give_up(Limitation.STORE, f"store.{sys._getframe().f_code.co_name}")
            return original(store, *args, **kwargs)

        return read

    def _connecting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def connect(*args: Any, **kwargs: Any) -> None:
            self._journal.give_up(Limitation.STORE, "TCPStore")

        return connect


class Folders:
    """The watch over `world.tmp_path` and `node_tmp_path`, which here are each rank's own."""

    def __init__(self, journal: LocalJournal, folders: tuple[Path, ...]) -> None:
        self._journal = journal
        self._prefixes = tuple(os.path.join(os.path.realpath(each), "") for each in folders)
        self._prefixes += tuple(os.path.join(each, "") for each in folders)
        self._appended: set[str] = set()
        self._access = os.access

    def install(self) -> None:
        """For good, since an audit hook cannot be taken away."""
        sys.addaudithook(self._audit)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            setattr(os, name, looking := self._looking(original))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(looking)

    def _looking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def look(path: Any, *args: Any, **kwargs: Any) -> Any:
            if (inside := self._inside(path)) and not self._access(inside, os.F_OK):
                self._give_up(inside)
            return original(path, *args, **kwargs)

        return look

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event != "open" and event not in _LISTINGS) or not (path := self._inside(args[0])):
            return
        flags = args[2] if event == "open" else os.O_EXCL
        if flags & os.O_APPEND:
            self._appended.add(path)
        is_read = (flags & os.O_ACCMODE) != os.O_WRONLY and not flags & os.O_TRUNC
        is_own = self._access(path, os.F_OK) and path not in self._appended
        if flags & os.O_EXCL or (is_read and not is_own):
            self._give_up(path)

    def _inside(self, path: object) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return whole if f"{whole}{os.sep}".startswith(self._prefixes) else None

    def _give_up(self, path: str) -> None:
        frame = sys._getframe(2)
        for _ in range(3):
            if frame.f_code.co_name in _MAKERS:
                return
            frame = frame.f_back or frame
        self._journal.give_up(Limitation.FILE, os.path.basename(path))
