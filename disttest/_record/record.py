"""A record as the ranks wrote it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

from disttest._frozen import frozen
from disttest._record.entries import Draw, End, Piece, Problem, RankStep, Tracked

_UNFINISHED = Problem(
    "a rank's record of the training is missing or has no end",
    "Let every rank finish the test, and leave out --no-diagnosis. On several hosts, give "
    "--shared-dir",
)


@dataclasses.dataclass
class RankLog:
    """The entries of one rank."""

    steps: list[RankStep] = dataclasses.field(default_factory=list)
    tracked: list[Tracked] = dataclasses.field(default_factory=list)
    draw: Draw | None = None
    problem: Problem | None = None
    end: End | None = None


@frozen
class Record:
    """The entries of all ranks in one run of a test."""

    ranks: list[RankLog]

    @classmethod
    def load(cls, files: Sequence[Path]) -> Record:
        known: dict[object, Piece] = {}
        return cls([_read(each, known) for each in files])

    @property
    def steps(self) -> int:
        return max(len(each.steps) for each in self.ranks)

    def steps_at(self, number: int) -> dict[int, RankStep]:
        """By rank."""
        logs = enumerate(self.ranks)
        return {rank: log.steps[number] for rank, log in logs if number < len(log.steps)}

    @property
    def is_empty(self) -> bool:
        """Whether the test neither stepped nor tracked."""
        return not any(each.steps or each.tracked for each in self.ranks)

    @property
    def has_backward(self) -> bool:
        return any(each.end and each.end.has_backward for each in self.ranks)

    @property
    def has_unseen_steps(self) -> bool:
        """Whether it has gradients and an optimizer, but no step. torch.compile hides those."""
        ends = [each.end for each in self.ranks if each.end]
        return not self.steps and any(each.has_backward and each.has_optimizer for each in ends)

    @property
    def has_skipped_overflow(self) -> bool:
        """Whether gradients overflowed and the weights stayed finite, as under a GradScaler."""
        last = (each.steps[-1].stepped.values() for each in self.ranks if each.steps)
        is_finite = all(math.isfinite(piece.values.norm) for pieces in last for piece in pieces)
        return is_finite and any(each.end and each.end.has_overflow for each in self.ranks)

    @property
    def refusal(self) -> Problem | None:
        """Why a rank stopped recording, if one did."""
        return next((each.problem for each in self.ranks if each.problem), None)

    @property
    def problem(self) -> Problem | None:
        """Why it is not the whole record, if it is not."""
        return self.refusal or (None if all(each.end for each in self.ranks) else _UNFINISHED)

    @property
    def draw(self) -> Draw | None:
        return next((each.draw for each in self.ranks if each.draw), None)

    @property
    def epsilon(self) -> float:
        """That of the coarsest dtype in which the model computed. 0 if no model was seen."""
        held = (each.steps[0].weights.values() for each in self.ranks if each.steps)
        ends = (each.end.epsilon for each in self.ranks if each.end)
        return max((*ends, *(piece.epsilon for pieces in held for piece in pieces)), default=0.0)


def _read(path: Path, known: dict[object, Piece]) -> RankLog:
    log = RankLog()
    for entry in _entries(path):
        match entry:
            case RankStep():
                for pieces in (entry.weights, entry.gradients, entry.stepped, entry.state):
                    pieces.update({name: _shared(each, known) for name, each in pieces.items()})
                if entry.number < len(log.steps):
                    log.steps[-1].add(entry)
                else:
                    log.steps.append(entry)
            case Tracked():
                log.tracked.append(entry._replace(piece=_shared(entry.piece, known)))
            case Draw():
                log.draw = entry
            case Problem():
                log.problem = entry
            case End():
                log.end = entry
    return log


def _entries(path: Path) -> Iterator[object]:
    """A rank that was killed may have left half of its last one."""
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def _shared(piece: Piece, known: dict[object, Piece]) -> Piece:
    """Equal values become one object, so that replicas cost neither memory nor time."""
    arrays = piece.values.arrays.values()
    key = piece.values.shape, piece.checksum, hash(b"".join(each.tobytes() for each in arrays))
    return piece._replace(values=known.setdefault(key, piece).values)
