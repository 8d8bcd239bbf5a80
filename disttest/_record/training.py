"""A record as whole tensors, under the names of a reference."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy

from disttest._platform.shards import Array, Place
from disttest._record.entries import Buffer, Output, Piece, RankStep
from disttest._record.matching import Match, Parameter, match, module_paths, paths_to
from disttest._record.record import Record
from disttest._record.sketch import Sketch

_ByRank = dict[int, dict[str, Sketch]]


class Kind(enum.Enum):
    """A sort of tensor in a record."""

    WEIGHTS = enum.auto()
    """Before the step. Those that the training ends with come after the last one."""
    GRADIENT = enum.auto()
    """As the optimizer gets it. Zero where it gets none."""
    UPDATE = enum.auto()
    STATE = enum.auto()
    OUTPUT = enum.auto()
    BUFFER = enum.auto()
    """At the end, and so at the position after the last step."""
    TRACKED = enum.auto()
    """Its position counts the values of that name, where the others' counts the steps."""


class Copy(NamedTuple):
    """One whole tensor, with the ranks that hold it or its shards."""

    ranks: tuple[int, ...]
    values: Sketch


class _Part(NamedTuple):
    rank: int
    place: Place | None
    values: Sketch


class Training:
    """All that a run computed, however it was spread over the ranks."""

    def __init__(self, record: Record, like: Training | None = None) -> None:
        """Plain shards are placed in `like`, by its first weights.

        With no `like`, plain tensors of one name count as copies.
        """
        self.record = record
        self.values: dict[Kind, dict[str, dict[int, list[Copy]]]] = {kind: {} for kind in Kind}
        """By kind, name and position, from 0. Copies that are equal bit for bit are one."""
        self.epsilons: dict[tuple[Kind, str], float] = {}
        """Those of the dtypes of the weights, the buffers and the tracked values."""
        self.matches: list[dict[str, Match]] = []
        """For each rank, by its own names."""
        self.unplaced: dict[str, list[int]] = collections.defaultdict(list)
        """The trained parameters that are nowhere in `like`, with their ranks."""
        self._sums: dict[tuple[int, ...], Sketch] = {}
        self._match(like.parameters() if like else None)
        self._like = like
        self._paths = []
        if like is not None:
            used = set().union(*(step.used for step in like.record.ranks[0].steps))
            of_modules = [name for name in used if not name.startswith("optimizer")]
            self._paths = module_paths(self.matches, of_modules)
        for number in range(record.steps):
            self._add_step(number)
        self._add_last_values()
        self._add_tracked()
        self._sums.clear()

    def copies(self, kind: Kind, name: str, position: int) -> list[Copy]:
        return self.values[kind].get(name, {}).get(position, [])

    def first(self, kind: Kind, name: str) -> list[Copy]:
        """Those at the first position that has any."""
        return next(iter(self.values[kind].get(name, {}).values()), [])

    def parameters(self) -> dict[str, Parameter]:
        found = {}
        for name in self.values[Kind.WEIGHTS]:
            if weights := self.first(Kind.WEIGHTS, name):
                gradient = next((each.values for each in self.first(Kind.GRADIENT, name)), None)
                found[name] = Parameter(weights[0].values, gradient)
        return found

    def scaled_gradients(self, number: int, factors: Mapping[int, float]) -> dict[str, list[Copy]]:
        """Those of a step, had each rank multiplied its own by its factor."""
        steps = self.record.steps_at(number)
        for rank, factor in factors.items():
            held = steps[rank].gradients.items()
            scaled = {name: each._replace(values=each.values * factor) for name, each in held}
            steps[rank] = dataclasses.replace(steps[rank], gradients=scaled)
        weights, gradients, _ = self._tensors(steps)
        self._sums.clear()
        return self._placed(gradients, weights)

    def _match(self, reference: Mapping[str, Parameter] | None) -> None:
        own: list[dict[str, Parameter]] = [{} for _ in self.record.ranks]
        for number in range(self.record.steps):
            steps = self.record.steps_at(number)
            if any(step.weights.keys() - own[rank].keys() for rank, step in steps.items()):
                weights, gradients, _ = self._tensors(steps)
                for rank, held in weights.items():
                    new = {name: Parameter(held[name], gradients[rank].get(name)) for name in held}
                    own[rank] = new | own[rank]
        known: dict[object, dict[str, Match]] = {}
        for rank, (log, parameters) in enumerate(zip(self.record.ranks, own, strict=True)):
            if reference is None:
                self.matches.append({name: Match(name) for name in parameters})
                continue
            # A stage of a pipeline may have the whole model, and use only its own layers.
            used = set().union(*(step.used for step in log.steps))
            parameters = {name: each for name, each in parameters.items() if name in used}
            key = tuple(parameters.items())
            if key not in known:
                known[key] = match(parameters, reference)
            self.matches.append(known[key])
            for name in parameters:
                if name not in known[key] and any(name in step.gradients for step in log.steps):
                    self.unplaced[name].append(rank)

    def _tensors(self, steps: Mapping[int, RankStep]) -> list[_ByRank]:
        """The weights, the gradients and the weights after the step."""
        weights, gradients, stepped = (
            self._joined({rank: getattr(step, field) for rank, step in steps.items()})
            for field in ("weights", "gradients", "stepped")
        )
        for rank, held in stepped.items():
            gradients[rank] |= {name: held[name].zeros() for name in held.keys() - gradients[rank]}
        return [weights, gradients, stepped]

    def _joined(self, pieces: Mapping[int, Mapping[str, Piece]]) -> _ByRank:
        """For each rank, its tensors with the other parts of each DTensor."""

        def whole(name: str, piece: Piece) -> Sketch:
            held = (pieces.get(peer, {}).get(name) for peer in piece.peers)
            parts = [
                each.values for each in held if each and each.values.shape == piece.values.shape
            ]
            if len(parts) < 2:
                return piece.values
            if (key := tuple(map(id, parts))) not in self._sums:
                self._sums[key] = functools.reduce(operator.add, parts)
            return self._sums[key]

        return {
            rank: {name: whole(name, piece) for name, piece in held.items()}
            for rank, held in pieces.items()
        }

    def _add_step(self, number: int) -> None:
        steps = self.record.steps_at(number)
        weights, gradients, stepped = self._tensors(steps)
        minus: Callable[[Sketch, Sketch], Sketch] = functools.cache(operator.sub)
        updates = {
            rank: {name: minus(after, weights[rank][name]) for name, after in held.items()}
            for rank, held in stepped.items()
        }
        states = self._joined({rank: step.state for rank, step in steps.items()})
        kinds = (Kind.WEIGHTS, Kind.GRADIENT, Kind.UPDATE, Kind.STATE)
        for kind, by_rank in zip(kinds, (weights, gradients, updates, states), strict=True):
            for name, copies in self._placed(by_rank, weights, kind is Kind.STATE).items():
                self.values[kind].setdefault(name, {})[number] = copies
        for rank, step in steps.items():
            for name in step.weights.keys() & self.matches[rank].keys():
                self.epsilons[Kind.WEIGHTS, self.matches[rank][name].name] = step.weights[
                    name
                ].epsilon
        self._add_outputs(number, steps)

    def _placed(
        self, by_rank: _ByRank, weights: _ByRank, is_state: bool = False
    ) -> dict[str, list[Copy]]:
        parts = collections.defaultdict(list)
        for rank, held in by_rank.items():
            for name, values in held.items():
                key, of, own = name.partition(" of ") if is_state else ("", "", name)
                if found := self.matches[rank].get(own):
                    place = found.place if values.shape == weights[rank][own].shape else None
                    parts[key + of + found.name].append(_Part(rank, place, values))
        return {name: _copies(each) for name, each in parts.items()}

    def _add_outputs(self, number: int, steps: Mapping[int, RankStep]) -> None:
        outputs: dict[str, dict[int, Output]] = collections.defaultdict(dict)
        for rank, step in steps.items():
            for path, output in step.outputs.items():
                if (known := self._paths[rank].get(path) if self._paths else path) is not None:
                    outputs[known][rank] = output
        reference = self._like.record.steps_at(number).get(0) if self._like else None
        for path, held in outputs.items():
            rows = sum(each.rows for each in held.values())
            # A rank that pads to its own longest sample has other rows, and so another mean.
            expected = reference.outputs.get(path) if reference else None
            has_same_rows = expected is None or rows % expected.rows == 0
            if has_same_rows and len({each.sums.shape for each in held.values()}) == 1:
                means = numpy.sum([each.sums for each in held.values()], 0, float) / rows
                copy = Copy(tuple(held), Sketch.whole(means))
                self.values[Kind.OUTPUT].setdefault(path, {})[number] = [copy]

    def _add_last_values(self) -> None:
        """Weights count only in the shape and dtype in which they were trained."""
        at = self.record.steps
        pieces = {}
        buffers = collections.defaultdict(list)
        for rank, log in enumerate(self.record.ranks):
            if log.end is None or not log.steps:
                continue
            trained = log.steps[-1].weights
            pieces[rank] = {
                name: each
                for name, each in log.end.last.weights.items()
                if name in trained and _form(each) == _form(trained[name])
            }
            for own, buffer in log.end.last.buffers.items():
                if (name := self._name_of_buffer(rank, own, buffer)) is not None:
                    buffers[name].append(_Part(rank, None, buffer.piece.values))
                    self.epsilons[Kind.BUFFER, name] = buffer.piece.epsilon
        weights = self._joined(pieces)
        for name, copies in self._placed(weights, weights).items():
            self.values[Kind.WEIGHTS][name][at] = copies
        self.values[Kind.BUFFER] = {name: {at: _copies(each)} for name, each in buffers.items()}

    def _name_of_buffer(self, rank: int, own: str, buffer: Buffer) -> str | None:
        """None if it did not start as the reference's does, as a shard does not."""
        if self._like is None:
            return own
        paths, end = self._paths[rank], self._like.record.ranks[0].end
        name = next((paths[at] + own.removeprefix(at) for at in paths_to(own) if at in paths), "")
        if end is None or (other := end.last.buffers.get(name)) is None:
            return None
        is_alike = buffer.first_checksum == other.first_checksum
        return name if is_alike and _form(buffer.piece) == _form(other.piece) else None

    def _add_tracked(self) -> None:
        by_position: dict[int, dict[int, dict[str, Piece]]] = collections.defaultdict(dict)
        for rank, log in enumerate(self.record.ranks):
            counts: collections.Counter[str] = collections.Counter()
            for each in log.tracked:
                by_position[counts[each.name]].setdefault(rank, {})[each.name] = each.piece
                self.epsilons[Kind.TRACKED, each.name] = each.piece.epsilon
                counts[each.name] += 1
        for position in sorted(by_position):
            parts = collections.defaultdict(list)
            for rank, held in self._joined(by_position[position]).items():
                for name, values in held.items():
                    parts[name].append(_Part(rank, None, values))
            for name, all_parts in parts.items():
                self.values[Kind.TRACKED].setdefault(name, {})[position] = _copies(all_parts)


