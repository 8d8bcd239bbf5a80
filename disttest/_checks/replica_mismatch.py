"""Replicas that differ when the test ends or drops them, or did until a last load hid it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding, not_checked
from disttest._protocol.events import Observation
from disttest._protocol.training import Change, ModelEnded, Weights
from disttest._trace.calls import Site

_SAME_STEPS = (
    "Let all ranks step or skip together: all_reduce the condition first, if it is the rank's own"
)
_SAME_UPDATES = (
    "Clip, load and change gradients, weights and the optimizer's state alike on all ranks"
)
_FOR_DTENSORS = "For a DTensor, check that a Partial gradient is reduced before it is used"
_WRAP_IT = (
    "Put it in the module that DDP wraps, and use it in that module's forward pass",
    "If it is a shard that gets gathered features, their gradient never went back to the other "
    "ranks: gather with torch.distributed.nn.functional.all_gather",
    "If each rank is meant to have its own, give that an optimizer of its own",
)
_NO_STEP = (Change.OUTSIDE_STEP, Change.AFTER_LAST_USE)


class _Cause(NamedTuple):
    """The likely reason for a difference."""

    words: str
    site: Site | None
    remedies: Sequence[str]
    ranks: Sequence[int] = ()
    """Those to blame, if not the fewest that differ from the rest."""


class _Parting:
    """Where the histories of one model's weights part, on all the ranks that hold it."""

    def __init__(self, ends: Mapping[int, ModelEnded]) -> None:
        self.ends = ends
        histories = {rank: end.history for rank, end in ends.items()}
        shared = set.intersection(*({each.checksum for each in own} for own in histories.values()))
        self.last: dict[int, Weights] = {}
        """The last state that all had."""
        self.later: dict[int, Sequence[Weights]] = {}
        self.were_apart = False
        """They had differed under no_sync before, and were made equal again."""
        for rank, history in histories.items():
            at = max((at for at, each in enumerate(history) if each.checksum in shared), default=-1)
            self.later[rank] = history[at + 1 :]
            if at >= 0:
                self.last[rank] = history[at]
                own = (each for each in history[:at] if each.checksum not in shared)
                self.were_apart |= any(each.change is Change.STEP_UNDER_NO_SYNC for each in own)
        # A load gives some rank weights that it had before, where an average gives all new ones.
        earlier = {hash((each.checksum,)) for own in histories.values() for each in own}
        is_loaded = any(each.checksum in earlier for each in self.last.values())
        self.were_apart &= not is_loaded and len({each.change for each in self.last.values()}) == 1
        self.first = {rank: later[0] for rank, later in self.later.items() if later}
        self.step = min((each.step for each in self.first.values()), default=0)
        self.earliest = min((each.until + 1 for each in self.last.values()), default=0)
        """Less than `step` if the states in between were not kept."""
        self.went_as_far = len({(end.steps, end.forwards) for end in ends.values()}) == 1

    def with_change(self, *changes: Change) -> list[int]:
        return [rank for rank, each in self.first.items() if each.change in changes]


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The first model whose replicas differ."""
    spots = (spot for each in evidence.records if each.result for spot in each.result.blind_spots)
    if any(spot.observation is Observation.REPLICAS for spot in spots):
        return
    models: dict[Hashable, dict[int, ModelEnded]] = collections.defaultdict(dict)
    for rank, end in evidence.observed(ModelEnded):
        if not evidence.caught_errors.came_before(rank, end.position):
            models[end.key][rank] = end
    firsts: dict[str, Finding] = {}
    for ends in models.values():
        lowest = ends[min(ends)]
        if len(ends) != len(lowest.members):
            continue
        if lowest.beside and not _kept_together(models.get(lowest.beside, {}), ends):
            continue
        if names := _differing(ends):
            parting = _Parting(ends)
            if not _is_legal(parting, names) and _is_no_consequence(parting, evidence):
                finding = _finding(parting, names)
                firsts.setdefault(finding.kind, finding)
        elif hidden := _hidden_by_a_load(ends):
            finding = _finding(hidden, ())
            firsts.setdefault(finding.kind, finding)
    yield from firsts.values()


def _kept_together(ddp: Mapping[int, ModelEnded], beside: Mapping[int, ModelEnded]) -> bool:
    """Whether DDP's replicas stayed equal for as long as the parameters beside them trained."""
    is_as_long = all(rank in ddp and ddp[rank].steps >= end.steps for rank, end in beside.items())
    return is_as_long and not _differing(ddp)


