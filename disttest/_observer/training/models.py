"""One model's replicated parameters, followed from step to step."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from disttest._observer.interceptors import Invocation
from disttest._observer.training.history import History
from disttest._observer.training.listener import Forward, parameters_of
from disttest._observer.training.transfers import Transfers
from disttest._platform import tensors
from disttest._protocol.training import Change, ModelEnded, Replica, Weights
from disttest._torch import training
from disttest._torch.training import Gradients
from disttest._trace.calls import Site

_MOST_RATES = 4
_MOST_SAMPLED_TWICE = 100_000
# After the step of an optimizer with less than this share of the parameters, others will follow.
_LEAST_SHARE = 0.25


class Model:
    """The parameters that some ranks should hold alike.

    They are reached through their holder, a DDP wrapper or an optimizer. A weak reference to a
    parameter itself would make `torch.utils.swap_tensors` fail, which `Module.to` may call.
    """

    def __init__(
        self,
        holder: Any,
        key: Hashable,
        members: tuple[int, ...],
        site: Site | None,
        names: dict[int, str] | None = None,
    ) -> None:
        """`names` are those of an optimizer's parameters that belong to the model, by id."""
        self.holder, self.holder_id = weakref.ref(holder), id(holder)
        self.key, self.members, self.site = key, members, site
        self.ids: set[int] = set()
        self.is_ddp = names is None
        self.is_averaged_by_hand = False
        self.beside: Hashable = None
        self.is_used = False
        """A forward pass has gone through the wrapper."""
        self.is_suspected = False
        """A step has come with no such pass before it."""
        self.bypass: Site | None = None
        self.steps = 0
        self._names = names
        self._history = History()
        self._forwards = self._synced_forwards = 0
        self._last_syncs, self._is_sampled = True, False
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, int]()
        """For each that has stepped the model, the forward passes before its last step."""
        self._in_step = weakref.WeakSet[Optimizer]()
        self._stepped_at = -1
        self._rates: tuple[float, ...] = ()
        self._next: tuple[Change, Site | None] | None = (Change.INITIAL, site)
        """What explains the next change of the weights, if anything does."""
        self._evaluated: torch.Tensor | None = None
        trained = [(name, each) for name, each in self.parameters(holder) if each.requires_grad]
        self._averaged = {name for name, _ in trained}
        self._transfers = Transfers([each for _, each in trained])
        self.sample(holder, site)

    def parameters(self, holder: Any) -> list[tuple[str, torch.Tensor]]:
        if (names := self._names) is not None:
            return [(names[id(each)], each) for each in parameters_of(holder) if id(each) in names]
        ignored = training.ignored_by(holder)
        return [
            (name, each)
            for name, each in holder.module.named_parameters()
            if id(each) not in ignored and not tensors.is_dtensor(each)
        ]

    def sample(self, holder: Any, site: Site | None, change: Change = Change.OUTSIDE_STEP) -> None:
        parameters = [each for _, each in self.parameters(holder)]
        self.ids = set(map(id, parameters))
        if self._next is not None:
            (change, site), self._next = self._next, None
        elif not self.steps and self._forwards:  # A training loop with no optimizer.
            change, site = self._kind_of_step(), self.site
        step = self.steps or self._synced_forwards
        weights = Weights(0, step, step, self._synced_forwards, change, site, self._rates)
        self._history.add(checksum_of(parameters), weights)

    def forward(self, forward: Forward) -> None:
        self.is_used = True
        if not forward.has_grad:
            self._evaluated = _probe(forward.model)
            return
        is_accumulating = not self._last_syncs and self._stepped_at != self._forwards
        if not (is_accumulating or self._is_sampled):
            self.sample(forward.model, forward.site)
        self._forwards += 1
        self._synced_forwards += forward.syncs
        self._last_syncs, self._is_sampled = forward.syncs, False

    def called(self, invocation: Invocation) -> None:
        # Gradients that are averaged by hand look like weights, and each look would wait for a GPU.
        self._transfers.add(invocation, list if self.is_averaged_by_hand else self._trained)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if self._stepped_at == self._forwards:
            self._optimizers[optimizer] = self._forwards

    def is_bypassed(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer steps with no forward pass through DDP since its last step."""
        return self.is_ddp and self._optimizers.get(optimizer, 0) == self._forwards

    def has_master_weights_in(self, parameters: list[torch.Tensor]) -> bool:
        """Whether a step of those is likely to be copied into the model."""
        is_due = not self._optimizers and 0 < self._forwards != self._stepped_at
        return is_due and sum(each.numel() for each in parameters) == self._transfers.elements

    def stepped(self, holder: Any, optimizer: Optimizer, share: int, site: Site | None) -> None:
        """`share` is the number of the model's parameters that the optimizer has."""
        is_past = bool(share) and self.is_bypassed(optimizer)
        self._next = Change.STEP_PAST_DDP if is_past else self._kind_of_step(), site
        # Several optimizers make one step, until one of them steps again or the model is called.
        if optimizer in self._in_step or self._stepped_at != self._forwards:
            self.steps += 1
            self._in_step.clear()
        self._in_step.add(optimizer)
        self._stepped_at = self._forwards
        self._transfers.clear()
        rates = (group.get("lr") for group in optimizer.param_groups)
        self._rates = tuple({each: 0 for each in rates if isinstance(each, float)})[:_MOST_RATES]
        if share:
            self._optimizers[optimizer] = self._forwards
        if share >= max(1, _LEAST_SHARE * len(self._averaged)):
            self.sample(holder, site)
        # A second look, at the next forward pass, would most likely show the same weights.
        is_plain = self._last_syncs and share >= len(self._averaged)
        self._is_sampled = is_plain and self._transfers.elements > _MOST_SAMPLED_TWICE

    def ended(self, holder: Any, position: int, was_collected: bool) -> ModelEnded | None:
        """None if the replicas are meant to differ."""
        is_wrapper = isinstance(holder, DistributedDataParallel)
        gradients = training.gradients_of(holder) if is_wrapper else Gradients.AVERAGED
        if gradients is Gradients.KEPT_APART:
            return None
        with training.unobserved():
            is_in_use = self._evaluated is not None and int(self._evaluated) == int(_probe(holder))
        self.sample(holder, self.site, Change.OUTSIDE_STEP if is_in_use else Change.AFTER_LAST_USE)
        replicas = {
            name: Replica(_digest(each), each.requires_grad, name in self._averaged)
            for name, each in self.parameters(holder)
        }
        return ModelEnded(
            self.key,
            self.members,
            replicas,
            self._history.states(),
            self.steps,
            self._synced_forwards,
            position,
            self.is_ddp,
            self.is_averaged_by_hand,
            self.beside,
            gradients is Gradients.UP_TO_THE_USER,
            was_collected,
            self.bypass,
            self._transfers.may_carry_weights,
        )

    def _trained(self) -> list[torch.Tensor]:
        named = [] if (holder := self.holder()) is None else self.parameters(holder)
        return [each for _, each in named if each.requires_grad]

    def _kind_of_step(self) -> Change:
        return Change.STEP if self._last_syncs else Change.STEP_UNDER_NO_SYNC


def _probe(wrapper: Any) -> torch.Tensor:
    """Enough to tell that all weights were replaced, and cheap enough for an evaluation."""
    first = next((each for each in wrapper.module.parameters() if each.requires_grad), None)
    return checksum_of([] if first is None else [first])


@training.unobserved()
def checksum_of(values: Iterable[torch.Tensor]) -> torch.Tensor:
    return tensors.checksum([part for each in values for part in tensors.plain_parts(each)])


@training.unobserved()
def _digest(parameter: torch.Tensor) -> bytes:
    return b"".join(map(tensors.digest, tensors.plain_parts(parameter)))
