"""Digests of the replicated parameters, after each optimizer's step and when a model is done."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from disttest._observer.call_table import CallTable
from disttest._observer.interceptors import Invocation, Proceed
from disttest._platform import frames, tensors
from disttest._protocol import events
from disttest._torch import hooks, training
from disttest._torch.training import Gradients
from disttest._trace.calls import Site
from disttest._trace.journal import Journal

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

    def __init__(
        self, send: Callable[[object], None], call_table: CallTable, journal: Journal
    ) -> None:
        self._send = send
        self._call_table = call_table
        self._journal = journal
        self._known = WeakIdKeyDictionary()
        self._wrappers: dict[int, tuple[weakref.ref[DistributedDataParallel], Site | None]] = {}
        """By id, those that this test has made, each with its line."""
        self._serials: collections.Counter[object] = collections.Counter()
        self._test = 0
        self._is_on = False
        self._awaited_average = 0
        """After a step under no_sync, the elements of its largest parameter."""

    def install(self) -> None:
        def wrap(construct: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(construct)
            def construct_and_note(wrapper: Any, *args: Any, **kwargs: Any) -> None:
                construct(wrapper, *args, **kwargs)
                self._note_wrapper(wrapper)

            return construct_and_note

        hooks.DDP_INIT.wrap(wrap)
        training.before_ddp_is_freed(self._digest_last_state)
        register_optimizer_step_post_hook(self._after_step)

    def begin_test(self, number: int, is_on: bool) -> None:
        self._test, self._is_on, self._awaited_average = number, is_on, 0
        self._serials.clear()

    def end_test(self) -> None:
        for wrapper, _ in list(self._wrappers.values()):
            self._digest_last_state(wrapper())
        self._wrappers.clear()
        self._is_on = False

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        # A smaller call, such as one for a logged loss, cannot be averaging the weights.
        if 0 < self._awaited_average <= sum(map(math.prod, invocation.known.call.shapes)):
            self._awaited_average = 0
            self._send(events.MayHaveAveraged())
        return proceed(invocation)

    def _note_wrapper(self, wrapper: DistributedDataParallel) -> None:
        group = self._call_table.identify(wrapper.process_group, wrapper.device_type)
        if group is None:
            return
        self._wrappers[id(wrapper)] = weakref.ref(wrapper), frames.site_of(sys._getframe())
        for name, parameter in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore and not tensors.is_dtensor(parameter):
                key = self._key(name, group.members)
                self._known[parameter] = _Replicated(key, weakref.ref(wrapper))

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._is_on:
            return
        # ZeRO's inner optimizer steps one rank's share, and only then are the shares exchanged.
        if not self._call_table.is_launchers_world() or _is_inside_another_step(optimizer):
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._note_dtensors([each for each in parameters if each not in self._known])
        digests = []
        for parameter, known in self._replicated(parameters):
            wrapper = known.wrapper() if known.wrapper else None
            gradients = Gradients.AVERAGED if wrapper is None else training.gradients_of(wrapper)
            # A wrapper that this test dropped before its first step was meant to be used.
            is_unwrapped = known.wrapper and wrapper is None
            if is_unwrapped and (known.steps or known.key.serial[0] != self._test):
                continue
            if wrapper is not None and not wrapper.require_forward_param_sync:
                # The last forward pass was under no_sync: a mistake, or local SGD.
                known.has_stepped_alone = True
                self._awaited_average = max(self._awaited_average, parameter.numel())
            if gradients in (Gradients.AVERAGED, Gradients.UP_TO_THE_USER):
                known.steps += 1
                digests.append(_digest(parameter, known, known.steps, gradients))
        self._tell(frames.site_of(sys._getframe()), digests)

    def _digest_last_state(self, wrapper: Any) -> None:
        """For the weights that no step has shown: those under `Join`, or changed by hand."""
        _, site = self._wrappers.pop(id(wrapper), (None, None))
        if site is None or not self._is_on or not wrapper.require_forward_param_sync:
            return
        if (gradients := training.gradients_of(wrapper)) is not Gradients.KEPT_APART:
            unseen = (each for each in self._replicated(wrapper.parameters()) if not each[1].steps)
            self._tell(site, [_digest(*each, None, gradients) for each in unseen])

    def _replicated(self, parameters: Iterable[torch.Tensor]) -> list[tuple[Any, _Replicated]]:
        pairs = ((parameter, self._known.get(parameter)) for parameter in parameters)
        return [(each, known) for each, known in pairs if known and len(known.key.members) > 1]

    def _tell(self, site: Site | None, digests: list[events.Digest]) -> None:
        if digests:
            self._send(events.Stepped(site, tuple(digests), self._journal.length))

    def _key(self, name: str, members: tuple[int, ...]) -> events.ReplicaKey:
        self._serials[name, members] += 1
        return events.ReplicaKey(name, members, (self._test, self._serials[name, members]))

    def _note_dtensors(self, parameters: list[torch.Tensor]) -> None:
        members = {
            each: tensors.replica_ranks(each) for each in parameters if tensors.is_dtensor(each)
        }
        names = _names_of_parameters() if any(len(each) > 1 for each in members.values()) else {}
        for parameter, ranks in members.items():
            name = names.get(id(parameter)) or f"a parameter of shape {list(parameter.shape)}"
            self._known[parameter] = _Replicated(self._key(name, ranks), None)


def _digest(
    parameter: torch.Tensor, known: _Replicated, step: int | None, gradients: Gradients
) -> events.Digest:
    value = tensors.digest(tensors.local_part(parameter))
    has_own_hook = gradients is Gradients.UP_TO_THE_USER
    return events.Digest(known.key, step, value, known.has_stepped_alone, has_own_hook)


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