def _differing(ends: Mapping[int, ModelEnded]) -> list[str]:
    first, *others = (end.replicas for end in ends.values())
    return [
        name
        for name, replica in first.items()
        if any(name in each and each[name].digest != replica.digest for each in others)
    ]


def _hidden_by_a_load(ends: Mapping[int, ModelEnded]) -> _Parting | None:
    """Where ranks parted for good, if they then all loaded weights that only one had trained.

    After a call that carried them, or an earlier average, they were meant to differ.
    """
    if any(end.may_be_sent for end in ends.values()):
        return None
    trained, loaded = {}, set()
    for rank, end in ends.items():
        history = list(end.history)
        while len(history) > 1 and history[-1].change in _NO_STEP:
            loaded.add(history.pop().checksum)
        trained[rank] = dataclasses.replace(end, history=tuple(history))
    parting = _Parting(trained)
    own = parting.later.values()
    is_loaded = any(each.checksum in loaded for later in own for each in later)
    together = {
        tuple(each.checksum for each in end.history[: -len(parting.later[rank])])
        for rank, end in trained.items()
    }
    is_lasting = len(together) == 1 and all(len(later) > 1 for later in own)
    return parting if is_loaded and is_lasting and parting.went_as_far else None


def _is_legal(parting: _Parting, names: Sequence[str]) -> bool:
    ends, changed = parting.ends, list(parting.first)
    lowest = ends[min(ends)]
    if not lowest.is_ddp and not any(end.steps for end in ends.values()):
        return True  # They may never have been initialised.
    if parting.were_apart and parting.with_change(Change.STEP_UNDER_NO_SYNC):
        return True  # Local SGD, between two averages.
    unchanged = [end for rank, end in ends.items() if rank not in changed]
    if not (changed and parting.went_as_far) or changed != parting.with_change(
        Change.AFTER_LAST_USE
    ):
        return False
    if lowest.is_averaged_by_hand:
        return True  # Only the steps showed that they were replicas.
    if any(end.was_collected for end in unchanged):
        return True  # That rank's last look came earlier than the others'.
    # After the training, the first rank may put in the weights to export: an average, the best
    # checkpoint or another dtype. Or it may merge an adapter into the frozen ones.
    trained = [name for name, each in lowest.replicas.items() if each.is_trained]
    share = len(set(trained) & set(names)) / max(1, len(trained))
    return changed == [min(ends)] and lowest.steps > 0 and not 0 < share <= 0.5


def _is_no_consequence(parting: _Parting, evidence: Evidence) -> bool:
    """A rank that failed may have stopped short of a step that the others took."""
    return evidence.ran_to_its_end or (parting.went_as_far and all(parting.later.values()))


def _finding(parting: _Parting, names: Sequence[str]) -> Finding:
    """`names` are the parameters that differ in the end, and so none after a load."""
    sides: dict[object, list[int]] = collections.defaultdict(list)
    for rank, end in parting.ends.items():
        if not names:
            sides[end.history[-1].checksum].append(rank)
        elif names[0] in end.replicas:
            sides[end.replicas[names[0]].digest].append(rank)
    # Of two sides as large, the one that changed first is the odd one.
    moved = parting.with_change(*_NO_STEP)
    usual = max(sides.values(), key=lambda side: (len(side), side[0] not in moved))
    odd = [rank for rank in parting.ends if rank not in usual]
    cause = _cause(parting, names, odd[0], usual[0])
    blamed = tuple(cause.ranks or odd)
    others = [rank for rank in parting.ends if rank not in blamed]
    where = f"from its replica on {wording.ranks(others)}" if others else "between these ranks"
    if names:
        summary = f"{names[0]} has differed {where} {_since(parting)}"
    else:
        summary = f"until they all loaded one rank's weights, the model had differed {where}"
        summary += f" {_since(parting)}"
    if parting.ends[odd[0]].has_own_hook and cause.remedies[0] is _SAME_UPDATES:
        reason = f"{summary}, which DDP's comm hook may or may not intend"
        remedy = "If the hook should give all ranks the same gradients, mend it"
        return not_checked(CHECK.subject, blamed, cause.site, reason, remedy)
    more = ", ".join([*names[1:6], *["..."] * (len(names) > 6)])
    return Finding(
        "ReplicaMismatch",
        blamed,
        cause.site,
        f"{summary}: {cause.words}",
        details=[f"{len(names)} parameters differ in the end. The others: {more}"] if more else (),
        advice=cause.remedies,
    )