def _form(piece: Piece) -> object:
    return piece.values.shape, piece.epsilon


def _copies(parts: Sequence[_Part]) -> list[Copy]:
    ranks: dict[Sketch, list[int]] = collections.defaultdict(list)
    by_dim: dict[int, list[tuple[int, Place, Sketch]]] = collections.defaultdict(list)
    for rank, place, values in parts:
        if place is None:
            ranks[values].append(rank)
        else:
            by_dim[place.dim].append((rank, place, values))
    copies = [Copy(tuple(each), values) for values, each in ranks.items()]
    return copies + [copy for each in by_dim.values() for copy in _assembled(each)]


def _assembled(parts: Iterable[tuple[int, Place, Sketch]]) -> list[Copy]:
    """A shard goes into the first copy that lacks it. Slices that no rank has stay zero."""
    layers: list[tuple[list[int], Array, Array]] = []
    for rank, (dim, indices, length), values in parts:
        shape = (*values.shape[:dim], length, *values.shape[dim + 1 :])
        rows = values.rows(dim, shape)
        for layer in layers:
            is_filled = layer[2][indices]
            if not is_filled.any() or (is_filled.all() and (layer[1][indices] == rows).all()):
                break
        else:
            layer = [], numpy.zeros((length, rows.shape[1]), rows.dtype), numpy.zeros(length, bool)
            layers.append(layer)
        layer[0].append(rank)
        layer[1][indices], layer[2][indices] = rows, True
    for _, rows, is_filled in layers[1:]:
        layers[0][1][is_filled & ~layers[0][2]] = rows[is_filled & ~layers[0][2]]
    for _, rows, is_filled in layers[1:]:
        rows[~is_filled] = layers[0][1][~is_filled]
    return [Copy(tuple(ranks), Sketch.from_rows(rows, dim, shape)) for ranks, rows, _ in layers]
