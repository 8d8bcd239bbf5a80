"""The tensors that change in training with no optimizer: buffers, and averages of the weights."""

from __future__ import annotations

import collections
import dataclasses
import gc
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from disttest._observer.training.listener import Listener, parameters_of
from disttest._platform import tensors
from disttest._platform.modules import unwrapped_modules
from disttest._platform.shards import EXACT
from disttest._record.entries import Piece, Problem
from disttest._record.pieces import piece_of
from disttest._record.recorder import REPORT_IT
from disttest._record.round_off import FLOAT32, MOST_FACTOR
from disttest._record.sketch import Sketch
from disttest._torch import training
from disttest._torch.hook import hide_from_compiler, problem_of
from disttest._trace.calls import Site

__tracebackhide__ = True

_END = -1
_STEPS_SEARCHED = 32


@dataclasses.dataclass
class Series:
    """One rank's part of one such tensor, through a run."""

    checksums: dict[int, int] = dataclasses.field(default_factory=dict)
    """By the number of steps done, at the next forward pass. Under `_END`, after the test."""
    is_in_use: bool = False
    """The training itself changes it: it is stepped, or a buffer of a module that is called."""
    last: Piece | None = None
    """Its values after the test."""


Untrained = dict[str, Series]
"""One rank's, by name."""


class Watcher(Listener):
    """The reader of those tensors, in a rank."""

    def __init__(self, steps: Callable[[], int]) -> None:
        self.found: Untrained = collections.defaultdict(Series)
        self.problem: Problem | None = None
        self._steps, self._read_at = steps, -1
        self._prefixes = weakref.WeakKeyDictionary[Module, str]()
        self._in_use = weakref.WeakSet[Module]()
        self._models = collections.Counter[str]()
        self._latest: dict[str, torch.Tensor] = {}
        self._trained: dict[str, torch.Tensor] = {}
        """The parameters that an optimizer has stepped. The record follows those."""

    def install(self) -> RemovableHandle:
        def enter(module: Module, args: object) -> None:
            if not torch.compiler.is_compiling():
                self._safely(self._enter, module)

        hide_from_compiler(enter.__code__)
        return register_module_forward_pre_hook(enter)

    def stepped(self, optimizer: Optimizer, site: Site | None) -> None:
        held = set(map(id, parameters_of(optimizer)))
        for name, tensor in list(self._latest.items()):
            if id(tensor) in held:
                self._trained[name] = tensor
                self.found[name].is_in_use = True

    def end(self) -> None:
        # They stand in for a copy of them, which may be made too late to be found.
        self._latest |= {f"{name} as trained": each for name, each in self._trained.items()}
        self._safely(self._read, _END)
        self._latest, self._trained = {}, {}

    def _safely(self, function: Callable[[Any], None], argument: object) -> None:
        try:
            if self.problem is None:
                function(argument)
        except Exception as error:
            why = problem_of(error)
            self.problem = Problem(f"the models' buffers could not be read: {why}", REPORT_IT)

    def _enter(self, module: Module) -> None:
        is_training = torch.is_grad_enabled()
        if is_training and (steps := self._steps()) != self._read_at:
            self._read_at = steps
            # An average is never called, and may be made late. The search is slow.
            if steps < _STEPS_SEARCHED or steps % _STEPS_SEARCHED == 0:
                live = [each for each in gc.get_objects() if issubclass(type(each), Module)]
                self._name([module, *live])
            self._latest = dict(self._tensors_of(list(self._prefixes)))
            self._read(steps)
        if module not in self._prefixes and self._read_at >= 0:  # As a copy for an evaluation.
            self._name([module])
            self._latest.update(self._tensors_of(module.modules()))
        if is_training and module in self._prefixes and module not in self._in_use:
            self._in_use.add(module)
            for name, _ in training.saved_buffers(module):
                self.found[self._prefixes[module] + name].is_in_use = True

    def _name(self, modules: Sequence[Module]) -> None:
        built = [each for each in modules if "training" in vars(each)]
        children = {id(child) for each in built for child in each.children()}
        for root in (each for each in built if id(each) not in children):
            if root not in self._prefixes:
                kind = type([each for path, each in unwrapped_modules(root, "") if not path][-1])
                self._models[kind.__name__] += 1
                count = self._models[kind.__name__]
                self._prefixes[root] = f"{kind.__name__}{f'#{count}' * (count > 1)}."
            for prefix, each in unwrapped_modules(root, self._prefixes[root]):
                self._prefixes.setdefault(each, prefix)

    def _tensors_of(self, modules: Iterable[Module]) -> Iterator[tuple[str, torch.Tensor]]:
        for module in filter(self._prefixes.__contains__, modules):
            parameters = module.named_parameters(recurse=False)
            for own, tensor in itertools.chain(training.saved_buffers(module), parameters):
                if (name := self._prefixes[module] + own) not in self._trained:
                    yield name, tensor

    @training.unobserved()
    def _read(self, position: int) -> None:
        for name, tensor in list(self._latest.items()):  # A loader's thread may add to it.
            series, parts = self.found[name], tensors.plain_parts(tensor)
            series.checksums[position] = int(tensors.checksum(parts))
            if position == _END and len(parts) < 2:
                series.last = piece_of(tensor)


