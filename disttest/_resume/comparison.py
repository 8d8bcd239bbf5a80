"""Compares a resumed run with the whole run, and names the state that it has lost."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Container, Iterator, Sequence

from disttest._record.entries import Tracked
from disttest._record.round_off import Difference, RoundOff
from disttest._record.training import Kind
from disttest._resume import untrained
from disttest._resume.causes import Cause, Mismatch
from disttest._resume.recorded import Held, Recorded, Tensors, differing, is_same

_SAME_SETTING = 1e-4
_Placed = tuple[int, Tracked]
"""A tracked value, with its position among those of its name."""
_NOUNS = {Kind.GRADIENT: "the gradient", Kind.UPDATE: "the update", Kind.WEIGHTS: "the value"}


class Comparison:
    """One resumed run beside the whole run. In its words, steps count from 1."""

    def __init__(self, whole: Recorded, resumed: Recorded, steps_done: int) -> None:
        """`steps_done` is how many the job had taken when it was killed."""
        self._whole, self._resumed, self._steps_done = whole, resumed, steps_done
        self._by_rank = whole.size == resumed.size
        self._total, self._taken = whole.record.steps, resumed.record.steps
        self.start = self._total - self._taken
        """How many steps the resumed run has left out."""

    def at_start(self) -> Mismatch | None:
        """What it has loaded. Those are the whole run's own values, so no tolerance applies."""
        if not self._taken:
            return self._without_steps()
        steps = self._steps_of(self._resumed.before_step(Kind.WEIGHTS, 0, self._by_rank))
        if not all(self.start in each for each in steps.values()) or self.start < 0:
            return self._wrong_weights(steps)
        own = self._resumed.before_step(Kind.STATE, 0, self._by_rank)
        if lost := differing(own, self._whole.before_step(Kind.STATE, self.start, self._by_rank)):
            how = "is missing" if lost[0] not in own else "is not what it was"
            text = f"lost the optimizer's state: before step {self.start + 1}, {lost[0]} {how}"
            return Mismatch(Cause.OPTIMIZER, text)
        return None

    def of_learning_rates(self) -> Mismatch | None:
        """For runs whose steps cannot be compared, or whose round-off could hide this."""
        found = (self._setting(number, only="lr") for number in range(self._taken))
        return next(filter(None, found), None)

    def bit_for_bit(self) -> Mismatch | None:
        for number in range(self._taken):
            for kind, field in ((Kind.GRADIENT, "gradients"), (Kind.UPDATE, "stepped")):
                own = self._resumed.bits(field, number)
                if odd := differing(own, self._whole.bits(field, self.start + number)):
                    return self._explained(number, kind, f"{_NOUNS[kind]} of {odd[0]} differs")
        for rank in range(self._resumed.size):
            for (_, now), (_, then) in self._tracked([rank]):
                if now.piece.checksum != then.piece.checksum:
                    return _other_value(now, then)
        return self._untracked()

    def within(self, round_off: RoundOff) -> Mismatch | None:
        for number in range(self._taken):
            for kind, name, found in self.differences(round_off, number):
                if found.is_real:
                    symptom = f"{_NOUNS[kind]} of {name} differs by {found.size:.1e} of its norm"
                    symptom += f", where the round-off is {found.round_off:.1e}"
                    return self._explained(number, kind, symptom)
        for (at, own), (position, other) in self._tracked(
            range(max(self._whole.size, self._resumed.size))
        ):
            values = self._resumed.training.copies(Kind.TRACKED, own.name, at)[0].values
            if round_off.difference(Kind.TRACKED, own.name, position, values).is_real:
                return _other_value(own, other)
        return self.of_learning_rates() or self._untracked()

    def of_untrained(
        self, perturbed: Sequence[Sequence[untrained.Untrained]] | None = None
    ) -> Mismatch | None:
        """Buffers and averaged weights, which no gradient may show. Exact without `perturbed`."""
        whole, resumed = self._whole.untrained, self._resumed.untrained
        if name := untrained.first_lost(whole, resumed, self.start, perturbed):
            text = f"lost {name}: before step {self.start + 1} it is not what it was"
            return Mismatch(Cause.UNTRAINED, text)
        return None

    def of_last_weights(self, off: RoundOff | None = None) -> Mismatch | None:
        """The program may replace them after its last step. Exact without `off`."""
        for name in self._whole.training.values[Kind.WEIGHTS] if self._taken else ():
            own = self._resumed.training.copies(Kind.WEIGHTS, name, self._taken)
            other = self._whole.training.copies(Kind.WEIGHTS, name, self._total)
            if not (own and other):
                continue
            if off is not None:
                differs = off.difference(Kind.WEIGHTS, name, self._total, own[0].values).is_real
            else:
                differs = self._resumed.last_bits(name) != self._whole.last_bits(name)
            if differs:
                text = f"ends with other weights: {name} is changed otherwise after the last step"
                return Mismatch(Cause.LAST_WEIGHTS, text)
        return None

    def differences(self, off: RoundOff, number: int) -> Iterator[tuple[Kind, str, Difference]]:
        position = self.start + number
        for kind in _NOUNS:
            for name in self._resumed.training.values[kind]:
                if off.reference.copies(kind, name, position):
                    for each in self._resumed.training.copies(kind, name, number):
                        yield kind, name, off.difference(kind, name, position, each.values)

    def _steps_of(self, weights: Tensors) -> dict[Held, set[int]]:
        """For each, the numbers of steps after which the whole run had those values."""
        found: dict[Held, set[int]] = {key: set() for key in weights}
        for number in range(self._total + self._by_rank):
            then = self._whole.before_step(Kind.WEIGHTS, number, self._by_rank)
            for key in weights.keys() & then.keys():
                if is_same(weights[key], then[key]):
                    found[key].add(number)
        return found

    def _wrong_weights(self, steps: dict[Held, set[int]]) -> Mismatch:
        if unknown := [key for key, each in steps.items() if not each]:
            text = f"has weights of no step: {unknown[0]} never had these values"
            return Mismatch(Cause.OTHER_WEIGHTS, text)
        if common := set(range(self._total + 1)).intersection(*steps.values()):
            number = min(common, key=lambda each: abs(each - self.start))
            more = f"{self._taken} more step{'s' * (self._taken != 1)}"
            text = f"has {_weights_of(number)}, but took {more}"
            cause = Cause.STEP_COUNT if number else Cause.OTHER_WEIGHTS
            return Mismatch(cause, f"{text} and not {self._total - number}", which=Cause.STEP_COUNT)
        old, new = (
            min(steps, key=lambda key: max(steps[key])),
            max(steps, key=lambda key: min(steps[key])),
        )
        text = f"mixes the weights of two steps: {old} is {_from(max(steps[old]))}"
        return Mismatch(Cause.MIXED_WEIGHTS, f"{text}, but {new} is {_from(min(steps[new]))}")

    def _without_steps(self) -> Mismatch | None:
        if self._steps_done < self._total:
            text = f"took no step, though the job had done only {self._steps_done} of {self._total}"
            return Mismatch(Cause.STEP_COUNT, text, which=Cause.STEP_COUNT)
        own, last = (each.last_weights(self._by_rank) for each in (self._resumed, self._whole))
        if not differing(own, {key: each for key, each in last.items() if key in own}):
            return None
        stepped = self._whole.bits("stepped", self._total - 1).values()
        if self._by_rank and all(each in stepped for each in own.values()):
            text = "ends with the weights of the last step, which the whole run went on to replace"
            return Mismatch(Cause.LAST_WEIGHTS, text)
        names = self._names_of_last_weights()
        steps = self._steps_of(
            {key._replace(name=names.get(key.name, key.name)): each for key, each in own.items()}
        )
        # A run that finds itself finished need not load anything.
        return None if all(0 in each for each in steps.values()) else self._wrong_weights(steps)

    def _names_of_last_weights(self) -> dict[str, str]:
        """The record knows the name of a parameter only once its module has been called."""
        stepped = self._whole.bits("stepped", self._total - 1)
        names = {(key.rank, bits): key.name for key, bits in stepped.items()}
        last = self._whole.last_weights(by_rank=True)
        return {
            key.name: names[key.rank, bits]
            for key, bits in last.items()
            if (key.rank, bits) in names
        }

    def _explained(self, number: int, kind: Kind, symptom: str) -> Mismatch:
        """Settings act on the update alone, and all else on the gradient."""
        step = self.start + number + 1
        data, generator = self._other_data(number), self._other_generator(number)
        # Unless the model draws or samples recur, a generator in use is what makes the batches.
        batches = [self._samples(self._whole, at, False) for at in range(self._total)]
        has_epochs = len(set().union(*batches)) < sum(map(len, batches))
        is_drawn = not (self._whole.record.draw or has_epochs)
        by_gradient = (generator or data) if is_drawn else (data or generator)
        found = self._setting(number) if kind is Kind.UPDATE else by_gradient
        if found := found or self._setting(number):
            return found._replace(details=[f"In step {step}, {symptom}."])
        text = f"parts from the whole run in step {step}: {symptom}"
        agreed = "Before that step, the trained weights, the optimizer and the batch were the same."
        return Mismatch(Cause.OTHER_STATE, text, [agreed])

    def _setting(self, number: int, only: str | None = None) -> Mismatch | None:
        own, other = (
            {name: each for step in steps.values() for name, each in step.settings.items()}
            for steps in (
                self._resumed.record.steps_at(number),
                self._whole.record.steps_at(self.start + number),
            )
        )
        for name in filter(other.__contains__, own):
            for key in sorted(own[name].keys() & other[name], key=lambda key: (key != "lr", key)):
                now, then = own[name][key], other[name][key]
                is_close = math.isclose(now, then, rel_tol=_SAME_SETTING if only else 0)
                if only in (None, key) and not is_close:
                    what = "the learning rate" if key == "lr" else f"the optimizer's {key}"
                    text = f"lost {what}: step {self.start + number + 1} had {then:.6g}"
                    return Mismatch(Cause.SETTINGS, f"{text}, and now has {now:.6g}", which=key)
        return None

    def _other_data(self, number: int) -> Mismatch | None:
        own, expected = self._samples(self._resumed, number), self.start + number
        if own == self._samples(self._whole, expected):
            return None
        earlier = (at for at in range(self._total) if own == self._samples(self._whole, at))
        got = next((f"the batch of step {at + 1}" for at in earlier), "other samples than before")
        return Mismatch(Cause.DATA, f"lost its place in the data: step {expected + 1} got {got}")

    def _samples(self, run: Recorded, number: int, by_rank: bool = True) -> set[object]:
        return {
            (rank if by_rank and self._by_rank else None, key, sample)
            for rank, step in run.record.steps_at(number).items()
            for key, samples in step.batch.items()
            for sample in samples
        }

    def _other_generator(self, number: int) -> Mismatch | None:
        """Only one that every step uses. A DataLoader draws from torch's once in each epoch."""
        for rank, step in self._resumed.record.steps_at(number).items() if self._by_rank else ():
            steps = self._whole.record.ranks[rank].steps
            for name, state in step.generators.items():
                states = [each.generators.get(name) for each in steps]
                is_used = all(a != b for a, b in itertools.pairwise(states))
                if is_used and [state] != states[self.start + number :][:1]:
                    text = (
                        f"lost a random generator: in step {self.start + number + 1}, that of "
                        f"{name} on rank {rank} is in another state than it was"
                    )
                    return Mismatch(Cause.GENERATOR, text, which=name)
        return None

    def _tracked(self, ranks: Container[int]) -> Iterator[tuple[_Placed, _Placed]]:
        """The values that both runs tracked after one step, on the first of those ranks that did.

        They pair from the end, since the resumed run may have begun in the midst of them.
        """
        others = _by_name_and_step(self._whole, ranks, 0)
        for key, own in _by_name_and_step(self._resumed, ranks, self.start).items():
            yield from zip(reversed(own), reversed(others.get(key, [])), strict=False)

    def _untracked(self) -> Mismatch | None:
        own, other = (
            _by_name_and_step(run, range(run.size), offset)
            for run, offset in ((self._resumed, self.start), (self._whole, 0))
        )
        for (name, steps), ((_, value), *_) in other.items():
            if steps > self.start and (name, steps) not in own:
                text = f"did not track {name} after step {steps}, as the whole run did"
                return Mismatch(Cause.OTHER_STATE, text, [f"It is tracked at {value.site}."], name)
        return None


def _by_name_and_step(
    run: Recorded, ranks: Container[int], offset: int
) -> dict[tuple[str, int], list[_Placed]]:
    first_ranks: dict[str, int] = {}
    counts, found = collections.Counter[str](), collections.defaultdict(list)
    for rank, log in enumerate(run.record.ranks):
        for each in log.tracked if rank in ranks else ():
            if first_ranks.setdefault(each.name, rank) == rank:
                found[each.name, each.steps + offset].append((counts[each.name], each))
                counts[each.name] += 1
    return found


def _other_value(own: Tracked, other: Tracked) -> Mismatch:
    arrays = [next(iter(each.piece.values.arrays.values())) for each in (other, own)]
    is_number = all(each.size == 1 for each in arrays)
    change = (
        " was {:.9g}, and is now {:.9g}".format(*(each.item() for each in arrays))
        if is_number
        else " differs"
    )
    text = f"tracked another value: after step {other.steps}, {own.name}{change}"
    return Mismatch(Cause.OTHER_STATE, text, [f"It is tracked at {own.site}."], own.name)


def _weights_of(number: int) -> str:
    return f"the weights of step {number}" if number else "the initial weights"


def _from(number: int) -> str:
    return f"from step {number}" if number else "as it was at the start"
