"""Finds the first thing in which the training on N ranks differs from that on one."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from disttest._frozen import frozen
from disttest._platform import shards
from disttest._record.matching import paths_to
from disttest._record.round_off import Difference, RoundOff
from disttest._record.training import Copy, Kind, Training

_SURE_RATIO = 1000


class Subject(enum.Enum):
    """What differs."""

    STEPS = enum.auto()
    INITIAL_WEIGHTS = enum.auto()
    UNTRAINED = enum.auto()
    """One rank trains it, and the N ranks do not."""
    TRAINED = enum.auto()
    """The reverse."""
    WEIGHTS = enum.auto()
    DATA = enum.auto()
    OUTPUT = enum.auto()
    GRADIENT = enum.auto()
    CLIPPING = enum.auto()
    SETTING = enum.auto()
    UPDATE = enum.auto()
    LAST_WEIGHTS = enum.auto()
    BUFFER = enum.auto()
    TRACKED = enum.auto()
    TRACKED_COUNT = enum.auto()


class Compared(NamedTuple):
    """One tensor's largest difference, with the ranks that have it."""

    difference: Difference
    ranks: tuple[int, ...]


@frozen
class Mismatch:
    """The first thing that differs."""

    subject: Subject
    step: int
    """From 0."""
    ranks: tuple[int, ...]
    name: str = ""
    difference: Difference | None = None
    numbers: tuple[float, float] | None = None
    """For what is a plain number: the value on those ranks, and that on one."""
    all_of_them: Mapping[str, Compared] = dataclasses.field(default_factory=dict)
    """All the tensors of its kind, in the model's order."""
    position: int = 0
    """Of a tracked value, among those of its name."""
    may_be_round_off: bool = False


