"""The crash points of a run: their ids and words, and the choice of those to try."""

from __future__ import annotations

import functools
import itertools
import os
import random
import re
from collections.abc import Hashable, Iterator

from disttest._frozen import frozen
from disttest._resume.changes import OUTSIDE, Kind
from disttest._resume.cuts import Cut, Cuts, Move
from disttest._resume.folders import FolderState

MOST_STATES = 64
"""Past so many, the states are sampled."""
# Numbers, and the random parts of the names of temporary files.
_VARYING = re.compile(r"tmp\w{8}|[\da-f-]{8,}|\d+")
_VERBS = {
    Kind.MAKE_FOLDER: "made the folder {path}",
    Kind.CREATE: "made or opened {path}",
    Kind.RESIZE: "opened {path} for writing",
    Kind.WRITE: "written {part}{path}",
    Kind.APPEND: "appended to {path}",
    Kind.RENAME: "renamed {source} to {path}",
    Kind.REMOVE: "removed {path}",
    Kind.SYMLINK: "made the link {path}",
    Kind.HARD_LINK: "made the link {path}",
}


@frozen
class CrashPoint:
    """One moment at which the job could be killed."""

    cuts: Cuts
    cut: Cut

    @functools.cached_property
    def id(self) -> str:
        """Such as `7.4+2`: each rank's moves, and then the folders, since ranks race for those."""
        counts, folders = [], set[str]()
        for moves, count in zip(self.cuts.moves, self.cut, strict=True):
            made = [each.last.path for each in moves[:count] if each.last.kind is Kind.MAKE_FOLDER]
            counts.append(str(count - len(made)))
            for path in made:
                folders.update(itertools.accumulate(path.split(os.sep), os.path.join))
        return f"{'.'.join(counts)}+{len(folders)}"

    @property
    def state(self) -> FolderState:
        return FolderState(self.cuts.changes(self.cut))

    @functools.cached_property
    def last_moves(self) -> list[Move]:
        """Those of the ranks that have made any."""
        pairs = zip(self.cuts.moves, self.cut, strict=True)
        return [moves[count - 1] for moves, count in pairs if count]

    @functools.cached_property
    def move(self) -> Move | None:
        """The one by which to name it: of those that no rank has gone past, one left undone."""

        def weight(move: Move) -> tuple[object, ...]:
            kind = move.last.kind
            is_unfinished = move.is_partial or kind is Kind.RESIZE
            is_latest = not self._is_passed(move.last.rank)
            return is_latest, is_unfinished, kind is not Kind.MAKE_FOLDER, move.last.rank

        return max(self.last_moves, key=weight, default=None)

    @property
    def steps_done(self) -> int:
        return max((move.last.steps for move in self.last_moves), default=0)

    def precedes(self, other: CrashPoint) -> bool:
        return all(own <= its for own, its in zip(self.cut, other.cut, strict=True))

    def __str__(self) -> str:
        if (move := self.move) is None:
            return "nothing had been written"
        text = f"rank {move.last.rank} had {words(move)}"
        for rank in self._able_to_move():
            following = self.cuts.moves[rank][self.cut[rank]]
            if rank != move.last.rank and following.last.kind is not Kind.MAKE_FOLDER:
                return f"{text} and rank {rank} had not yet {words(following, is_whole=True)}"
        return text

    def kinds(self) -> Iterator[Hashable]:
        """For each rank: its last move, whether that is new to it, and whether it leads or lags."""
        for move in self.last_moves:
            rank = move.last.rank
            count = self.cut[rank]
            is_ahead = self.cut == self.cuts.least(rank, count)
            is_behind = self.cut == self.cuts.most(rank, count)
            is_repeat = count > _first_counts(self.cuts)[rank, _likeness(move)]
            if not self._is_passed(rank):
                yield _likeness(move), is_repeat, is_ahead, is_behind

    def _is_passed(self, rank: int) -> bool:
        """Whether another rank has made a move that had to wait for this rank's last."""
        others = (self.cuts.least(*each) for each in enumerate(self.cut) if each[0] != rank)
        return any(least[rank] == self.cut[rank] for least in others)

    def _able_to_move(self) -> Iterator[int]:
        for rank, count in enumerate(self.cut):
            if count < self.cuts.end[rank]:
                later = (*self.cut[:rank], count + 1, *self.cut[rank + 1 :])
                if self.cuts.completed(later) == later:
                    yield rank


def words(move: Move, is_whole: bool = False) -> str:
    """Completes "rank 1 had ..."."""
    change, part = move.last, ""
    if move.is_partial and not is_whole:
        part = "half of " if change.kind is Kind.WRITE else "part of "
    template = _VERBS[change.kind]
    if change.kind is Kind.APPEND and part:
        template = "appended part of its bytes to {path}"
    elif change.source.startswith(OUTSIDE):
        template = "moved {path} into place"
    return template.format(path=change.path, source=change.source, part=part)


def choose(cuts: Cuts, seed: int) -> tuple[list[CrashPoint], int | None]:
    """The points to try, earliest first. If they are a sample, also how many it was drawn from."""
    generator = random.Random(seed)
    every = cuts.all()
    points = [CrashPoint(cuts, cut) for cut in sorted(every or cuts.some(generator))]
    # Of the cuts that differ only in who made a folder, the first stands for all, or the end.
    by_id = {each.id: each for each in (*reversed(points), points[-1])}
    points = sorted(by_id.values(), key=_progress)
    middle = points[1:-1]
    generator.shuffle(middle)
    chosen, kinds, spare = list[CrashPoint](), set[Hashable](), list[CrashPoint]()
    for point in (points[0], points[-1], *middle):
        is_needed = len(chosen) < 2 or not kinds.issuperset(point.kinds())
        (chosen if is_needed else spare).append(point)
        kinds.update(point.kinds())
    states = {each.state.key for each in chosen}
    for point in spare:
        if (key := point.state.key) not in states and len(states) >= MOST_STATES:
            break
        states.add(key)
        chosen.append(point)
    is_whole = every is not None and len(chosen) >= len(points)
    return sorted(set(chosen), key=_progress), None if is_whole else len(points)


def find(cuts: Cuts, wanted: str) -> CrashPoint | None:
    counts = list(map(int, wanted.partition("+")[0].split(".")))
    if len(counts) != len(cuts.moves):
        return None
    choices = []
    for moves, count in zip(cuts.moves, counts, strict=True):
        counted = (each.last.kind is not Kind.MAKE_FOLDER for each in moves)
        sums = itertools.accumulate(counted, initial=0)
        choices.append([at for at, done in enumerate(sums) if done == count])
    points = (CrashPoint(cuts, cuts.completed(each)) for each in itertools.product(*choices))
    return next((point for point in points if point.id == wanted), None)


def _progress(point: CrashPoint) -> tuple[int, Cut]:
    return sum(point.cut), point.cut


def _likeness(move: Move) -> Hashable:
    change = move.last
    return change.kind, move.is_partial, change.site, _VARYING.sub("", change.path)


@functools.lru_cache(1)
def _first_counts(cuts: Cuts) -> dict[Hashable, int]:
    """For each rank and likeness, the count at which it first made such a move."""
    firsts: dict[Hashable, int] = {}
    for rank, moves in enumerate(cuts.moves):
        for count, move in enumerate(moves, 1):
            firsts.setdefault((rank, _likeness(move)), count)
    return firsts