def _since(parting: _Parting) -> str:
    if not parting.first:  # The checksums are weaker than the digests.
        return "since some step"
    earliest, step = parting.earliest, parting.step
    if not parting.last or not step:
        return "since before step 1"
    return f"since step {step}" if step <= earliest else f"since one of steps {earliest} to {step}"


def _skipping_ranks(parting: _Parting) -> list[int]:
    """Those that ran the forward pass of the first step that differs, but not the step."""
    ends, first = parting.ends, parting.first
    if parting.earliest < parting.step or not any(end.forwards for end in ends.values()):
        return [rank for rank in ends if ends[rank].steps < max(e.steps for e in ends.values())]
    due = min((each.forwards for each in first.values()), default=0)
    return [
        rank
        for rank, end in ends.items()
        if (first[rank].forwards > due if rank in first else end.steps < parting.step)
    ]


def _cause(parting: _Parting, names: Sequence[str], odd: int, usual: int) -> _Cause:
    ends, first = parting.ends, parting.first
    site = (first.get(odd) or first.get(usual) or ends[odd].history[-1]).site
    if ends[odd].beside:
        words = "it is outside the module that DDP wraps, so DDP neither broadcasts nor averages it"
        return _Cause(words, site, _WRAP_IT)
    if not parting.last:
        remedy = "Seed all ranks alike before the model is made, or broadcast its weights"
        return _Cause("the ranks began with different values", site, [remedy])
    if ranks := parting.with_change(Change.STEP_PAST_DDP):
        remedy = "Call the DDP wrapper itself, not its `.module` or the unwrapped model"
        if bypass := ends[ranks[0]].bypass:
            words = "this forward pass went round DDP, so no gradient was averaged"
            return _Cause(words, bypass, [remedy], ranks)
        words = "the forward pass before this step went round DDP, so no gradient was averaged"
        return _Cause(words, first[ranks[0]].site, [remedy], ranks)
    if ranks := parting.with_change(Change.STEP_UNDER_NO_SYNC):
        remedy = "Run the last forward and backward pass before each step outside no_sync()"
        words = "the last forward pass before the step was under no_sync()"
        return _Cause(words, first[ranks[0]].site, [remedy], ranks)
    moved = parting.with_change(*_NO_STEP)
    if ranks := [rank for rank in moved if first[rank].step == parting.step]:
        is_at_end = first[ranks[0]].site == ends[ranks[0]].history[0].site
        when = "some time after this line" if is_at_end else "before this forward pass"
        words = f"it was changed outside the optimizer's step, {when}"
        remedy = "Load or change the weights on every rank alike, or broadcast them afterwards"
        blamed = ranks if len(ranks) < len(ends) else ()
        return _Cause(words, first[ranks[0]].site, [remedy], blamed)
    if late := _skipping_ranks(parting):
        most = max(end.steps for end in ends.values())
        words = f"it skipped that step ({ends[late[0]].steps} steps in all, against {most})"
        return _Cause(words, site, [_SAME_STEPS], late)
    known = {} if parting.earliest < parting.step else first
    rates = [known.get(rank, ends[rank].history[-1]).rates for rank in (odd, usual)]
    if rates[0] != rates[1] and all(rates):
        here, there = (", ".join(f"{rate:g}" for rate in each) for each in rates)
        if here == there:
            here, there = (", ".join(map(repr, each)) for each in rates)
        remedy = "Give all ranks one learning rate, and a scheduler a metric that is reduced first"
        return _Cause(f"its learning rate was {here}, but {there} there", site, [remedy])
    if names and ends[odd].is_ddp and not ends[odd].replicas[names[0]].is_averaged:
        words = "DDP does not average it, since it was frozen or absent when the model was wrapped"
        return _Cause(words, site, ["Add or unfreeze parameters first, and then wrap the model"])
    has_dtensors = not (ends[odd].is_ddp or ends[odd].is_averaged_by_hand)
    remedies = [_SAME_UPDATES, *[_FOR_DTENSORS] * has_dtensors]
    words = "the optimizer got other gradients, or had another state"
    return _Cause(words if ends[odd].steps else "it got another update", site, remedies)


CHECK = Check(
    "replicas",
    _run,
    kinds=("ReplicaMismatch",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.REPLICAS,),
)
