"""After each optimizer's step, tells the controller a digest of each replicated parameter."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from disttest._observer.interceptors import Invocation, Proceed
from disttest._observer.observer import Observer
from disttest._platform import frames, tensors, torch_training
from disttest._protocol import events
from disttest._trace.calls import Family

__tracebackhide__ = True


@dataclasses.dataclass
class _Replicated:
    """A parameter that should be equal on some ranks."""

    key: events.ReplicaKey
    wrapper: weakref.ref[DistributedDataParallel] | None
    steps: int = 0
    has_stepped_alone: bool = False


class Replicas:
    """The hooks on DDP and on all optimizers. They issue no collective."""

    def __init__(self, send: Callable[[object], None], observer: Observer) -> None:
        self.is_on = False
        self._send = send
        self._observer = observer
        self._known = WeakIdKeyDictionary()
        self._serials: collections.Counter[object] = collections.Counter()
        self._test = 0
        self._awaits_average = False

    def install(self) -> None:
        construct = DistributedDataParallel.__init__

        @functools.wraps(construct)
        def construct_and_note(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
            construct(wrapper, *args, **kwargs)
            self._note_wrapper(wrapper)

        DistributedDataParallel.__init__ = construct_and_note  # type: ignore[assignment, method-assign]
        register_optimizer_step_post_hook(self._after_step)

    def begin_test(self, number: int) -> None:
        self._test = number
        self._serials.clear()
        self._awaits_average = False

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        if self._awaits_average and invocation.known.call.family != Family.BARRIER:
            self._awaits_average = False
            self._send(events.MayHaveAveraged())
        return proceed(invocation)

    def _note_wrapper(self, wrapper: DistributedDataParallel) -> None:
        group = self._observer.call_table.identify(wrapper.process_group, wrapper.device_type)
        if group is None:
            return
        if torch_training.may_let_replicas_differ(wrapper) is None:
            self._observer.note_missing("DDP's hooks", "replicas that diverge")
        members = group.members
        for name, parameter in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore and not tensors.is_dtensor(parameter):
                self._known[parameter] = _Replicated(self._key(name, members), weakref.ref(wrapper))

    def _key(self, name: str, members: tuple[int, ...]) -> events.ReplicaKey:
        self._serials[name, members] += 1
        return events.ReplicaKey(name, members, (self._test, self._serials[name, members]))

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not self.is_on:
            return
        if not self._observer.call_table.is_launchers_world():
            return
        # ZeRO's inner optimizer steps one rank's share, and only then are the shares exchanged.
        if _is_inside_another_step(optimizer):
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._note_dtensors([each for each in parameters if each not in self._known])
        if digests := tuple(self._digests(parameters)):
            self._send(events.Stepped(frames.site_of(sys._getframe()), digests))

    def _note_dtensors(self, parameters: list[torch.Tensor]) -> None:
        members = {
            each: tensors.replica_ranks(each) for each in parameters if tensors.is_dtensor(each)
        }
        names = _names_of_parameters() if any(len(each) > 1 for each in members.values()) else {}
        for parameter, ranks in members.items():
            name = names.get(id(parameter)) or f"a parameter of shape {list(parameter.shape)}"
            self._known[parameter] = _Replicated(self._key(name, ranks), None)

    def _digests(self, parameters: list[torch.Tensor]) -> Iterator[events.Digest]:
        for parameter in parameters:
            known: _Replicated | None = self._known.get(parameter)
            if known is None or not self._must_be_equal(known):
                continue
            wrapper = known.wrapper() if known.wrapper else None
            if wrapper is not None and not wrapper.require_forward_param_sync:
                # The last forward pass was under no_sync: a mistake, or local SGD.
                known.has_stepped_alone = self._awaits_average = True
            known.steps += 1
            value = tensors.digest(tensors.local_part(parameter))
            yield events.Digest(known.key, known.steps, value, known.has_stepped_alone)

    def _must_be_equal(self, known: _Replicated) -> bool:
        if len(known.key.members) < 2 or known.wrapper is None:
            return len(known.key.members) > 1
        if (wrapper := known.wrapper()) is None:
            # One that was dropped before its first step was meant to be used.
            return not known.steps and known.key.serial[0] == self._test
        return torch_training.may_let_replicas_differ(wrapper) is False


def _is_inside_another_step(optimizer: object) -> bool:
    steps = (each for each in frames.outward(sys._getframe()) if each.f_code.co_name == "step")
    owners = (frame.f_locals.get("self") for frame in steps)
    return any(isinstance(each, torch.optim.Optimizer) and each is not optimizer for each in owners)


def _names_of_parameters() -> dict[int, str]:
    """An optimizer does not know them, so ask all modules, and take the outermost one's."""
    names: dict[int, str] = {}
    for module in gc.get_objects():
        if issubclass(type(module), torch.nn.Module) and "_parameters" in vars(module):
            for name, parameter in module.named_parameters():
                names[id(parameter)] = max(names.get(id(parameter), ""), name, key=_depth)
    return names


def _depth(name: str) -> tuple[int, str]:
    return name.count(".") + bool(name), name
