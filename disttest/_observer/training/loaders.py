"""Follows the batches of each DataLoader into the training, or into an evaluation."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from disttest._observer.interceptors import Invocation
from disttest._observer.training.contents import Contents, contents_of
from disttest._observer.training.listener import NO_GRAPHS, Forward, Listener
from disttest._observer.training.models import checksum_of
from disttest._observer.training.passes import MOST_BATCHES, Pass
from disttest._observer.training.reductions import Reductions
from disttest._observer.training.samplers import Samplers
from disttest._observer.training.selections import indices_in
from disttest._protocol.events import BlindSpot, Observation
from disttest._protocol.training import CountedPadding, RepeatedShuffle
from disttest._torch import hooks, training
from disttest._trace.calls import Call, Family, Site

MOST_PASSES = 32
_MOST_SOURCES = 8
_MOST_SELECTIONS = 12
_AVERAGING = (Family.ALL_REDUCE, Family.REDUCE_SCATTER)
_SPLITTING = (Family.ALL_TO_ALL, Family.SEND, Family.RECV)
_REPLAYED = "these batches go to the replays of a CUDA graph, which cannot be seen"


class Loaders(Listener):
    """The passes of one test. What a rank can judge alone, it tells once for each line."""

    observation = Observation.DATA

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._passes = weakref.WeakKeyDictionary[object, Pass]()
        self._first_samples = weakref.WeakKeyDictionary[object, list[tuple[bytes, ...]]]()
        self._prefetched = weakref.WeakKeyDictionary[object, list[object]]()
        """What each sampler has given ahead of its pass's first batch."""
        self._selections = 0
        self._latest: Pass | None = None
        self._fresh = collections.deque[Pass](maxlen=_MOST_SOURCES)
        """Those that have given a batch since the last forward pass."""
        self._sources: list[Pass] = []
        """Those that the last forward pass was for."""
        self._zipped: list[Pass] = []
        """Those that have given batches together in this step. Each may get a pass of its own."""
        self._model: weakref.ref[torch.nn.Module] | None = None
        self._was_training = self._has_averaged = self._has_evaluated = False
        self._awaiting_step: list[tuple[int, ...]] = []
        """The groups that have averaged gradients of a model in eval mode, as an attack needs."""
        self._ddp_groups: set[tuple[int, ...]] = set()
        self._reduced = Reductions[Contents]()
        """What was reduced by hand for the latest batch."""
        self._compared: list[Pass] = []
        self._shuffled = weakref.WeakKeyDictionary[object, collections.deque[Pass]]()
        """For each model or optimizer, the last pass of each sampler that it was trained on."""
        self._repeat: tuple[Pass, Pass] | None = None
        """Two passes at one epoch, of which the second may still be under way."""
        self._evaluation: Pass | None = None
        self._counted: tuple[Pass, Call] | None = None
        self._told: set[object] = set()
        self._is_captured = False
        self._after_capture = collections.deque[Pass](maxlen=MOST_PASSES)

    def sampled(self, iterator: Any, index: object) -> None:
        if (current := self._passes.get(iterator)) is None or not hooks.BATCH_COUNT.of(iterator):
            self._prefetched.setdefault(iterator, []).append(indices_in(index))
        else:
            current.add_indices(index)

    def drew(self, iterator: Any, batch: object, site: Site | None) -> None:
        current, is_for_training = self._passes.get(iterator), self._is_training()
        if hooks.BATCH_COUNT.of(iterator) == 1 or current is None:
            is_read = torch.is_grad_enabled() and len(self._compared) < MOST_PASSES
            seed = len(self._compared) if is_read else None
            samplers = Samplers(iterator)
            share = samplers.share(site, self._first_samples) if is_read else None
            current = self._passes[iterator] = Pass(samplers, batch, site, seed, share)
            if is_read and self._selections < _MOST_SELECTIONS:
                current.selection = samplers.selection()
                self._selections += current.selection is not None
            for each in self._prefetched.pop(iterator, ()):
                current.add_indices(each)
        current.add_batch(batch)
        if self._has_evaluated:  # The batches before this one were for that.
            self._fresh.clear()
        self._has_evaluated = False
        self._latest, self._reduced = current, Reductions()
        self._evaluation = current if current.padding else None
        if is_for_training and current not in self._fresh:
            self._fresh.append(current)
        if is_for_training and self._is_captured and current not in self._after_capture:
            self._after_capture.append(current)

    def exhausted(self, iterator: Any) -> None:
        if current := self._passes.get(iterator):
            current.is_exhausted = True

    def forward(self, forward: Forward) -> None:
        self._has_evaluated, self._awaiting_step = not forward.has_grad, []
        if self._has_evaluated:  # A training pass on the same batch may follow, as in distillation.
            if self._latest is not None:
                self._latest.evaluated += 1
            return
        fresh = list(self._fresh)
        self._fresh.clear()
        self._sources = fresh or list(filter(self._may_feed_again, self._sources))
        self._has_averaged = False
        self._model, self._was_training = weakref.ref(forward.model), forward.model.training
        self._ddp_groups.add(forward.members)
        if len(fresh) > 1:
            self._zipped = fresh
        reading = [each for each in self._sources if each.reads_inputs]
        zipped = [each for each in self._zipped if each.reads_inputs and self._was_training]
        if reading or zipped:
            contents = contents_of(forward.inputs)
            for each in reading:
                each.add_inputs(contents, is_only_source=len(self._sources) == 1)
            for each in zipped:
                each.find_among(self._zipped, forward.inputs, contents)
        for each in self._sources:
            if each.shuffle and not each.used:
                each.shuffle.weights = _fingerprint(forward.model)
            each.used, each.fed = min(each.used + 1, each.drawn), each.fed + bool(fresh)

    def called(self, invocation: Invocation) -> None:
        call = invocation.known.call
        if (latest := self._latest) is None or call.group is None:
            return
        members, model = call.group.members, self._model and self._model()
        if model is None and call.family == Family.ALL_REDUCE:
            self._note_reduction(latest, members, invocation.args[0][0])
        is_ddps = call.in_backward and members in self._ddp_groups and not call.is_functional
        if model is not None and call.family in _AVERAGING and (call.module or is_ddps):
            self._has_averaged = True
            if not self._was_training and members not in self._awaiting_step:
                self._awaiting_step.append(members)
            for each in self._sources * self._was_training:
                self._train(each, model, members)
        elif call.in_backward:
            if not call.module and (call.family in _SPLITTING or call.is_functional):
                for each in self._sources:
                    each.partners.update(members)
        elif (evaluation := self._evaluation) and not evaluation.is_trained and _counts(call):
            if self._counted and self._counted[0] is not evaluation:
                self._tell_padding()
            self._counted = self._counted or (evaluation, call)

    def stepped(self, optimizer: Optimizer, site: Site | None) -> None:
        """With no DDP or FSDP, a step shows the training, and the gradients stand for inputs."""
        self._evaluation, self._zipped = None, []
        model = self._model and self._model()
        while self._awaiting_step and model is not None:
            members = self._awaiting_step.pop()
            for each in self._sources:
                self._train(each, model, members)
        latest, reduced, self._reduced = self._latest, self._reduced, Reductions()
        if latest is None or self._model is not None or latest.used >= latest.drawn:
            return
        latest.used, latest.fed = latest.drawn, latest.fed + 1
        self._train(latest, optimizer, None)
        for members, contents in reduced.of(optimizer, any_shape=True).items():
            self._train(latest, optimizer, members)
            latest.add_inputs(contents, is_only_source=False)

    def captured(self) -> None:
        self._is_captured = True

    def end(self) -> None:
        for each in self._after_capture:
            if 2 * (each.used + each.evaluated) < each.drawn:
                self.blind_spot = BlindSpot(self.observation, _REPLAYED, NO_GRAPHS, each.site)
        self._tell_padding()
        self._tell_repeat()
        for each in self._compared:
            for report in each.reports():
                self._send(report)

    def freed(self, holder: object, by_collector: bool) -> None:
        if self._model is not None and self._model() in (holder, None):
            self._model, self._sources = None, []

    def _note_reduction(self, latest: Pass, members: tuple[int, ...], tensor: torch.Tensor) -> None:
        is_read = latest.is_read and latest.used < latest.drawn <= MOST_BATCHES
        if is_read and self._reduced.takes(members, tensor):
            self._reduced.add(members, tensor, contents_of(tensor))

    def _may_feed_again(self, source: Pass) -> bool:
        """It has given batches ahead, or its last one serves several forward passes."""
        return source.used < source.drawn or not (self._has_averaged or source.is_exhausted)

    def _is_training(self) -> bool:
        """False where the program has turned to an evaluation."""
        model = self._model() if self._model else None
        is_in_eval = model is not None and not getattr(model, "module", model).training
        return torch.is_grad_enabled() and not (is_in_eval and self._was_training)

    def _train(self, current: Pass, learner: object, members: tuple[int, ...] | None) -> None:
        current.is_trained = True
        if members and len(members) > 1 and current.is_read:
            if not current.groups:
                self._compared.append(current)
            current.groups.add(members)
        # The last batch of an evaluation may come just before a step, but no second one does.
        is_certain = current.fed > 1 or (current.drawn == 1 and len(self._sources) < 2)
        if current.shuffle and is_certain and not current.is_listed:
            current.is_listed = True
            earlier = self._shuffled.setdefault(learner, collections.deque(maxlen=_MOST_SOURCES))
            last = next((each for each in earlier if current.shuffle.follows(each.shuffle)), None)
            if last is not None:
                earlier.remove(last)
            earlier.append(current)
            # Lightning restarts the shorter of two loaders, where nobody can call set_epoch.
            is_cycled = bool(current.site and current.site.via) and any(
                each.drawn > current.drawn + 1 for each in self._sources
            )
            is_repeat = last and last.shuffle and current.shuffle.has_epoch_of(last.shuffle)
            if last and is_repeat and not is_cycled:
                self._tell_repeat()
                self._repeat = last, current

    def _tell_repeat(self) -> None:
        """A longer pass after a short one is the real epoch, after a warm-up or a restart."""
        if self._repeat is not None:
            earlier, later = self._repeat
            old, new = earlier.shuffle, later.shuffle
            if old and new and new.has_order_of(old) and earlier.drawn >= later.drawn:
                self._tell_once(RepeatedShuffle(later.site, new.name, new.epoch), later.site)

    def _tell_padding(self) -> None:
        if self._counted is not None:
            current, call = self._counted
            if current.is_exhausted and not current.is_trained:
                numbers = current.samples, current.padding
                event = CountedPadding(current.site, *numbers, call.operation, call.site)
                self._tell_once(event, current.site)
        self._counted = None

    def _tell_once(self, event: object, site: Site | None) -> None:
        if (key := (type(event), site)) not in self._told:
            self._told.add(key)
            self._send(event)


@training.unobserved()
def _fingerprint(model: torch.nn.Module) -> int:
    trained = [each for each in model.parameters() if each.requires_grad]
    return int(checksum_of([*trained[:1], *trained[-1:]]))


def _counts(call: Call) -> bool:
    """Whether the call adds up what the ranks have computed."""
    if call.family in (Family.ALL_REDUCE, Family.REDUCE):
        return call.reduce_op in ("SUM", "AVG")
    return call.family == Family.ALL_GATHER and any(
        frame.site.path.startswith("torchmetrics/") or frame.function == "Accelerator.gather"
        for frame in call.chain[-2:]
    )
