"""The calls of all the ranks of a dry run. What ranks have in common is held once."""

from __future__ import annotations

import collections
import dataclasses
import pickle
from typing import NamedTuple

from disttest._dry_run.messages import NewGroup, Program, Trace
from disttest._trace.calls import Call, Group
from disttest._trace.journal import Entry, decode


class Members(tuple[int, ...]):
    """The ranks of a group. Each hash of a call would otherwise read them all."""

    def __init__(self, _: object) -> None:
        self._hash = super().__hash__()
        self._index_of = {rank: at for at, rank in enumerate(self)}

    def __hash__(self) -> int:
        return self._hash

    def __contains__(self, rank: object) -> bool:
        return rank in self._index_of

    def index(self, rank: int, *_: object) -> int:
        return self._index_of[rank]


class SharedProgram:
    """A program, with what can be told of it in advance."""

    def __init__(self, program: Program) -> None:
        self.entries = list(map(decode, program.entries))
        self.calls = program.calls
        values = collections.defaultdict(set)
        for kind, value in self.entries:
            values[kind].add(value)
        self.refused, self.dropped = values[Entry.REFUSED], values[Entry.DROPPED]
        self.followed = values[Entry.WAITED] | values[Entry.MAY_WAIT] | self.dropped
        """The positions of the calls that a later entry refers to."""
        runs = (
            (at, run) for at, (kind, run) in enumerate(self.entries) if kind == Entry.NEW_GROUPS
        )
        self.new_group_runs = tuple(runs)
        """The position and the value of each entry of that kind."""


class Schedule(NamedTuple):
    """The calls of one rank."""

    program: SharedProgram
    groups: tuple[Group | None, ...] = ()
    peers: tuple[int | None, ...] = ()
    new_groups: tuple[NewGroup, ...] = ()
    new_group_runs: tuple[int, ...] = ()


_NO_CALLS = Schedule(SharedProgram(Program((), {})))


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
            tuple(group and self.group(group) for group in trace.groups),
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

    def call(self, schedule: Schedule, number: int) -> Call:
        """Ranks that make the same call share one object, which is quick to compare."""
        template, group_index, peer_index = schedule.program.calls[number]
        group, peer = schedule.groups[group_index], schedule.peers[peer_index]
        if (call := self._calls.get(key := (id(template), id(group), peer))) is None:
            root = group.members[template.root] if group and template.root is not None else None
            call = dataclasses.replace(template, group=group, peer=peer, root=root)
            self._calls[key] = call
        return call

    def _shared(self, program: Program) -> SharedProgram:
        calls = {
            number: (self._templates.setdefault(template, template), group, peer)
            for number, (template, group, peer) in program.calls.items()
        }
        return SharedProgram(program._replace(calls=calls))
