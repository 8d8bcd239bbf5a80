"""The one set of hooks on models, optimizers and DataLoaders. They issue no collective."""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from disttest._observer.call_table import CallTable
from disttest._observer.interceptors import Interceptor, Invocation, Proceed
from disttest._observer.training.listener import Forward, Listener, current_site
from disttest._platform.when_imported import when_imported
from disttest._protocol.events import BlindSpot, Observation
from disttest._torch import cuda, hooks, training
from disttest._torch.hook import hide_from_compiler, problem_of

__tracebackhide__ = True

_Event = Callable[[Listener], None]
_REMEDY = "Report this to disttest, with the kind of model, optimizer or batch"

guests: list[Listener] = []
"""Listeners that a feature adds for one test. They are told even if its calls are not checked."""


class TrainingHooks:
    """Gives the events of training to listeners, which are made anew for each test that trains."""

    def __init__(self, call_table: CallTable, make_listeners: Callable[[], list[Listener]]) -> None:
        self.is_installed = False
        self.on_start: Callable[[], None] = lambda: None
        self._call_table = call_table
        self._make_listeners = make_listeners
        self._listeners: list[Listener] | None = None
        self._is_on = self._is_checked = False
        self._collecting_thread: int | None = None
        self._fsdp_roots = weakref.WeakKeyDictionary[torch.nn.Module, RemovableHandle]()
        self._members = weakref.WeakKeyDictionary[object, tuple[int, ...]]()
        self._blind_spots: dict[Observation, BlindSpot] = {}

    def install(self) -> None:
        self.is_installed = True
        hooks.DDP_INIT.wrap(self._wrap_ddp)
        hooks.DDP_FORWARD.wrap(self._wrap_forward)
        hooks.OPTIMIZER_INIT.wrap(self._wrap_optimizer)
        hooks.NEXT_BATCH.wrap(self._wrap_next)
        hooks.NEXT_INDEX.wrap(self._wrap_next_index)
        training.on_composed_module(self._note_sharded)
        when_imported("torch.distributed.fsdp", lambda: hooks.FSDP1_INIT.wrap(self._wrap_fsdp1))
        training.before_freeing(self._freed)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for hook in (self._before_step, self._after_step):
            hide_from_compiler(hook.__code__)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_on", False))

    def begin_test(self, is_checked: bool) -> list[Interceptor]:
        """Returns the links that the test's calls must pass."""
        self._is_checked = is_checked
        self._is_on = (is_checked or bool(guests)) and self.is_installed
        return [self._intercept] * self._is_on

    def end_test(self) -> None:
        if self._listeners is not None or guests:
            self._tell(lambda each: each.end())
        if self._listeners is not None:
            gc.callbacks.remove(self._note_collection)
            for spot in filter(None, (each.blind_spot for each in self._listeners)):
                self._blind_spots.setdefault(spot.observation, spot)
        self._listeners, self._is_on = None, False

    def take_blind_spots(self) -> list[BlindSpot]:
        spots, self._blind_spots = list(self._blind_spots.values()), {}
        return spots

    def _tell(self, event: _Event, trains: bool = False) -> None:
        if not self._is_on:
            return
        if self._listeners is None:
            self._listeners = [*(self._make_listeners() if self._is_checked else ()), *guests]
            gc.callbacks.append(self._note_collection)
            self.on_start()
        is_captured = cuda.is_capturing()  # To read a tensor would then spoil the graph.
        for listener in self._listeners:
            try:
                if not is_captured:
                    event(listener)
                elif trains:
                    listener.captured()
            except Exception as error:  # The test must go on as it would without the listener.
                reason = f"the training could not be followed ({problem_of(error)})"
                spot = BlindSpot(listener.observation, reason, _REMEDY, current_site())
                self._blind_spots.setdefault(spot.observation, spot)
                self._listeners = [each for each in self._listeners if each is not listener]

    def _intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        if self._listeners is not None:
            self._tell(lambda each: each.called(invocation))
        return proceed(invocation)

    def _wrap_ddp(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def construct_and_tell(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(module := args[0] if args else kwargs.get("module"), torch.nn.Module):
                self._tell(lambda each: each.before_wrapping(module))
            construct(wrapper, *args, **kwargs)
            self._tell(lambda each: each.wrapped(wrapper))

        return construct_and_tell

    def _wrap_forward(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def tell_and_prepare(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._is_on:
                syncs = wrapper.require_backward_grad_sync
                members = self._members_of(wrapper.process_group, wrapper.device_type)
                self._forward(wrapper, (args, kwargs), syncs, members)
            return prepare(wrapper, *args, **kwargs)

        return tell_and_prepare

    def _wrap_fsdp1(self, construct: Callable[..., None]) -> Callable[..., None]:
        @hooks.FSDP1_INIT.guard(None)
        def note(wrapper: Any) -> None:
            members = self._members_of(wrapper.process_group, wrapper.compute_device.type)
            self._note_sharded(wrapper, members)

        @functools.wraps(construct)
        def construct_and_note(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            construct(wrapper, *args, **kwargs)
            note(wrapper)

        return construct_and_note

    def _members_of(self, group: Any, device_type: str) -> tuple[int, ...]:
        if group not in self._members:
            known = self._call_table.identify(group, device_type)
            self._members[group] = known.members if known else ()
        return self._members[group]

    def _forward(self, model: Any, inputs: object, syncs: bool, members: tuple[int, ...]) -> None:
        if not training.is_in_backward():  # Activation checkpointing repeats it there.
            has_grad = torch.is_grad_enabled()
            forward = Forward(model, inputs, current_site(), has_grad, has_grad and syncs, members)
            self._tell(lambda each: each.forward(forward), trains=has_grad)

    def _note_sharded(self, module: Any, members: tuple[int, ...] = ()) -> None:
        """Modules are sharded from the inside out, so each is a root until one around it comes."""

        def tell(root: Any, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._forward(root, (args, kwargs), True, members)

        hide_from_compiler(tell.__code__)
        for inner in module.modules():
            if handle := self._fsdp_roots.pop(inner, None):
                handle.remove()
        self._fsdp_roots[module] = module.register_forward_pre_hook(tell, with_kwargs=True)

    def _wrap_optimizer(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def construct_and_tell(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._tell(lambda each: each.made_optimizer(optimizer))

        return construct_and_tell

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and not training.is_priming(sys._getframe()):
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._tell(lambda each: each.before_step(optimizer, has_closure), trains=True)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and not training.is_priming(sys._getframe()):
            site = current_site()
            self._tell(lambda each: each.stepped(optimizer, site))

    def _wrap_next(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def fetch_and_tell(iterator: Any) -> Any:
            try:
                batch = fetch(iterator)
            except StopIteration:
                self._tell(lambda each: each.exhausted(iterator))
                raise
            site = current_site()
            self._tell(lambda each: each.drew(iterator, batch, site))
            return batch

        return fetch_and_tell

    def _wrap_next_index(self, sample: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def sample_and_tell(iterator: Any) -> Any:
            index = sample(iterator)
            self._tell(lambda each: each.sampled(iterator, index))
            return index

        return sample_and_tell

    def _freed(self, holder: Any) -> None:
        if self._listeners is not None:
            by_collector = self._collecting_thread == threading.get_ident()
            self._tell(lambda each: each.freed(holder, by_collector))

    def _note_collection(self, phase: str, _: object) -> None:
        self._collecting_thread = threading.get_ident() if phase == "start" else None
