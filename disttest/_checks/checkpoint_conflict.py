"""Different values that ranks save under one key of a distributed checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation

_ADVICE = (
    'Give a rank\'s own state a key of its own, such as f"rng_{rank}"',
    "If the value is a shard, save it as a DTensor",
    "If it should be the same everywhere, find where the ranks part",
)
_MOST_KEYS = 10


def _run(evidence: Evidence) -> Iterator[Finding]:
    for conflict in evidence.save_conflicts:
        sides_by_key = {key: sides for (key, _), sides in conflict.sides.items()}
        (first, sides), *others = sides_by_key.items()
        ranks = tuple(sorted(rank for side in sides for rank in side))
        more = f" and {len(others)} more" if others else ""
        summary = f"they save different values under {first!r}{more}, and only one is kept"
        details = [
            f"{key!r} has {len(sides)} values: {'; '.join(map(wording.ranks, sides[:_MOST_KEYS]))}"
            for key, sides in list(sides_by_key.items())[:_MOST_KEYS]
        ]
        yield Finding(
            "CheckpointConflict", ranks, conflict.site, summary, details=details, advice=_ADVICE
        )


CHECK = Check(
    "distributed checkpoints",
    _run,
    kinds=("CheckpointConflict",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.CHECKPOINTS,),
)