def first_lost(
    whole: Sequence[Untrained],
    resumed: Sequence[Untrained],
    start: int,
    perturbed: Sequence[Sequence[Untrained]] | None,
) -> str | None:
    """The name of one that the resumed run began without. `perturbed` is None if it is exact.

    Any rank's copy will do, as in a checkpoint of DDP. A copy that is made anew before each use is
    not lost, which its last values show.
    """
    first = {
        is_in_use: _at(0, (each for each in _every(resumed) if each.is_in_use == is_in_use))
        for is_in_use in (True, False)
    }
    last = _at(_END, _every(resumed))
    if not (start and any(first.values())):
        return None
    for name in dict.fromkeys(name for own in whole for name in own):
        copies = [own[name] for own in whole if name in own]
        then = _at(start, copies)
        later = {
            each for own in copies for at, each in own.checksums.items() if not 0 <= at < start
        }
        # A model and its average may have equal values, and neither stands in for the other.
        held = first[copies[0].is_in_use] | _at(0, (own[name] for own in resumed if name in own))
        if not then or then & held or later == then:
            continue
        if perturbed is None:
            is_lost = last.isdisjoint(_at(_END, copies)) and not _is_gathered(name, whole, resumed)
        elif not copies[0].is_in_use:
            is_lost = _ends_otherwise(name, whole, resumed, perturbed)
        else:  # Its last values may be the rank's own, as those of batch norm are.
            every = (own[name].last for own in (*whole, *resumed) if name in own)
            is_lost = len(whole) == len(resumed) or not any(each and each.peers for each in every)
        if is_lost:
            return name
    return None


def _is_gathered(name: str, whole: Sequence[Untrained], resumed: Sequence[Untrained]) -> bool:
    """Whether it ends as the whole of a tensor that the resumed run has only in shards."""
    pieces = ((other, each.last) for own in resumed for other, each in own.items())
    sharded = {other for other, last in pieces if last and len(last.peers) > 1}
    expected = [] if name in sharded else _last_values(whole, name)
    return bool(expected) and _gap(resumed, sharded, expected) <= EXACT * expected[0].finite().norm


def _ends_otherwise(
    name: str,
    whole: Sequence[Untrained],
    resumed: Sequence[Untrained],
    perturbed: Sequence[Sequence[Untrained]],
) -> bool:
    """Whether its last values are further from the whole run's than round-off takes them."""
    copies = [own[name] for own in whole if name in own]
    in_use = {bits for each in _every(whole) if each.is_in_use for bits in each.checksums.values()}
    expected = _last_values(whole, name)
    if not expected or _at(_END, copies) <= in_use:  # A copy of a buffer, which is judged itself.
        return False

    def gap(run: Sequence[Untrained]) -> float:
        """Under any name, since modules of one class are numbered as they are found."""
        return _gap(run, set().union(*run), expected)

    epsilon = max(each.last.epsilon for each in copies if each.last)
    least = expected[0].finite().norm * max(epsilon, MOST_FACTOR * FLOAT32)
    return gap(resumed) > max(least, *(MOST_FACTOR * gap(each) for each in perturbed))


def _gap(run: Sequence[Untrained], names: Iterable[str], expected: Sequence[Sketch]) -> float:
    found = (each for name in names for each in _last_values(run, name))
    pairs = ((a, b) for a in found for b in expected if a.shape == b.shape)
    return min(((a.finite() - b.finite()).norm for a, b in pairs), default=math.inf)


def _last_values(ranks: Sequence[Untrained], name: str) -> list[Sketch]:
    held = {at: last for at, own in enumerate(ranks) if name in own and (last := own[name].last)}
    wholes = {each.peers or (at,) for at, each in held.items()}
    parts = ([held[at].values for at in peers if at in held] for peers in wholes)
    return [sum(each[1:], each[0]) for each in parts]


def _every(ranks: Sequence[Untrained]) -> Iterable[Series]:
    return (each for own in ranks for each in own.values())


def _at(position: int, series: Iterable[Series]) -> set[int]:
    return {each.checksums[position] for each in series if position in each.checksums}
