"""Finds the parameters that are trained with DDP's, but that DDP was not given."""

from __future__ import annotations

import weakref

import torch
from torch.optim import Optimizer

from disttest._observer.interceptors import Invocation
from disttest._observer.training.listener import Forward, Listener, parameters_of
from disttest._observer.training.replicas import Replicas
from disttest._platform import tensors
from disttest._torch import training
from disttest._trace.calls import Family

_SPLITTING = (Family.ALL_TO_ALL, Family.REDUCE_SCATTER, Family.SEND, Family.RECV)
_SUMS = (Family.ALL_REDUCE, Family.REDUCE)


class OutsideDDP(Listener):
    """An optimizer that steps DDP's parameters holds replicas alone, unless some are shards.

    A shard, as of a classifier or an embedding, serves other ranks' samples, so the gradient of an
    activation must cross ranks. If one may have, only scalars are taken for replicas.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._wrapped = weakref.WeakSet[torch.nn.Module]()
        self._searched = weakref.WeakSet[Optimizer]()
        self._may_be_split = False

    def before_wrapping(self, module: torch.nn.Module) -> None:
        self._wrapped.add(module)
        self._may_be_split = False

    def forward(self, forward: Forward) -> None:
        self._wrapped.add(forward.model)  # It may be from before this test.

    def called(self, invocation: Invocation) -> None:
        call = invocation.known.call
        if self._may_be_split or call.module:  # FSDP2 moves parameters.
            return
        if call.in_backward:
            self._may_be_split = training.is_at_an_activation()
        elif call.family in _SUMS and max(map(len, call.shapes), default=0) > 1:
            # A program may send it back by hand, but only ahead of DDP's backward pass.
            inside = (each for module in self._wrapped for each in module.parameters())
            is_float = "float" in (call.dtype or "")
            self._may_be_split = is_float and all(each.grad is None for each in inside)
        else:
            self._may_be_split = call.family in _SPLITTING

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer in self._searched:
            return
        self._searched.add(optimizer)
        models = self._replicas.with_any_of(optimizer)
        is_ddps = all(each.is_ddp and each.is_used for each in models)
        if not is_ddps or len({each.members for each in models}) != 1:
            return
        inside = {id(each): each for module in self._wrapped for each in module.parameters()}
        outside = [
            each
            for each in parameters_of(optimizer)
            if id(each) not in inside
            and each.grad is not None
            and not tensors.is_dtensor(each)
            and not (self._may_be_split and each.dim())
        ]
        held = set(map(id, parameters_of(optimizer)))
        if outside and any(
            each.grad is not None and key not in held for key, each in inside.items()
        ):
            # A tensor in no module may then stand for the rest, as the shard of a ZeRO does.
            in_modules = self._replicas.names_in_modules(outside)
            outside = [each for each in outside if id(each) in in_modules]
        if outside:
            self._replicas.follow_beside(models[0], optimizer, outside)
