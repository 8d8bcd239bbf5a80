"""Calls of FSDP2's that agree in all that the backend sees, but are for different modules."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import ShardedModule
from disttest._trace.matching import MatchedCalls

_ADVICE = "Run the same sharded modules on every rank, in one order, even with no input"


def _run(evidence: Evidence) -> Iterator[Finding]:
    for matched in itertools.islice(filter(_odd_ranks, evidence.agreeing_calls()), 1):
        odd, modules, table = _odd_ranks(matched), _modules(matched), evidence.rows_of(matched)
        others = [rank for rank in modules if rank not in odd]
        summary = (
            f"wrong partners: FSDP2's {matched.call.operation} is for {_name(modules[odd[0]])} "
            f"here, but for {_name(modules[others[0]])} on {wording.ranks(others)}"
        )
        yield Finding("InvalidArgument", odd, table[0].site, summary, advice=(_ADVICE,), rows=table)


def _modules(matched: MatchedCalls) -> dict[int, ShardedModule]:
    return {part.rank: part.call.module for part in matched.parts if part.call.module}


def _odd_ranks(matched: MatchedCalls) -> tuple[int, ...]:
    """The fewest ranks without which the others agree."""
    modules = {} if matched.is_uniform else _modules(matched)
    sides = (
        tuple(rank for rank, module in modules.items() if module.differs_from(usual))
        for usual in dict.fromkeys(modules.values())
    )
    return min(sides, key=len, default=())


def _name(module: ShardedModule) -> str:
    return (
        module.name or f"{module.kind} number {module.nth_there} of those sharded at {module.site}"
    )


CHECK = Check(
    "the modules that FSDP2 gathers",
    _run,
    kinds=("InvalidArgument",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.CALLS, Observation.FSDP_MODULES),
    keeps=lambda matched: bool(_odd_ranks(matched)) and matched.origins,
)
