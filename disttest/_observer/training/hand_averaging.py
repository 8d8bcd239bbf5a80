"""Finds the replicas of data parallelism that is written by hand."""

from __future__ import annotations

from torch.optim import Optimizer

from disttest._observer.interceptors import Invocation
from disttest._observer.training.listener import Listener
from disttest._observer.training.models import Model, checksum_of
from disttest._observer.training.reductions import Reductions, gradients_of
from disttest._observer.training.replicas import Replicas
from disttest._trace.calls import Family


class HandAveraging(Listener):
    """An optimizer holds replicas if a group all-reduces all its gradients before every step.

    The ranks must also have the same gradients in the first step, which shards do not.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._reduced: dict[int, Reductions[None]] = {}
        """Since its last step, by the id of each optimizer that may still hold replicas."""
        self._models: dict[int, list[Model]] = {}

    def made_optimizer(self, optimizer: Optimizer) -> None:
        self._reduced[id(optimizer)] = Reductions()

    def freed(self, holder: object, by_collector: bool) -> None:
        self._reduced.pop(id(holder), None)
        self._models.pop(id(holder), None)

    def called(self, invocation: Invocation) -> None:
        call = invocation.known.call
        is_users = not (call.waited_unseen or call.module)
        if self._reduced and is_users and call.family is Family.ALL_REDUCE and call.group:
            for reduced in list(self._reduced.values()):
                for tensor in invocation.args[0]:
                    if reduced.takes(call.group.members, tensor):
                        reduced.add(call.group.members, tensor, None)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        reduced = self._reduced.pop(id(optimizer), None)
        groups = [] if reduced is None or has_closure else reduced.of(optimizer)
        if id(optimizer) not in self._models:
            is_new = not self._replicas.with_any_of(optimizer)
            self._models[id(optimizer)] = [
                self._replicas.follow_averaged(
                    optimizer, members, int(checksum_of(gradients_of(optimizer)))
                )
                for members in groups
                if len(members) > 1 and is_new and not _has_slices(optimizer)
            ]
        kept = [each for each in self._models[id(optimizer)] if each.members in groups]
        for model in self._replicas.with_any_of(optimizer):
            if model.is_averaged_by_hand and model not in kept:  # As local SGD after its warm-up.
                self._replicas.forget(model)
        if kept:
            self._reduced[id(optimizer)] = Reductions()


def _has_slices(optimizer: Optimizer) -> bool:
    """Whether its gradients are only this rank's share of what was reduced."""
    gradients = gradients_of(optimizer)
    storages = {id(each.untyped_storage()): each.untyped_storage().nbytes() for each in gradients}
    return 2 * sum(each.nbytes for each in gradients) <= sum(storages.values())