class Comparison:
    """The training on N ranks beside the reference. Only the first difference means anything."""

    def __init__(self, training: Training, round_off: RoundOff) -> None:
        self.training, self.reference = training, round_off.reference
        self.size = len(training.record.ranks)
        self._round_off = round_off
        self._everyone = tuple(range(self.size))

    def at_the_start(self) -> Mismatch | None:
        """What needs no round-off to be seen."""
        counts = self._step_counts()
        if len(set(counts.values())) > 1 or not self.training.record.steps:
            return self._steps(counts)
        for name in self.reference.values[Kind.WEIGHTS]:
            for expected in self.reference.copies(Kind.WEIGHTS, name, 0):
                for ranks, values in self.training.copies(Kind.WEIGHTS, name, 0):
                    whole = expected.values.like(values)
                    size = (values - whole).norm / (whole.norm or values.norm or 1)
                    if size > shards.EXACT and not self.training.unplaced:
                        difference = Difference(size, 0.0, shards.EXACT)
                        return Mismatch(Subject.INITIAL_WEIGHTS, 0, ranks, name, difference)
        return None

    def first_mismatch(self) -> Mismatch | None:
        steps = min(self.training.record.steps, self.reference.record.steps)
        tracked = min(self._tracked(), key=lambda each: each.step, default=None)
        for step in range(steps):
            if found := self._in_step(step):
                return found
            if tracked and tracked.step <= step:
                return self._behind_tracked(tracked)
        return self._steps(self._step_counts()) or self._at_the_end(steps) or tracked

    def compared(
        self, kind: Kind, step: int, copies: Mapping[str, Sequence[Copy]] | None = None
    ) -> dict[str, Compared]:
        """The tensors of that kind that both have, in the order in which the model uses them."""
        found = {}
        for name in self._in_order(kind, step):
            own = self.training.copies(kind, name, step) if copies is None else copies.get(name, ())
            if kind is Kind.OUTPUT:  # Tensor parallelism leaves a rank only some features.
                shape = self.reference.copies(kind, name, step)[0].values.shape
                own = [each for each in own if each.values.shape == shape]
            if own:
                found[name] = self._worst(kind, name, step, own)
        return found

    def missing_samples(self, step: int) -> tuple[int, int] | None:
        """How many of one rank's no rank has, and the reverse. None if their shapes all differ."""
        counts = []
        whole = self.reference.record.steps_at(step)[0].batch
        batches = [each.batch for each in self.training.record.steps_at(step).values()]
        # A sample that is padded to another length has another checksum.
        padded = {dtype for batch in batches for dtype, _ in batch.keys() - whole.keys()} & {
            key[0]
            for key, expected in whole.items()
            if sum(len(batch.get(key, ())) for batch in batches) < len(expected)
        }
        for key, expected in whole.items():
            own = set().union(*(batch.get(key, ()) for batch in batches))
            if own and key[0] not in padded:
                counts.append((len({*expected} - own), len(own - {*expected})))
        return max(counts, default=None)

    def has_same_outputs(self, step: int) -> bool:
        """Whether every module's was compared, and agrees."""
        outputs = self.compared(Kind.OUTPUT, step)
        every = sum(step in each for each in self.reference.values[Kind.OUTPUT].values())
        return 0 < every == sum(not each.difference.is_real for each in outputs.values())

    def _worst(self, kind: Kind, name: str, position: int, copies: Sequence[Copy]) -> Compared:
        each = [self._round_off.difference(kind, name, position, copy.values) for copy in copies]
        ranks = {
            r for one, copy in zip(each, copies, strict=True) if one.is_real for r in copy.ranks
        }
        return Compared(max(each, key=lambda one: (one.is_real, one.size)), tuple(sorted(ranks)))

    def _in_order(self, kind: Kind, step: int) -> list[str]:
        names = [name for name, series in self.reference.values[kind].items() if step in series]
        steps = self.reference.record.ranks[0].steps
        returned = {path: at for at, path in enumerate(steps[min(step, len(steps) - 1)].outputs)}

        def place(name: str) -> int:
            return next((returned[path] for path in paths_to(name) if path in returned), 0)

        return sorted(names, key=place)

    def _step_counts(self) -> dict[int, int]:
        logs = enumerate(self.training.record.ranks)
        counts = {
            r: len(log.steps) for r, log in logs if log.steps or (log.end and log.end.has_backward)
        }
        return counts or dict.fromkeys(self._everyone, 0)

    def _steps(self, counts: Mapping[int, int]) -> Mismatch | None:
        expected = self.reference.record.steps
        if (odd := next((each for each in counts.values() if each != expected), None)) is None:
            return None
        ranks = tuple(rank for rank, count in counts.items() if count == odd)
        return Mismatch(Subject.STEPS, min(odd, expected), ranks, numbers=(odd, expected))

    def _in_step(self, step: int) -> Mismatch | None:
        if found := self._first_of(Subject.WEIGHTS, step, self.compared(Kind.WEIGHTS, step)):
            return found
        gradients = self.compared(Kind.GRADIENT, step)
        if found := self._one_sided(step) or self._first_of(Subject.GRADIENT, step, gradients):
            cause = self._data(step) or self._output(step)
            if cause is None and found.subject is Subject.GRADIENT:
                cause = self._clipping(step, gradients)
            return dataclasses.replace(cause or found, may_be_round_off=found.may_be_round_off)
        updates = self.compared(Kind.UPDATE, step)
        return self._setting(step, updates) or self._first_of(Subject.UPDATE, step, updates)

    def _at_the_end(self, steps: int) -> Mismatch | None:
        """A program may prepare its weights for export on one rank alone, so those do not count."""
        log = self.reference.record.ranks[0]
        if not (steps and log.end):
            return None
        trained = log.steps[-1].weights | log.steps[-1].stepped
        weights = {
            name: each
            for name, each in self.compared(Kind.WEIGHTS, steps).items()
            if log.end.last.weights[name].checksum == trained[name].checksum
        }
        return self._first_of(Subject.LAST_WEIGHTS, steps, weights) or self._first_of(
            Subject.BUFFER, steps, self.compared(Kind.BUFFER, steps)
        )

    def _first_of(
        self, subject: Subject, step: int, compared: Mapping[str, Compared]
    ) -> Mismatch | None:
        """Backward starts at the loss, so the last gradient in the model is the first to differ."""
        if not (odd := [name for name, each in compared.items() if each.difference.is_real]):
            return None
        name = odd[-1 if subject is Subject.GRADIENT else 0]
        difference, ranks = compared[name]
        is_sure = any(_is_sure(compared[each].difference) for each in odd)
        return Mismatch(subject, step, ranks, name, difference, None, compared, 0, not is_sure)

    def _one_sided(self, step: int) -> Mismatch | None:
        for subject, one, other in (
            (Subject.UNTRAINED, self.reference, self.training),
            (Subject.TRAINED, self.training, self.reference),
        ):
            for name in one.values[Kind.GRADIENT]:
                has_one = any(each.values.norm for each in one.copies(Kind.GRADIENT, name, step))
                if has_one and not other.copies(Kind.GRADIENT, name, step):
                    return Mismatch(subject, step, self._everyone, name)
        return None

    def _data(self, step: int) -> Mismatch | None:
        if not any(counts := self.missing_samples(step) or (0, 0)):
            return None
        gradients = self.compared(Kind.GRADIENT, step)
        return Mismatch(Subject.DATA, step, self._everyone, numbers=counts, all_of_them=gradients)

    def _output(self, step: int) -> Mismatch | None:
        """A partial sum is legal, so a difference counts only if it lasts to the model's end."""
        outputs = self.compared(Kind.OUTPUT, step)
        odd = [path for path, each in outputs.items() if each.difference.is_real]
        for path in odd if odd and odd[-1] == list(outputs)[-1] else ():
            if all(outer in odd for outer in outputs if path.startswith(outer)):
                difference, ranks = outputs[path]
                return Mismatch(Subject.OUTPUT, step, ranks, path, difference, None, outputs)
        return None

    def _clipping(self, step: int, gradients: Mapping[str, Compared]) -> Mismatch | None:
        """Clipping spreads one wrong gradient over all, so look at them as backward left them."""
        if not (expected := self.reference.record.steps_at(step)[0].scale):
            return None
        scales = {rank: each.scale for rank, each in self.training.record.steps_at(step).items()}
        factors = {rank: expected / scale for rank, scale in scales.items() if scale}
        earlier = self.compared(Kind.GRADIENT, step, self.training.scaled_gradients(step, factors))
        odd, odd_earlier = (
            [each for each in compared.values() if each.difference.is_real]
            for compared in (gradients, earlier)
        )
        if odd_earlier and len(odd_earlier) < len(odd):
            return self._first_of(Subject.GRADIENT, step, earlier)
        difference, ranks = odd[-1]
        if not odd_earlier:
            rank = max(factors, key=lambda rank: abs(math.log(factors[rank])))
            numbers = expected / factors[rank], expected
            ranks = tuple(sorted({rank for each in odd for rank in each.ranks}))
            return Mismatch(Subject.CLIPPING, step, ranks, "", difference, numbers, gradients)
        # Gradients that are reduced by hand change after backward, so their factor is not known.
        is_clipped = expected < 1 and not factors and 2 * len(odd) > len(gradients)
        if is_clipped and all(each.difference.ratio for each in odd):
            numbers = expected * (difference.ratio or 0), expected
            return Mismatch(Subject.CLIPPING, step, ranks, "", difference, numbers, gradients)
        return None

    def _setting(self, step: int, updates: Mapping[str, Compared]) -> Mismatch | None:
        expected = self.reference.record.steps_at(step)[0].settings
        found: dict[tuple[str, float, float], dict[int, str]] = {}
        for rank, own in self.training.record.steps_at(step).items():
            for name, match in self.training.matches[rank].items():
                for key, value in own.settings.get(name, {}).items():
                    usual = expected.get(match.name, {}).get(key, value)
                    if self._round_off.is_other_setting(step, match.name, key, value, usual):
                        found.setdefault((key, value, usual), {}).setdefault(rank, match.name)
        for (key, value, usual), names in found.items():
            name = f"{key} of {next(iter(names.values()))}"
            return Mismatch(
                Subject.SETTING, step, tuple(names), name, None, (value, usual), updates
            )
        return None

    def _tracked(self) -> Iterator[Mismatch]:
        """For each name, the first value that differs."""
        own, expected = self.training.values[Kind.TRACKED], self.reference.values[Kind.TRACKED]
        for name in dict.fromkeys([*expected, *own]):
            entries = [each for each in self.reference.record.ranks[0].tracked if each.name == name]
            for position, entry in enumerate(entries[: len(own.get(name, ()))]):
                difference, ranks = self._worst(Kind.TRACKED, name, position, own[name][position])
                if difference.is_real:
                    found = Mismatch(Subject.TRACKED, entry.steps, ranks, name, difference)
                    is_sure = _is_sure(difference)
                    yield dataclasses.replace(
                        found, position=position, may_be_round_off=not is_sure
                    )
                    break
            logs = enumerate(self.training.record.ranks)
            counts = {rank: sum(each.name == name for each in log.tracked) for rank, log in logs}
            # A rank may leave a value to the others, as the early stages of a pipeline do.
            counts = {rank: count for rank, count in counts.items() if count} or counts
            if ranks := tuple(rank for rank, count in counts.items() if count != len(entries)):
                last, numbers = self.reference.record.steps, (counts[ranks[0]], len(entries))
                yield Mismatch(Subject.TRACKED_COUNT, last, ranks, name, numbers=numbers)

    def _behind_tracked(self, tracked: Mismatch) -> Mismatch:
        """The gradients of that step agree, so only the data can be to blame."""
        data = self._data(tracked.step)
        return (
            dataclasses.replace(data, may_be_round_off=tracked.may_be_round_off)
            if data
            else tracked
        )


def _is_sure(difference: Difference) -> bool:
    """No tipped ReLU makes a whole tensor a multiple of itself."""
    return difference.ratio is not None and difference.size > _SURE_RATIO * difference.round_off
