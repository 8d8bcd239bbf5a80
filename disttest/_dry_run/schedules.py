"""The calls of all the ranks of a dry run. What ranks have in common is held once."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Mapping
from typing import NamedTuple

from disttest._dry_run.messages import Mark, NewGroup, Program, Trace
from disttest._trace.calls import Call, Group


class Members(tuple[int, ...]):
    """The ranks of a group. Each hash of a call would otherwise read them all."""

    def __init__(self, _: object) -> None:
        self._hash = super().__hash__()
        self.index_of: Mapping[int, int] = {rank: at for at, rank in enumerate(self)}

    def __hash__(self) -> int:
        return self._hash

    def __contains__(self, rank: object) -> bool:
        return rank in self.index_of


@dataclasses.dataclass(frozen=True, eq=False)
class SharedProgram:
    """A program, with what can be told of it in advance."""

    templates: tuple[Call, ...]
    entries: tuple[tuple[int, ...], ...]
    followed: frozenset[int]
    """The positions of the calls that a later entry refers to."""
    dropped: frozenset[int]
    new_group_runs: tuple[tuple[int, int], ...] = ()
    """The position and the value of each entry of that kind."""


class Schedule(NamedTuple):
    """The calls of one rank."""

    program: SharedProgram
    groups: tuple[Group, ...] = ()
    peers: tuple[int | None, ...] = ()
    new_groups: tuple[NewGroup, ...] = ()
    new_group_runs: tuple[int, ...] = ()


_NO_CALLS = Schedule(SharedProgram((), (), frozenset(), frozenset()))


class Schedules:
    """The schedule of each rank."""

    def __init__(self, size: int) -> None:
        self.by_rank = [_NO_CALLS] * size
        self._programs: dict[bytes, SharedProgram] = {}
        self._new_groups: dict[bytes, tuple[NewGroup, ...]] = {}
        self._groups: dict[Group, Group] = {}
        self._templates: dict[Call, Call] = {}
        self._calls: dict[tuple[int, int, int | None], Call] = {}

    def add(self, rank: int, trace: Trace) -> None:
        if trace.program not in self._programs:
            self._programs[trace.program] = self._shared(pickle.loads(trace.program))
        if trace.new_groups not in self._new_groups:
            self._new_groups[trace.new_groups] = pickle.loads(trace.new_groups)
        self.by_rank[rank] = Schedule(
            self._programs[trace.program],
            tuple(map(self.group, trace.groups)),
            trace.peers,
            self._new_groups[trace.new_groups],
            trace.new_group_runs,
        )

    def has(self, rank: int) -> bool:
        return self.by_rank[rank] is not _NO_CALLS

    def group(self, group: Group) -> Group:
        """The one object for all that are equal."""
        if (known := self._groups.get(group)) is None:
            known = group._replace(members=Members(group.members))
            self._groups[known] = known
        return known

    def call(self, template: Call, group: Group, peer: int | None) -> Call:
        """Ranks that make the same call share one object, which is quick to compare."""
        key = (id(template), id(group), peer)
        if (call := self._calls.get(key)) is None:
            root = None if template.root is None else group.members[template.root]
            call = dataclasses.replace(template, group=group, peer=peer, root=root)
            self._calls[key] = call
        return call

    def _shared(self, program: Program) -> SharedProgram:
        waits = (Mark.WAIT, Mark.LOOSE_WAIT, Mark.DROP)
        return SharedProgram(
            tuple(self._templates.setdefault(each, each) for each in program.templates),
            program.entries,
            frozenset(entry[1] for entry in program.entries if entry[0] in waits),
            frozenset(entry[1] for entry in program.entries if entry[0] == Mark.DROP),
            tuple(
                (position, entry[1])
                for position, entry in enumerate(program.entries)
                if entry[0] == Mark.NEW_GROUPS
            ),
        )
