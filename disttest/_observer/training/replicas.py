"""Finds the models that have replicas, and tells the controller how each of them ended."""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from disttest._observer.call_table import CallTable
from disttest._observer.interceptors import Invocation
from disttest._observer.training.listener import Forward, Listener, current_site, parameters_of
from disttest._observer.training.models import Model
from disttest._platform import tensors
from disttest._torch import training
from disttest._torch.hook import hide_from_compiler
from disttest._trace.calls import Site
from disttest._trace.journal import Journal


class Replicas(Listener):
    """The models of one test: those of DDP wrappers, and the replicas that optimizers hold."""

    def __init__(
        self, send: Callable[[object], None], call_table: CallTable, journal: Journal
    ) -> None:
        self._send = send
        self._call_table = call_table
        self._journal = journal
        self._models: dict[Hashable, Model] = {}
        self._serials: collections.Counter[Hashable] = collections.Counter()
        self._unwrapped = weakref.WeakKeyDictionary[torch.nn.Module, Model]()
        """The modules whose wrapper was dropped before any use, and so was meant to be used."""
        self._modules = weakref.WeakSet[torch.nn.Module]()
        self._searched = weakref.WeakSet[Optimizer]()
        self._trap: RemovableHandle | None = None

    def before_wrapping(self, module: torch.nn.Module) -> None:
        self._unwrapped.pop(module, None)
        self._end_those_with(module.parameters())

    def wrapped(self, wrapper: DistributedDataParallel) -> None:
        group = self._call_table.identify(wrapper.process_group, wrapper.device_type)
        if group and len(group.members) > 1:
            self._follow(wrapper, group.members, "new")

    def made_optimizer(self, optimizer: Optimizer) -> None:
        self._end_those_with(filter(tensors.is_dtensor, parameters_of(optimizer)))
        self._follow_dtensors(optimizer)
        for model in self.with_any_of(optimizer):
            model.add_optimizer(optimizer)

    def freed(self, holder: DistributedDataParallel | Optimizer, by_collector: bool) -> None:
        for model in self._held_by(holder):
            self._end(model, holder, by_collector)
            if isinstance(holder, DistributedDataParallel) and not (model.is_used or model.steps):
                self._unwrapped[holder.module] = model

    def forward(self, forward: Forward) -> None:
        wrapper = forward.model
        is_ddp = isinstance(wrapper, DistributedDataParallel)
        if is_ddp and len(forward.members) > 1 and forward.has_grad and not self._held_by(wrapper):
            self._follow(wrapper, forward.members, "old")  # A copy, or from before this test.
        for model in self._held_by(wrapper):
            model.forward(forward)

    def called(self, invocation: Invocation) -> None:
        call = invocation.known.call
        if not (call.in_backward or call.module):  # Those are DDP's and FSDP2's own.
            for model in list(self._models.values()):
                model.called(invocation)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self._searched:
            self._follow_dtensors(optimizer)
        for model in self.with_any_of(optimizer):
            if (model.is_averaged_by_hand or not model.steps) and model.holder_id == id(optimizer):
                model.sample(optimizer, model.site)  # It may have been loaded meanwhile.
            elif not (has_closure or model.is_suspected) and model.is_bypassed(optimizer):
                gc.collect()  # Training alone is legal if the wrapper is garbage.
        for module, old in list(self._unwrapped.items()):
            if not old.ids.isdisjoint(map(id, parameters_of(optimizer))):
                del self._unwrapped[module]
                named = module.named_parameters()
                names = {id(each): name for name, each in named if id(each) in old.ids}
                self._follow(optimizer, old.members, old.key, names).is_ddp = True

    def stepped(self, optimizer: Optimizer, site: Site | None) -> None:
        self._remove_trap()
        parameters = parameters_of(optimizer) if self._models else []
        ids = set(map(id, parameters))
        shares = [(model, len(ids & model.ids)) for model in list(self._models.values())]
        stepped = [(model, share) for model, share in shares if share]
        for model, share in stepped or shares:
            if share and model.is_bypassed(optimizer) and not model.is_suspected:
                self._suspect(model)
            holder = model.holder()
            if holder is not None and (share or model.has_master_weights_in(parameters)):
                model.stepped(holder, optimizer, share, site)

    def end(self) -> None:
        self._remove_trap()
        for model in list(self._models.values()):
            self._end(model, model.holder())
        if self._models:
            raise RuntimeError("a model was freed by a __del__ that does not call its base class's")

    def with_any_of(self, optimizer: Optimizer) -> list[Model]:
        return self._with_any(parameters_of(optimizer)) if self._models else []

    def follow_averaged(self, optimizer: Optimizer, members: tuple[int, ...], kind: int) -> Model:
        """Its parameters that have gradients. Only ranks that give the same `kind` are compared."""
        averaged = [each for each in parameters_of(optimizer) if each.grad is not None]
        model = self._follow(optimizer, members, kind, self._names_of(averaged, optimizer))
        model.is_averaged_by_hand = True
        return model

    def follow_beside(self, ddp: Model, optimizer: Optimizer, outside: list[torch.Tensor]) -> None:
        """Parameters that the optimizer has beside those of that DDP model."""
        kind = (ddp.key, *(tuple(each.shape) for each in outside))
        names = self._names_of(outside, optimizer)
        # A bare `weight` could be any module's.
        for module in sorted(self._modules, key=lambda each: type(each).__name__):
            for name, each in module.named_parameters():
                if names.get(id(each)) == name:
                    names[id(each)] = f"{type(module).__name__}'s {name}"
        self._follow(optimizer, ddp.members, kind, names).beside = ddp.key

    def names_in_modules(self, parameters: list[torch.Tensor]) -> dict[int, str]:
        """An optimizer does not know them, so ask all modules, and take the outermost one's."""
        names = _names_in(self._modules)
        if any(id(each) not in names for each in parameters):
            modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
            self._modules = weakref.WeakSet(each for each in modules if "_modules" in vars(each))
            names = _names_in(self._modules)
        return names

    def forget(self, model: Model) -> None:
        self._models.pop(model.key, None)

    def _follow_dtensors(self, optimizer: Optimizer) -> None:
        self._searched.add(optimizer)
        by_members = collections.defaultdict(list)
        for parameter in filter(tensors.is_dtensor, parameters_of(optimizer)):
            with training.unobserved():
                by_members[tensors.replica_ranks(parameter)].append(parameter)
        for members, parameters in by_members.items():
            if len(members) > 1 and self._call_table.is_launchers_world():
                shapes = hash(tuple(tuple(each.shape) for each in parameters))
                self._follow(optimizer, members, shapes, self._names_of(parameters, optimizer))

    def _follow(
        self,
        holder: object,
        members: tuple[int, ...],
        kind: Hashable,
        names: dict[int, str] | None = None,
    ) -> Model:
        self._serials[members, kind] += 1
        key = (members, kind, self._serials[members, kind])
        self._models[key] = Model(holder, key, members, current_site(), names)
        return self._models[key]

    def _held_by(self, holder: object) -> list[Model]:
        return [each for each in list(self._models.values()) if each.holder_id == id(holder)]

    def _with_any(self, parameters: Iterable[torch.Tensor]) -> list[Model]:
        ids = set(map(id, parameters)) if self._models else set()
        return [each for each in list(self._models.values()) if not ids.isdisjoint(each.ids)]

    def _end_those_with(self, parameters: Iterable[torch.Tensor]) -> None:
        """For a new holder. The old one may be garbage, which ranks free at different times."""
        for model in self._with_any(parameters):
            self._end(model, model.holder())

    def _end(self, model: Model, holder: object, was_collected: bool = False) -> None:
        if holder is None or self._models.pop(model.key, None) is None:
            return
        if isinstance(holder, Optimizer):
            self._searched.discard(holder)
        if ended := model.ended(holder, self._journal.length, was_collected):
            self._send(ended)

    def _suspect(self, model: Model) -> None:
        """Looks for the line of the next forward pass. Only now, since it slows all modules."""
        model.is_suspected = True

        def note(module: torch.nn.Module, _: object) -> None:
            is_live = not torch.compiler.is_compiling() and torch.is_grad_enabled()
            if is_live and any(id(each) in model.ids for each in module.parameters()):
                model.bypass = current_site()
                self._remove_trap()

        hide_from_compiler(note.__code__)
        self._remove_trap()
        self._trap = register_module_forward_pre_hook(note)

    def _remove_trap(self) -> None:
        if self._trap is not None:
            self._trap.remove()
            self._trap = None

    def _names_of(self, parameters: list[torch.Tensor], optimizer: Optimizer) -> dict[int, str]:
        names = self.names_in_modules(parameters)
        wanted = set(map(id, parameters))
        return {
            id(each): names.get(id(each), f"the optimizer's parameter number {number}")
            for number, each in enumerate(parameters_of(optimizer), 1)
            if id(each) in wanted
        }


def _names_in(modules: Iterable[Any]) -> dict[int, str]:
    names: dict[int, str] = {}
    for module in modules:
        for name, parameter in module.named_parameters():
            names[id(parameter)] = max(names.get(id(parameter), ""), name, key=_depth)
    return names


def _depth(name: str) -> tuple[int, str]:
    return name.count(".") + bool(name), name
