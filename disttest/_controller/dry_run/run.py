"""Gives each rank of a test its turn, on as many lanes as there are cores."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
import types
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from disttest._config import backend_names
from disttest._controller.dry_run.lane import Lane
from disttest._controller.dry_run.progress import Progress
from disttest._controller.dry_run.results import Results
from disttest._controller.dry_run.turn import Script, Turn
from disttest._controller.gang import LEAST_START_TIMEOUT, LIVE_OUTPUT_INTERVAL
from disttest._controller.gang_spec import GangSpec
from disttest._controller.held_store import HeldStore
from disttest._controller.pool import Pool
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict
from disttest._platform import descriptors, infrastructure, ownership
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._protocol.dry_run import LaneSettings
from disttest._protocol.places import reported_nodes
from disttest._report import dry_run as words

_TICK = 0.25
# With so many ranks still to fork, a lane starts again, with the imports that its first one made.
_WORTH_RENEWING = 6
_WORTH_WARMING = 16


class DryResult(NamedTuple):
    """What a dry run came to."""

    verdict: Verdict
    reached_test: bool
    notes: list[str]


@dataclasses.dataclass(eq=False)
class _Track:
    """A lane, and what it is doing."""

    zygote: int
    lane: Lane
    waited: float = 0.0
    """For how long its lane has not been fit to fork."""
    is_renewed: bool = False
    turn: Turn | None = None
    holdings: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class DryRun:
    """The owner of the lanes, the folders and the results of one test at one world size."""

    def __init__(
        self,
        pool: Pool,
        item: pytest.Item,
        spec: GangSpec,
        test: commands.RunTest,
        rules: Rules,
        case_timeout: float,
    ) -> None:
        self._pool = pool
        self._item = item
        self._spec = spec
        self._folder = pool.new_path("dry-run")
        self._lane_numbers = itertools.count()
        self._shares_start_up = not _has_users_plugins(item.config)
        self._rules = dataclasses.replace(rules, nodes=reported_nodes(spec.layout), is_dry_run=True)
        start = commands.Start(
            pids=(),
            backend=spec.backend,
            torch_backend=backend_names.DRY_RUN if spec.init else None,
            store_file=None,
            held_port=None,
            observes=True,
            sanitizes=spec.sanitize,
        )
        self._script = Script(start, test, rules, case_timeout)
        self._tracks: list[_Track] = []

    def run(self) -> DryResult:
        self._pool.retire()  # The sweep at the end would take a live gang with it.
        infrastructure.require_room(self._folder.parent)
        spec, progress = self._spec, Progress(self._item, self._spec.size, self._clock)
        with contextlib.ExitStack() as holdings:
            try:
                self._folder.mkdir()
                holdings.callback(remove_tree, self._folder)
                results = Results(spec.size, self._script.test.test, self._rules, self._folder)
                holdings.callback(results.close)
                holdings.callback(progress.end)
                with self._lanes():
                    while self._advance(results):
                        progress.show(results.ranks_run)
            except OSError as error:
                raise infrastructure.InfrastructureFailure.of(error, "run the ranks") from None
            verdict = results.verdict(self._stop_if_interrupted)
        notes = words.notes(verdict, results.chosen, results.outputs_left_out)
        return DryResult(verdict, results.reached_test, notes)

    def _clock(self) -> float:
        return self._pool.surroundings.clock()

    @contextlib.contextmanager
    def _lanes(self) -> Iterator[None]:
        spec = self._spec
        self._zygotes = self._pool.zygotes.for_gang(spec)
        count = len(self._zygotes)
        # As in a gang, the ranks come from the zygotes in turn.
        self._to_come = [collections.deque(range(at, spec.size, count)) for at in range(count)]
        lanes = min(spec.size, max(count, len(os.sched_getaffinity(0))))
        infrastructure.require_open_files(lanes)
        with contextlib.ExitStack() as holdings:
            store = HeldStore()  # Only so that MASTER_PORT names a port that is nobody else's.
            holdings.callback(store.close)
            orders = self._pool.orders(spec, store)
            self._local = self._pool.local_ranks(orders, self._folder, live_output=False)
            holdings.callback(self._close_tracks)
            for zygote in self._zygotes:
                holdings.callback(zygote.sweep)
            for at in range(lanes):
                self._tracks.append(_Track(at % count, self._new_lane(at % count, LaneSettings())))
            yield

    def _close_tracks(self) -> None:
        for track in self._tracks:
            track.holdings.close()
            track.lane.close()

    def _new_lane(self, zygote: int, settings: LaneSettings) -> Lane:
        settings = dataclasses.replace(settings, shares_start_up=self._shares_start_up)
        files = commands.RankFiles(self._folder / f"lane-{next(self._lane_numbers)}")
        order = dataclasses.replace(self._local.order_for(0), files=files)
        return Lane(self._zygotes[zygote], order, settings)

    def _advance(self, results: Results) -> bool:
        """Waits for news, and acts on it. Returns whether any rank is still to run, or running."""
        before = self._clock()
        readable = self._wait()
        waited = min(self._clock() - before, 2 * _TICK)  # More is time spent suspended.
        self._local.read(readable)
        for track in self._tracks:
            if track.lane.fileno() in readable:
                track.lane.read()
            self._check_lane(track, waited if not readable else 0.0)
            if turn := track.turn:
                turn.advance(turn.member.fileno() in readable)
                if turn.is_over:
                    self._end_turn(track, turn, results)
            to_come = self._to_come[track.zygote]
            if track.turn is None and track.lane.is_ready and to_come and not results.is_given_up:
                self._begin_turn(track, to_come.popleft())
        if any(track.turn for track in self._tracks):
            return True
        if results.is_given_up or not any(self._to_come):
            return False
        self._stop_if_interrupted()
        return True

    def _wait(self) -> set[int]:
        turns = [track.turn for track in self._tracks if track.turn]
        longest = LIVE_OUTPUT_INTERVAL if self._pool.has_live_output else _TICK
        lanes = (track.lane.fileno() for track in self._tracks)
        fds = (*lanes, *self._local.filenos(), *(turn.member.fileno() for turn in turns))
        timeout = min([longest, *(turn.longest_wait for turn in turns)])
        return descriptors.readable(fds, timeout)

    def _check_lane(self, track: _Track, waited: float) -> None:
        lane = track.lane
        if lane.has_ended and not lane.is_ready and lane.settings.shares_start_up:
            self._shares_start_up = False
            self._replace_lane(track, lane.settings)
        elif lane.has_ended:
            self._stop_if_interrupted()
            raise lane.failure("was killed; the machine may be out of memory")
        elif waited:
            track.waited = track.waited + waited if not lane.is_ready or lane.is_stopped() else 0.0
            if track.waited > max(self._script.case_timeout, LEAST_START_TIMEOUT):
                raise lane.failure("does not answer")

    def _replace_lane(self, track: _Track, settings: LaneSettings) -> None:
        track.lane.close()
        track.lane, track.waited = self._new_lane(track.zygote, settings), 0.0

    def _begin_turn(self, track: _Track, rank: int) -> None:
        order = self._local.order_for(rank)
        order = dataclasses.replace(order, reports_imports=not track.is_renewed)
        # Each rank has folders of its own, since what is in them would depend on who ran first.
        test = dataclasses.replace(self._script.test, tmp_path=self._pool.new_path("test"))
        nodes = order.scratch / commands.nodes_folder_name(test.tmp_path)
        for folder in (test.tmp_path, nodes, order.files.folder):
            track.holdings.callback(remove_tree, folder)
        member = track.lane.fork(order, f"[rank {rank}] " if self._pool.has_live_output else None)
        track.holdings.callback(member.close)
        script = dataclasses.replace(self._script, test=test)
        track.turn = Turn(rank, member, script, self._pool.surroundings)

    def _end_turn(self, track: _Track, turn: Turn, results: Results) -> None:
        results.add(turn)
        track.turn = None
        track.holdings.close()
        if track.is_renewed:
            return
        track.is_renewed = True
        for verdict in turn.verdicts:
            self._pool.zygotes.note_imports(verdict)
        share = sum(map(len, self._to_come)) // len(self._tracks)
        if share >= _WORTH_RENEWING and not results.is_given_up:
            self._pool.zygotes.for_gang(self._spec)
            self._replace_lane(
                track, LaneSettings(warms_up=share >= _WORTH_WARMING, shapes=turn.shapes)
            )

    def _stop_if_interrupted(self) -> None:
        """For the moments at which no rank is there to be reported on."""
        if reason := self._pool.surroundings.interruption():
            raise KeyboardInterrupt(f"{reason} during the dry run of {self._item.nodeid}")


def _has_users_plugins(config: pytest.Config) -> bool:
    """A conftest may do anything when pytest starts, and something else on each rank."""
    modules = (
        each for each in config.pluginmanager.get_plugins() if type(each) is types.ModuleType
    )
    return any(ownership.is_user(vars(module).get("__file__") or "<") for module in modules)
